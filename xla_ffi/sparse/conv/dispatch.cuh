// Whether a call can use the tensor cores, and the padding of its operands that those need.
#pragma once

#include "core/parallel/for_each.h"
#include "core/vector.h"
#include "sparse/conv/params.h"

namespace jaxops::sparse {

// The array itself, or a copy in which each group is filled up with zeros to `padded` channels,
// which make whole vectors. A thread writes one vector.
template <typename T>
Batched padded_groups(const Device& device, Call& call, const Batched& array, int64_t groups,
                      int width, int padded) {
  if (width == padded) return array;
  constexpr int kWidth = sizeof(uint4) / sizeof(T);
  Batched copy;
  copy.data = reinterpret_cast<char*>(
      call.scratch<T>("operand_copies", product({call.items(), groups, padded})));
  copy.bytes_per_item = groups * padded * sizeof(T);
  const int vectors = padded / kWidth;
  for_each(device, call.items(), groups * vectors, [=] JAXOPS_LAMBDA(int64_t item, int64_t index) {
    const int64_t group = index / vectors;
    const int first = (index - group * vectors) * kWidth;
    const T* const source = array.item<const T>(item) + group * width + first;
    Vector<T, kWidth> vector = {};
    JAXOPS_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      if (first + c < width) vector.at[c] = source[c];
    }
    copy.contiguous_item<uint4>(item)[index] = bit_cast<uint4>(vector);
  });
  return copy;
}

// Whether this module's code for the current GPU is that of Ampere or a later chip.
bool has_mma_sync();

// `arrays` are those that are read or written in vectors.
inline bool suits_tensor_cores(const GemmShape& p, std::initializer_list<Batched> arrays) {
  const auto is_aligned = [](const Batched& array) {
    return array && array.aligned(sizeof(uint4));
  };
  return p.tensor_cores && p.dtype != DType::kFloat64 &&
         std::all_of(arrays.begin(), arrays.end(), is_aligned) && has_mma_sync();
}

// Calls `body` with a value of the element type, which is not float64.
template <typename Body>
void dispatch_tensor_core_type(DType dtype, const Body& body) {
  dispatch_float(dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) body(element);
  });
}

}  // namespace jaxops::sparse

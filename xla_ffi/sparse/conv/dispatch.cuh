// Whether a call can use the tensor cores, and the padding of its operands that those need.
#pragma once

#include "core/parallel/for_each.h"
#include "sparse/conv/params.h"

namespace jaxops::sparse {

// The array itself, or a copy in which each group is filled up with zeros to `padded` channels.
template <typename T>
Batched padded_groups(const Device& device, Call& call, const Batched& array, int64_t groups,
                      int width, int padded) {
  if (width == padded) return array;
  Batched copy;
  copy.data = reinterpret_cast<char*>(
      call.scratch<T>("operand_copies", product({call.items(), groups, padded})));
  copy.bytes_per_item = groups * padded * sizeof(T);
  for_each(device, call.items(), groups * padded, [=] JAXOPS_LAMBDA(int64_t item, int64_t index) {
    const int channel = index % padded;
    copy.contiguous_item<T>(item)[index] =
        channel < width ? array.item<const T>(item)[index / padded * width + channel] : T{};
  });
  return copy;
}

// If the tensor cores can take this call, calls `body` with a value of the element type, and
// returns true. `any_kernel` tells which architecture this module's code was compiled for.
template <typename Kernel, typename Body>
bool on_tensor_cores(const GemmShape& p, std::initializer_list<Batched> arrays, Kernel any_kernel,
                     const Body& body) {
  const auto is_aligned = [](const Batched& array) {
    return array && array.aligned(sizeof(uint4));
  };
  if (!p.tensor_cores || p.dtype == DType::kFloat64 ||
      !std::all_of(arrays.begin(), arrays.end(), is_aligned) ||
      attributes_of(any_kernel).ptxVersion < 80) {
    return false;
  }
  dispatch_float(p.dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) body(element);
  });
  return true;
}

}  // namespace jaxops::sparse

// Finds each batch item of a call in a buffer.
//
// All buffers of a call have the same number of leading axes: those of `vmap`, and then the op's
// own batch axis. They broadcast to the call's batch, whose elements, in row-major order, are its
// *items*. Where a buffer's axis has size 1, the items along that axis share their data, as an
// ensemble's members share an input.
#pragma once

#include <type_traits>

#include "core/dtype.h"
#include "core/portable.h"

namespace jaxops {

// A buffer as kernels see it. An optional buffer that is absent has a null `data`.
struct Batched {
  // A run of adjacent batch axes that the buffer does not share.
  struct Run {
    int64_t inner_items;  // items per step along the run
    int64_t extent;
    int64_t bytes;  // per step
  };
  static constexpr int kMaxRuns = 4;

  char* data = nullptr;
  DType dtype = DType::kOther;
  int runs = 0;                // 0 when the buffer shares all axes or none
  int64_t bytes_per_item = 0;  // 0 unless it shares none
  Run run[kMaxRuns] = {};

  JAXOPS_HD explicit operator bool() const { return data != nullptr; }

  // The address of an item's data.
  template <typename T>
  JAXOPS_HD T* item(int64_t index) const {
    static_assert(!std::is_same_v<T, const bool>, "a mask may hold any byte: read it as uint8_t");
    int64_t offset = index * bytes_per_item;
    JAXOPS_NO_UNROLL
    for (int r = 0; r < runs; ++r) {
      offset += index / run[r].inner_items % run[r].extent * run[r].bytes;
    }
    return reinterpret_cast<T*>(data + offset);
  }

  // How many consecutive items, of a batch of `items`, share their data in this buffer.
  int64_t sharing(int64_t items) const {
    return runs > 0 ? run[0].inner_items : bytes_per_item > 0 ? 1 : items;
  }

  // A faster `item`, for a buffer that shares either all batch axes or none, as most results do.
  template <typename T>
  JAXOPS_HD T* contiguous_item(int64_t index) const {
    return reinterpret_cast<T*>(data + index * bytes_per_item);
  }

  JAXOPS_HD AnyFloatsOut output_floats(int64_t index) const {
    return {contiguous_item<char>(index), dtype};
  }
  JAXOPS_HD AnyFloats floats(int64_t index) const { return {item<const char>(index), dtype}; }
  JAXOPS_HD AnyInts ints(int64_t index) const { return {item<const char>(index), dtype}; }

  bool aligned(int bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }
};

}  // namespace jaxops

// From the partial dot products of a lane group's threads to a tap's gradients in global memory.
#pragma once

#include "deform/conv/sum_over_group.cuh"
#include "deform/conv/tap_record.cuh"
#include "deform/conv/tiling.cuh"

namespace jaxops::deform {

constexpr int kMinSummingLanesLog2 = 2;  // one thread for each corner

// A gradient with one or two numbers for each tap of each group. If a group's channels span several
// chunks (`has_parts`), the result is zeroed first, and each chunk adds its part atomically.
struct PerTapResult {
  Batched buffer;
  bool has_parts;

  PerTapResult(const Device& device, const ConvParams& p, const Batched& result, bool has_parts)
      : buffer(result), has_parts(has_parts) {
    if (buffer && has_parts) device.zero(buffer.data, p.items * buffer.bytes_per_item);
  }

  PerTapResult(const Device& device, const ConvParams& p, const Tiling& tiling,
               const Batched& result, int groups)
      : PerTapResult(device, p, result,
                     tiling.chunk_blocks.value() << tiling.chunks_log2 > groups) {}

  template <typename V, int N>
  __device__ void put(int64_t item, int64_t index, const Vector<typename V::Real, N>& values,
                      bool enabled = true) const {
    if (!buffer) return;
    typename V::Real* const address = buffer.contiguous_item<typename V::Real>(item) + index * N;
    if constexpr (V::kWidth > 1) {
      atomic_add_vector(address, values, enabled && has_parts);
      if (enabled && !has_parts) store_vector(address, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Vector<typename V::Real, 1> one{values.at[i]};
        if (enabled)
          has_parts ? atomic_add_vector(address + i, one) : store_vector(address + i, one);
      }
    }
  }
};

}  // namespace jaxops::deform

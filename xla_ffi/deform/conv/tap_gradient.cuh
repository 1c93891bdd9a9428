// From the partial dot products of a team's threads to a tap's gradients in global memory.
#pragma once

#include "deform/conv/tap_record.cuh"
#include "deform/conv/tiling.cuh"

namespace jaxops::deform {

constexpr int kLeastSummingLanesLog2 = 2;  // one thread for each corner

// Sums four numbers over a team in four shuffles: at each step a thread keeps half of its numbers
// and hands over the rest. Thread k < 4 of the team gets the sum of number k.
template <typename Real>
__device__ __forceinline__ Real team_sums(const Corners<Real>& v, int lane, int lanes_log2) {
  const bool odd = lane & 1, upper = lane & 2;
  const Real low =
      (odd ? v.at[1] : v.at[0]) + __shfl_xor_sync(kWholeWarp, odd ? v.at[0] : v.at[1], 1);
  const Real high =
      (odd ? v.at[3] : v.at[2]) + __shfl_xor_sync(kWholeWarp, odd ? v.at[2] : v.at[3], 1);
  const Real sum = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, 2);
  const Real other = __shfl_xor_sync(kWholeWarp, sum, 4);
  // A mask, since nvcc would turn a choice into two copies of the shuffles around it.
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  int kept = lanes_log2 > 2 ? -1 : 0;
  asm("" : "+r"(kept));
  return sum + bit_cast<Real>(bit_cast<Bits>(other) & kept);
}

// A gradient with one or two numbers for each tap of each group. Where a group spans several
// chunks, each adds its part.
struct PerTapResult {
  Batched buffer;
  bool has_parts;

  PerTapResult(const Device& device, const Problem& p, const Batched& result, bool has_parts)
      : buffer(result), has_parts(has_parts) {
    if (buffer && has_parts) device.zero(buffer.data, p.items * buffer.bytes_per_item);
  }

  PerTapResult(const Device& device, const Problem& p, const Tiling& tiling, const Batched& result,
               int groups)
      : PerTapResult(device, p, result,
                     tiling.chunk_blocks.value() << tiling.chunks_log2 > groups) {}

  template <typename V, int N>
  __device__ void put(int64_t item, int64_t index, const Pack<typename V::Real, N>& values,
                      bool wanted = true) const {
    if (!buffer) return;
    typename V::Real* const address = buffer.own_item<typename V::Real>(item) + index * N;
    if constexpr (V::kWidth > 1) {
      atomic_add_pack(address, values, wanted && has_parts);
      if (wanted && !has_parts) store_pack(address, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Pack<typename V::Real, 1> one{values.at[i]};
        if (wanted) has_parts ? atomic_add_pack(address + i, one) : store_pack(address + i, one);
      }
    }
  }
};

}  // namespace jaxops::deform

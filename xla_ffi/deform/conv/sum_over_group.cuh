// The sum of a tap's partial results over a lane group, for images and volumes.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/dtype.h"
#include "core/vector.h"

namespace jaxops::deform {

// Sums four numbers over a group of four or eight lanes, in four shuffles where separate reductions
// would take twelve. At each step a lane keeps half of its numbers and hands over the rest. Lane k
// < 4 of the group gets the sum of number k.
template <typename Real>
__device__ __forceinline__ Real sum_four_over_group(const Vector<Real, 4>& v, int lane,
                                                    int lanes_log2) {
  const bool odd = lane & 1, upper = lane & 2;
  const Real low =
      (odd ? v.at[1] : v.at[0]) + __shfl_xor_sync(kFullWarpMask, odd ? v.at[0] : v.at[1], 1);
  const Real high =
      (odd ? v.at[3] : v.at[2]) + __shfl_xor_sync(kFullWarpMask, odd ? v.at[2] : v.at[3], 1);
  const Real sum = (upper ? high : low) + __shfl_xor_sync(kFullWarpMask, upper ? low : high, 2);
  const Real other = __shfl_xor_sync(kFullWarpMask, sum, 4);
  // A mask, since nvcc would turn a choice into two copies of the shuffles around it.
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  int kept = lanes_log2 > 2 ? -1 : 0;
  asm("" : "+r"(kept));
  return sum + bit_cast<Real>(bit_cast<Bits>(other) & kept);
}

}  // namespace jaxops::deform

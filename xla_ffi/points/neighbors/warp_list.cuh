// A query's sorted list of neighbours, in the registers of a warp. Entry i is with lane i % 32.
#pragma once

#include "core/cuda/warp.cuh"
#include "points/neighbors/selection.h"

namespace jaxops::points {

template <typename Real>
__device__ __forceinline__ Candidate<Real> from_lane(const Candidate<Real>& own, int lane) {
  return {__shfl_sync(kFullWarpMask, own.distance, lane),
          __shfl_sync(kFullWarpMask, own.index, lane)};
}

// Field by field, since a choice between two references would put their array in local memory.
template <typename Real>
__device__ __forceinline__ Candidate<Real> either(bool first, Candidate<Real> a,
                                                  Candidate<Real> b) {
  return {first ? a.distance : b.distance, first ? a.index : b.index};
}

// The lane whose entry ranks first, among those that are `chosen`, of which there must be one.
// This order affects only the speed, so a distance may be rounded to 31 bits, which keeps it below
// the rank of a lane that is not chosen.
template <typename Real>
__device__ __forceinline__ int best_lane(const Candidate<Real>& own, bool chosen, bool by_index) {
  const uint32_t rank = !chosen ? UINT32_MAX : by_index ? 0 : __float_as_uint(own.distance) >> 1;
  const uint32_t index = rank == warp_min(rank) ? own.index : kNoPoint;
  const bool is_best = index == warp_min(index);
  return __ffs(__ballot_sync(kFullWarpMask, chosen && is_best)) - 1;
}

// With kRows = 1, k must be at most 32. All lanes of the warp make each call together.
template <typename Real, int kRows>
class WarpList {
 public:
  using Entry = Candidate<Real>;
  Selection<Real> selection;

  __device__ __forceinline__ void start_pass(int k, int first) {
    selection.start_pass(k, first);
#pragma unroll
    for (Entry& entry : entries_) entry = Entry::none();
  }

  // Each lane offers one point. The best goes in first, so that the others mostly need not.
  __device__ __forceinline__ void offer(const Entry& point) {
    bool waits = selection.is_candidate(point);
    selection.count(__popc(__ballot_sync(kFullWarpMask, waits)));
    while (__any_sync(kFullWarpMask, waits = waits && selection.enters_list(point))) {
      const int source = best_lane(point, waits, selection.is_by_index());
      insert(from_lane(point, source));
      waits = waits && lane() != source;
    }
  }

  __device__ __forceinline__ void store(const SearchParams& p, int64_t item, int64_t query,
                                        int64_t first) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int slot = row * kWarpSize + lane();
      if (slot < selection.size()) store_neighbor(p, item, query, first + slot, entries_[row]);
    }
    if (lane() == 0) store_overflow(p, item, query, selection);
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // Every entry that ranks after the new one moves up a place, and the new one fills the gap.
  __device__ __forceinline__ void insert(const Entry& added) {
    Entry below[kRows];  // rotated by one lane, so lane 0 has the last entry of each row
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      below[row] = from_lane(entries_[row], lane() + kWarpSize - 1);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Entry previous = either(lane() > 0, below[row], row > 0 ? below[0] : added);
      const Entry moved = either(selection.precedes(added, previous), previous, added);
      entries_[row] = either(selection.precedes(added, entries_[row]), moved, entries_[row]);
    }
    const int last = selection.size() - 1;
    selection.set_last(from_lane(either(last < kWarpSize, entries_[0], entries_[kRows - 1]), last));
  }

  static_assert(kRows == 1 || kRows * kWarpSize == kListSize);
  Entry entries_[kRows];
};

// Calls body(real, rows), where the second is an integral constant.
template <typename Body>
void dispatch_list(const SearchParams& p, const Body& body) {
  dispatch_real(p.dtype, [&](auto real) {
    if (p.k <= kWarpSize) return body(real, std::integral_constant<int, 1>{});
    body(real, std::integral_constant<int, kListSize / kWarpSize>{});
  });
}

}  // namespace jaxops::points

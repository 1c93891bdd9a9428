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

constexpr uint32_t kNoLane = UINT32_MAX;

// The lane whose entry ranks first among those that are `chosen`, in the lowest five bits, or
// kNoLane. This order affects only the speed, so the rank's own lowest bits may be dropped.
template <typename Real>
__device__ __forceinline__ uint32_t best_lane(const Candidate<Real>& own, bool chosen,
                                              bool by_index) {
  const uint32_t rank = by_index ? own.index : __float_as_uint(own.distance);
  return warp_min(chosen ? rank / kWarpSize * kWarpSize | threadIdx.x % kWarpSize : kNoLane);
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

  // Each lane offers one point. If few can enter the list, the best goes in first, so that the
  // others mostly need not.
  __device__ __forceinline__ void offer(const Entry& point) {
    constexpr int kMostInsertions = 6;  // which cost about as much as a sort and a merge
    bool waits = selection.accepts(point);
    const int accepted = __popc(__ballot_sync(kFullWarpMask, waits));
    if (accepted == 0) return;
    selection.count(accepted);
    if (min(accepted, selection.size()) > kMostInsertions)
      return merge(either(waits, point, Entry::none()));
    uint32_t best = best_lane(point, waits, selection.is_by_index());
    JAXOPS_NO_UNROLL
    do {
      insert(from_lane(point, best % kWarpSize));
      waits &= (lane() != best % kWarpSize) & selection.needs(point);
      best = best_lane(point, waits, selection.is_by_index());
    } while (best != kNoLane);
  }

  __device__ __forceinline__ void store(const ItemResults<Real>& results, int query,
                                        int first) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int slot = row * kWarpSize + lane();
      if (slot < selection.size()) results.store(query, first + slot, entries_[row]);
    }
    if (lane() == 0) results.store_overflow(query, selection);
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
    report_last();
  }

  enum class Order { kAscending, kDescending };

  // A stage of a bitonic network. Each lane compares with lane ^ partner, and `upper` is the bit
  // that tells the higher of the two.
  __device__ __forceinline__ void exchange(Entry& own, int partner, int upper, Order order) const {
    const Entry other{__shfl_xor_sync(kFullWarpMask, own.distance, partner),
                      __shfl_xor_sync(kFullWarpMask, own.index, partner)};
    const bool keeps_later = bool(lane() & upper) == (order == Order::kAscending);
    own = either(selection.precedes(other, own) != keeps_later, other, own);
  }

  // Sorts each run of `length` lanes, whose entries must be bitonic.
  __device__ __forceinline__ void sort_bitonic(Entry& own, int length, Order order) const {
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      if (step < length) exchange(own, step, step, order);
    }
  }

  // Adds one entry of each lane. Taking the earlier of an ascending and a descending entry in each
  // lane gives the first half of them all, as a bitonic sequence.
  __device__ __forceinline__ void merge(Entry added) {
#pragma unroll
    for (int length = 2; length <= kWarpSize; length *= 2) {
      exchange(added, length - 1, length / 2, Order::kDescending);
      sort_bitonic(added, length / 2, Order::kDescending);
    }
    Entry& last_row = entries_[kRows - 1];
    last_row = either(selection.precedes(added, last_row), added, last_row);
    if constexpr (kRows == 2) {
      sort_bitonic(last_row, kWarpSize, Order::kDescending);
      const Entry first = entries_[0], second = last_row;
      const bool swaps = selection.precedes(second, first);
      entries_[0] = either(swaps, second, first), last_row = either(swaps, first, second);
    }
#pragma unroll
    for (Entry& row : entries_) sort_bitonic(row, kWarpSize, Order::kAscending);
    report_last();
  }

  __device__ __forceinline__ void report_last() {
    const int last = selection.size() - 1;
    selection.set_last(from_lane(either(last < kWarpSize, entries_[0], entries_[kRows - 1]), last));
  }

  static_assert(kRows == 1 || kRows * kWarpSize == kListSize);
  Entry entries_[kRows];
};

// Calls body(first slot) for each pass. A list of one row needs only one.
template <int kRows, typename Body>
__device__ __forceinline__ void for_each_pass(int k, const Body& body) {
  if constexpr (kRows == 1) {
    body(0);
  } else {
    for (int64_t first = 0; first < k; first += kListSize) body(first);
  }
}

// Calls body(real, rows, by_index), where the last two are integral constants.
template <typename Body>
void dispatch_list(const SearchParams& p, const Body& body) {
  dispatch_real(p.dtype, [&](auto real) {
    const auto with_rows = [&](auto rows) {
      p.by_index ? body(real, rows, std::true_type{}) : body(real, rows, std::false_type{});
    };
    if (p.k <= kWarpSize) return with_rows(std::integral_constant<int, 1>{});
    with_rows(std::integral_constant<int, kListSize / kWarpSize>{});
  });
}

}  // namespace jaxops::points

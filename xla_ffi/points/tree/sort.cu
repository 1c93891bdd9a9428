// Sorts the points of each item on CUDA, by a merge sort. CUB sorts segments only by radix, so it
// serves here for the tiles that one block holds.
#include <cub/block/block_merge_sort.cuh>

#include "core/parallel/for_each.h"
#include "points/tree/morton.h"

namespace jaxops::points {
namespace {

constexpr int kThreads = 512;
template <typename Real>
constexpr int kOwnRecords = 64 / sizeof(SortRecord<Real>);  // so that a tile takes 32 KiB

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    sort_tiles_kernel(int64_t items, int count, const SortRecord<Real>* from,
                      SortRecord<Real>* to) {
  using Record = SortRecord<Real>;
  constexpr int kOwn = kOwnRecords<Real>;
  using Sort = cub::BlockMergeSort<Record, kThreads, kOwn>;
  __shared__ typename Sort::TempStorage storage;
  if (grid_item() >= items) return;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kOwn;
  Record own[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    own[i] = first + i < count ? from[grid_item() * count + first + i] : Record::not_live(kNoPoint);
  Sort(storage).Sort(own, MortonOrder{});
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (first + i < count) to[grid_item() * count + first + i] = own[i];
  }
}

// Merges each two adjacent sorted runs. A task writes kOutputs consecutive records. It first finds,
// by a binary search along the merge path, how many of the records before them come from each run.
template <typename Real>
struct MergeRuns {
  static constexpr uint32_t kOutputs = 4;
  const SortRecord<Real>* from;
  SortRecord<Real>* to;
  uint32_t count, run_length;  // the second is a power of two

  JAXOPS_HD void operator()(int64_t item, uint32_t task) const {
    constexpr MortonOrder precedes;
    const uint32_t place = task * kOutputs, start = place & ~(2 * run_length - 1);
    const uint32_t middle = std::min(start + run_length, count);
    const uint32_t end = middle + std::min(run_length, count - middle);
    const auto record = [&](uint32_t index) {
      return index < end ? from[item * count + index] : SortRecord<Real>::not_live(kNoPoint);
    };
    // With the first run taken up to `left`, the second is taken up to `both - left`.
    const uint32_t both = place + middle;
    uint32_t left = both > end ? std::max(both - end, start) : start;
    for (uint32_t high = std::min(place, middle); left < high;) {
      const uint32_t tried = left + (high - left) / 2;
      precedes(record(tried), record(both - 1 - tried)) ? left = tried + 1 : high = tried;
    }
    uint32_t right = both - left;
    for (uint32_t i = place; i < std::min(place + kOutputs, end); ++i) {
      const SortRecord<Real> first = record(left < middle ? left : end), second = record(right);
      const bool takes_first = precedes(first, second);
      to[item * count + i] = record(takes_first ? left++ : right++);
    }
  }
};

}  // namespace

template <typename Real>
void sort_points(const Device& device, Call& call, SortRecord<Real>* records, int count) {
  constexpr int kTileRecords = kThreads * kOwnRecords<Real>;
  const int64_t items = call.items(), tiles = ceil_div(count, kTileRecords);
  const int rounds = ceil_log2(tiles);
  // The rounds ping-pong between two copies, and must end in `records`.
  SortRecord<Real>*from = records,
  *to = call.scratch<SortRecord<Real>>("spare_records", items * count);
  if (rounds % 2 == 1) std::swap(from, to);
  launch(device, sort_tiles_kernel<Real>, item_grid(tiles, items), kThreads, 0, items, count,
         records, from);
  for (int round = 0; round < rounds; ++round, std::swap(from, to)) {
    for_each(device, items, ceil_div(count, MergeRuns<Real>::kOutputs),
             MergeRuns<Real>{from, to, uint32_t(count), uint32_t{kTileRecords} << round});
  }
}

template void sort_points(const Device&, Call&, SortRecord<float>*, int);
template void sort_points(const Device&, Call&, SortRecord<double>*, int);

}  // namespace jaxops::points

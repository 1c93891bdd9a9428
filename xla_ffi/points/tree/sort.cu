// Sorts the points of each item on CUDA, by a merge sort. CUB sorts segments only by radix, so it
// serves here for the tiles that one block holds.
#include <cub/block/block_merge_sort.cuh>

#include "core/parallel/for_each.h"
#include "points/tree/morton.h"

namespace jaxops::points {
namespace {

constexpr int kThreads = 256;
template <typename Real>
constexpr int kOwnRecords = 128 / sizeof(SortRecord<Real>);  // so that a tile takes 32 KiB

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

// Merges each two adjacent sorted runs. A task takes one record. No two are equal, so its new place
// is its rank in its own run plus that in the other, which a binary search finds.
template <typename Real>
struct MergeRuns {
  const SortRecord<Real>* from;
  SortRecord<Real>* to;
  uint32_t count, run_length;  // the second is a power of two

  JAXOPS_HD void operator()(int64_t item, uint32_t place) const {
    const SortRecord<Real>* const records = from + item * count;
    const SortRecord<Real> own = records[place];
    const uint32_t own_start = place & -run_length, other_start = own_start ^ run_length;
    uint32_t low = other_start;
    for (uint32_t high = std::min(other_start + (run_length - 1), count - 1) + 1; low < high;) {
      const uint32_t middle = low + (high - low) / 2;
      MortonOrder{}(SortRecord<Real>(records[middle]), own) ? low = middle + 1 : high = middle;
    }
    to[item * count + (place & ~run_length) + (low - other_start)] = own;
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
    for_each(device, items, count,
             MergeRuns<Real>{from, to, uint32_t(count), uint32_t{kTileRecords} << round});
  }
}

template void sort_points(const Device&, Call&, SortRecord<float>*, int);
template void sort_points(const Device&, Call&, SortRecord<double>*, int);

}  // namespace jaxops::points

// The second stage of every two-stage reduction.
//
// A first stage cuts its terms into *parts*, and leaves a partial result for each part and column
// in scratch memory. This stage merges the parts of each column in a tree. There are no atomics, so
// the order of the additions depends on the shapes alone.
//
// A `Partial` is empty when it is zero, and can `merge` another into itself.
#pragma once

#include "core/parallel/for_each.h"

namespace jaxops {

// The partial result of a plain sum.
template <typename Real>
struct Sum {
  Real value;

  JAXOPS_HD void merge(const Sum& other) { value += other.value; }
};

// An array of the shape (items, parts, columns).
template <typename Partial>
struct Partials {
  Partial* data;
  int64_t items;
  int parts;
  int64_t columns;

  JAXOPS_HD Partial* of(int64_t item, int64_t part) const {
    return data + (item * parts + part) * columns;
  }
};

#ifdef __CUDACC__
constexpr int kMergeThreads = 256;

// A tree reduction over the threads that are `lanes` apart, in a block of kMergeThreads. The first
// of them gets the result.
template <typename Partial, int N>
__device__ __forceinline__ void merge_in_block(Partial (&own)[N], int lanes) {
  __shared__ Partial shared[N][kMergeThreads];
  const int slot = threadIdx.x / lanes;
  JAXOPS_NO_UNROLL
  for (int left = kMergeThreads / lanes; left > 1; left = (left + 1) / 2) {
    const int half = (left + 1) / 2;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (slot >= half && slot < left) shared[c][threadIdx.x] = own[c];
    }
    __syncthreads();
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (slot + half < left) own[c].merge(shared[c][threadIdx.x + half * lanes]);
    }
  }
}

// This stage is bound by latency, so a thread has all its loads in flight together if it can.
constexpr int kMergedAtOnce = 4;

// A block takes 2^lanes_log2 columns, and divides their parts among its threads.
template <typename Partial, typename Task>
__global__ void __launch_bounds__(kMergeThreads)
    merge_parts_kernel(const Partials<Partial> partials, const __grid_constant__ Task task,
                       int lanes_log2) {
  if (grid_item() >= partials.items) return;
  const int lanes = 1 << lanes_log2, slots = kMergeThreads >> lanes_log2;
  const int64_t column = (int64_t{blockIdx.x} << lanes_log2) + (threadIdx.x & (lanes - 1));
  const int parts = column < partials.columns ? partials.parts : 0;
  Partial all[1] = {};
  JAXOPS_NO_UNROLL
  for (int first = threadIdx.x >> lanes_log2; first < parts; first += kMergedAtOnce * slots) {
    Partial loaded[kMergedAtOnce];
#pragma unroll
    for (int k = 0, part = first; k < kMergedAtOnce; ++k, part += slots)
      loaded[k] = part < parts ? partials.of(grid_item(), part)[column] : Partial{};
#pragma unroll
    for (const Partial& part : loaded) all[0].merge(part);
  }
  merge_in_block(all, lanes);
  if (threadIdx.x < lanes && parts > 0) task.finish(grid_item(), column, all[0]);
}
#else
// Merges `count` partials that are `pitch` apart, by halves.
template <typename Partial>
Partial merged(const Partial* first, int count, int64_t pitch) {
  if (count == 1) return *first;
  Partial all = merged(first, count / 2, pitch);
  all.merge(merged(first + count / 2 * pitch, count - count / 2, pitch));
  return all;
}
#endif

// Calls task.finish(item, column, all parts merged) for each column. There is at least one part.
template <typename Partial, typename Task>
void merge_parts(const Device& device, const Partials<Partial>& partials, const Task& task) {
#ifdef __CUDACC__
  const int slots_log2 = ceil_log2(ceil_div(partials.parts, kMergedAtOnce));
  const int lanes_log2 = std::max(ceil_log2(kMergeThreads) - slots_log2, 0);
  launch(device, merge_parts_kernel<Partial, Task>,
         item_grid(ceil_div(partials.columns, 1 << lanes_log2), partials.items), kMergeThreads, 0,
         partials, task, lanes_log2);
#else
  for_each(device, partials.items, partials.columns, [&](int64_t item, int64_t column) {
    task.finish(item, column,
                merged(partials.of(item, 0) + column, partials.parts, partials.columns));
  });
#endif
}

template <typename Real>
struct StoreSums {
  Real* totals;
  int64_t columns;

  JAXOPS_HD void finish(int64_t item, int64_t column, const Sum<Real>& sum) const {
    totals[item * columns + column] = sum.value;
  }
};

// The same for plain sums, which go to `totals`, of the shape (items, columns).
template <typename Real>
void add_parts(const Device& device, const Partials<Sum<Real>>& partials, Real* totals) {
  merge_parts(device, partials, StoreSums<Real>{totals, partials.columns});
}

}  // namespace jaxops

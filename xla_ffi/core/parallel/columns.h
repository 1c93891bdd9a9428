// Passes over a matrix in which a thread keeps its channels and walks some of the rows.
//
// Who takes which rows depends on the shape alone, so reductions repeat bit for bit.
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/for_each.h"

namespace jaxops {

// A thread's rows are `first`, `first + step` and so on, before `end`. Sixteen steps more are at
// most 2^20 rows, for which the handlers leave room in an int.
struct Walk {
  int64_t item;
  int channel, first, step, end;
};

// The size of the reductions' scratch memory is also worked out in calls.py.
struct Columns {
  static constexpr int kMaxParts = 256;
#ifdef __CUDACC__
  static constexpr int kWidth = 4, kThreads = 256, kLeastRows = 8;
#else
  static constexpr int kWidth = 8, kThreads = 1, kLeastRows = 256;
#endif

  int64_t items;
  int rows, channels, width;  // a thread takes `width` channels
  int lanes, parts;           // threads along a row, and blocks along a column

  Columns(int64_t items, int rows, int channels, int width)
      : items(items),
        rows(rows),
        channels(channels),
        width(width),
        lanes(std::clamp(channels / width, 1, kThreads)),
        parts(std::min(rows / (kLeastRows * (kThreads / lanes)) + 1, kMaxParts)) {}

#ifdef __CUDACC__
  dim3 grid() const { return item_grid(parts * ceil_div(channels / width, lanes), items); }

  __device__ int own_channel() const {
    return (blockIdx.x / parts * lanes + threadIdx.x % lanes) * width;
  }

  // Blocks take turns, so that all pass through the matrix at one pace.
  __device__ Walk own_walk() const {
    const int height = kThreads / lanes, slot = threadIdx.x / lanes, channel = own_channel();
    const bool has_work = slot < height && channel < channels;
    return {grid_item(), has_work ? channel : 0, int(blockIdx.x % parts) * height + slot,
            parts * height, has_work ? rows : 0};
  }
#else
  template <typename Body>
  void for_each_walk(const Device& device, const Body& body) const {
    for_each_stretch(device, items, parts, 1, [&](int64_t item, int64_t part, int64_t) {
      for (int channel = 0; channel < channels; channel += width)
        body(part,
             Walk{item, channel, int(part * rows / parts), 1, int((part + 1) * rows / parts)});
    });
  }
#endif
};

// A reducing task has `Part`, whose zero is empty and which can `join` another, a call
// `task(walk, parts)` that fills a part for each of its channels, and `finish(item, channel, all)`.
#ifdef __CUDACC__
template <typename Task>
__global__ void __launch_bounds__(Columns::kThreads, 2)
    map_columns_kernel(const Columns columns, const __grid_constant__ Task task) {
  if (grid_item() < columns.items) task(columns.own_walk());
}

// Joins the parts of threads that are `lanes` apart, into the first of them.
template <typename Part, int N>
__device__ __forceinline__ void join_in_block(Part (&own)[N], int lanes) {
  __shared__ Part shared[N][Columns::kThreads];
  const int slot = threadIdx.x / lanes;
  JAXOPS_ROLLED
  for (int left = Columns::kThreads / lanes; left > 1; left = (left + 1) / 2) {
    const int half = (left + 1) / 2;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (slot >= half && slot < left) shared[c][threadIdx.x] = own[c];
    }
    __syncthreads();
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (slot + half < left) own[c].join(shared[c][threadIdx.x + half * lanes]);
    }
  }
}

template <typename Task>
__global__ void __launch_bounds__(Columns::kThreads, 2)
    reduce_columns_kernel(const Columns columns, const __grid_constant__ Task task,
                          typename Task::Part* parts) {
  if (grid_item() >= columns.items) return;
  const Walk walk = columns.own_walk();
  typename Task::Part own[Task::kWidth];
  task(walk, own);
  join_in_block(own, columns.lanes);
  if (threadIdx.x >= columns.lanes || columns.own_channel() >= columns.channels) return;
  parts += (walk.item * columns.parts + blockIdx.x % columns.parts) * columns.channels;
#pragma unroll
  for (int c = 0; c < Task::kWidth; ++c) parts[walk.channel + c] = own[c];
}

constexpr int kFinishedPerBlock = 2;

template <typename Task>
__global__ void __launch_bounds__(Columns::kThreads)
    finish_columns_kernel(const Columns columns, const __grid_constant__ Task task,
                          const typename Task::Part* parts) {
  using Part = typename Task::Part;
  constexpr int kSlots = Columns::kThreads / kFinishedPerBlock;
  if (grid_item() >= columns.items) return;
  const int channel = blockIdx.x * kFinishedPerBlock + threadIdx.x % kFinishedPerBlock;
  parts += grid_item() * columns.parts * columns.channels + channel;
  Part loaded[Columns::kMaxParts / kSlots], all[1] = {};
#pragma unroll
  for (int k = 0; k < Columns::kMaxParts / kSlots; ++k) {
    const int64_t part = k * kSlots + threadIdx.x / kFinishedPerBlock;
    const bool exists = part < columns.parts && channel < columns.channels;
    loaded[k] = exists ? parts[part * columns.channels] : Part{};
  }
#pragma unroll
  for (const Part& part : loaded) all[0].join(part);
  join_in_block(all, kFinishedPerBlock);
  if (threadIdx.x < kFinishedPerBlock && channel < columns.channels)
    task.finish(grid_item(), channel, all[0]);
}
#endif

template <typename Task>
void map_columns(const Device& device, const Columns& columns, const Task& task) {
#ifdef __CUDACC__
  launch(device, map_columns_kernel<Task>, columns.grid(), Columns::kThreads, 0, columns, task);
#else
  columns.for_each_walk(device, [&](int64_t, const Walk& walk) { task(walk); });
#endif
}

template <typename Task>
void reduce_columns(const Device& device, Call& call, const Columns& columns, const Task& task) {
  using Part = typename Task::Part;
  Part* const parts = call.scratch<Part>(product({columns.items, columns.parts, columns.channels}));
#ifdef __CUDACC__
  launch(device, reduce_columns_kernel<Task>, columns.grid(), Columns::kThreads, 0, columns, task,
         parts);
  launch(device, finish_columns_kernel<Task>,
         item_grid(ceil_div(columns.channels, kFinishedPerBlock), columns.items), Columns::kThreads,
         0, columns, task, parts);
#else
  const auto of = [&](int64_t item, int64_t part) {
    return parts + (item * columns.parts + part) * columns.channels;
  };
  columns.for_each_walk(device, [&](int64_t part, const Walk& walk) {
    task(walk, of(walk.item, part) + walk.channel);
  });
  for_each(device, columns.items, columns.channels, [&](int64_t item, int64_t channel) {
    Part all{};
    for (int part = 0; part < columns.parts; ++part) all.join(of(item, part)[channel]);
    task.finish(item, channel, all);
  });
#endif
}

}  // namespace jaxops

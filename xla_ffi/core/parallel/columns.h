// Elementwise passes and deterministic column reductions over a (rows, channels) matrix, as in
// batch norm. A thread keeps a few adjacent channels, and strides over the rows.
//
// A reduction has two stages: each block leaves a partial result for its channels, and a second
// kernel merges these. Which thread takes which rows depends on the shape alone, so the results
// repeat bit for bit.
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/for_each.h"

namespace jaxops {

// A thread's share of the matrix: the rows `first`, `first + step` and so on before `end`, from
// `channel` on. Sixteen further steps are at most 2^20 rows, for which the handlers leave room in
// an int.
struct RowRange {
  int64_t item;
  int channel, first, step, end;
};

// How a matrix is divided among threads. jaxops/_src/sparse/norm.py sizes a reduction's scratch
// memory.
struct Columns {
  static constexpr int kMaxParts = 256;
#ifdef __CUDACC__
  static constexpr int kWidth = 4, kThreads = 256, kMinRowsPerThread = 8;
#else
  static constexpr int kWidth = 8, kThreads = 1, kMinRowsPerThread = 256;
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
        parts(std::min(rows / (kMinRowsPerThread * (kThreads / lanes)) + 1, kMaxParts)) {}

#ifdef __CUDACC__
  dim3 grid() const { return item_grid(parts * ceil_div(channels / width, lanes), items); }

  __device__ int own_channel() const {
    return (blockIdx.x / parts * lanes + threadIdx.x % lanes) * width;
  }

  // Blocks interleave their rows, so that all sweep through the matrix together.
  __device__ RowRange own_rows() const {
    const int height = kThreads / lanes, slot = threadIdx.x / lanes, channel = own_channel();
    const bool has_work = slot < height && channel < channels;
    return {grid_item(), has_work ? channel : 0, int(blockIdx.x % parts) * height + slot,
            parts * height, has_work ? rows : 0};
  }
#else
  template <typename Body>
  void for_each_row_range(const Device& device, const Body& body) const {
    for_each_range(device, items, parts, 1, [&](int64_t item, int64_t part, int64_t) {
      for (int channel = 0; channel < channels; channel += width)
        body(part,
             RowRange{item, channel, int(part * rows / parts), 1, int((part + 1) * rows / parts)});
    });
  }
#endif
};

// A reduction's Task provides:
//   Partial                       a partial result, empty when zero, which can `merge` another;
//   task(range, partials)         fills in a Partial for each of the thread's kWidth channels;
//   finish(item, channel, all)    stores a channel's result.
#ifdef __CUDACC__
template <typename Task>
__global__ void __launch_bounds__(Columns::kThreads, 2)
    map_columns_kernel(const Columns columns, const __grid_constant__ Task task) {
  if (grid_item() < columns.items) task(columns.own_rows());
}

// A tree reduction over the threads that are `lanes` apart, and so hold the same channels. The
// first of them gets the result.
template <typename Partial, int N>
__device__ __forceinline__ void merge_in_block(Partial (&own)[N], int lanes) {
  __shared__ Partial shared[N][Columns::kThreads];
  const int slot = threadIdx.x / lanes;
  JAXOPS_NO_UNROLL
  for (int left = Columns::kThreads / lanes; left > 1; left = (left + 1) / 2) {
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

// The first stage. A block takes `lanes` vectors of channels, for one part of the rows.
template <typename Task>
__global__ void __launch_bounds__(Columns::kThreads, 2)
    reduce_columns_kernel(const Columns columns, const __grid_constant__ Task task,
                          typename Task::Partial* parts) {
  if (grid_item() >= columns.items) return;
  const RowRange range = columns.own_rows();
  typename Task::Partial own[Task::kWidth];
  task(range, own);
  merge_in_block(own, columns.lanes);
  if (threadIdx.x >= columns.lanes || columns.own_channel() >= columns.channels) return;
  parts += (range.item * columns.parts + blockIdx.x % columns.parts) * columns.channels;
#pragma unroll
  for (int c = 0; c < Task::kWidth; ++c) parts[range.channel + c] = own[c];
}

// Few channels for each block, so that a thread has only two partials to load, and they are in
// flight together.
constexpr int kFinishedPerBlock = 2;

// The second stage. A block merges all partials of kFinishedPerBlock channels.
template <typename Task>
__global__ void __launch_bounds__(Columns::kThreads)
    finish_columns_kernel(const Columns columns, const __grid_constant__ Task task,
                          const typename Task::Partial* parts) {
  using Partial = typename Task::Partial;
  constexpr int kSlots = Columns::kThreads / kFinishedPerBlock;
  if (grid_item() >= columns.items) return;
  const int channel = blockIdx.x * kFinishedPerBlock + threadIdx.x % kFinishedPerBlock;
  parts += grid_item() * columns.parts * columns.channels + channel;
  Partial loaded[Columns::kMaxParts / kSlots], all[1] = {};
#pragma unroll
  for (int k = 0; k < Columns::kMaxParts / kSlots; ++k) {
    const int64_t part = k * kSlots + threadIdx.x / kFinishedPerBlock;
    const bool exists = part < columns.parts && channel < columns.channels;
    loaded[k] = exists ? parts[part * columns.channels] : Partial{};
  }
#pragma unroll
  for (const Partial& part : loaded) all[0].merge(part);
  merge_in_block(all, kFinishedPerBlock);
  if (threadIdx.x < kFinishedPerBlock && channel < columns.channels)
    task.finish(grid_item(), channel, all[0]);
}
#endif

template <typename Task>
void map_columns(const Device& device, const Columns& columns, const Task& task) {
#ifdef __CUDACC__
  launch(device, map_columns_kernel<Task>, columns.grid(), Columns::kThreads, 0, columns, task);
#else
  columns.for_each_row_range(device, [&](int64_t, const RowRange& range) { task(range); });
#endif
}

template <typename Task>
void reduce_columns(const Device& device, Call& call, const Columns& columns, const Task& task) {
  using Partial = typename Task::Partial;
  Partial* const parts =
      call.scratch<Partial>("partials", product({columns.items, columns.parts, columns.channels}));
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
  columns.for_each_row_range(device, [&](int64_t part, const RowRange& range) {
    task(range, of(range.item, part) + range.channel);
  });
  for_each(device, columns.items, columns.channels, [&](int64_t item, int64_t channel) {
    Partial all{};
    for (int part = 0; part < columns.parts; ++part) all.merge(of(item, part)[channel]);
    task.finish(item, channel, all);
  });
#endif
}

}  // namespace jaxops

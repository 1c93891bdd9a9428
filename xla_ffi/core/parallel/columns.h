// Elementwise passes and deterministic column reductions over a (rows, channels) matrix, as in
// batch norm. A thread keeps a few adjacent channels, and strides over the rows.
//
// In a reduction, each block leaves a partial result for its channels, which partials.h merges.
// Which thread takes which rows depends on the shape alone, so the results repeat bit for bit.
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/partials.h"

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
  static constexpr int kWidth = 4, kThreads = kMergeThreads, kMinRowsPerThread = 8;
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

// The first stage. A block takes `lanes` vectors of channels, for one part of the rows.
template <typename Task>
__global__ void __launch_bounds__(Columns::kThreads, 2)
    reduce_columns_kernel(const Columns columns, const __grid_constant__ Task task,
                          const Partials<typename Task::Partial> partials) {
  if (grid_item() >= columns.items) return;
  const RowRange range = columns.own_rows();
  typename Task::Partial own[Task::kWidth];
  task(range, own);
  merge_in_block(own, columns.lanes);
  if (threadIdx.x >= columns.lanes || columns.own_channel() >= columns.channels) return;
#pragma unroll
  for (int c = 0; c < Task::kWidth; ++c)
    partials.of(range.item, blockIdx.x % columns.parts)[range.channel + c] = own[c];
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
  const int64_t size = product({columns.items, columns.parts, columns.channels});
  const Partials<Partial> partials{call.scratch<Partial>("partials", size), columns.items,
                                   columns.parts, columns.channels};
#ifdef __CUDACC__
  launch(device, reduce_columns_kernel<Task>, columns.grid(), Columns::kThreads, 0, columns, task,
         partials);
#else
  columns.for_each_row_range(device, [&](int64_t part, const RowRange& range) {
    task(range, partials.of(range.item, part) + range.channel);
  });
#endif
  merge_parts(device, partials, task);
}

}  // namespace jaxops

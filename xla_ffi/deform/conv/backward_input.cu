// The gradient of x on CUDA:  d_x[corner j, c] += b_j * mask * weight[o, k, c] * dy[o, c].
//
// It is parallel over items, tiles of output pixels, chunks of channels and rounds of taps. A block
// sorts its taps by cell, which saves most of the atomics (sorted_taps.cuh).
#include "deform/conv/sorted_taps.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 512;

// Tiles of 256 pixels. A larger tile has more taps for each cell, and so fewer atomics.
template <typename V>
using Sorted = SortedTile<V, kThreads, 8>;

template <typename V>
__global__ void __launch_bounds__(kThreads, sizeof(typename V::Real) == 4 ? 2 : 1)
    scatter_kernel(const __grid_constant__ ConvParams p, const Tiling tiling,
                   const int taps_per_pass, const __grid_constant__ ConvGradients g) {
  using T = typename V::T;
  using Real = typename V::Real;
  constexpr int kInFlight = V::kScoped ? 1 : V::kFixed ? 2 : 3;  // taps, as registers allow
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const ThreadCoords<V> thread(p, tiling, item);
  // The prologue: locate the tile's taps, and sort them by their cell in the image. The tile's
  // cotangent is prefetched first, so that it comes from DRAM during the sort.
  const Output<V, const T> d_out(p, g.d_out.item<const T>(item), thread.channel);
  const int row = thread.top + Sorted<V>::down(threadIdx.x, tiling.width_log2);
  const int col = thread.left + Sorted<V>::across(threadIdx.x, tiling.width_log2);
  if (!V::kIm2col && threadIdx.x < Sorted<V>::kPixels && thread.covers(p, row, col))
    prefetch(d_out.at(thread.pixel(p, row, col)));
  const Sorted<V> taps(p, tiling, thread, {p, item, thread.channel}, taps_per_pass,
                       &Tap<Real>::image);
  const Weights<V> weights(p, item, thread.channel);
  CellAccumulator<V, V::kDisplaced> cell(
      {g.d_x.contiguous_item<Real>(item), p.cols.size, p.channels, thread.channel},
      thread.has_channels);

  // The main loop, over this lane group's range of the sorted taps. It issues the loads of a few
  // taps, and then accumulates them. Past the end it repeats the last tap, with weight 0.
  const int lane_groups_log2 = ceil_log2(kThreads) - tiling.lanes_log2;
  const int end = (thread.lane_group + 1) * taps.total >> lane_groups_log2;
  for (int next = thread.lane_group * taps.total >> lane_groups_log2; next < end;
       next += kInFlight) {
    CellRecord<V> image[kInFlight];
    ChannelVector<V> values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const unsigned entry = taps.entry(k == 0 ? next : min(next + k, end - 1));
      const TapRecord<V> record = taps.records[entry];
      image[k] = record.image();
      if (k > 0 && next + k >= end) image[k].scale = 0;
      values[k] = load_vector<V::kWidth>(d_out.at(taps.pixel(entry), taps.tap(entry)));
      if constexpr (V::kFixed) values[k] = values[k] * weights.fixed(taps.tap(entry));
      if constexpr (V::kScoped) values[k] = values[k] * weights.scoped(record);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (!cell.is(image[k])) cell.move_to(image[k]);
      cell.add(image[k], values[k]);
    }
  }
  cell.close();
}

}  // namespace

void input_gradient(const Device& device, const ConvParams& p, const ConvGradients& g) {
  dispatch_variant<4>(p, {p.kernel, g.d_out, g.d_x}, [&](auto variant) {
    using V = decltype(variant);
    Sorted<V>::launch(device, scatter_kernel<V>, p, Tiling::of_channels<V>(p, 0, BlockChunks::kOne),
                      g);
  });
}

}  // namespace jaxops::deform

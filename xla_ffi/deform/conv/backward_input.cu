// d_x: parallel over items, tiles of output pixels, chunks of channels and rounds of taps.
#include "deform/conv/sorted_taps.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 512;

template <typename V>
using Sorted = SortedTile<V, kThreads, 8>;

template <typename V>
__global__ void __launch_bounds__(kThreads, sizeof(typename V::Real) == 4 ? 2 : 1)
    scatter_kernel(const __grid_constant__ Problem p, const Tiling tiling, const int taps_per_pass,
                   const __grid_constant__ Gradients g) {
  using T = typename V::T;
  using Real = typename V::Real;
  constexpr int kInFlight = V::kScoped ? 1 : V::kFixed ? 2 : 3;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Place<V> place(p, tiling, item);
  const Sorted<V> taps(p, tiling, place, {p, item, place.channel}, taps_per_pass,
                       &Tap<Real>::image);
  const Weights<V> weights(p, item, place.channel);
  const Output<V, const T> d_out(p, g.d_out.item<const T>(item), place.channel);
  OpenCell<V, V::kDisplaced> cell(
      {g.d_x.own_item<Real>(item), p.cols.size, p.channels, place.channel}, place.has_channels);

  const int teams_log2 = ceil_log2(kThreads) - tiling.lanes_log2;
  const int end = (place.team + 1) * taps.total >> teams_log2;
  for (int next = place.team * taps.total >> teams_log2; next < end; next += kInFlight) {
    CellRecord<V> image[kInFlight];
    Channels<V> values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const unsigned entry = taps.entry(k == 0 ? next : min(next + k, end - 1));
      const TapRecord<V> record = taps.records[entry];
      image[k] = record.image();
      if (k > 0 && next + k >= end) image[k].scale = 0;
      values[k] = load_pack<V::kWidth>(d_out.at(taps.pixel(entry), taps.tap(entry)));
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

void input_gradient(const Device& device, const Problem& p, const Gradients& g) {
  dispatch_variant<4>(p, {p.kernel, g.d_out, g.d_x}, [&](auto variant) {
    using V = decltype(variant);
    Sorted<V>::launch(device, scatter_kernel<V>, p, Tiling::of_channels<V>(p, 0, false), g);
  });
}

}  // namespace jaxops::deform

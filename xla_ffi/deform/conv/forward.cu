// The fused forward kernel: parallel over items, output pixels and chunks of channels.
#include "deform/conv/tap_record.cuh"
#include "deform/conv/tiling.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 256;
constexpr size_t kSharedBudget = 40 << 10;

// As many as leave a thread the registers for the corners and weights that it has in flight.
template <typename V>
constexpr int resident_blocks() {
  if (V::kScoped) return V::kDisplaced ? 2 : 3;
  return V::kWidth == 4 || (V::kWidth == 8 && !V::kFixed) ? 4 : 3;
}

template <typename V>
__global__ void __launch_bounds__(kThreads, resident_blocks<V>())
    forward_kernel(const __grid_constant__ Problem p, const Tiling tiling,
                   const __grid_constant__ Batched out) {
  using T = typename V::T;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Place<V> place(p, tiling, item);
  const TapLocator taps(p, item, place.channel);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, place.channel);
  const Weights<V> weights(p, item, place.channel);
  const Output<V, T> y(p, out.own_item<T>(item), place.channel);
  TapRecord<V>* const records = dynamic_shared<TapRecord<V>>() + place.team * kTeamRecords;

  walk_tile(p, tiling, place, [&](int row, int col) {
    // The pixel whose taps this thread locates.
    const int own_row = place.real_row(p, row + place.lane % kTeamPixels),
              own_col = place.real_col(p, col);
    const auto store = [&](int b, int tap, const Channels<V>& values) {
      if (place.has_channels && place.covers(p, row + b, col)) {
        store_pack(y.at(place.pixel(p, row + b, col), tap), values);
      }
    };
    if (V::kFixed) expect_pixels(p, x, own_row, col);
    Channels<V> sums[kTeamPixels] = {};
    for (int first = 0; first < p.taps; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, p.taps - first);
      __syncwarp();
      with_locator<V>(p, taps, [&](auto locate) {
#pragma unroll 1
        for (int k = place.lane; k < kTeamPixels * count; k += 1 << tiling.lanes_log2) {
          records[k] =
              TapRecord<V>::of(p, locate(own_row, own_col, first + unsigned(k) / kTeamPixels));
        }
      });
      __syncwarp();
#pragma unroll(V::kScoped || V::kFixed || V::kWidth == 1 ? 1 : 3)
      for (int k = 0; k < count; ++k) {
        TapRecord<V> record[kTeamPixels];
        Patch<V, V::kDisplaced> patch[kTeamPixels];
#pragma unroll
        for (int b = 0; b < kTeamPixels; ++b) {
          record[b] = records[k * kTeamPixels + b];
          patch[b].load(x, record[b].image());
        }
        Channels<V> weight;
        if constexpr (V::kFixed) weight = weights.fixed(first + k);
#pragma unroll
        for (int b = 0; b < kTeamPixels; ++b) {
          if constexpr (V::kScoped) weight = weights.scoped(record[b]);
          if constexpr (V::kColumns) {
            store(b, first + k, patch[b].blend(record[b].image()));
          } else if constexpr (V::kFixed || V::kScoped) {
            add_product(sums[b], patch[b].blend(record[b].image()), weight);
          } else {
            patch[b].add_blend(sums[b], record[b].image());
          }
        }
      }
    }
#pragma unroll
    for (int b = 0; b < kTeamPixels && !V::kColumns; ++b) store(b, 0, sums[b]);
  });
}

}  // namespace

void forward(const Device& device, const Problem& p, const Batched& out) {
  dispatch_variant<8>(p, {p.x, p.kernel, out}, [&](auto variant) {
    using V = decltype(variant);
    Tiling tiling = Tiling::of_channels<V>(p, ceil_log2(kTeamPixels), true);
    int threads = kThreads;
    const auto shared = [&] {
      return (threads >> tiling.lanes_log2) * kTeamRecords * sizeof(TapRecord<V>);
    };
    while (shared() > kSharedBudget) threads /= 2;
    tiling.set_walk(p, threads, (V::kScoped ? 4 : V::kFixed ? 2 : 1) * kTileHeight);
    launch(device, forward_kernel<V>, item_grid(tiling.blocks(), p.items), threads, shared(), p,
           tiling, out);
  });
}

}  // namespace jaxops::deform

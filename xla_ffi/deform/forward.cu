// The fused forward kernel: parallel over items, output pixels and chunks of channels.
#include "deform/record.cuh"
#include "deform/tiling.cuh"
#include "deform/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 256;
constexpr int kTileWidthLog2 = 3;
constexpr int kTileHeight = 64;
constexpr int kPixels = 2;  // that a team takes at once; they share a fixed kernel's weights
constexpr int kTeamRecords = kPixels * kTapsPerRound + 1;  // odd, to spread teams over the banks
constexpr size_t kSharedBudget = 40 << 10;

template <typename V>
__global__ void __launch_bounds__(kThreads, V::kWidth == 4 && !V::kScoped ? 4 : 3)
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
  TapRecord<V>* const records =
      dynamic_shared<TapRecord<V>>() + place.team * kTeamRecords;

  walk_tile<kPixels>(p, tiling, place, [&](int row, int col) {
    const auto store = [&](int b, int tap, const Channels<V>& values) {
      if (place.has_channels && place.covers(p, row + b, col)) {
        store_pack(y.at(place.pixel(p, row + b, col), tap), values);
      }
    };
    Channels<V> sums[kPixels] = {};
    for (int first = 0; first < p.taps; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, p.taps - first);
      const int own_row = row + place.lane % kPixels;
      __syncwarp();
#pragma unroll 1
      for (int k = place.lane; k < kPixels * count; k += 1 << tiling.lanes_log2) {
        Tap<typename V::Real> tap{};
        if (place.covers(p, own_row, col)) tap = locate<V>(taps, own_row, col, first + unsigned(k) / kPixels);
        records[k] = TapRecord<V>::of(p, tap, tap.forward_scale());
      }
      __syncwarp();
#pragma unroll 1
      for (int k = 0; k < count; ++k) {
        TapRecord<V> record[kPixels];
        Patch<V, V::kDisplaced> patch[kPixels];
#pragma unroll
        for (int b = 0; b < kPixels; ++b) {
          record[b] = records[k * kPixels + b];
          patch[b].load(x, record[b].image());
        }
        Channels<V> weight;
        if constexpr (V::kFixed) weight = weights.fixed(first + k);
#pragma unroll
        for (int b = 0; b < kPixels; ++b) {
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
    for (int b = 0; b < kPixels && !V::kColumns; ++b) store(b, 0, sums[b]);
  });
}

}  // namespace

void forward(const Device& device, const Problem& p, const Batched& out) {
  dispatch_variant<8>(p, {p.x, p.kernel, out}, [&](auto variant) {
    using V = decltype(variant);
    Tiling tiling = Tiling::of_channels<V>(p, ceil_log2(kPixels), true);
    int threads = knob("K_FT", kThreads);
    const auto shared = [&] { return (threads >> tiling.lanes_log2) * kTeamRecords * sizeof(TapRecord<V>); };
    while (shared() > kSharedBudget) threads /= 2;
    tiling.set_walk(p, threads, kPixels, knob("K_FW", kTileWidthLog2), knob("K_FH", kTileHeight));
    launch(device, forward_kernel<V>, item_grid(tiling.blocks(), p.items), threads, shared(), p,
           tiling, out);
  });
}

}  // namespace jaxops::deform

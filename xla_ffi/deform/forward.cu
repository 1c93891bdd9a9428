// The fused forward kernel: parallel over items, output pixels and chunks of channels.
#include "deform/record.cuh"
#include "deform/tiling.cuh"
#include "deform/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 256;
constexpr int kTileWidthLog2 = 3;
constexpr int kTileHeight = 64;
constexpr int kTapsInFlight = 3;
static_assert(kTapsPerRound % kTapsInFlight == 0);

template <typename V>
__global__ void __launch_bounds__(kThreads, 3)
    forward_kernel(const __grid_constant__ Problem p, const Tiling tiling,
                   const __grid_constant__ Batched out) {
  using T = typename V::T;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Place place(p, tiling, item, V::kWidth);
  const TapLocator taps(p, item, place.channel);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, place.channel);
  const Weights<V> weights(p, item, place.channel);
  T* const y = out.item<T>(item) + p.out_channel_offset(place.channel);
  TapRecord<V>* const records = dynamic_shared<TapRecord<V>>() + place.team * kTapsPerRound;

  walk_tile(p, tiling, place, [&](int row, int col, bool covered) {
    T* const target = y + place.pixel(p, row, col) * p.out_pixel_stride();
    const bool stores = covered && place.has_channels;
    Channels<V> sum{};
    for (int first = 0; first < p.taps; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, p.taps - first);
      __syncwarp();
#pragma unroll 1
      for (int k = place.lane; k < kTapsPerRound; k += 1 << tiling.lanes_log2) {
        Tap<typename V::Real> tap{};
        if (covered && k < count) tap = locate<V>(taps, row, col, first + k);
        records[k] = TapRecord<V>::of(p, tap, tap.forward_scale());
      }
      __syncwarp();
#pragma unroll 1
      for (int base = 0; base < count; base += kTapsInFlight) {
        TapRecord<V> record[kTapsInFlight];
        Patch<V, V::kDisplaced> patch[kTapsInFlight];
#pragma unroll
        for (int k = 0; k < kTapsInFlight; ++k) {
          record[k] = records[base + k];
          patch[k].load(x, record[k].image());
        }
#pragma unroll
        for (int k = 0; k < kTapsInFlight; ++k) {
          const int tap = first + base + k;
          if constexpr (V::kColumns) {
            if (stores && tap < p.taps) {
              store_pack(target + int64_t{tap} * p.column_width, patch[k].blend(record[k].image()));
            }
          } else if constexpr (V::kFixed || V::kScoped) {
            add_product(sum, patch[k].blend(record[k].image()), weights.of(record[k], tap));
          } else {
            patch[k].add_blend(sum, record[k].image());
          }
        }
      }
    }
    if (!V::kColumns && stores) store_pack(target, sum);
  });
}

}  // namespace

void forward(const Device& device, const Problem& p, const Batched& out) {
  dispatch_variant<8>(p, {p.x, p.kernel, out}, [&](auto variant) {
    using V = decltype(variant);
    // Teams of one would need too much shared memory for their records.
    Tiling tiling = Tiling::of_channels<V>(p, V::kWidth == 1 ? 2 : 1, true);
    tiling.set_walk(p, kThreads, knob("K_FW", kTileWidthLog2), knob("K_FH", kTileHeight));
    const size_t shared = (kThreads >> tiling.lanes_log2) * kTapsPerRound * sizeof(TapRecord<V>);
    launch(device, forward_kernel<V>, item_grid(tiling.blocks(), p.items), kThreads, shared, p,
           tiling, out);
  });
}

}  // namespace jaxops::deform

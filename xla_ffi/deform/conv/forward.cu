// The forward pass of the depthwise ops and of im2col on CUDA. It is parallel over items, tiles of
// output pixels, and chunks of channels (tiling.cuh).
#include "deform/conv/tap_record.cuh"
#include "deform/conv/tiling.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 256;
constexpr size_t kSharedBudget = 40 << 10;  // for the records; more would take too much from L1

// The launch bound: as many blocks as still leave a thread the registers for the corners and
// weights that it has in flight.
template <typename V>
constexpr int resident_blocks() {
  if (V::kScoped) return V::kDisplaced ? 2 : 3;
  return V::kWidth == 4 || (V::kWidth == 8 && !V::kFixed) ? 4 : 3;
}

// A lane group locates `count` taps, from `first` on, of its kGroupPixels pixels, and leaves their
// records in shared memory. Each lane works on the pixel (row, col).
template <typename V>
__device__ __forceinline__ void record_taps(const ConvParams& p, const Tiling& tiling,
                                            const ThreadCoords<V>& thread, const TapLocator& taps,
                                            int row, int col, int first, int count,
                                            TapRecord<V>* records) {
  __syncwarp();
  with_locator<V>(p, taps, [&](auto locate) {
#pragma unroll 1
    for (int k = thread.lane; k < kGroupPixels * count; k += 1 << tiling.lanes_log2) {
      records[k] = TapRecord<V>::of(p, locate(row, col, first + unsigned(k) / kGroupPixels));
    }
  });
  __syncwarp();
}

template <typename V>
__global__ void __launch_bounds__(kThreads, resident_blocks<V>())
    forward_kernel(const __grid_constant__ ConvParams p, const Tiling tiling,
                   const __grid_constant__ Batched out) {
  using T = typename V::T;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const ThreadCoords<V> thread(p, tiling, item);
  const TapLocator taps(p, item, thread.channel);
  const Plane<V, const T> x(p.x.item<const T>(item), p.cols.size, p.channels, thread.channel);
  const Weights<V> weights(p, item, thread.channel);
  const Output<V, T> y(p, out.contiguous_item<T>(item), thread.channel);
  TapRecord<V>* const records = dynamic_shared<TapRecord<V>>() + thread.lane_group * kGroupRecords;

  walk_tile(p, tiling, thread, [&](int row, int col) {
    // The pixel whose taps this thread locates.
    const int own_row = thread.clamped_row(p, row + thread.lane % kGroupPixels),
              own_col = thread.clamped_col(p, col);
    const auto store = [&](int b, int tap, const ChannelVector<V>& values) {
      if (thread.has_channels && thread.covers(p, row + b, col)) {
        store_vector(y.at(thread.pixel(p, row + b, col), tap), values);
      }
    };
    if (V::kFixed) prefetch_pixels(p, x, own_row, col);
    ChannelVector<V> sums[kGroupPixels] = {};
    for (int first = 0; first < p.taps; first += kTapsPerRound) {
      const int count = min(kTapsPerRound, p.taps - first);
      record_taps(p, tiling, thread, taps, own_row, own_col, first, count, records);

      // The main loop: sample each tap, and weigh it. Only the variants with registers to spare are
      // unrolled.
#pragma unroll(V::kScoped || V::kFixed || V::kWidth == 1 ? 1 : 3)
      for (int k = 0; k < count; ++k) {
        TapRecord<V> record[kGroupPixels];
        CornerValues<V, V::kDisplaced> patch[kGroupPixels];
#pragma unroll
        for (int b = 0; b < kGroupPixels; ++b) {
          record[b] = records[k * kGroupPixels + b];
          patch[b].load(x, record[b].image());
        }
        ChannelVector<V> weight;
        if constexpr (V::kFixed) weight = weights.fixed(first + k);
#pragma unroll
        for (int b = 0; b < kGroupPixels; ++b) {
          if constexpr (V::kScoped) weight = weights.scoped(record[b]);
          if constexpr (V::kIm2col) {
            store(b, first + k, patch[b].blend(record[b].image()));
          } else if constexpr (V::kFixed || V::kScoped) {
            multiply_add(sums[b], patch[b].blend(record[b].image()), weight);
          } else {
            patch[b].add_blend(sums[b], record[b].image());
          }
        }
      }
    }
#pragma unroll
    for (int b = 0; b < kGroupPixels && !V::kIm2col; ++b) store(b, 0, sums[b]);
  });
}

}  // namespace

void forward(const Device& device, const ConvParams& p, const Batched& out) {
  dispatch_variant<8>(p, {p.x, p.kernel, out}, [&](auto variant) {
    using V = decltype(variant);
    Tiling tiling =
        Tiling::of_channels<V>(p, ceil_log2(kGroupPixels), BlockChunks::kFillCacheLines);
    int threads = kThreads;
    const auto shared = [&] {
      return (threads >> tiling.lanes_log2) * kGroupRecords * sizeof(TapRecord<V>);
    };
    while (shared() > kSharedBudget) threads /= 2;
    // Taller tiles amortise the cache misses on the weights.
    tiling.set_walk(p, threads, (V::kScoped ? 4 : V::kFixed ? 2 : 1) * kTileHeight);
    launch(device, forward_kernel<V>, item_grid(tiling.blocks(), p.items), threads, shared(), p,
           tiling, out);
  });
}

}  // namespace jaxops::deform

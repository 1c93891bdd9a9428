// The fused dense gradients of x, the offsets and the mask.
//
// A block owns kTileRows pixels of an image and up to nine taps, which it sorts by cell once. For
// each chunk of 32 channels, the tensor cores multiply the cotangent by the kernel into shared
// memory; teams then walk the sorted taps, scatter these products, and take their dots with x.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for widths that are not powers of two

#include "deform/conv/dense/gemm.cuh"
#include "deform/conv/sorted_taps.cuh"
#include "deform/conv/tap_gradient.cuh"

namespace jaxops::deform {
namespace {

template <typename T>
using ChunkVariant = Variant<T, 4, true, Weighting::kColumns>;
template <typename T>
using Sorted = SortedTaps<ChunkVariant<T>, kTileThreads, ceil_log2(kTileRows)>;

constexpr int kChunk = 4 * kTileRowVectors;

struct Layout {
  int group_features, features;
  int block_channels;  // of a run
  Divisor passes, run_parts, runs;
};

template <int taps>
struct Shared {
  static constexpr int kStages = taps == kTapsPerRound ? 3 : 2;

  union {
    Stage<taps * kChunk> stages[kStages];
    Pack<float, 4> products[taps * kTileRows][kTileRowVectors];  // by entry
  };
  Corners<float> dots[taps * kTileRows];
  int pixels[kTileRows];  // -1 past the last
  // The sorted taps follow.

  // Swizzled, so that the tensor cores' sums go to different banks.
  __device__ Pack<float, 4>& product(unsigned entry, int vector) {
    return products[entry][vector ^ entry % 4 * 2];
  }
};

// Leaves the cotangents of the taps' samples in `shared.products`. `kernel` is at the first tap,
// the chunk's first channel and the group's first feature, and `dy` at that feature.
template <typename T, int taps>
__device__ __forceinline__ void multiply(const Problem& p, const Layout& layout, const T* dy,
                                         const T* kernel, int count, int channels,
                                         Shared<taps>& shared) {
  constexpr int kWidth = DenseVariant<T>::kWidth, kStep = kWidth * kTileRowVectors;
  constexpr int kStages = Shared<taps>::kStages, kColumns = taps * kChunk;
  const int lane = threadIdx.x % kTileRowVectors, team = threadIdx.x / kTileRowVectors;
  const int own = tile_vector(team, lane), spacing = kTileTeams * kTileRowVectors;
  const int64_t tap_pitch = int64_t{p.column_width.value()} * layout.features;
  kernel = opaque(kernel + team / kChunk * tap_pitch + int64_t{team % kChunk} * layout.features +
                  lane * kWidth);
  dy = opaque(dy + lane * kWidth);
  const int taps_left = team % kChunk < channels ? count - team / kChunk : 0;
  const SharedAddress stages = shared_address(shared.stages[0].a + own);

  const auto fill = [&](int stage, int first) {
    const bool exists = first + lane * kWidth < layout.group_features;
    const SharedAddress target = stages + stage * sizeof(Stage<kColumns>);
#pragma unroll
    for (int row = 0; row < kTileRows; row += kTileTeams) {
      const int pixel = shared.pixels[team + row];
      copy_vector(target + row * kTileRowBytes,
                  dy + first + uint64_t{unsigned(pixel)} * unsigned(layout.features),
                  exists && pixel >= 0);
    }
    const T* source = kernel + first;
#pragma unroll
    for (int row = 0; row < kColumns;
         row += kTileTeams, source += kTileTeams / kChunk * tap_pitch) {
      if (row + kTileTeams > kColumns && row + team >= kColumns) break;
      copy_vector(target + (kTileRows + row) * kTileRowBytes, source,
                  exists && row / kChunk < taps_left);
    }
    close_copies();
  };

  TileProduct<T, kColumns> product;
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fill(stage, stage * kStep);
#pragma unroll 1
  for (int first = 0, stage = 0, spare = kStages - 1; first < layout.group_features;
       first += kStep) {
    await_copies<kStages - 2>();
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int r = 0; r < kTileRows / kTileTeams; ++r) {
        uint4& vector = shared.stages[stage].a[own + r * spacing];
        const uint4 bits = vector;
        vector = tile_bits<T>(widen_bits<T, kWidth>(bits));
      }
    }
    publish_tiles();
    __syncthreads();
    product.start(shared.stages[stage].a, shared.stages[stage].b);
    if (first + (kStages - 1) * kStep < layout.group_features) {
      fill(spare, first + (kStages - 1) * kStep);
    } else {
      close_copies();
    }
    product.finish();
    spare = stage, stage = stage + 1 < kStages ? stage + 1 : 0;
  }
  await_copies<0>();
  __syncthreads();
  product.for_each_pair([&](int row, int column, const Pack<float, 2>& pair) {
    Pack<float, 4>& vector = shared.product(column / kChunk * kTileRows + row, column % kChunk / 4);
    *reinterpret_cast<Pack<float, 2>*>(vector.at + column % 4) = pair;
  });
  __syncthreads();
}

// Each team takes an equal stretch of the sorted taps, for four channels a thread.
template <typename T, int taps>
__device__ __forceinline__ void scatter(const Problem& p, const Gradients& g, const T* image,
                                        const Sorted<T>& sorted, int channel, bool has_channels,
                                        Shared<taps>& shared) {
  using V = ChunkVariant<T>;
  constexpr int kInFlight = sizeof(T) == 2 ? 3 : 2;
  const int lane = threadIdx.x % kTileRowVectors, team = threadIdx.x / kTileRowVectors;
  const Plane<V, const T> x(image, p.cols.size, p.channels, channel);
  OpenCell<V, true> cell({g.d_x.own_item<float>(grid_item()), p.cols.size, p.channels, channel},
                         has_channels && g.d_x);
  const int each = (sorted.total + kTileTeams - 1) / kTileTeams;
  const int end = min((team + 1) * each, sorted.total);
#pragma unroll 1
  for (int i = 0; i < each; i += kInFlight) {
    unsigned entries[kInFlight];
    CellRecord<V> records[kInFlight];
    Patch<V> patches[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      entries[k] = sorted.entry(min(team * each + i + k, end - 1));
      records[k] = sorted.records[entries[k]].image();
      patches[k].load(x, records[k]);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const bool exists = team * each + i + k < end;
      const Channels<V> values = shared.product(entries[k], lane);
      if (exists) {
        if (!cell.is(records[k])) cell.move_to(records[k]);
        cell.add(records[k], values);
      }
      const Corners<float> dots = patches[k].dots(values);
      const float sum =
          team_sums(has_channels ? dots : Corners<float>{}, lane, ceil_log2(kTileRowVectors));
      if (exists && lane < 4) shared.dots[entries[k]].at[lane] += sum;
    }
  }
  cell.close();
}

template <typename T, int taps>
__global__ void __launch_bounds__(kTileThreads, 1)
    dense_scatter_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                         const Layout layout, const PerTapResult d_offsets,
                         const PerTapResult d_mask) {
  using V = ChunkVariant<T>;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  auto& shared = *reinterpret_cast<Shared<taps>*>(aligned_for_tiles(dynamic_shared<char>()));
  int tile = blockIdx.x;
  const int first_tap = layout.passes.take(tile) * taps, count = min(taps, p.taps - first_tap);
  const int begin = layout.run_parts.take(tile) * layout.block_channels;
  const int run = layout.runs.take(tile) * p.run, end = min(begin + layout.block_channels, p.run);
  const unsigned index = tile * kTileRows + threadIdx.x % kTileRows;
  const bool covered = index < p.pixels;
  const Pixel own = pixel_in_strips(p, covered ? index : 0);
  if (threadIdx.x < kTileRows) shared.pixels[threadIdx.x] = covered ? own.index(p) : -1;
  for (int i = threadIdx.x; i < count * kTileRows; i += kTileThreads) shared.dots[i] = {};

  const TapLocator locator(p, item, run);
  const Sorted<T> sorted(p, &shared + 1, first_tap, count, covered, &Tap<float>::image,
                         [&](auto body) {
                           with_dense_locator<V>(p, locator, [&](auto locate) {
                             body([&](int tap) { return locate(own.row, own.col, tap); });
                           });
                         });

  int group = run;
  const int64_t first_row =
      int64_t{first_tap} * p.column_width.value() + p.column_width.take(group);
  const T* const kernel =
      p.kernel.item<const T>(item) + first_row * layout.features + group * layout.group_features;
  const T* const dy = g.d_out.item<const T>(item) + group * layout.group_features;
  const T* const image = p.x.item<const T>(item);
  for (int chunk = begin; chunk < end; chunk += kChunk) {
    multiply(p, layout, dy, kernel + int64_t{chunk} * layout.features, count, end - chunk, shared);
    const int channel = chunk + threadIdx.x % kTileRowVectors * V::kWidth;
    scatter(p, g, image, sorted, run + (channel < end ? channel : chunk), channel < end, shared);
    // A poisoned tap is not in the list. Its first dot notes whether it has a cotangent.
    for (int entry = threadIdx.x; covered && entry < sorted.entries; entry += kTileThreads) {
      if (!sorted.records[entry].image().poisoned()) continue;
#pragma unroll 1
      for (int vector = 0; vector * V::kWidth < min(kChunk, end - chunk); ++vector) {
        if (any_nonzero(shared.product(entry, vector))) shared.dots[entry].at[0] = 1;
      }
    }
    __syncthreads();
  }

  for (int entry = threadIdx.x; covered && entry < sorted.entries; entry += kTileThreads) {
    const CellRecord<V> record = sorted.records[entry].image();
    const Tap<float> tap{record.cell(), {}, record.scale, record.poisoned()};
    const Corners<float> dots = shared.dots[entry];
    const Interpolated<float> d = image_gradient(tap, dots, dots.at[0] != 0);
    const int64_t place = locator.offset_index(own.index(p), sorted.tap(entry));
    d_mask.put<V, 1>(item, place, {d.value});
    d_offsets.put<V, 2>(item, place, {d.row_slope, d.col_slope});
  }
}

// Takes as many taps at once as there are, and as shared memory holds.
template <typename T, int taps>
void launch_scatter(const Device& device, const Problem& p, const Gradients& g, Layout layout) {
  constexpr int kBytes = kTileAlignment + sizeof(Shared<taps>) + Sorted<T>::bytes(taps);
  if constexpr (taps > 1) {
    if (p.taps <= taps / 3 || kBytes + Sorted<T>::kStaticShared > max_shared_bytes_per_block()) {
      return launch_scatter<T, taps / 3>(device, p, g, layout);
    }
  }
  layout.passes = Divisor(ceil_div(p.taps, taps));
  layout.runs = Divisor(p.channels / p.run);
  const int64_t tasks =
      product({ceil_div(p.pixels, kTileRows), layout.runs.value(), layout.passes.value()});
  constexpr double kSortingCost = 0.4;  // in chunks
  layout.block_channels =
      kChunk * steps_per_block(product({tasks, p.items}), ceil_div(p.run, kChunk), kSortingCost);
  layout.run_parts = Divisor(ceil_div(p.run, layout.block_channels));
  const bool has_parts = layout.run_parts.value() * layout.runs.value() > p.offset_groups;
  launch(device, dense_scatter_kernel<T, taps>,
         item_grid(tasks * layout.run_parts.value(), p.items), kTileThreads, kBytes, p, g, layout,
         PerTapResult(device, p, g.d_offsets, has_parts),
         PerTapResult(device, p, g.d_mask, has_parts));
}

}  // namespace

void fused_dense_scatter(const Device& device, const Problem& p, int group_features,
                         const Gradients& g) {
  Layout layout{};
  layout.group_features = group_features;
  layout.features = group_features * p.column_width.divide(p.channels);
  require(can_pack(p, 4, {}), "an image must have under 2^34 elements");
  dispatch_dense(p, group_features, {p.x, p.kernel, g.d_out, g.d_x, g.d_offsets},
                 [&](auto element) {
                   launch_scatter<decltype(element), kTapsPerRound>(device, p, g, layout);
                 });
}

}  // namespace jaxops::deform

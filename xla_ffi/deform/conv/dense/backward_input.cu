// The gradients of x, the offsets and the mask of a dense deformable convolution. A GEMM gives the
// cotangent of the samples,
//   g[pixel, tap, c] = sum over f of dy[pixel, f] * kernel[tap, c, f],
// and the formulas of params.h take it from there. g never leaves shared memory.
//
// A block owns kGemmRows pixels of an image and up to nine taps, which it sorts by cell once. Then,
// for each chunk of 32 channels, it runs the GEMM over all features. Its lane groups walk the
// sorted taps, scatter g to d_x, and take its dot products with the corners of x.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for widths that are not powers of two

#include "deform/conv/dense/gemm.cuh"
#include "deform/conv/sorted_taps.cuh"
#include "deform/conv/tap_gradient.cuh"

namespace jaxops::deform {
namespace {

template <typename T>
using ChunkVariant = Variant<T, 4, true, Weighting::kIm2col>;
template <typename T>
using Sorted = SortedTaps<ChunkVariant<T>, kGemmThreads, ceil_log2(kGemmRows)>;

constexpr int kChunk = 4 * kTileRowVectors;  // channels: a lane group's, at four for each lane

struct Layout {
  int group_features, features;
  int block_channels;  // of a run
  FastDivmod passes, run_parts, runs;
};

template <int taps>
struct Shared {
  static constexpr int kStages = taps == kTapsPerRound ? 3 : 2;

  // An MMA gives a lane two columns out of every eight, so g is kept in *panels* of eight columns.
  // Their padding puts the four panels of a chunk into different banks.
  static constexpr int kPanel = 8, kPanelPitch = (kGemmRows + 1) * kPanel;

  // The GEMM's result takes the place of its pipeline.
  union {
    Stage<taps * kChunk> stages[kStages];
    float d_samples[taps * kChunk / kPanel * kPanelPitch];  // by panel, pixel and column
  };
  Corners<float> dots[taps * kGemmRows];  // by entry, summed over the chunks so far
  int pixels[kGemmRows];                  // -1 past the last
  // The sorted taps follow.

  __device__ const Vector<float, 4>& d_sample(unsigned entry, unsigned vector) const {
    const unsigned panel = entry / kGemmRows * (kChunk / kPanel) + vector / 2;
    return reinterpret_cast<const Vector<float, 4>*>(d_samples + panel * kPanelPitch +
                                                     entry % kGemmRows * kPanel)[vector % 2];
  }

  // Stores a lane's two adjacent accumulators. The address is linear in `column`, so that the
  // stores of an epilogue differ by constants.
  __device__ void store_pair(int row, int column, const Vector<float, 2>& pair) {
    const int within = column % kPanel;
    float* const place = d_samples + (column - within) * (kPanelPitch / kPanel) + row * kPanel;
    *reinterpret_cast<Vector<float, 2>*>(place + within) = pair;
  }
};

// The GEMM for one chunk, which leaves g in `shared.d_samples`. `kernel` points at the first tap,
// the chunk's first channel and the group's first feature, and `dy` at that feature.
template <typename T, int taps>
__device__ __forceinline__ void compute_d_samples(const ConvParams& p, const Layout& layout,
                                                  const T* dy, const T* kernel, int count,
                                                  int channels, Shared<taps>& shared) {
  constexpr int kWidth = DenseVariant<T>::kWidth, kStep = kWidth * kTileRowVectors;
  constexpr int kStages = Shared<taps>::kStages, kColumns = taps * kChunk;
  const int lane = threadIdx.x % kTileRowVectors, lane_group = threadIdx.x / kTileRowVectors;
  const int own = swizzled_index(lane_group, lane), spacing = kLaneGroups * kTileRowVectors;
  const int64_t tap_pitch = int64_t{p.column_width.value()} * layout.features;
  kernel = opaque(kernel + lane_group / kChunk * tap_pitch +
                  int64_t{lane_group % kChunk} * layout.features + lane * kWidth);
  dy = opaque(dy + lane * kWidth);
  const int taps_left = lane_group % kChunk < channels ? count - lane_group / kChunk : 0;
  const SharedAddress stages = shared_address(shared.stages[0].a + own);

  // Starts copying the step of K that begins at feature `first`.
  const auto fill = [&](int stage, int first) {
    const bool exists = first + lane * kWidth < layout.group_features;
    const SharedAddress target = stages + stage * sizeof(Stage<kColumns>);
#pragma unroll
    for (int row = 0; row < kGemmRows; row += kLaneGroups) {
      const int pixel = shared.pixels[lane_group + row];
      async_copy_vector(target + row * kTileRowBytes,
                        dy + first + uint64_t{unsigned(pixel)} * unsigned(layout.features),
                        exists && pixel >= 0);
    }
    const T* source = kernel + first;
#pragma unroll
    for (int row = 0; row < kColumns;
         row += kLaneGroups, source += kLaneGroups / kChunk * tap_pitch) {
      if (row + kLaneGroups > kColumns && row + lane_group >= kColumns) break;
      async_copy_vector(target + (kGemmRows + row) * kTileRowBytes, source,
                        exists && row / kChunk < taps_left);
    }
    commit_async_copies();
  };

  // The main loop keeps kStages - 1 steps in flight.
  BlockGemm<T, kColumns> gemm;
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fill(stage, stage * kStep);
#pragma unroll 1
  for (int first = 0, stage = 0, spare = kStages - 1; first < layout.group_features;
       first += kStep) {
    wait_async_copies<kStages - 2>();
    if constexpr (std::is_same_v<T, float>) {  // a thread rounds its own part of dy to TF32
#pragma unroll
      for (int r = 0; r < kGemmRows / kLaneGroups; ++r) {
        uint4& vector = shared.stages[stage].a[own + r * spacing];
        const uint4 bits = vector;
        vector = operand_bits<T>(widen_bits<T, kWidth>(bits));
      }
    }
    fence_tile_writes();
    __syncthreads();
    gemm.start(shared.stages[stage].a, shared.stages[stage].b);
    if (first + (kStages - 1) * kStep < layout.group_features) {
      fill(spare, first + (kStages - 1) * kStep);
    } else {
      commit_async_copies();
    }
    gemm.finish();
    spare = stage, stage = stage + 1 < kStages ? stage + 1 : 0;
  }
  // The epilogue.
  wait_async_copies<0>();
  __syncthreads();
  gemm.for_each_pair([&](int row, int column, const Vector<float, 2>& pair) {
    shared.store_pair(row, column, pair);
  });
  __syncthreads();
}

// Adds one chunk's g to d_x, and its dot products with x to `shared.dots`. Each lane group takes an
// equal range of the sorted taps, with four channels for each lane.
template <typename T, int taps>
__device__ __forceinline__ void scatter(const ConvParams& p, const ConvGradients& g, const T* image,
                                        const Sorted<T>& sorted, int channel, bool has_channels,
                                        Shared<taps>& shared) {
  using V = ChunkVariant<T>;
  constexpr int kInFlight = sizeof(T) == 2 ? 3 : 2;
  const int lane = threadIdx.x % kTileRowVectors, lane_group = threadIdx.x / kTileRowVectors;
  const Plane<V, const T> x(image, p.cols.size, p.channels, channel);
  CellAccumulator<V, true> cell(
      {g.d_x.contiguous_item<float>(grid_item()), p.cols.size, p.channels, channel},
      has_channels && g.d_x);
  const int each = (sorted.total + kLaneGroups - 1) / kLaneGroups;
  const int end = min((lane_group + 1) * each, sorted.total);
#pragma unroll 1
  for (int i = 0; i < each; i += kInFlight) {
    unsigned entries[kInFlight];
    CellRecord<V> records[kInFlight];
    CornerValues<V> patches[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      entries[k] = sorted.entry(min(lane_group * each + i + k, end - 1));
      records[k] = sorted.records[entries[k]].image();
      patches[k].load(x, records[k]);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const bool exists = lane_group * each + i + k < end;
      const ChannelVector<V> values = shared.d_sample(entries[k], lane);
      if (exists) {
        if (!cell.is(records[k])) cell.move_to(records[k]);
        cell.add(records[k], values);
      }
      const Corners<float> dots = patches[k].dots(values);
      const float sum = sum_four_over_group(has_channels ? dots : Corners<float>{}, lane,
                                            ceil_log2(kTileRowVectors));
      if (exists && lane < 4) shared.dots[entries[k]].at[lane] += sum;
    }
  }
  cell.close();
}

// An invalid tap is not in the sorted list, and has no dot products. Instead, its first one notes
// whether it has a non-zero cotangent among the chunk's `channels`.
template <typename T, int taps>
__device__ __forceinline__ void note_invalid_taps(const Sorted<T>& sorted, bool covered,
                                                  int channels, Shared<taps>& shared) {
  for (int entry = threadIdx.x; covered && entry < sorted.entries; entry += kGemmThreads) {
    if (!sorted.records[entry].image().is_invalid()) continue;
#pragma unroll 1
    for (int vector = 0; vector * ChunkVariant<T>::kWidth < min(kChunk, channels); ++vector) {
      if (any_nonzero(shared.d_sample(entry, vector))) shared.dots[entry].at[0] = 1;
    }
  }
}

template <typename T, int taps>
__global__ void __launch_bounds__(kGemmThreads, 1)
    dense_scatter_kernel(const __grid_constant__ ConvParams p,
                         const __grid_constant__ ConvGradients g, const Layout layout,
                         const PerTapResult d_offsets, const PerTapResult d_mask) {
  using V = ChunkVariant<T>;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  auto& shared = *reinterpret_cast<Shared<taps>*>(aligned_for_tiles(dynamic_shared<char>()));
  // The tile scheduler: find the block's taps, channels and pixels.
  int tile = blockIdx.x;
  const int first_tap = layout.passes.divmod(tile) * taps, count = min(taps, p.taps - first_tap);
  const int begin = layout.run_parts.divmod(tile) * layout.block_channels;
  const int run = layout.runs.divmod(tile) * p.run, end = min(begin + layout.block_channels, p.run);
  const unsigned index = tile * kGemmRows + threadIdx.x % kGemmRows;
  const bool covered = index < p.pixels;
  const Pixel own = pixel_in_strips(p, covered ? index : 0);
  if (threadIdx.x < kGemmRows) shared.pixels[threadIdx.x] = covered ? own.index(p) : -1;
  for (int i = threadIdx.x; i < count * kGemmRows; i += kGemmThreads) shared.dots[i] = {};

  // The prologue: locate the taps, and sort them by cell.
  const TapLocator locator(p, item, run);
  const Sorted<T> sorted(p, &shared + 1, first_tap, count, covered, &Tap<float>::image,
                         [&](auto body) {
                           with_dense_locator<V>(p, locator, [&](auto locate) {
                             body([&](int tap) { return locate(own.row, own.col, tap); });
                           });
                         });

  // The main loop, over chunks of channels.
  int group = run;
  const int64_t first_row =
      int64_t{first_tap} * p.column_width.value() + p.column_width.divmod(group);
  const T* const kernel =
      p.kernel.item<const T>(item) + first_row * layout.features + group * layout.group_features;
  const T* const dy = g.d_out.item<const T>(item) + group * layout.group_features;
  const T* const image = p.x.item<const T>(item);
  for (int chunk = begin; chunk < end; chunk += kChunk) {
    compute_d_samples(p, layout, dy, kernel + int64_t{chunk} * layout.features, count, end - chunk,
                      shared);
    const int channel = chunk + threadIdx.x % kTileRowVectors * V::kWidth;
    scatter(p, g, image, sorted, run + (channel < end ? channel : chunk), channel < end, shared);
    note_invalid_taps<T>(sorted, covered, end - chunk, shared);
    __syncthreads();
  }

  // The epilogue: a thread turns the dot products of its own pixel's taps into their gradients.

  for (int entry = threadIdx.x; covered && entry < sorted.entries; entry += kGemmThreads) {
    const CellRecord<V> record = sorted.records[entry].image();
    const Tap<float> tap{record.cell(), {}, record.scale, record.is_invalid()};
    const Corners<float> dots = shared.dots[entry];
    const Interpolated<float> d = image_gradient(tap, dots, dots.at[0] != 0);
    const int64_t place = locator.offset_index(own.index(p), sorted.tap(entry));
    d_mask.put<V, 1>(item, place, {d.value});
    d_offsets.put<V, 2>(item, place, {d.row_slope, d.col_slope});
  }
}

// Takes as many taps at once as there are, and as shared memory holds.
template <typename T, int taps>
void launch_scatter(const Device& device, const ConvParams& p, const ConvGradients& g,
                    Layout layout) {
  constexpr int kBytes = kTileAlignment + sizeof(Shared<taps>) + Sorted<T>::bytes(taps);
  if constexpr (taps > 1) {
    if (p.taps <= taps / 3 || kBytes + Sorted<T>::kStaticShared > max_shared_bytes_per_block()) {
      return launch_scatter<T, taps / 3>(device, p, g, layout);
    }
  }
  layout.passes = FastDivmod(ceil_div(p.taps, taps));
  layout.runs = FastDivmod(p.channels / p.run);
  const int64_t tasks =
      product({ceil_div(p.pixels, kGemmRows), layout.runs.value(), layout.passes.value()});
  constexpr double kSortingCost = 0.4;  // of the prologue, in chunks
  layout.block_channels =
      kChunk * steps_per_block(product({tasks, p.items}), ceil_div(p.run, kChunk), kSortingCost);
  layout.run_parts = FastDivmod(ceil_div(p.run, layout.block_channels));
  const bool has_parts = layout.run_parts.value() * layout.runs.value() > p.offset_groups;
  launch(device, dense_scatter_kernel<T, taps>,
         item_grid(tasks * layout.run_parts.value(), p.items), kGemmThreads, kBytes, p, g, layout,
         PerTapResult(device, p, g.d_offsets, has_parts),
         PerTapResult(device, p, g.d_mask, has_parts));
}

}  // namespace

void fused_dense_scatter(const Device& device, const ConvParams& p, int group_features,
                         const ConvGradients& g) {
  Layout layout{};
  layout.group_features = group_features;
  layout.features = group_features * p.column_width.divide(p.channels);
  require(can_vectorise(p, 4, {}), "an image must have under 2^34 elements");
  dispatch_dense(p, group_features, {p.x, p.kernel, g.d_out, g.d_x, g.d_offsets},
                 [&](auto element) {
                   launch_scatter<decltype(element), kTapsPerRound>(device, p, g, layout);
                 });
}

}  // namespace jaxops::deform

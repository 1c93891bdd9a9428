// The gradient of a dense deformable convolution's kernel, as an implicit GEMM whose K runs over
// the pixels:
//   d_kernel[tap, c, f] = sum over pixels of sample[pixel, tap, c] * dy[pixel, f].
//
// A *slice* is a tap and 128 bytes of channels. A block owns the slices that fill kGemmRows rows,
// up to 256 features, and a split-K range of the pixels, whose result it adds atomically. Both
// operands arrive with channels innermost, but the tiles must be K-major. So in each step a thread
// samples one vector at two adjacent pixels and stores it transposed, while the tensor cores
// multiply the step before.
#include "deform/conv/dense/gemm.cuh"

namespace jaxops::deform {
namespace {

constexpr int kMaxRoundSteps = 16;  // whose taps are located together, to amortise two barriers

struct Layout {
  int64_t kernels;
  int64_t steps, block_steps;  // along K: of all the items that share a kernel, and of one block
  int item_steps, round_steps;
  int group_features, features, slices;  // of a group, of all, and of a group
  FastDivmod slice_tiles, feature_tiles, groups, taps, run_chunks;
};

// A tile's row holds one channel of kSide pixels, and a slice has as many channels.
template <typename T>
constexpr int kSide = kTileRowBytes / sizeof(T);

template <typename T>
struct Slice {
  int tap, channel, channels;  // the first within the group, and how many there are

  __device__ Slice(const ConvParams& p, const Layout& layout, int index) {
    const bool exists = index < layout.slices;
    index = exists ? index : 0;
    tap = layout.taps.divmod(index);
    const int first = layout.run_chunks.divmod(index) * kSide<T>;
    channel = index * p.run + first, channels = exists ? p.run - first : 0;
  }
};

// The channel in a row of a tile. In this order, a lane group's stores go to different banks.
template <typename T>
__device__ __forceinline__ int channel_in_row(int row) {
  return row / kSide<T> * kSide<T> + row % kTileRowVectors * DenseVariant<T>::kWidth +
         row % kSide<T> / kTileRowVectors;
}

// Stores a vector of channels for each of two adjacent pixels, in the rows of a slice.
template <typename T>
__device__ __forceinline__ void store_transposed(uint4* tile, int slice, int pixel, uint4 first,
                                                 uint4 second) {
  const int place = pixel * sizeof(T), row = slice * kSide<T> + threadIdx.x % kTileRowVectors;
  char* const target = reinterpret_cast<char*>(tile + swizzled_index(row, place / 16)) + place % 16;
  const auto a = bit_cast<Vector<uint32_t, 4>>(first), b = bit_cast<Vector<uint32_t, 4>>(second);
#pragma unroll
  for (int i = 0; i < DenseVariant<T>::kWidth; ++i) {
    char* const own = target + i * kTileRowVectors * kTileRowBytes;
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<uint2*>(own) = {round_operand<T>(a.at[i]), round_operand<T>(b.at[i])};
    } else {
      *reinterpret_cast<uint32_t*>(own) =
          __byte_perm(a.at[i / 2], b.at[i / 2], i % 2 ? 0x7632 : 0x5410);
    }
  }
}

template <int columns>
using StagedAccumulators = float[kGemmRows][columns + 4];  // padded, to spread rows over the banks

// What a step of K needs to know of its pixels.
template <typename T>
struct Step {
  CellRecord<DenseVariant<T>> records[kGemmRows];  // by slice and pixel
  int pixels[kSide<T>];                            // -1 past the last
};

// Locates the taps of `count` steps, from `step` on, for each of the block's slices.
template <typename T>
__device__ __forceinline__ void record_taps(const ConvParams& p, const Layout& layout, int64_t item,
                                            int first_slice, int group_channel, int step, int count,
                                            Step<T>* steps) {
  using V = DenseVariant<T>;
  constexpr int kPixels = kSide<T>;
  const int place = threadIdx.x % kGemmRows;
  const Slice<T> located(p, layout, first_slice + place / kPixels);
  __syncthreads();
  with_dense_locator<V>(p, {p, item, group_channel + located.channel}, [&](auto locate) {
#pragma unroll 2
    for (int s = threadIdx.x / kGemmRows; s < count; s += kGemmThreads / kGemmRows) {
      const unsigned index = (step + s) * kPixels + place % kPixels;
      const bool covered = index < p.pixels;
      const Pixel own = pixel_in_strips(p, covered ? index : 0);
      const Tap<float> tap = for_backward(locate(own.row, own.col, located.tap));
      steps[s].records[place] =
          covered ? CellRecord<V>::of(tap.image, p.cols.size, tap.mask) : CellRecord<V>{};
      if (place < kPixels) steps[s].pixels[place] = covered ? own.index(p) : -1;
    }
  });
  __syncthreads();
}

// The first half of the epilogue: moves the accumulators to shared memory, with the features back
// in their natural order.
template <typename T, int columns>
__device__ __forceinline__ void stage_accumulators(const BlockGemm<T, columns>& gemm,
                                                   StagedAccumulators<columns>& sums) {
  __syncthreads();
  gemm.for_each_pair([&](int row, int column, const Vector<float, 2>& pair) {
    sums[row][channel_in_row<T>(column)] = pair.at[0];
    sums[row][channel_in_row<T>(column + 1)] = pair.at[1];
  });
  __syncthreads();
}

// The second half: adds them to d_kernel, which points at the block's first feature, in whole
// vectors.
template <typename T, int columns>
__device__ __forceinline__ void add_to_gradient(const ConvParams& p, const Layout& layout,
                                                const StagedAccumulators<columns>& sums,
                                                int first_slice, int features, float* d_kernel) {
  for (int i = threadIdx.x; i < kGemmRows * columns / 4; i += kGemmThreads) {
    const int row = i / (columns / 4), column = i % (columns / 4) * 4;
    const Slice<T> own(p, layout, first_slice + row / kSide<T>);
    const int channel = channel_in_row<T>(row) % kSide<T>;
    const int64_t place = int64_t{own.tap} * p.column_width.value() + own.channel + channel;
    atomic_add_vector(d_kernel + place * layout.features + column,
                      *reinterpret_cast<const Vector<float, 4>*>(&sums[row][column]),
                      channel < own.channels && column < features);
  }
}

template <typename T, int columns>
__global__ void __launch_bounds__(kGemmThreads, 1)
    dense_kernel_gradient_kernel(const __grid_constant__ ConvParams p,
                                 const __grid_constant__ ConvGradients g,
                                 const __grid_constant__ Layout layout) {
  using V = DenseVariant<T>;
  constexpr int kPixels = kSide<T>, kSlices = kGemmRows / kSide<T>;
  if (grid_item() >= layout.kernels) return;
  char* const memory = aligned_for_tiles(dynamic_shared<char>());
  Stage<columns>* const stages = reinterpret_cast<Stage<columns>*>(memory);
  Step<T>* const steps = reinterpret_cast<Step<T>*>(stages + 2);

  // The tile scheduler: find the block's slices, features and range of K.
  int part = blockIdx.x;
  const int first_slice = layout.slice_tiles.divmod(part) * kSlices;
  const int first_feature = layout.feature_tiles.divmod(part) * columns,
            group = layout.groups.divmod(part);
  const int features = min(columns, layout.group_features - first_feature);
  const int group_channel = group * p.column_width.value();
  const int group_feature = group * layout.group_features + first_feature;
  const int lane = threadIdx.x % kTileRowVectors, lane_group = threadIdx.x / kTileRowVectors;
  const int slice = 2 * lane_group / kPixels, pixel = 2 * lane_group % kPixels;
  const int feature = slice * kSide<T> + lane * V::kWidth;

  // The main loop, over rounds of steps. A round stays within one item.
  clear_tile(stages[1].a), clear_tile(stages[1].b);
  BlockGemm<T, columns> gemm;
  int stage = 0;
  const int64_t first_step = grid_item() * layout.steps + part * layout.block_steps;
  int64_t item = first_step / layout.item_steps;
  int step = first_step % layout.item_steps;
  for (int left = min(layout.block_steps, layout.steps - part * layout.block_steps); left > 0;) {
    const int count = min(left, min(layout.round_steps, layout.item_steps - step));
    record_taps(p, layout, item, first_slice, group_channel, step, count, steps);

    // A thread beyond its slice's channels stands in for the first; its rows are not used.
    const Slice<T> own(p, layout, first_slice + slice);
    const Plane<V, const T> x(
        p.x.item<const T>(item), p.cols.size, p.channels,
        group_channel + own.channel + (lane * V::kWidth < own.channels ? lane * V::kWidth : 0));
    const T* const dy = opaque(g.d_out.item<const T>(item) + group_feature + feature);
#pragma unroll 1
    for (int s = 0; s < count; ++s, stage ^= 1) {
      const CellRecord<V>* const records = steps[s].records + slice * kPixels + pixel;
      CornerValues<V> patches[2];
      uint4 cotangents[2];
      const auto load_cotangents = [&](int first) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const int index = steps[s].pixels[pixel + r];
          cotangents[r] = {};
          load_early_if(cotangents[r],
                        dy + uint64_t{unsigned(index)} * unsigned(layout.features) + first,
                        index >= 0 && first + feature < features);
        }
      };
      // Issue this step's loads. Then start the MMA on the step before, and fill the other stage
      // meanwhile.
      load_cotangents(0);
#pragma unroll
      for (int r = 0; r < 2; ++r) patches[r].template load<true>(x, records[r]);
      gemm.finish();
      __syncthreads();
      gemm.start(stages[stage ^ 1].a, stages[stage ^ 1].b);
      if (columns >= kGemmRows || feature < columns)
        store_transposed<T>(stages[stage].b, slice, pixel, cotangents[0], cotangents[1]);
      if constexpr (columns > kGemmRows) load_cotangents(kGemmRows);
      store_transposed<T>(stages[stage].a, slice, pixel,
                          narrow_bits<T>(patches[0].blend(records[0])),
                          narrow_bits<T>(patches[1].blend(records[1])));
      if constexpr (columns > kGemmRows)
        store_transposed<T>(stages[stage].b, kSlices + slice, pixel, cotangents[0], cotangents[1]);
      fence_tile_writes();
    }
    left -= count, step += count;
    if (step == layout.item_steps) step = 0, ++item;
  }
  add_last_step(gemm, stages[stage ^ 1].a, stages[stage ^ 1].b);

  StagedAccumulators<columns>& sums = *reinterpret_cast<StagedAccumulators<columns>*>(memory);
  stage_accumulators(gemm, sums);
  add_to_gradient<T, columns>(
      p, layout, sums, first_slice, features,
      g.d_kernel.item<float>(first_step / layout.item_steps) + group_feature);
}

// Takes the widest tile that the features fill more than half of, and that shared memory holds.
template <typename T, int columns>
void launch_gradient(const Device& device, const ConvParams& p, const ConvGradients& g,
                     Layout layout) {
  const int most_bytes = max_shared_bytes_per_block() - kTileAlignment;
  if constexpr (columns > kLaneGroups) {
    if (layout.group_features <= columns / 2 || sizeof(StagedAccumulators<columns>) > most_bytes) {
      return launch_gradient<T, columns / 2>(device, p, g, layout);
    }
  }
  constexpr int kStageBytes = 2 * sizeof(Stage<columns>);
  layout.round_steps = std::min<int>(kMaxRoundSteps, (most_bytes - kStageBytes) / sizeof(Step<T>));
  layout.run_chunks = FastDivmod(ceil_div(p.run, kSide<T>));
  const int64_t slices =
      product({p.column_width.value() / p.run, layout.run_chunks.value(), p.taps});
  require(slices < kMaxCoordinate, "the kernel has too many elements");
  layout.slices = slices;
  layout.slice_tiles = FastDivmod(ceil_div(slices, kGemmRows / kSide<T>));
  layout.feature_tiles = FastDivmod(ceil_div(layout.group_features, columns));
  layout.item_steps = ceil_div(p.pixels, kSide<T>);
  layout.steps = p.items / layout.kernels * layout.item_steps;
  const int64_t tiles =
      product({layout.slice_tiles.value(), layout.feature_tiles.value(), layout.groups.value()});
  constexpr int kAddingCost = 8;  // of the epilogue, in steps
  // Tensor cores truncate as they accumulate, so a long one would drift.
  constexpr int64_t kMaxBlockSteps = 1 << 11;
  layout.block_steps = std::min(
      steps_per_block(product({tiles, layout.kernels}), layout.steps, kAddingCost), kMaxBlockSteps);
  const size_t bytes = std::max(kStageBytes + layout.round_steps * sizeof(Step<T>),
                                sizeof(StagedAccumulators<columns>));
  launch(device, dense_kernel_gradient_kernel<T, columns>,
         item_grid(product({tiles, ceil_div(layout.steps, layout.block_steps)}), layout.kernels),
         kGemmThreads, kTileAlignment + bytes, p, g, layout);
}

}  // namespace

void fused_dense_kernel_gradient(const Device& device, const ConvParams& p, int group_features,
                                 const ConvGradients& g) {
  Layout layout{};
  layout.kernels = p.items / g.d_kernel.sharing(p.items);
  layout.groups = FastDivmod(p.column_width.divide(p.channels));
  layout.taps = FastDivmod(p.taps);
  layout.group_features = group_features;
  layout.features = group_features * layout.groups.value();
  dispatch_dense(p, group_features, {p.x, g.d_out, g.d_kernel}, [&](auto element) {
    launch_gradient<decltype(element), 256>(device, p, g, layout);
  });
}

}  // namespace jaxops::deform

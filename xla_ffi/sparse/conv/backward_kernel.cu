// The gradient of a sparse convolution's kernel on tensor cores. A task sums one tile of the
// gradient over the pairs of one split (params.h), and a second kernel adds up the splits. Where a
// large kernel has only one split for each tap, the tasks write the gradient themselves.
//
// The gathers are the bottleneck, so there are two kernels, which differ in how often they gather a
// row:
//   - A narrow tile belongs to a warp, which loads both operands straight into mma.sync fragments.
//     Eight lanes share a pair, and each takes an eighth of the channels.
//   - On Hopper, a wide 16-bit tile belongs to a block, which gathers into shared memory for wgmma.
#include "core/mma/warpgroup_gemm.cuh"
#include "sparse/conv/dispatch.cuh"

namespace jaxops::sparse {

constexpr int kGradientThreads = 128, kGradientWarps = kGradientThreads / kWarpSize;
constexpr int kChannelMultiple = 8;

struct GradientLayout {
  Batched x, dy;  // with groups of these widths:
  int ins, outs;
  FastDivmod in_tiles, out_tiles, groups, group_outs;
  int64_t tasks;        // each is one tile of one split
  float* partial_sums;  // by item, split, input channel, group and output channel; or null
};

// Past the end of a split's pairs, returns a pair of rows that do not exist.
__device__ __forceinline__ Pair load_pair(const int2* pairs, unsigned index,
                                          const SplitRange& split_range) {
  uint2 bits = {~0u, ~0u};
  load_if(bits, pairs + index, index < split_range.end);
  return {int(bits.x), int(bits.y)};
}

// A lane's part of one operand for a step: `width` adjacent channels of each of its pairs. For one
// channel, those pairs fill two words of an MMA fragment.
template <typename T, int width>
struct Slices {
  static constexpr int kPairs = 8 / sizeof(T), kWords = width * sizeof(T) / 4;
  static constexpr int kLoads = kWords > 4 ? 2 : 1;
  using Bits = std::conditional_t<kWords == 1, float, VectorBits<T, width / kLoads>>;

  Vector<Bits, kLoads> of_pair[kPairs];

  __device__ void load(int pair, const T* address, bool enabled) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      of_pair[pair].at[i] = {};
      load_if(of_pair[pair].at[i], reinterpret_cast<const Bits*>(address) + i, enabled);
    }
  }

  // One channel of the first or the second half of the pairs.
  __device__ uint32_t word(int channel, int half) const {
    const auto words = [&](int pair) { return bit_cast<Vector<uint32_t, kWords>>(of_pair[pair]); };
    if constexpr (sizeof(T) == 4) {
      return round_operand<T>(words(half).at[channel]);
    } else {
      return __byte_perm(words(2 * half).at[channel / 2], words(2 * half + 1).at[channel / 2],
                         channel % 2 ? 0x7632 : 0x5410);
    }
  }
};

// A warp computes a tile of 8 in_width by 8 out_width. Any order of the channels within a tile will
// do, so each lane takes adjacent ones, which it loads as one vector.
template <typename T, int in_width, int out_width>
__global__ void __launch_bounds__(kGradientThreads)
    kernel_gradient_kernel(const __grid_constant__ KernelGradientParams p,
                           const __grid_constant__ GradientLayout layout) {
#if __CUDA_ARCH__ >= 800
  constexpr int kPairs = Slices<T, in_width>::kPairs, kStep = 4 * kPairs;
  const int64_t item = grid_item();
  const int lane = threadIdx.x % kWarpSize;
  int split = blockIdx.x * kGradientWarps + threadIdx.x / kWarpSize;
  if (item >= p.items || split >= layout.tasks) return;
  // Find the task's tile and split.
  const int first_out = layout.out_tiles.divmod(split) * 8 * out_width;
  const int in = (layout.in_tiles.divmod(split) * 8 + lane / 4) * in_width;
  const int out = first_out + lane / 4 * out_width, group = layout.groups.divmod(split);
  const T* const x = opaque(layout.x.item<const T>(item) + group * layout.ins + in);
  const T* const dy = opaque(layout.dy.item<const T>(item) + group * layout.outs + out);
  const unsigned x_pitch = p.groups * layout.ins, dy_pitch = p.groups * layout.outs;
  const int2* const all_pairs = p.pairs.item<const int2>(item);
  const SplitRange split_range = p.split_range(item, split);
  const unsigned stride = split_range.parts * kStep;

  // The pairs are loaded two steps ahead, and their rows one.
  Pair pairs[kPairs];
  Slices<T, in_width> inputs;
  Slices<T, out_width> cotangents;
  const auto load_pairs = [&](unsigned first) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[i] = load_pair(all_pairs, first + 4 * i + lane % 4, split_range);
  };
  const auto load_rows = [&] {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const bool exists = p.orient(split_range, pairs[i]);
      inputs.load(i, x + uint64_t{unsigned(pairs[i].source)} * x_pitch, exists && in < layout.ins);
      cotangents.load(i, dy + uint64_t{unsigned(pairs[i].row)} * dy_pitch,
                      exists && out < layout.outs);
    }
  };

  // The main loop: turn the loaded rows into fragments, start the next loads, and multiply.
  float sums[in_width / 2][out_width][4] = {};
  unsigned first = split_range.begin + split_range.part * kStep;
  load_pairs(first);
  load_rows();
  load_pairs(first + stride);
#pragma unroll 1
  for (; first < split_range.end; first += stride) {
    uint32_t a[in_width / 2][4], b[out_width][2];
#pragma unroll
    for (int i = 0; i < 2 * in_width; ++i)
      a[i / 4][i % 4] = inputs.word(i / 4 * 2 + i % 2, i / 2 % 2);
#pragma unroll
    for (int i = 0; i < 2 * out_width; ++i) b[i / 2][i % 2] = cotangents.word(i / 2, i % 2);
    load_rows();
    load_pairs(first + 2 * stride);
#pragma unroll
    for (int i = 0; i < in_width / 2; ++i) {
#pragma unroll
      for (int j = 0; j < out_width; ++j) warp_mma<T>(sums[i][j], a[i], b[j][0], b[j][1]);
    }
  }

  // The epilogue. A lane has the input channels that it loaded, and the output channels that two
  // adjacent lanes loaded.
  const int column = first_out + lane % 4 * 2 * out_width;
  float* const partial = layout.partial_sums + group * layout.outs + column +
                         ((item * p.splits + split) * layout.ins + in) * dy_pitch;
#pragma unroll
  for (int i = 0; i < in_width; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * out_width; j += 4) {
      Vector<float, 4> run;
#pragma unroll
      for (int c = j; c < j + 4; ++c)
        run.at[c - j] = sums[i / 2][c % out_width][i % 2 * 2 + c / out_width];
      if (in < layout.ins && column + j < layout.outs)
        store_vector(partial + int64_t{i} * dy_pitch + j, run);
    }
  }
#endif
}

// The wide kernel's tile is 64 by 64, or else has 128 input channels. A warpgroup takes 64 of
// those, and shares dy with the other.
//
// With up to 128 outputs, several blocks share a multiprocessor and fill each other's pauses. With
// 256 there is room for only one, so it issues each step before the last has finished, which takes
// a stage more.
template <int outs>
struct WidePipeline {
  static constexpr int kWarpgroups = outs > kWarpgroupRows ? 2 : 1;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads,
                       kIns = kWarpgroups * kWarpgroupRows;
  static constexpr int kBlocks = 256 / outs, kPendingSteps = outs / 256,
                       kStages = 3 + kPendingSteps;
  static constexpr int kTiles = (kIns + outs) / kWarpgroupRows;
  static constexpr int kStageBytes = kTiles * kWarpgroupTileBytes;
};

// A step is 64 pairs. Their rows are copied as they are, so the tiles are MN-major, which wgmma
// supports only for 16-bit elements. Eight threads copy one row of a tile.
template <typename T, int outs>
__global__ void __launch_bounds__(threads_with_wgmma(WidePipeline<outs>::kThreads),
                                  WidePipeline<outs>::kBlocks)
    wide_gradient_kernel(const __grid_constant__ KernelGradientParams p,
                         const __grid_constant__ GradientLayout layout) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Pipeline = WidePipeline<outs>;
  constexpr int kRowsAtOnce = Pipeline::kThreads / kTileRowVectors,
                kPairs = kWarpgroupRows / kRowsAtOnce;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  // Find the task's tile and split.
  int split = blockIdx.x;
  const int first_out = layout.out_tiles.divmod(split) * outs;
  const int first_in = layout.in_tiles.divmod(split) * Pipeline::kIns,
            group = layout.groups.divmod(split);
  const int row = threadIdx.x / kTileRowVectors, vector = threadIdx.x % kTileRowVectors;
  const int in = first_in + vector * kChannelMultiple, out = first_out + vector * kChannelMultiple;
  const T* const x = opaque(layout.x.item<const T>(item) + group * layout.ins + in);
  const T* const dy = opaque(layout.dy.item<const T>(item) + group * layout.outs + out);
  const unsigned x_pitch = p.groups * layout.ins, dy_pitch = p.groups * layout.outs;
  const SplitRange split_range = p.split_range(item, split);
  const int2* const all_pairs = p.pairs.item<const int2>(item);
  const unsigned stride = split_range.parts * kWarpgroupRows,
                 begin = split_range.begin + split_range.part * kWarpgroupRows;
  const int steps = __shfl_sync(
      kFullWarpMask, begin < split_range.end ? (split_range.end - 1 - begin) / stride + 1 : 0, 0);
  const SharedAddress stages = shared_address(aligned_for_tiles(dynamic_shared<char>()));

  // `fill` starts gathering the rows of one step, and loads the pairs of the next.
  Pair pairs[kPairs];
  unsigned next = begin + row;
  const auto load_pairs = [&] {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[i] = load_pair(all_pairs, next + i * kRowsAtOnce, split_range);
    next += stride;
  };
  const auto fill = [&](int stage) {
    const SharedAddress first =
        stages + stage * Pipeline::kStageBytes + swizzled_index(row, vector) * sizeof(uint4);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const bool exists = p.orient(split_range, pairs[i]);
      const T* const input = x + uint64_t{unsigned(pairs[i].source)} * x_pitch;
      const T* const cotangent = dy + uint64_t{unsigned(pairs[i].row)} * dy_pitch;
#pragma unroll
      for (int tile = 0; tile < Pipeline::kTiles; ++tile) {
        const bool is_input = tile < Pipeline::kWarpgroups;
        const int channel = (is_input ? tile : tile - Pipeline::kWarpgroups) * kWarpgroupRows;
        async_copy_vector(first + tile * kWarpgroupTileBytes + i * kRowsAtOnce * kTileRowBytes,
                          (is_input ? input : cotangent) + channel,
                          exists && channel < (is_input ? layout.ins - in : layout.outs - out));
      }
    }
    commit_async_copies();
    load_pairs();
  };

  // The main loop keeps the gathers of two steps in flight.
  WarpgroupGemm<T, outs, true> gemm;
  const int warpgroup = warp_index() / kWarpgroupWarps;
  load_pairs();
#pragma unroll 1
  for (int stage = 0; stage < 2; ++stage) fill(stage);
#pragma unroll 1
  for (int step = 0, stage = 0, spare = 2; step < steps; ++step) {
    wait_async_copies<1>();
    fence_tile_writes();
    __syncthreads();
    const SharedAddress tiles = stages + stage * Pipeline::kStageBytes;
    gemm.start(tiles + warpgroup * kWarpgroupTileBytes,
               tiles + Pipeline::kWarpgroups * kWarpgroupTileBytes);
    fill(spare);
    gemm.template finish<Pipeline::kPendingSteps>();
    stage = stage + 1 < Pipeline::kStages ? stage + 1 : 0;
    spare = spare + 1 < Pipeline::kStages ? spare + 1 : 0;
  }
  gemm.finish();
  wait_async_copies<0>();

  // The epilogue. Without partial sums, a split is a tap.
  const int warpgroup_in = first_in + warpgroup * kWarpgroupRows;
  const auto store = [&](auto* all_splits) {
    auto* const own = all_splits + group * layout.outs + first_out +
                      ((item * p.splits + split) * layout.ins + warpgroup_in) * dy_pitch;
    gemm.for_each_pair([&](int r, int column, const Vector<float, 2>& sums) {
      if (r < layout.ins - warpgroup_in && column < layout.outs - first_out) {
        store_vector(own + int64_t{r} * dy_pitch + column, sums);
      }
    });
  };
  layout.partial_sums ? store(layout.partial_sums) : store(p.d_kernel.contiguous_item<T>(0));
#endif
}

constexpr int kAddingThreads = 256, kMostSlices = 128;
constexpr int kSplitsAtOnce = 8;  // whose loads a thread has in flight

// The split-K reduction. `slices` threads share four elements of the gradient, so that many splits
// do not make one long chain of loads.
__global__ void __launch_bounds__(kAddingThreads)
    add_splits_kernel(const __grid_constant__ KernelGradientParams p,
                      const __grid_constant__ GradientLayout layout, int slices) {
  __shared__ Vector<float, 4> of_slice[kAddingThreads];
  __shared__ int first_splits[2];  // of the block's tap, and of the next
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int tap = blockIdx.x % p.taps, runs = kAddingThreads / slices, slice = threadIdx.x / runs;
  if (threadIdx.x < 2) first_splits[threadIdx.x] = p.first_split(item, tap + threadIdx.x);
  __syncthreads();
  const int pitch = p.groups * layout.outs;
  const int64_t size = int64_t{layout.ins} * pitch;
  const int64_t first = (int64_t{blockIdx.x / p.taps} * runs + threadIdx.x % runs) * 4;

  // Each thread adds up every `slices`-th split of the tap.
  Vector<float, 4> sum = {};
  const float* const partial_sums = layout.partial_sums + item * p.splits * size + first;
  const int end = first < size ? first_splits[1] : 0;
#pragma unroll 1
  for (int split = first_splits[0] + slice; split < end; split += kSplitsAtOnce * slices) {
    Vector<float, 4> parts[kSplitsAtOnce];
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int own = split + i * slices;
      parts[i] = load_vector<4>(partial_sums + own * size, own < end);
    }
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) sum += parts[i];
  }

  // A tree reduction in shared memory leaves the total in slice 0, which stores it without padding.
  for (int half = slices / 2; half > 0; half /= 2) {
    if (half <= slice && slice < 2 * half) of_slice[threadIdx.x] = sum;
    __syncthreads();
    if (slice < half) sum += of_slice[threadIdx.x + half * runs];
  }
  if (slice > 0 || first >= size) return;
  const int in = first / pitch;
  int group = first - int64_t{in} * pitch;
  const int out = layout.group_outs.divmod(group);
  const int64_t place = ((int64_t{tap} * p.ins + in) * p.groups + group) * p.outs + out;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    if (in < p.ins && out + c < p.outs) p.d_kernel.output_floats(item).store(place + c, sum.at[c]);
  }
}

// Calls `body` with the channels that a lane takes of this many, as a constant.
template <typename Body>
void dispatch_slice(int channels, const Body& body) {
  if (channels <= 16) return body(std::integral_constant<int, 2>{});
  if (channels <= 32) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, 8>{});
}

// How a kernel divides its work.
struct Tiling {
  void (*kernel)(KernelGradientParams, GradientLayout);
  int ins, outs, threads, tasks_per_block, shared_bytes;

  bool is_wide() const { return shared_bytes > 0; }
};

template <typename T, int outs>
Tiling wide_tiling() {
  using Pipeline = WidePipeline<outs>;
  constexpr int kBytes = Pipeline::kStages * Pipeline::kStageBytes;
  return {wide_gradient_kernel<T, outs>, Pipeline::kIns, outs, Pipeline::kThreads, 1,
          kBytes + kTileAlignment};
}

template <typename T>
Tiling choose_tiling(const GradientLayout& layout) {
  if constexpr (sizeof(T) == 2) {
    constexpr int kLeastWideChannels = 56;  // or a tile would be too much padding
    const int narrower = std::min(layout.ins, layout.outs);
    if (narrower >= kLeastWideChannels && has_wgmma(wide_gradient_kernel<T, 128>)) {
      if (narrower <= kWarpgroupRows) return wide_tiling<T, 64>();
      return layout.outs % 256 == 0 ? wide_tiling<T, 256>() : wide_tiling<T, 128>();
    }
  }
  Tiling tiling;
  dispatch_slice(layout.ins, [&](auto in_width) {
    dispatch_slice(layout.outs, [&](auto out_width) {
      tiling = {kernel_gradient_kernel<T, decltype(in_width)::value, decltype(out_width)::value>,
                8 * in_width,
                8 * out_width,
                kGradientThreads,
                kGradientWarps,
                0};
    });
  });
  return tiling;
}

static void launch_gradient(const Device& device, Call& call, KernelGradientParams p,
                            GradientLayout layout, const Tiling& tiling) {
  layout.in_tiles = FastDivmod(ceil_div(layout.ins, tiling.ins));
  layout.out_tiles = FastDivmod(ceil_div(layout.outs, tiling.outs));
  const int64_t tiles = product({p.groups, layout.in_tiles.value(), layout.out_tiles.value()});
  // Whole waves of tasks: as few as leave enough splits to share out evenly among the taps.
  constexpr int kSplitsPerTap = 4;
  const int64_t wave =
      resident_blocks(tiling.kernel, tiling.threads, tiling.shared_bytes) * tiling.tasks_per_block;
  const int64_t least = product({kSplitsPerTap * p.taps, tiles, p.items});
  p.splits = std::min<int64_t>(p.splits, ceil_div(least, wave) * wave / tiles / p.items);
  // A few spare splits even out the taps too little to pay for a pass over all partial sums.
  const bool is_direct = tiling.is_wide() && p.splits < 2 * p.taps && layout.ins == p.ins &&
                         layout.outs == p.outs && p.d_kernel.aligned(sizeof(uint32_t));
  if (is_direct) p.splits = p.taps;
  layout.tasks = p.splits * tiles;
  require(layout.tasks <= INT32_MAX, "the kernel has too many elements");
  const int64_t size = product({layout.ins, p.groups, layout.outs});
  if (!is_direct)
    layout.partial_sums = call.scratch<float>("partial_sums", product({p.items, p.splits, size}));
  launch(device, tiling.kernel, item_grid(ceil_div(layout.tasks, tiling.tasks_per_block), p.items),
         tiling.threads, tiling.shared_bytes, p, layout);
  if (is_direct) return;

  // A thread adds about kSplitsAtOnce of an average tap's splits. The central tap may have far
  // more, so a gradient that is too small to fill the device gets more slices.
  int slices = 1 << std::clamp(ceil_log2(p.splits / p.taps) - ceil_log2(kSplitsAtOnce), 0, 5);
  const auto blocks = [&] { return p.taps * ceil_div(size / 4 * slices, kAddingThreads); };
  while (slices < std::min(int{kMostSlices}, p.splits) &&
         blocks() * p.items < 2 * device_attribute(cudaDevAttrMultiProcessorCount))
    slices *= 2;
  launch(device, add_splits_kernel, item_grid(blocks(), p.items), kAddingThreads, 0, p, layout,
         slices);
}

void kernel_gradient(const Device& device, Call& call, KernelGradientParams p) {
  if (!suits_tensor_cores(p, {p.x, p.dy})) return kernel_gradient_directly(device, call, p);
  dispatch_tensor_core_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    GradientLayout layout{};
    layout.ins = round_up(p.ins, kChannelMultiple);
    layout.outs = round_up(p.outs, kChannelMultiple);
    layout.groups = FastDivmod(p.groups), layout.group_outs = FastDivmod(layout.outs);
    layout.x =
        padded_groups<T>(device, call, p.x, int64_t{p.sources} * p.groups, p.ins, layout.ins);
    layout.dy =
        padded_groups<T>(device, call, p.dy, int64_t{p.rows} * p.groups, p.outs, layout.outs);
    launch_gradient(device, call, p, layout, choose_tiling<T>(layout));
  });
}

}  // namespace jaxops::sparse

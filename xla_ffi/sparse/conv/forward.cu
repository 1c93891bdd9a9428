// Sparse convolution as an implicit GEMM on tensor cores. M runs over the output rows, N over the
// output channels, and K over the taps and their input channels.
//
// K is one line of 16-byte vectors, tap after tap, and a *step* is eight of them. So narrow taps
// share a step, and no width wastes any. Each warp gathers its own rows of A with cp.async,
// kStepsAhead steps ahead. The weights, which all warps share, stream through a TilePipeline.
//
// The kernel is persistent. A block takes one tile after another, of up to 256 rows and 128
// columns, from an atomic counter, since tiles differ greatly in their work. It skips the steps in
// which none of its rows has a tap, and each warpgroup skips further steps on its own.
#include "core/mma/gather_gemm.cuh"
#include "core/mma/tile_pipeline.cuh"
#include "sparse/conv/dispatch.cuh"
#include "sparse/conv/map_tile.cuh"
#include "sparse/conv/norm_epilogue.cuh"

namespace jaxops::sparse {

constexpr int kMaxColumns = 128, kMaxWarpgroups = 4;  // as many accumulators as registers allow
constexpr int kStepsAhead = 3;                        // enough to hide a gather's latency in L2
constexpr int kMaxRoundSteps = 64;                    // a round has a bit for each of its steps

// Narrow tiles are soon done, so two blocks share a multiprocessor and fill each other's pauses.
constexpr int max_warpgroups(int columns) { return columns <= kColumnBlock ? 3 : kMaxWarpgroups; }
constexpr int min_blocks(int columns) { return columns <= kColumnBlock ? 2 : 1; }

struct Layout {
  Batched x;  // in whole vectors
  unsigned row_bytes;
  FastDivmod tap_vectors;  // of one group
  FastDivmod column_tiles, groups;
  unsigned tiles;
  int steps, round_steps;  // along K, and in a round
  int stages, map_tile_bytes;
  unsigned* drawn;    // for each item, the tile scheduler's counter
  uint4* weights;     // by kernel, group, tile of columns and step
  NormOperands norm;  // absent without a mean
  int norm_offset;    // in shared memory
};

// The arrays of a block's item, which it finds once.
template <typename T>
struct ItemArrays {
  const uint4 *x, *weights;
  const int *table, *order;
  const T *bias, *residual;
  T* y;
  int live_rows;
};

// K is taken in *rounds*, each with no more taps than a MapTile holds. A 3x3x3 window is one round,
// unless it has very many channels.
struct Round {
  int first_step, first_tap, taps;

  __device__ Round(const ConvParams& p, const Layout& layout, int first_step)
      : first_step(first_step),
        first_tap(layout.tap_vectors.divide(first_step * kTileRowVectors)),
        taps(min(kMaxMapTaps, p.taps - first_tap)) {}

  // Turns a bit for each of some taps into a bit for each step that touches any of them. A whole
  // warp calls this.
  __device__ uint64_t steps_of(const Layout& layout, unsigned some_taps) const {
    const auto meets = [&](int step) {
      const int vector = (first_step + step) * kTileRowVectors;
      const int first = layout.tap_vectors.divide(vector);
      const int last = layout.tap_vectors.divide(vector + kTileRowVectors - 1);
      const unsigned met =
          __funnelshift_rc(some_taps, 0, first - first_tap) & ((2 << (last - first)) - 1);
      return __ballot_sync(kFullWarpMask, step < layout.round_steps && met);
    };
    const int lane = threadIdx.x % kWarpSize;
    return uint64_t{meets(kWarpSize + lane)} << kWarpSize | meets(lane);
  }
};

// A predicated atomic increment. It is in PTX because, after an atomic under a branch, nvcc no
// longer knows that the warp has converged.
__device__ __forceinline__ unsigned count_up_if(unsigned* counter, unsigned needed) {
  unsigned before = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p atom.global.inc.u32 %0, [%1], 0x7fffffff;}"
               : "+r"(before)
               : "l"(counter), "r"(needed));
  return before;
}

__device__ __forceinline__ NormEpilogue norm_epilogue(const ConvParams& p, const Layout& layout) {
  return {layout.norm, dynamic_shared<char>() + layout.norm_offset, p.out_channels()};
}

// The epilogue: adds the bias, applies any norm, zeroes the padding rows, and stores the tile.
// Lanes below 16 each name one of the warp's rows.
template <typename T, int columns>
__device__ __forceinline__ void store_tile(const ConvParams& p, const Layout& layout,
                                           const ItemArrays<T>& arrays, int tile, int row,
                                           GatherGemm<T, columns>& gemm) {
  const int lane = threadIdx.x % kWarpSize;
  const int first_out = layout.column_tiles.divmod(tile) * columns;
  const int first_channel = layout.groups.divmod(tile) * p.outs + first_out;
  T* y[2];
  const T* residuals[2];
  bool is_live[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int own = __shfl_sync(kFullWarpMask, row, lane / 4 + 8 * r);
    const int64_t place = int64_t{own} * p.out_channels() + first_channel;
    y[r] = in_range(own, p.rows) ? arrays.y + place : nullptr;
    is_live[r] = in_range(own, arrays.live_rows);
    residuals[r] = is_live[r] && arrays.residual ? arrays.residual + place : nullptr;
  }
  const int width = p.outs - first_out;
  if (arrays.bias) {
    const T* const bias = arrays.bias + first_channel;
    gemm.for_each_accumulator(
        [&](int r, int column, float& sum) { sum += widen(bias[min(column, width - 1)]); });
  }
  if (layout.norm.mean) norm_epilogue(p, layout).apply(gemm, first_channel, width, residuals);
  if (!__all_sync(kFullWarpMask, is_live[0] && is_live[1])) {
    gemm.for_each_accumulator([&](int r, int, float& sum) { sum = is_live[r] ? sum : 0; });
  }
  gemm.store(y, width, p.outs * sizeof(T) % sizeof(uint4) == 0);
}

// Resolves the addresses of an item's arrays.
template <typename T, int columns>
__device__ __forceinline__ ItemArrays<T> find_arrays(const ConvParams& p, const Layout& layout,
                                                     int64_t item) {
  const int64_t matrices = item / p.items_per_kernel * p.groups * layout.column_tiles.value();
  return {layout.x.item<const uint4>(item),
          layout.weights + matrices * layout.steps * (columns * kTileRowVectors),
          p.table.item<const int>(item),
          p.order.item<const int>(item),
          p.bias.item<const T>(item),
          layout.norm.residual.item<const T>(item),
          p.y.contiguous_item<T>(item),
          p.live_rows(item)};
}

// The main loop of one round of one tile, as one warp runs it. It takes only the steps that the
// block has a use for, from the last to the first.
template <typename T, int columns>
struct MainLoop {
  using Pipeline = TilePipeline<columns * kTileRowBytes>;

  const Layout& layout;
  const Round& round;
  const MapTile& map;
  Pipeline& weight_pipeline;
  const SharedAddress a_tiles;     // the warp's kStepsAhead tiles of A
  const uint4 *x, *weights;        // of the tile's group and columns
  uint64_t steps;                  // a bit for each step that is still to be gathered
  const uint64_t warpgroup_steps;  // a bit for each step in which this warpgroup has a tap
  // Two bits for each step in flight, the oldest lowest: it exists, and this warpgroup has it.
  unsigned in_flight = 0;
  SharedAddress a_tile = a_tiles;  // that of the oldest step in flight

  // Starts the gathers and the copies of weights for the first kStepsAhead steps.
  __device__ __forceinline__ void fill_pipeline() {
#pragma unroll 1
    for (int i = 0; i < kStepsAhead; ++i) {
      in_flight >>= 2;
      if (steps) weight_pipeline.fill(gather_next(a_tiles + i * kWarpTileBytes), i);
      commit_async_copies();
    }
  }

  // Multiplies the oldest step in flight. With kRefills, it starts a new step in its place.
  template <bool kRefills>
  __device__ __forceinline__ void step(GatherGemm<T, columns>& gemm) {
    const bool has_taps = in_flight & 2;
    in_flight >>= 2;
    wait_async_copies<kStepsAhead - 1>();
    __syncwarp();
    if (has_taps) gemm.load_a(a_tile);
    __syncwarp();
    const uint4* const later_weights = kRefills ? gather_next(a_tile) : nullptr;
    commit_async_copies();
    a_tile += kWarpTileBytes;
    if (a_tile == a_tiles + kStepsAhead * kWarpTileBytes) a_tile = a_tiles;
    const SharedAddress stage = weight_pipeline.acquire();
    if (has_taps) gemm.mma(stage);
    weight_pipeline.release();
    if (kRefills) weight_pipeline.fill(later_weights, kStepsAhead - 1);
  }

  // Takes the next step, starts gathering its rows of A into `target`, and returns its weights.
  __device__ __forceinline__ const uint4* gather_next(SharedAddress target) {
    const int bit = 63 - __clzll(steps), step = round.first_step + bit;
    const bool has_taps = warpgroup_steps >> bit & 1;
    steps ^= uint64_t{1} << bit;
    in_flight |= (has_taps ? 3 : 1) << 2 * (kStepsAhead - 1);
    if (has_taps) {
      int tap = step * kTileRowVectors + int(threadIdx.x % kWarpSize) % 8;
      const unsigned vector = layout.tap_vectors.divmod(tap);
      map.gather(target, min(tap - round.first_tap, round.taps), x + vector, layout.row_bytes);
    }
    return weights + int64_t{step} * (columns * kTileRowVectors);
  }
};

// The tile scheduler. A block's first tile is blockIdx.x. For each further one, thread 0 increments
// the item's counter, one tile ahead so that the atomic's latency is hidden.
struct TileScheduler {
  unsigned* counter;
  unsigned previous_tile, tile;
  unsigned drawn;  // in thread 0: the next tile, less gridDim.x

  __device__ __forceinline__ explicit TileScheduler(unsigned* counter)
      : counter(counter), previous_tile(0), tile(blockIdx.x), drawn(draw()) {}

  __device__ __forceinline__ void advance(unsigned next_tile) {
    drawn = draw();
    previous_tile = tile, tile = next_tile;
  }

 private:
  __device__ __forceinline__ unsigned draw() const {
    return count_up_if(counter, threadIdx.x == 0);
  }
};

// Each iteration of the outer loop is one round of one tile. The phases of adjacent tiles overlap:
// a tile's epilogue runs while the next one's first gathers are in flight, and the next rows of the
// map are loaded during a tile's last steps.
template <typename T, int columns>
__global__ void __launch_bounds__(max_warpgroups(columns) * kWarpgroupThreads, min_blocks(columns))
    convolution_kernel(const __grid_constant__ ConvParams p,
                       const __grid_constant__ Layout layout) {
#if __CUDA_ARCH__ >= 800
  constexpr int kTileVectors = columns * kTileRowVectors, kTileBytes = columns * kTileRowBytes;
  __shared__ PipelineBarriers barriers;
  // What the warps tell each other at the start of a round. With two copies, one barrier is enough.
  __shared__ unsigned warp_taps[2][kMaxWarpgroups * kWarpgroupWarps], drawn[2];
  __shared__ ItemArrays<T> arrays;
  const int64_t item = grid_item();
  if (item >= p.items) return;

  // The prologue. Shared memory holds the stages of weights, each warp's tiles of A, each warp's
  // MapTile, and the norm's parameters.
  if (threadIdx.x == 0) arrays = find_arrays<T, columns>(p, layout, item);
  if (layout.norm.mean) norm_epilogue(p, layout).stage(item);
  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  const int warp = warp_index();
  char* const memory = aligned_for_tiles(dynamic_shared<char>());
  TilePipeline<kTileBytes> weight_pipeline(shared_address(memory), layout.stages, barriers);
  __syncthreads();
  char* const a_memory = memory + layout.stages * kTileBytes;
  const SharedAddress a_tiles = shared_address(a_memory + warp * kStepsAhead * kWarpTileBytes);
  const MapTile map(a_memory + warps * kStepsAhead * kWarpTileBytes + warp * layout.map_tile_bytes,
                    p.sources);

  // The output row that this lane names in a tile, or one that is out of range.
  const auto row_of = [&](unsigned tile) {
    if (tile >= layout.tiles) return -1;
    const unsigned row_tile = layout.groups.divide(layout.column_tiles.divide(tile));
    const int row = (row_tile * warps + warp) * kWarpRows + lane % kWarpRows;
    return arrays.order && in_range(row, p.rows) ? __ldg(arrays.order + row) : row;
  };
  const auto start_map_load = [&](int row, const Round& round) {
    map.start_load(arrays.table + round.first_tap, p.taps, round.taps,
                   in_range(row, arrays.live_rows) ? row : -1);
  };

  GatherGemm<T, columns> gemm;
  TileScheduler scheduler(layout.drawn + item);
  int previous_row = -1, row = row_of(scheduler.tile);
  Round round(p, layout, 0);
  start_map_load(row, round);
  for (int parity = 0;; parity ^= 1) {
    // Agree on the steps that the block and this warpgroup need, and on the next tile.
    const unsigned own_taps = map.finish_load(round.taps);
    if (lane == 0) warp_taps[parity][warp] = own_taps;
    if (threadIdx.x == 0) drawn[parity] = scheduler.drawn;
    __syncthreads();
    const unsigned next_tile = gridDim.x + __shfl_sync(kFullWarpMask, drawn[parity], 0);
    const unsigned taps = lane < warps ? warp_taps[parity][lane] : 0;
    const unsigned warpgroup_taps = lane / kWarpgroupWarps == warp / kWarpgroupWarps ? taps : 0;
    const uint64_t warpgroup_steps =
        round.steps_of(layout, __reduce_or_sync(kFullWarpMask, warpgroup_taps));
    const uint64_t steps = round.steps_of(layout, __reduce_or_sync(kFullWarpMask, taps));

    // Start this tile's loads.
    int rest = scheduler.tile;
    const int column_tile = layout.column_tiles.divmod(rest), group = layout.groups.divmod(rest);
    const uint4* const x = opaque(arrays.x + group * layout.tap_vectors.value());
    const int64_t matrix = group * layout.column_tiles.value() + column_tile;
    const uint4* const weights = opaque(arrays.weights + matrix * layout.steps * kTileVectors);
    MainLoop<T, columns> main_loop{layout, round,   map,   weight_pipeline, a_tiles,
                                   x,      weights, steps, warpgroup_steps};
    main_loop.fill_pipeline();

    // The epilogue of the tile before.
    if (round.first_step == 0 && scheduler.tile != blockIdx.x) {
      store_tile(p, layout, arrays, scheduler.previous_tile, previous_row, gemm);
      gemm.clear();
    }
    if (scheduler.tile >= layout.tiles) return;
    const int next_row = row_of(next_tile);

    // The main loop, until every step has been gathered.
#pragma unroll 1
    while (main_loop.steps) main_loop.template step<true>(gemm);

    // The MapTile is free now, so load the next round's while the last steps drain.
    int next_step = round.first_step + layout.round_steps;
    if (next_step >= layout.steps) {
      next_step = 0;
      scheduler.advance(next_tile);
      previous_row = row, row = next_row;
    }
    round = Round(p, layout, next_step);
    start_map_load(row, round);
#pragma unroll 1
    while (main_loop.in_flight) main_loop.template step<false>(gemm);
  }
#endif
}

// Runs before the convolution. It lays the kernel out as the swizzled tiles that the pipeline
// copies, with a block for each tile, and zeroes the tile schedulers' counters. Adjacent threads
// read adjacent weights.
template <typename T, int columns>
__global__ void __launch_bounds__(columns* kTileRowVectors)
    arrange_kernel(const __grid_constant__ ConvParams p, const __grid_constant__ Layout layout,
                   int64_t kernels) {
  constexpr int kWidth = sizeof(uint4) / sizeof(T);
  if (grid_item() >= kernels) return;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < p.items_per_kernel;
       i += int64_t{gridDim.x} * blockDim.x) {
    layout.drawn[grid_item() * p.items_per_kernel + i] = 0;
  }
  const int row = p.transposed ? threadIdx.x / kTileRowVectors : threadIdx.x % columns;
  const int vector = p.transposed ? threadIdx.x % kTileRowVectors : threadIdx.x / columns;
  int group = blockIdx.x / layout.steps;
  const int out = layout.column_tiles.divmod(group) * columns + weight_column(row);
  int tap = blockIdx.x % layout.steps * kTileRowVectors + vector;
  const int in = layout.tap_vectors.divmod(tap) * kWidth;
  Vector<float, kWidth> values = {};
  if (tap < p.taps && out < p.outs) {
    const T* const first = p.kernel.item<const T>(grid_item() * p.items_per_kernel) +
                           p.weight_index(tap, group, in, out);
    const int pitch = p.transposed ? 1 : p.out_channels();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values.at[i] = widen(first[min(i, p.ins - 1 - in) * pitch]);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values.at[i] = in + i < p.ins ? values.at[i] : 0;
  }
  layout
      .weights[(grid_item() * gridDim.x + blockIdx.x) * blockDim.x + swizzled_index(row, vector)] =
      operand_bits<T>(values);
}

// Takes the narrowest tile that holds `needed` columns.
template <typename T, int columns = kMaxColumns>
void launch_tiles(const Device& device, Call& call, const ConvParams& p, Layout layout,
                  int needed) {
  if constexpr (columns > kColumnBlock) {
    if (needed <= columns - kColumnBlock) {
      return launch_tiles<T, columns - kColumnBlock>(device, call, p, layout, needed);
    }
  }
  const auto kernel = convolution_kernel<T, columns>;
  layout.column_tiles = FastDivmod(ceil_div(p.outs, columns));
  const int64_t matrices = int64_t{p.groups} * layout.column_tiles.value();
  layout.drawn = call.scratch<unsigned>("tile_counters", p.items);
  layout.weights = call.scratch<uint4>(
      "weights", product({p.kernels(), matrices, layout.steps, columns, kTileRowVectors}));
  launch(device, arrange_kernel<T, columns>, item_grid(matrices * layout.steps, p.kernels()),
         columns * kTileRowVectors, 0, p, layout, p.kernels());

  const auto tiles = [&](int warpgroups) {
    return ceil_div(p.rows, warpgroups * kWarpgroupRows) * matrices;
  };
  const int norm_bytes = layout.norm.mean ? NormEpilogue::bytes(p.out_channels()) : 0;
  const auto shared_bytes = [&](int warpgroups, int stages) {
    return kTileAlignment + stages * columns * kTileRowBytes + norm_bytes +
           warpgroups * kWarpgroupWarps * (kStepsAhead * kWarpTileBytes + layout.map_tile_bytes);
  };
  // Fewer warpgroups copy the weights more often, but may occupy multiprocessors that would idle.
  constexpr int kLeastStages = kStepsAhead,
                kOtherBytes = 1280;  // the driver's, and our static ones
  const int most_bytes = max_shared_bytes_per_multiprocessor() / min_blocks(columns) - kOtherBytes;
  const int processors = device_attribute(cudaDevAttrMultiProcessorCount);
  int warpgroups = max_warpgroups(columns);
  while (warpgroups > 1 && (shared_bytes(warpgroups, kLeastStages) > most_bytes ||
                            tiles(warpgroups - 1) * p.items <= processors)) {
    --warpgroups;
  }
  layout.stages = kLeastStages;
  while (layout.stages < kMaxStages && shared_bytes(warpgroups, layout.stages + 1) <= most_bytes) {
    ++layout.stages;
  }
  require(tiles(warpgroups) < 1 << 30, "the result has too many elements");
  layout.tiles = tiles(warpgroups);
  layout.norm_offset = shared_bytes(warpgroups, layout.stages) - norm_bytes;
  const int64_t blocks = std::max<int64_t>(min_blocks(columns) * processors / p.items, 1);
  launch(device, kernel, item_grid(std::min<int64_t>(layout.tiles, blocks), p.items),
         warpgroups * kWarpgroupThreads, shared_bytes(warpgroups, layout.stages), p, layout);
}

static bool convolve_in_tiles(const Device& device, Call& call, const ConvParams& p,
                              const NormOperands& norm) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    constexpr int kWidth = sizeof(uint4) / sizeof(T);
    const int tap_vectors = ceil_div(p.ins, kWidth);
    Layout layout{};
    layout.norm = norm;
    layout.x = padded_groups<T>(device, call, p.x, int64_t{p.sources} * p.groups, p.ins,
                                tap_vectors * kWidth);
    layout.tap_vectors = FastDivmod(tap_vectors);
    layout.groups = FastDivmod(p.groups);
    layout.row_bytes = p.groups * tap_vectors * sizeof(uint4);
    layout.steps = ceil_div(int64_t{p.taps} * tap_vectors, kTileRowVectors);
    // A round may begin and end within a tap.
    const int fitting = (kMaxMapTaps - 1) * tap_vectors / kTileRowVectors;
    layout.round_steps = std::min(kMaxRoundSteps, p.taps > kMaxMapTaps ? fitting : layout.steps);
    layout.map_tile_bytes = MapTile::bytes(std::min(p.taps, kMaxMapTaps));
    launch_tiles<T>(device, call, p, layout, ceil_div(p.outs, ceil_div(p.outs, kMaxColumns)));
  };
  return on_tensor_cores(p, {p.x, p.y}, convolution_kernel<float, kColumnBlock>, run);
}

void convolve(const Device& device, Call& call, const ConvParams& p) {
  if (!convolve_in_tiles(device, call, p, {})) convolve_directly(device, call, p);
}

bool convolve_and_normalise(const Device& device, Call& call, const ConvParams& p,
                            const NormOperands& norm) {
  return p.out_channels() <= NormEpilogue::kMaxChannels &&
         p.outs * byte_width(p.dtype) % sizeof(uint4) == 0 &&
         norm.residual.aligned(sizeof(uint4)) && convolve_in_tiles(device, call, p, norm);
}

}  // namespace jaxops::sparse

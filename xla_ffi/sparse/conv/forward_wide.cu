// The implicit GEMM for any call. A *step* is eight vectors of K. Each warp gathers its own rows of
// A with cp.async, a few steps ahead. The weights, which all warps share, stream through a
// TilePipeline (weight_tiles.cuh).
//
// The kernel is persistent. A block takes one tile after another from an atomic counter, since
// tiles differ greatly in their work. It skips the stretches of K in which none of its rows has a
// tap, and each warpgroup skips further ones on its own. A stretch is a whole tap if that is a
// whole number of steps, and otherwise one step.
#include "sparse/conv/dispatch.cuh"
#include "sparse/conv/weight_tiles.cuh"

namespace jaxops::sparse {
namespace {

constexpr int kMaxArrangedColumns = 128, kMinArrangedColumns = 64;

struct Layout : ImplicitGemm {
  FastDivmod column_tiles, splits;
  unsigned tiles;
  int stretch_steps;
  int stretches, round_stretches;  // along K, and in a round
  int stages, map_tile_bytes;
  int norm_offset;      // in shared memory
  unsigned* counters;   // for each item, the tile scheduler's; or null if no block has two tiles
  float* partial_sums;  // with split-K: by item, split, row and channel
};

// The arrays of a block's item, which it finds once.
template <typename T>
struct ItemArrays {
  const uint4* x;
  const int *table, *order;
  int64_t kernel_copy;
  OutputArrays<T> output;
};

struct TileCoords {
  int column_tile, group, split, row_tile;

  __device__ TileCoords(const Layout& layout, int tile) {
    column_tile = layout.column_tiles.divmod(tile);
    group = layout.groups.divmod(tile);
    split = layout.splits.divmod(tile);
    row_tile = tile;
  }
};

// K is taken in *rounds*, each with no more taps than a MapTile holds. A 3x3x3 window is usually
// one round. With split-K, each round of a tile is a tile of its own.
struct Round {
  int first_stretch, first_tap, taps;

  __device__ Round(const ConvParams& p, const Layout& layout, int first_stretch)
      : first_stretch(first_stretch),
        first_tap(
            layout.tap_vectors.divide(first_stretch * layout.stretch_steps * kTileRowVectors)),
        taps(min(kMaxMapTaps, p.taps - first_tap)) {}

  __device__ uint64_t stretches_of(const Layout& layout, unsigned some_taps) const {
    const Stretches all{first_stretch, layout.round_stretches,
                        layout.stretch_steps * kTileRowVectors, first_tap};
    return all.touching(layout, some_taps);
  }
};

// The epilogue of a tile. Lanes below 16 each name one of the warp's rows.
template <typename Weights, typename Accumulators>
__device__ __forceinline__ void store_tile(const ConvParams& p, const Layout& layout,
                                           const OutputArrays<typename Weights::T>& output,
                                           const TileCoords& tile, int row, Accumulators& sums) {
  const int lane = threadIdx.x % kWarpSize, first_out = tile.column_tile * Weights::kColumns;
  const int rows[] = {__shfl_sync(kFullWarpMask, row, lane / 4),
                      __shfl_sync(kFullWarpMask, row, lane / 4 + 8)};
  if constexpr (Weights::kIsInPlace) {
    if (layout.partial_sums) {
      const int64_t first_row = (grid_item() * layout.splits.value() + tile.split) * p.rows;
      const auto place = [&](int row) {
        float* const own = layout.partial_sums + (first_row + row) * p.out_channels();
        return in_range(row, p.rows) ? own + tile.group * p.outs + first_out : nullptr;
      };
      float* const places[] = {place(rows[0]), place(rows[1])};
      return sums.store_vectors(places, Weights::kColumns);
    }
  }
  const Epilogue epilogue(p, layout.norm, dynamic_shared<char>() + layout.norm_offset);
  epilogue.store(sums, output, rows, tile.group, first_out);
}

// The main loop of one round of one tile, as one warp runs it. It takes only the stretches that the
// block has a use for, from the last to the first.
template <typename Weights>
struct MainLoop {
  static constexpr int kStepsAhead = Weights::kStepsAhead;

  const Layout& layout;
  const Round& round;
  const MapTile& map;
  typename Weights::Pipeline& weight_pipeline;
  const typename Weights::Stream weights;
  const SharedAddress a_tiles;         // the warp's kStepsAhead tiles of A
  const uint4* x;                      // of the tile's group
  uint64_t stretches;                  // a bit for each that is not yet wholly gathered
  const uint64_t warpgroup_stretches;  // a bit for each in which this warpgroup has a tap
  int step_in_stretch = 0;
  // Two bits for each step in flight, the oldest lowest: it exists, and this warpgroup has it.
  unsigned in_flight = 0;
  SharedAddress a_tile = a_tiles;  // that of the oldest step in flight

  // Starts the gathers and the copies of weights for the first kStepsAhead steps.
  __device__ __forceinline__ void fill_pipeline() {
#pragma unroll 1
    for (int i = 0; i < kStepsAhead; ++i) {
      in_flight >>= 2;
      if (stretches) weights.fill(weight_pipeline, gather_next(a_tiles + i * kWarpTileBytes), i);
      commit_async_copies();
    }
  }

  // Multiplies the oldest step in flight. With kRefills, it starts a new step in its place, while
  // the tensor cores work.
  template <bool kRefills>
  __device__ __forceinline__ void step(typename Weights::Gemm& gemm) {
    const bool has_taps = in_flight & 2;
    in_flight >>= 2;
    wait_async_copies<kStepsAhead - 1>();
    __syncwarp();
    int later_step = 0;
    const auto refill = [&] {
      if (kRefills) later_step = gather_next(a_tile);
      commit_async_copies();
      // Where steps are long and few are in flight, the weights must start a whole step earlier.
      if (kRefills && Weights::kIsInPlace) weights.fill(weight_pipeline, later_step, kStepsAhead);
    };
    if (has_taps) {
      gemm.load_a(a_tile);
      __syncwarp();
      gemm.mma(weight_pipeline.acquire(), refill);
    } else {
      refill();
      weight_pipeline.acquire();
    }
    weight_pipeline.release();
    a_tile += kWarpTileBytes;
    if (a_tile == a_tiles + kStepsAhead * kWarpTileBytes) a_tile = a_tiles;
    if (kRefills && !Weights::kIsInPlace)
      weights.fill(weight_pipeline, later_step, kStepsAhead - 1);
  }

  // Takes the next step, starts gathering its rows of A into `target`, and returns its number.
  __device__ __forceinline__ int gather_next(SharedAddress target) {
    const int bit = 63 - __clzll(stretches);
    const int step = (round.first_stretch + bit) * layout.stretch_steps + step_in_stretch;
    const bool has_taps = warpgroup_stretches >> bit & 1;
    if (++step_in_stretch == layout.stretch_steps) {
      step_in_stretch = 0;
      stretches ^= uint64_t{1} << bit;
    }
    in_flight |= (has_taps ? 3 : 1) << 2 * (kStepsAhead - 1);
    if (has_taps) {
      int tap = step * kTileRowVectors + int(threadIdx.x % kWarpSize) % 8;
      const unsigned vector = layout.tap_vectors.divmod(tap);
      map.gather(target, min(tap - round.first_tap, round.taps), x + vector, layout.row_bytes);
    }
    return step;
  }
};

// The tile scheduler. A block's first tile is blockIdx.x. For each further one, thread 0 increments
// the item's counter, one tile ahead so that the atomic's latency is hidden.
struct TileScheduler {
  const Layout& layout;
  unsigned previous_tile, tile;
  unsigned drawn;  // in thread 0: the next tile, less gridDim.x

  __device__ __forceinline__ explicit TileScheduler(const Layout& layout)
      : layout(layout), previous_tile(0), tile(blockIdx.x), drawn(draw()) {}

  __device__ __forceinline__ void advance(unsigned next_tile) {
    drawn = draw();
    previous_tile = tile, tile = next_tile;
  }

 private:
  // It is in PTX because, after an atomic under a branch, nvcc no longer knows that the warp has
  // converged.
  __device__ __forceinline__ unsigned draw() const {
    unsigned before = 0;
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %2, 0; @p atom.global.inc.u32 %0, [%1], 0x7fffffff;}"
        : "+r"(before)
        : "l"(layout.counters + grid_item()), "r"(unsigned(threadIdx.x == 0 && layout.counters)));
    return before;
  }
};

template <typename Weights>
constexpr int kMaxThreads =
    Weights::kIsInPlace ? threads_with_wgmma(Weights::kMaxWarpgroups * kWarpgroupThreads)
                        : Weights::kMaxWarpgroups * kWarpgroupThreads;

// Each iteration of the outer loop is one round of one tile. The phases of adjacent tiles overlap:
// a tile's epilogue runs while the next one's first gathers are in flight, and the next rows of the
// map are loaded during a tile's last steps.
template <typename Weights>
__device__ __forceinline__ void convolve_tiles(const ConvParams& p, const Layout& layout,
                                               const Weights& weights) {
  using T = typename Weights::T;
  constexpr int kWarpBytes = Weights::kStepsAhead * kWarpTileBytes;
  __shared__ PipelineBarriers barriers;
  // What the warps tell each other at the start of a round. With two copies, one barrier is enough.
  __shared__ unsigned warp_taps[2][Weights::kMaxWarpgroups * kWarpgroupWarps], drawn[2];
  __shared__ ItemArrays<T> arrays;
  const int64_t item = grid_item();
  if (item >= p.items) return;

  // The prologue. Shared memory holds the stages of weights, each warp's tiles of A, each warp's
  // MapTile, and the norm's parameters.
  if (threadIdx.x == 0) {
    arrays = {layout.x.item<const uint4>(item), p.table.item<const int>(item),
              p.order.item<const int>(item), weights.copy_of(p, item),
              OutputArrays<T>::of(p, layout.norm, item)};
  }
  if (layout.norm.mean)
    Epilogue(p, layout.norm, dynamic_shared<char>() + layout.norm_offset).stage_norm(item);
  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  const int warp = warp_index();
  char* const memory = aligned_for_tiles(dynamic_shared<char>());
  typename Weights::Pipeline weight_pipeline(shared_address(memory), layout.stages, barriers);
  __syncthreads();
  char* const a_memory = memory + layout.stages * Weights::kColumns * kTileRowBytes;
  const SharedAddress a_tiles = shared_address(a_memory + warp * kWarpBytes);
  const MapTile map(a_memory + warps * kWarpBytes + warp * layout.map_tile_bytes, p.sources);

  // The output row that this lane names in a tile, or one that is out of range.
  const auto row_of = [&](unsigned tile) {
    if (tile >= layout.tiles) return -1;
    const int row =
        (TileCoords(layout, tile).row_tile * warps + warp) * kWarpRows + lane % kWarpRows;
    return arrays.order && in_range(row, p.rows) ? __ldg(arrays.order + row) : row;
  };
  const auto first_stretch_of = [&](unsigned tile) {
    return Weights::kIsInPlace ? TileCoords(layout, tile).split * layout.round_stretches : 0;
  };
  const auto start_map_load = [&](int row, const Round& round) {
    map.start_load(arrays.table + round.first_tap, p.taps, round.taps,
                   in_range(row, arrays.output.live_rows) ? row : -1);
  };

  typename Weights::Gemm gemm;
  TileScheduler scheduler(layout);
  int previous_row = -1, row = row_of(scheduler.tile);
  bool follows_tile = false;
  Round round(p, layout, first_stretch_of(scheduler.tile));
  start_map_load(row, round);
  for (int parity = 0;; parity ^= 1) {
    // Agree on the stretches that the block and this warpgroup need, and on the next tile.
    const unsigned own_taps = map.finish_load(round.taps);
    if (lane == 0) warp_taps[parity][warp] = own_taps;
    if (threadIdx.x == 0) drawn[parity] = scheduler.drawn;
    __syncthreads();
    const unsigned next_tile = gridDim.x + __shfl_sync(kFullWarpMask, drawn[parity], 0);
    const unsigned taps = lane < warps ? warp_taps[parity][lane] : 0;
    const unsigned warpgroup_taps = lane / kWarpgroupWarps == warp / kWarpgroupWarps ? taps : 0;
    const uint64_t warpgroup_stretches =
        round.stretches_of(layout, __reduce_or_sync(kFullWarpMask, warpgroup_taps));
    const uint64_t stretches = round.stretches_of(layout, __reduce_or_sync(kFullWarpMask, taps));

    // Start this tile's loads.
    const TileCoords tile(layout, scheduler.tile);
    MainLoop<Weights> main_loop{layout,
                                round,
                                map,
                                weight_pipeline,
                                {weights, p, arrays.kernel_copy, tile.group, tile.column_tile},
                                a_tiles,
                                opaque(arrays.x + tile.group * layout.tap_vectors.value()),
                                stretches,
                                warpgroup_stretches};
    main_loop.fill_pipeline();

    // The epilogue of the tile before.
    if (follows_tile) {
      store_tile<Weights>(p, layout, arrays.output, TileCoords(layout, scheduler.previous_tile),
                          previous_row, gemm.accumulators);
      gemm.accumulators = {};
    }
    if (scheduler.tile >= layout.tiles) return;
    const int next_row = row_of(next_tile);

    // The main loop, until every step has been gathered.
#pragma unroll 1
    while (main_loop.stretches) main_loop.template step<true>(gemm);

    // The MapTile is free now, so load the next round's while the last steps drain.
    int next_stretch = round.first_stretch + layout.round_stretches;
    follows_tile = next_stretch >= layout.stretches || layout.partial_sums;
    if (follows_tile) {
      next_stretch = first_stretch_of(next_tile);
      scheduler.advance(next_tile);
      previous_row = row, row = next_row;
    }
    round = Round(p, layout, next_stretch);
    start_map_load(row, round);
#pragma unroll 1
    while (main_loop.in_flight) main_loop.template step<false>(gemm);
  }
}

template <typename Weights>
__global__ void __launch_bounds__(kMaxThreads<Weights>, 1)
    wide_kernel(const __grid_constant__ ConvParams p, const __grid_constant__ Layout layout,
                const __grid_constant__ Weights weights) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  convolve_tiles(p, layout, weights);
#elif __CUDA_ARCH__ >= 800
  if constexpr (!Weights::kIsInPlace) convolve_tiles(p, layout, weights);
#endif
}

int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

int64_t tiles_of(const ConvParams& p, const Layout& layout, int warpgroups) {
  return product({ceil_div(p.rows, warpgroups * kWarpgroupRows), p.groups,
                  layout.column_tiles.value(), layout.splits.value()});
}

// Fits as many stages of weights as shared memory holds, and launches.
template <typename Weights>
void launch_tiles(const Device& device, const ConvParams& p, Layout layout, const Weights& weights,
                  int warpgroups) {
  const int norm_bytes = Epilogue::shared_bytes(p, layout.norm);
  const auto shared_bytes = [&](int stages) {
    const int warp_bytes = Weights::kStepsAhead * kWarpTileBytes + layout.map_tile_bytes;
    return kTileAlignment + stages * Weights::kColumns * kTileRowBytes + norm_bytes +
           warpgroups * kWarpgroupWarps * warp_bytes;
  };
  constexpr int kStaticBytes = 512;
  const int most_bytes = max_shared_bytes_per_block() - kStaticBytes;
  layout.stages = Weights::kStepsAhead + 2 * Weights::kIsInPlace;
  while (warpgroups > 1 && shared_bytes(layout.stages) > most_bytes) --warpgroups;
  while (layout.stages < kMaxStages && shared_bytes(layout.stages + 1) <= most_bytes)
    ++layout.stages;
  layout.norm_offset = shared_bytes(layout.stages) - norm_bytes;

  const int64_t tiles = tiles_of(p, layout, warpgroups);
  require(tiles < 1 << 30, "the result has too many elements");
  layout.tiles = tiles;
  const int64_t blocks = std::clamp<int64_t>(multiprocessors() / p.items, 1, tiles);
  if (blocks == tiles) layout.counters = nullptr;
  if (layout.counters && Weights::kIsInPlace)
    device.zero(layout.counters, p.items * sizeof(unsigned));
  launch(device, wide_kernel<Weights>, item_grid(blocks, p.items), warpgroups * kWarpgroupThreads,
         shared_bytes(layout.stages), p, layout, weights);
}

// Chooses how many warpgroups share a tile. Smaller tiles copy the weights more often, so they are
// taken only where multiprocessors would idle:
//   - If all tiles run at once, they shrink for as long as that still holds.
//   - If there are only a few waves of them, the call would last as long as the tile with the most
//     taps. They then shrink, to no fewer than two warpgroups, so that the work evens out.
int choose_warpgroups(const ConvParams& p, const Layout& layout, int warpgroups) {
  constexpr int kWavesThatEvenOut = 4;
  const auto waves = [&](int size) {
    return ceil_div(tiles_of(p, layout, size) * p.items, multiprocessors());
  };
  if (waves(warpgroups) == 1) {
    while (warpgroups > 1 && waves(warpgroups - 1) == 1) --warpgroups;
  } else {
    while (warpgroups > 2 && waves(warpgroups - 1) <= kWavesThatEvenOut) --warpgroups;
  }
  return warpgroups;
}

// Takes the narrowest tile that holds `needed` columns.
template <typename T, int columns = kMaxArrangedColumns>
void launch_arranged(const Device& device, Call& call, const ConvParams& p, Layout layout,
                     int needed) {
  if constexpr (constexpr int kNarrower = columns - 4 * kLongestRun;
                kNarrower >= kMinArrangedColumns) {
    if (needed <= kNarrower) return launch_arranged<T, kNarrower>(device, call, p, layout, needed);
  }
  using Weights = ArrangedWeights<T, columns>;
  layout.column_tiles = FastDivmod(ceil_div(p.outs, columns));
  Weights weights{nullptr, layout.stretches * layout.stretch_steps, layout.column_tiles.value()};
  const int64_t weight_tiles = product({p.groups, weights.column_tiles, weights.steps});
  weights.tiles =
      call.scratch<uint4>("weights", product({p.kernels(), weight_tiles, Weights::kTileVectors}));
  launch(device, arrange_tiles_kernel<T, columns>, item_grid(weight_tiles, p.kernels()),
         Weights::kTileVectors, 0, p, ImplicitGemm(layout), weights, p.kernels(), layout.counters);

  launch_tiles(device, p, layout, weights, choose_warpgroups(p, layout, Weights::kMaxWarpgroups));
}

// The split-K reduction, which also does the epilogue's work, but for the norm.
template <typename T>
void add_splits(const Device& device, const ConvParams& p, const float* partial_sums, int splits) {
  constexpr int kWidth = 4;
  const int64_t size = int64_t{p.rows} * p.out_channels();
  const FastDivmod row_vectors(p.out_channels() / kWidth);
  for_each(device, p.items, size / kWidth, [=] __device__(int64_t item, int64_t index) {
    int row = index;
    const int channel = row_vectors.divmod(row) * kWidth;
    Vector<float, kWidth> sum = {};
    if (row < p.live_rows(item)) {
      const float* const first = partial_sums + item * splits * size + index * kWidth;
#pragma unroll 4
      for (int split = 0; split < splits; ++split)
        multiply_add(sum, 1.f, load_vector<kWidth>(first + split * size));
      for (int c = 0; p.bias && c < kWidth; ++c)
        sum.at[c] += widen(p.bias.item<const T>(item)[channel + c]);
    }
    store_vector(p.y.contiguous_item<T>(item) + index * kWidth, sum);
  });
}

// Chooses the split-K factor for weights in place: enough to fill the device with tiles of two
// warpgroups, as long as each split keeps enough steps to outweigh its partial sums.
int choose_splits(const ConvParams& p, const Layout& layout) {
  constexpr int kMinSplitSteps = 48;
  if (p.taps > kMaxMapTaps) return 1;
  const int64_t filling = multiprocessors() / (tiles_of(p, layout, 2) * p.items);
  const int64_t with_enough_steps = layout.stretches * layout.stretch_steps / kMinSplitSteps;
  // The partial sums take the scratch memory of the arranged weights.
  const int64_t fitting = int64_t{p.taps} * p.ins / p.rows;
  return std::max<int64_t>(std::min({filling, with_enough_steps, fitting}), 1);
}

// Returns the split-K factor, or 0 if this way does not suit the call.
template <typename T, Major major>
int launch_in_place(const Device& device, Call& call, const ConvParams& p, Layout layout) {
  using Weights = InPlaceWeights<T, major>;
  if (!Weights::suits(p) || !has_wgmma(wide_kernel<Weights>)) return 0;
  layout.column_tiles = FastDivmod(p.outs / Weights::kColumns);
  if (const int wanted = choose_splits(p, layout); wanted > 1) {
    layout.round_stretches = ceil_div(layout.stretches, wanted);
    layout.splits = FastDivmod(ceil_div(layout.stretches, layout.round_stretches));
  }
  const int splits = layout.splits.value();
  if (splits > 1) {
    layout.norm = {};
    layout.partial_sums =
        call.scratch<float>("weights", product({p.items, splits, p.rows, p.out_channels()}));
  }
  launch_tiles(device, p, layout, Weights(p), Weights::kMaxWarpgroups);
  if (splits > 1) add_splits<T>(device, p, layout.partial_sums, splits);
  return splits;
}

}  // namespace

bool convolve_wide(const Device& device, Call& call, const ConvParams& p,
                   const ImplicitGemm& gemm) {
  const int tap_vectors = gemm.tap_vectors.value();
  Layout layout{gemm};
  layout.splits = FastDivmod(1);
  layout.stretch_steps = tap_vectors % kTileRowVectors == 0 ? tap_vectors / kTileRowVectors : 1;
  const int stretch_vectors = layout.stretch_steps * kTileRowVectors;
  layout.stretches = ceil_div(int64_t{p.taps} * tap_vectors, stretch_vectors);
  // A round may begin and end within a tap.
  const int fitting = (kMaxMapTaps - 1) * tap_vectors / stretch_vectors;
  layout.round_stretches =
      std::min(kMaxStretches, p.taps > kMaxMapTaps ? fitting : layout.stretches);
  layout.map_tile_bytes = MapTile::bytes(std::min(p.taps, kMaxMapTaps));
  layout.counters = call.scratch<unsigned>("tile_counters", p.items);

  int splits = 0;
  dispatch_tensor_core_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      splits = p.transposed ? launch_in_place<T, Major::kK>(device, call, p, layout)
                            : launch_in_place<T, Major::kN>(device, call, p, layout);
    }
    if (splits > 0) return;
    const int needed = ceil_div(p.outs, ceil_div(p.outs, kMaxArrangedColumns));
    launch_arranged<T>(device, call, p, layout, needed);
  });
  return splits <= 1;
}

}  // namespace jaxops::sparse

// The convolution as an implicit matrix product on tensor cores.
//
// A row's sum runs over its taps and their channels, as one line of 16-byte vectors, eight a step.
// So narrow taps share a step, and no width wastes any. A block owns up to 256 rows and 128
// columns; it skips the steps in which none of its rows has a tap, and each team skips more on its
// own.
#include "common/gather_product.cuh"
#include "common/tile_ring.cuh"
#include "sparse/padded.cuh"

namespace jaxops::sparse {

constexpr int kMaxColumns = 128, kMaxTeams = 4;
// A lane loads the entries of one tap, and the lane after the last tap stands for those beyond.
constexpr int kRoundTaps = kWarpSize - 1;
constexpr int kEntryPitch = kWarpRows + 4;  // so that lanes store to different banks

// Narrow tiles wait on their loads, so two blocks share a multiprocessor.
constexpr int most_teams(int columns) { return columns <= kColumnBlock ? 3 : kMaxTeams; }
constexpr int least_blocks(int columns) { return columns <= kColumnBlock ? 2 : 1; }

struct Layout {
  Batched x;            // in whole vectors
  Divisor tap_vectors;  // of one group
  Divisor column_tiles, groups;
  int round_steps, steps;  // of a whole round of taps, and of all
  int stages, entry_rows;
  uint4* weights;  // by kernel, group, tile of columns and step
};

constexpr int kNoStep = INT_MAX;

// The first step from `step` on that has one of these taps.
__device__ __forceinline__ int next_step(const Layout& layout, unsigned taps, int step) {
  const int first = layout.tap_vectors.divide(step * kTileRowVectors);
  const unsigned later = __funnelshift_rc(taps, 0, first);
  const unsigned vector = (first + __ffs(later) - 1) * layout.tap_vectors.value();
  return later ? max(step, int(vector / kTileRowVectors)) : kNoStep;
}

// Leaves the warp's entries for some taps in `entries`. Returns the taps that any of its rows has.
__device__ __forceinline__ unsigned stage_entries(const Convolution& p, int live_row, int first_tap,
                                                  int* entries) {
  const int lane = threadIdx.x % kWarpSize, taps = min(kRoundTaps, p.taps - first_tap);
  const int* const table = p.table.item<const int>(grid_item()) + first_tap + lane;
  Pack<int, kWarpRows> own;
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const int row = __shfl_sync(kWholeWarp, live_row, r);
    own.at[r] = row >= 0 && lane < taps ? __ldg(table + row * p.taps) : -1;
  }
  bool is_present = false;
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) is_present |= in_range(own.at[r], p.sources);
  if (lane <= taps) *reinterpret_cast<Pack<int, kWarpRows>*>(entries + lane * kEntryPitch) = own;
  return __ballot_sync(kWholeWarp, is_present);
}

template <typename T>
__device__ __forceinline__ void store_run(T* y, const Pack<float, kColumnRun>& sums, int channels,
                                          bool is_aligned) {
  constexpr int kWidth = sizeof(uint4) / sizeof(T);
  if (is_aligned) {
#pragma unroll
    for (int i = 0; i < kColumnRun; i += kWidth) {
      Pack<float, kWidth> vector;
#pragma unroll
      for (int c = 0; c < kWidth; ++c) vector.at[c] = sums.at[i + c];
      if (i < channels) store_pack(y + i, vector);
    }
  } else {
#pragma unroll
    for (int c = 0; c < kColumnRun; ++c) {
      if (c < channels) y[c] = narrow<T>(sums.at[c]);
    }
  }
}

template <typename T, int columns>
__global__ void __launch_bounds__(most_teams(columns) * kTeamThreads, least_blocks(columns))
    convolution_kernel(const __grid_constant__ Convolution p,
                       const __grid_constant__ Layout layout) {
#if __CUDA_ARCH__ >= 800
  constexpr int kTileVectors = columns * kTileRowVectors, kTeamWarps = kTeamThreads / kWarpSize;
  __shared__ RingBarriers barriers;
  __shared__ unsigned warp_taps[kMaxTeams * kTeamWarps];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  uint4* const tiles = reinterpret_cast<uint4*>(aligned_for_tiles(dynamic_shared<char>()));
  int* const entries = reinterpret_cast<int*>(tiles + layout.stages * kTileVectors) +
                       warp * layout.entry_rows * kEntryPitch;
  TileRing<kTileVectors> ring(tiles, layout.stages, barriers);

  int row_tile = blockIdx.x;
  const int column_tile = layout.column_tiles.take(row_tile), group = layout.groups.take(row_tile);
  int row = (unsigned(row_tile) * warps + warp) * kWarpRows + lane % kWarpRows;
  if (p.order && in_range(row, p.rows)) row = p.order.item<const int>(item)[row];
  const int live = p.live_rows(item);

  const unsigned row_vectors = p.groups * layout.tap_vectors.value();
  const uint4* const x = layout.x.item<const uint4>(item) + group * layout.tap_vectors.value();
  const int64_t matrix =
      (item / p.items_per_kernel * p.groups + group) * layout.column_tiles.value() + column_tile;
  const uint4* weights = layout.weights + matrix * layout.steps * kTileVectors;
  GatherProduct<T, columns> product;

  for (int first_tap = 0; first_tap < p.taps; first_tap += kRoundTaps) {
    if (first_tap > 0) __syncthreads();
    const unsigned own_taps = stage_entries(p, in_range(row, live) ? row : -1, first_tap, entries);
    if (lane == 0) warp_taps[warp] = own_taps;
    __syncthreads();
    const unsigned others = lane < warps ? warp_taps[lane] : 0;
    const unsigned block_taps = __reduce_or_sync(kWholeWarp, others);
    const unsigned team_taps =
        __reduce_or_sync(kWholeWarp, lane / kTeamWarps == warp / kTeamWarps ? others : 0);

    int asked = -1;
    const auto ask = [&] {
      if (asked != kNoStep) asked = next_step(layout, block_taps, asked + 1);
      ring.ask(asked != kNoStep ? weights + int64_t{asked} * kTileVectors : nullptr);
    };
    Gathered gathered;
    const int beyond = min(kRoundTaps, p.taps - first_tap);
    const auto gather = [&](int step) {
      if (step == kNoStep) return;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int tap = step * kTileRowVectors + 4 * half + lane % 4;
        const uint4* const channels = opaque(x + layout.tap_vectors.take(tap));
        const auto sources = *reinterpret_cast<const Pack<int, 2>*>(
            entries + min(tap, beyond) * kEntryPitch + lane / 4 * 2);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          gathered.at[half][r] = {};
          load_if(gathered.at[half][r], channels + uint64_t{unsigned(sources.at[r])} * row_vectors,
                  in_range(sources.at[r], p.sources));
        }
      }
    };

    int own_step = next_step(layout, team_taps, 0);
    gather(own_step);
    if (ring.asks()) {
#pragma unroll 1
      for (int i = 0; i < kTilesAhead; ++i) ask();
    }
    for (int step = next_step(layout, block_taps, 0); step != kNoStep;
         step = next_step(layout, block_taps, step + 1)) {
      const uint4* const tile = ring.acquire();
      if (ring.asks()) ask();
      __syncwarp();
      if (step == own_step) {
        product.take(gathered);
        own_step = next_step(layout, team_taps, step + 1);
        gather(own_step);
        product.add(tile);
      }
      ring.release();
    }
    weights += int64_t{layout.round_steps} * kTileVectors;
  }

  const int rows[] = {__shfl_sync(kWholeWarp, row, lane / 4 * 2),
                      __shfl_sync(kWholeWarp, row, lane / 4 * 2 + 1)};
  const int first_channel = group * p.outs + column_tile * columns;
  T* const y = p.y.own_item<T>(item) + first_channel;
  const T* const bias = p.bias.item<const T>(item);
  product.for_each_run([&](int r, int column, Pack<float, kColumnRun> sums) {
    const int channels = p.outs - column_tile * columns - column;
    if (!in_range(rows[r], p.rows) || channels <= 0) return;
    if (rows[r] >= live) {
      sums = {};
    } else if (bias) {
#pragma unroll
      for (int c = 0; c < kColumnRun; ++c) {
        if (c < channels) sums.at[c] += widen(bias[first_channel + column + c]);
      }
    }
    store_run(y + int64_t{rows[r]} * p.out_channels() + column, sums, channels,
              p.outs * sizeof(T) % sizeof(uint4) == 0);
  });
#endif
}

// Lays the kernel out as the tiles that the ring copies.
template <typename T>
void arrange_weights(const Device& device, const Convolution& p, const Layout& layout,
                     int columns) {
  constexpr int kWidth = sizeof(uint4) / sizeof(T), kPerWord = kWidth / 4;
  const int64_t tiles = product({p.groups, layout.column_tiles.value(), layout.steps});
  const int tile_vectors = columns * kTileRowVectors;
  for_each(device, p.kernels(), tiles * tile_vectors, [=] JAXOPS_TASK(int64_t copy, int64_t index) {
    const int64_t tile = index / tile_vectors;
    const int row = index % tile_vectors / kTileRowVectors, vector = index % kTileRowVectors;
    int group = tile / layout.steps;
    const int step = tile % layout.steps;
    const int out = layout.column_tiles.take(group) * columns + weight_column(row);
    const int first_tap = step / layout.round_steps * kRoundTaps;
    Pack<float, kWidth> values = {};
    JAXOPS_UNROLLED
    for (int i = 0; i < kWidth; ++i) {
      int tap = step % layout.round_steps * kTileRowVectors + weight_vector(vector, i / kPerWord);
      const int in = layout.tap_vectors.take(tap) * kWidth + vector % 4 * kPerWord + i % kPerWord;
      if (tap < kRoundTaps && first_tap + tap < p.taps) {
        values.at[i] = p.weight<T>(copy, first_tap + tap, group, in, out);
      }
    }
    layout.weights[(copy * tiles + tile) * tile_vectors + tile_vector(row, vector)] =
        tile_bits<T>(values);
  });
}

static int knob(const char* name, int usual) {
  const char* v = getenv(name);
  return v ? atoi(v) : usual;
}  // KNOB

// Takes the narrowest tile that holds `wanted` columns.
template <typename T, int columns = kMaxColumns>
void launch_tiles(const Device& device, Call& call, const Convolution& p, Layout layout,
                  int wanted) {
  if constexpr (columns > kColumnBlock) {
    if (wanted <= columns - kColumnBlock) {
      return launch_tiles<T, columns - kColumnBlock>(device, call, p, layout, wanted);
    }
  }
  const auto kernel = convolution_kernel<T, columns>;
  layout.column_tiles = Divisor(ceil_div(p.outs, columns));
  layout.stages = knob("K_STAGES", ring_stages(compiled_for(kernel)));
  const int64_t matrices = int64_t{p.groups} * layout.column_tiles.value();
  layout.weights =
      call.scratch<uint4>(product({p.kernels(), matrices, layout.steps, columns, kTileRowVectors}));
  arrange_weights<T>(device, p, layout, columns);

  const auto blocks = [&](int teams) { return ceil_div(p.rows, teams * kTeamRows) * matrices; };
  const auto shared_bytes = [&](int teams) {
    return kTileAlignment + layout.stages * columns * kTileRowVectors * sizeof(uint4) +
           teams * kTeamThreads / kWarpSize * layout.entry_rows * kEntryPitch * sizeof(int);
  };
  // Fewer teams copy the weights more often, but may occupy multiprocessors that would idle.
  const size_t most_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - 1024;
  const int processors = device_attribute(cudaDevAttrMultiProcessorCount);
  int teams = most_teams(columns);
  while (teams > 1 &&
         (shared_bytes(teams) > most_bytes || blocks(teams - 1) * p.items <= processors)) {
    --teams;
  }
  teams = std::min(teams, knob("K_TEAMS", 4));  // KNOB
  launch(device, kernel, item_grid(blocks(teams), p.items), teams * kTeamThreads,
         shared_bytes(teams), p, layout);
}

void convolve(const Device& device, Call& call, const Convolution& p) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    constexpr int kWidth = sizeof(uint4) / sizeof(T);
    const int tap_vectors = ceil_div(p.ins, kWidth);
    const auto steps = [&](int taps) { return int(ceil_div(taps * tap_vectors, kTileRowVectors)); };
    Layout layout{};
    layout.x = padded_groups<T>(device, call, p.x, int64_t{p.sources} * p.groups, p.ins,
                                tap_vectors * kWidth);
    layout.tap_vectors = Divisor(tap_vectors);
    layout.groups = Divisor(p.groups);
    layout.round_steps = steps(kRoundTaps);
    layout.steps = p.taps / kRoundTaps * layout.round_steps + steps(p.taps % kRoundTaps);
    layout.entry_rows = std::min(p.taps, kRoundTaps) + 1;
    launch_tiles<T>(device, call, p, layout,
                    ceil_div(p.outs, ceil_div(p.outs, knob("K_COLS", kMaxColumns))));
  };
  if (!on_tensor_cores(p, {p.x, p.y}, convolution_kernel<float, kColumnBlock>, run)) {
    convolve_directly(device, call, p);
  }
}

}  // namespace jaxops::sparse

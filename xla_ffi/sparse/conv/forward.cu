// The convolution as an implicit matrix product on tensor cores.
//
// A row's sum runs over its taps and their channels, as one line of 16-byte vectors, eight a step.
// So narrow taps share a step, and no width wastes any. A block draws one tile after another, of up
// to 256 rows and 128 columns. It skips the steps in which none of its rows has a tap, and each
// team skips more on its own. Each warp gathers its own rows, some steps ahead.
#include "core/mma/gather_gemm.cuh"
#include "core/mma/tile_pipeline.cuh"
#include "sparse/conv/dispatch.cuh"
#include "sparse/conv/map_tile.cuh"
#include "sparse/conv/norm_epilogue.cuh"

namespace jaxops::sparse {

constexpr int kMaxColumns = 128, kMaxTeams = 4, kStepsAhead = 3;
constexpr int kMaxRoundSteps = 64;

// Narrow tiles are soon done, so two blocks share a multiprocessor and fill each other's pauses.
constexpr int most_teams(int columns) { return columns <= kColumnBlock ? 3 : kMaxTeams; }
constexpr int least_blocks(int columns) { return columns <= kColumnBlock ? 2 : 1; }

struct Layout {
  Batched x;  // in whole vectors
  unsigned row_bytes;
  Divisor tap_vectors;  // of one group
  Divisor column_tiles, groups;
  unsigned tiles;
  int steps, round_steps;  // a round has no more taps than `Entries` holds
  int stages, entry_bytes;
  unsigned* drawn;    // for each item, the tiles taken beyond each block's first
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

struct Round {
  int first_step, first_tap, taps;

  __device__ Round(const Convolution& p, const Layout& layout, int first_step)
      : first_step(first_step),
        first_tap(layout.tap_vectors.divide(first_step * kTileRowVectors)),
        taps(min(kMaxEntryTaps, p.taps - first_tap)) {}

  // Turns a bit for each of some taps into one for each step that meets them. A warp does so
  // together.
  __device__ uint64_t steps_of(const Layout& layout, unsigned some_taps) const {
    const auto meets = [&](int step) {
      const int vector = (first_step + step) * kTileRowVectors;
      const int first = layout.tap_vectors.divide(vector);
      const int last = layout.tap_vectors.divide(vector + kTileRowVectors - 1);
      const unsigned met =
          __funnelshift_rc(some_taps, 0, first - first_tap) & ((2 << (last - first)) - 1);
      return __ballot_sync(kWholeWarp, step < layout.round_steps && met);
    };
    const int lane = threadIdx.x % kWarpSize;
    return uint64_t{meets(kWarpSize + lane)} << kWarpSize | meets(lane);
  }
};

// In PTX, because after an atomic under a branch nvcc no longer knows that a warp stays together.
__device__ __forceinline__ unsigned count_up_if(unsigned* counter, unsigned wanted) {
  unsigned before = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p atom.global.inc.u32 %0, [%1], 0x7fffffff;}"
               : "+r"(before)
               : "l"(counter), "r"(wanted));
  return before;
}

__device__ __forceinline__ StagedNorm staged_norm(const Convolution& p, const Layout& layout) {
  return {layout.norm, dynamic_shared<char>() + layout.norm_offset, p.out_channels()};
}

// Lanes below 16 name the warp's rows.
template <typename T, int columns>
__device__ __forceinline__ void store_tile(const Convolution& p, const Layout& layout,
                                           const ItemArrays<T>& arrays, int tile, int row,
                                           GatherProduct<T, columns>& product) {
  const int lane = threadIdx.x % kWarpSize;
  const int first_out = layout.column_tiles.take(tile) * columns;
  const int first_channel = layout.groups.take(tile) * p.outs + first_out;
  T* y[2];
  const T* residuals[2];
  bool is_live[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int own = __shfl_sync(kWholeWarp, row, lane / 4 + 8 * r);
    const int64_t place = int64_t{own} * p.out_channels() + first_channel;
    y[r] = in_range(own, p.rows) ? arrays.y + place : nullptr;
    is_live[r] = in_range(own, arrays.live_rows);
    residuals[r] = is_live[r] && arrays.residual ? arrays.residual + place : nullptr;
  }
  const int width = p.outs - first_out;
  if (arrays.bias) {
    const T* const bias = arrays.bias + first_channel;
    product.for_each_sum(
        [&](int r, int column, float& sum) { sum += widen(bias[min(column, width - 1)]); });
  }
  if (layout.norm.mean) staged_norm(p, layout).apply(product, first_channel, width, residuals);
  if (!__all_sync(kWholeWarp, is_live[0] && is_live[1])) {
    product.for_each_sum([&](int r, int, float& sum) { sum = is_live[r] ? sum : 0; });
  }
  product.store(y, width, p.outs * sizeof(T) % sizeof(uint4) == 0);
}

template <typename T, int columns>
__global__ void __launch_bounds__(most_teams(columns) * kTeamThreads, least_blocks(columns))
    convolution_kernel(const __grid_constant__ Convolution p,
                       const __grid_constant__ Layout layout) {
#if __CUDA_ARCH__ >= 800
  constexpr int kTileVectors = columns * kTileRowVectors, kTileBytes = columns * kTileRowBytes;
  __shared__ RingBarriers barriers;
  __shared__ unsigned warp_taps[2][kMaxTeams * kTeamWarps], tickets[2];
  __shared__ ItemArrays<T> arrays;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  if (threadIdx.x == 0) {
    const int64_t matrices = item / p.items_per_kernel * p.groups * layout.column_tiles.value();
    arrays = {layout.x.item<const uint4>(item),
              layout.weights + matrices * layout.steps * kTileVectors,
              p.table.item<const int>(item),
              p.order.item<const int>(item),
              p.bias.item<const T>(item),
              layout.norm.residual.item<const T>(item),
              p.y.own_item<T>(item),
              p.live_rows(item)};
  }
  if (layout.norm.mean) staged_norm(p, layout).stage(item);
  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  const int warp = warp_index();
  char* const memory = aligned_for_tiles(dynamic_shared<char>());
  TileRing<kTileBytes> ring(shared_address(memory), layout.stages, barriers);
  __syncthreads();

  char* const rows_memory = memory + layout.stages * kTileBytes;
  const SharedAddress own_tiles = shared_address(rows_memory + warp * kStepsAhead * kWarpTileBytes);
  const Entries entries(
      rows_memory + warps * kStepsAhead * kWarpTileBytes + warp * layout.entry_bytes, p.sources);
  const auto row_of = [&](unsigned tile) {
    if (tile >= layout.tiles) return -1;
    const unsigned row_tile = layout.groups.divide(layout.column_tiles.divide(tile));
    const int row = (row_tile * warps + warp) * kWarpRows + lane % kWarpRows;
    return arrays.order && in_range(row, p.rows) ? __ldg(arrays.order + row) : row;
  };
  const auto request = [&](int row, const Round& round) {
    entries.request(arrays.table + round.first_tap, p.taps, round.taps,
                    in_range(row, arrays.live_rows) ? row : -1);
  };

  // A tile is stored while the next one's first rows fly, and entries come during the last steps.
  GatherProduct<T, columns> product;
  const auto draw = [&] { return count_up_if(layout.drawn + item, threadIdx.x == 0); };
  unsigned last_tile = 0, tile = blockIdx.x, ticket = draw();
  int last_row = -1, row = row_of(tile);
  Round round(p, layout, 0);
  request(row, round);
  for (int meeting = 0;; meeting ^= 1) {
    const unsigned own_taps = entries.receive(round.taps);
    if (lane == 0) warp_taps[meeting][warp] = own_taps;
    if (threadIdx.x == 0) tickets[meeting] = ticket;
    __syncthreads();
    const unsigned next_tile = gridDim.x + __shfl_sync(kWholeWarp, tickets[meeting], 0);
    const unsigned taps = lane < warps ? warp_taps[meeting][lane] : 0;
    const unsigned team_taps = lane / kTeamWarps == warp / kTeamWarps ? taps : 0;
    const uint64_t team_steps = round.steps_of(layout, __reduce_or_sync(kWholeWarp, team_taps));
    uint64_t steps = round.steps_of(layout, __reduce_or_sync(kWholeWarp, taps));

    int rest = tile;
    const int column_tile = layout.column_tiles.take(rest), group = layout.groups.take(rest);
    const uint4* const x = opaque(arrays.x + group * layout.tap_vectors.value());
    const int64_t matrix = group * layout.column_tiles.value() + column_tile;
    const uint4* const weights = opaque(arrays.weights + matrix * layout.steps * kTileVectors);

    // Two bits for each step in flight: it exists, and this team has it.
    unsigned queue = 0;
    const auto gather_next = [&](SharedAddress target) {
      const int bit = 63 - __clzll(steps), step = round.first_step + bit;
      const bool is_teams = team_steps >> bit & 1;
      steps ^= uint64_t{1} << bit;
      queue |= (is_teams ? 3 : 1) << 2 * (kStepsAhead - 1);
      if (is_teams) {
        int tap = step * kTileRowVectors + lane % 8;
        const unsigned vector = layout.tap_vectors.take(tap);
        entries.gather(target, min(tap - round.first_tap, round.taps), x + vector,
                       layout.row_bytes);
      }
      return weights + int64_t{step} * kTileVectors;
    };
#pragma unroll 1
    for (int i = 0; i < kStepsAhead; ++i) {
      queue >>= 2;
      if (steps) ring.fill(gather_next(own_tiles + i * kWarpTileBytes), i);
      close_copies();
    }
    if (round.first_step == 0 && tile != blockIdx.x) {
      store_tile(p, layout, arrays, last_tile, last_row, product);
      product.clear();
    }
    if (tile >= layout.tiles) return;
    const int next_row = row_of(next_tile);

    SharedAddress own_tile = own_tiles;
    const auto multiply = [&](bool gathers) {
      const bool is_teams = queue & 2;
      queue >>= 2;
      await_copies<kStepsAhead - 1>();
      __syncwarp();
      if (is_teams) product.take(own_tile);
      __syncwarp();
      const uint4* const later_weights = gathers ? gather_next(own_tile) : nullptr;
      close_copies();
      own_tile += kWarpTileBytes;
      if (own_tile == own_tiles + kStepsAhead * kWarpTileBytes) own_tile = own_tiles;
      const SharedAddress stage = ring.acquire();
      if (is_teams) product.add(stage);
      ring.release();
      if (gathers) ring.fill(later_weights, kStepsAhead - 1);
    };
#pragma unroll 1
    while (steps) multiply(true);
    int next_step = round.first_step + layout.round_steps;
    if (next_step >= layout.steps) {
      next_step = 0, ticket = draw();
      last_tile = tile, tile = next_tile;
      last_row = row, row = next_row;
    }
    round = Round(p, layout, next_step);
    request(row, round);
#pragma unroll 1
    while (queue) multiply(false);
  }
#endif
}

// Lays the kernel out as the tiles that the ring copies. Adjacent threads read adjacent weights.
template <typename T, int columns>
__global__ void __launch_bounds__(columns* kTileRowVectors)
    arrange_kernel(const __grid_constant__ Convolution p, const __grid_constant__ Layout layout,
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
  const int out = layout.column_tiles.take(group) * columns + weight_column(row);
  int tap = blockIdx.x % layout.steps * kTileRowVectors + vector;
  const int in = layout.tap_vectors.take(tap) * kWidth;
  Pack<float, kWidth> values = {};
  if (tap < p.taps && out < p.outs) {
    const T* const first = p.kernel.item<const T>(grid_item() * p.items_per_kernel) +
                           p.weight_index(tap, group, in, out);
    const int pitch = p.transposed ? 1 : p.out_channels();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values.at[i] = widen(first[min(i, p.ins - 1 - in) * pitch]);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values.at[i] = in + i < p.ins ? values.at[i] : 0;
  }
  layout.weights[(grid_item() * gridDim.x + blockIdx.x) * blockDim.x + tile_vector(row, vector)] =
      tile_bits<T>(values);
}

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
  const int64_t matrices = int64_t{p.groups} * layout.column_tiles.value();
  layout.drawn = call.scratch<unsigned>(p.items);
  layout.weights =
      call.scratch<uint4>(product({p.kernels(), matrices, layout.steps, columns, kTileRowVectors}));
  launch(device, arrange_kernel<T, columns>, item_grid(matrices * layout.steps, p.kernels()),
         columns * kTileRowVectors, 0, p, layout, p.kernels());

  const auto tiles = [&](int teams) { return ceil_div(p.rows, teams * kTeamRows) * matrices; };
  const int norm_bytes = layout.norm.mean ? StagedNorm::bytes(p.out_channels()) : 0;
  const auto shared_bytes = [&](int teams, int stages) {
    return kTileAlignment + stages * columns * kTileRowBytes + norm_bytes +
           teams * kTeamWarps * (kStepsAhead * kWarpTileBytes + layout.entry_bytes);
  };
  // Fewer teams copy the weights more often, but may occupy multiprocessors that would idle.
  constexpr int kLeastStages = kStepsAhead,
                kOtherBytes = 1280;  // the driver's, and our static ones
  const int most_bytes =
      max_shared_bytes_per_multiprocessor() / least_blocks(columns) - kOtherBytes;
  const int processors = device_attribute(cudaDevAttrMultiProcessorCount);
  int teams = most_teams(columns);
  while (teams > 1 && (shared_bytes(teams, kLeastStages) > most_bytes ||
                       tiles(teams - 1) * p.items <= processors)) {
    --teams;
  }
  layout.stages = kLeastStages;
  while (layout.stages < kMaxStages && shared_bytes(teams, layout.stages + 1) <= most_bytes) {
    ++layout.stages;
  }
  require(tiles(teams) < 1 << 30, "the result has too many elements");
  layout.tiles = tiles(teams);
  layout.norm_offset = shared_bytes(teams, layout.stages) - norm_bytes;
  const int64_t blocks = std::max<int64_t>(least_blocks(columns) * processors / p.items, 1);
  launch(device, kernel, item_grid(std::min<int64_t>(layout.tiles, blocks), p.items),
         teams * kTeamThreads, shared_bytes(teams, layout.stages), p, layout);
}

static bool convolve_in_tiles(const Device& device, Call& call, const Convolution& p,
                              const NormOperands& norm) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    constexpr int kWidth = sizeof(uint4) / sizeof(T);
    const int tap_vectors = ceil_div(p.ins, kWidth);
    Layout layout{};
    layout.norm = norm;
    layout.x = padded_groups<T>(device, call, p.x, int64_t{p.sources} * p.groups, p.ins,
                                tap_vectors * kWidth);
    layout.tap_vectors = Divisor(tap_vectors);
    layout.groups = Divisor(p.groups);
    layout.row_bytes = p.groups * tap_vectors * sizeof(uint4);
    layout.steps = ceil_div(int64_t{p.taps} * tap_vectors, kTileRowVectors);
    // A round may begin and end within a tap.
    const int fitting = (kMaxEntryTaps - 1) * tap_vectors / kTileRowVectors;
    layout.round_steps = std::min(kMaxRoundSteps, p.taps > kMaxEntryTaps ? fitting : layout.steps);
    layout.entry_bytes = Entries::bytes(std::min(p.taps, kMaxEntryTaps));
    launch_tiles<T>(device, call, p, layout, ceil_div(p.outs, ceil_div(p.outs, kMaxColumns)));
  };
  return on_tensor_cores(p, {p.x, p.y}, convolution_kernel<float, kColumnBlock>, run);
}

void convolve(const Device& device, Call& call, const Convolution& p) {
  if (!convolve_in_tiles(device, call, p, {})) convolve_directly(device, call, p);
}

bool convolve_and_normalise(const Device& device, Call& call, const Convolution& p,
                            const NormOperands& norm) {
  return p.out_channels() <= StagedNorm::kMaxChannels &&
         p.outs * byte_width(p.dtype) % sizeof(uint4) == 0 &&
         norm.residual.aligned(sizeof(uint4)) && convolve_in_tiles(device, call, p, norm);
}

}  // namespace jaxops::sparse

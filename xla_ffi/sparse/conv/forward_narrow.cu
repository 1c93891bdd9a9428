// The implicit GEMM for groups of up to 32 outputs. Their weights stay in L1, so the time goes on
// the latency of the gathers, which many independent warps hide best.
//
// It is parallel over groups and rows. A warp owns one or two tiles of 16 rows, and loads both
// operands straight into mma.sync fragments. A *step* is four vectors of K, one for each of the
// four lanes that share a row. That permutes K, which does no harm, since the weights are permuted
// alike.
#include "sparse/conv/dispatch.cuh"
#include "sparse/conv/implicit_gemm.cuh"

namespace jaxops::sparse {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kStepVectors = 4;
constexpr int kMaxColumns = 32;
constexpr int kStepsAtOnce = 2;  // whose gathers a warp has in flight; more would cost it warps

// With 32 columns, a step's weights take more of L1's bandwidth than one tile's rows, so two tiles
// share them.
template <int columns>
constexpr int kTiles = columns / 16;

template <typename T, int columns>
using Sums = WarpAccumulators<T, columns, columns / 4>;

struct Layout : ImplicitGemm {
  int steps, map_tile_bytes;
  uint4* weights;  // by kernel, group, step, eight columns, and lane
};

// Adds one step: a vector of the lane's two rows in each tile, times the weights that start at
// `weights`.
template <typename T, int columns>
__device__ __forceinline__ void multiply(const uint4 (&rows)[kTiles<columns>][2],
                                         const uint4* weights,
                                         Sums<T, columns> (&sums)[kTiles<columns>]) {
  const auto rounded = [](uint32_t word) { return round_operand<T>(word); };
#pragma unroll
  for (int j = 0; j < columns / 8; ++j) {
    const uint4 b = __ldg(weights + j * kWarpSize);
#pragma unroll
    for (int t = 0; t < kTiles<columns>; ++t) {
      const uint4 &one = rows[t][0], &two = rows[t][1];
      const uint32_t first[] = {rounded(one.x), rounded(two.x), rounded(one.y), rounded(two.y)};
      const uint32_t second[] = {rounded(one.z), rounded(two.z), rounded(one.w), rounded(two.w)};
      warp_mma<T>(sums[t].at + 4 * j, first, b.x, b.y);
      warp_mma<T>(sums[t].at + 4 * j, second, b.z, b.w);
    }
  }
}

// The steps that a warp takes, in shared memory. The list is filled up to kStepsAtOnce with a step
// that lies past the end of K.
struct StepList {
  alignas(uint32_t) uint8_t at[kMaxStretches + kStepsAtOnce];

  // Returns how many bits of `steps` are set.
  __device__ int fill(uint64_t steps) {
    const int lane = threadIdx.x % kWarpSize;
    int count = 0;
#pragma unroll
    for (int first = 0; first < kMaxStretches; first += kWarpSize) {
      const uint32_t word = steps >> first;
      if (word >> lane & 1) at[count + __popc(word & ((1u << lane) - 1))] = first + lane;
      count += __popc(word);
    }
    if (lane < kStepsAtOnce) at[count + lane] = kMaxStretches;
    __syncwarp();
    return count;
  }
};

// A warp does little work, so it matters that addresses are cheap: every buffer shares all batch
// axes or none.
template <typename T, int columns>
__global__ void __launch_bounds__(kThreads, blocks_that_fit(kThreads, kTiles<columns> == 1 ? 8 : 5))
    narrow_kernel(const __grid_constant__ ConvParams p, const __grid_constant__ Layout layout) {
#if __CUDA_ARCH__ >= 800
  constexpr int kStepWeights = columns * kStepVectors, kOwnTiles = kTiles<columns>;
  constexpr int kOwnRows = kOwnTiles * kWarpRows;
  __shared__ StepList lists[kWarps];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  int row_tile = blockIdx.x;
  const int group = layout.groups.divmod(row_tile);

  // The prologue: load the warp's rows of the map, and list the steps in which they have a tap.
  const int live_rows = min(max(__ldg(p.count.contiguous_item<const int>(item)), 0), p.rows);
  int row = (row_tile * kWarps + warp) * kOwnRows + lane % kOwnRows;
  if (p.order && row < p.rows) row = __ldg(p.order.contiguous_item<const int>(item) + row);
  const auto map_memory = [&](int tile) {
    return dynamic_shared<char>() + tile * layout.map_tile_bytes;
  };
  const auto map = [&](int t) { return MapTile(map_memory(warp * kOwnTiles + t), p.sources); };
#pragma unroll
  for (int t = 0; t < kOwnTiles; ++t) {
    const int own = t == 0 ? row : __shfl_down_sync(kFullWarpMask, row, t * kWarpRows);
    map(t).start_load(p.table.contiguous_item<const int>(item), p.taps, p.taps,
                      in_range(own, live_rows) ? own : -1);
  }
  const Epilogue epilogue(p, layout.norm, map_memory(kWarps * kOwnTiles));
  if (layout.norm.mean) {
    const NormOperands& norm = layout.norm;
    __builtin_assume(!norm.mean.runs && !norm.var.runs && !norm.scale.runs && !norm.bias.runs);
    epilogue.stage_norm(item);
    __syncthreads();
  }
  const Stretches all{0, layout.steps, kStepVectors, 0};
  unsigned taps = 0;
#pragma unroll
  for (int t = 0; t < kOwnTiles; ++t) taps |= map(t).finish_load(p.taps);
  const int steps = lists[warp].fill(all.touching(layout, taps));

  // The main loop. This lane's two rows of each MMA are adjacent rows of the map.
  const int own_rows = lane / 4 * 2;
  const uint4* const x =
      opaque(layout.x.contiguous_item<const uint4>(item) + group * layout.tap_vectors.value());
  const int64_t matrix = (p.items_per_kernel == 1 ? item : 0) * p.groups + group;
  const uint4* const weights = opaque(layout.weights + matrix * layout.steps * kStepWeights + lane);
  Sums<T, columns> sums[kOwnTiles];
#pragma unroll 1
  for (int first = 0; first < steps; first += kStepsAtOnce) {
    const auto taken =
        *reinterpret_cast<const Vector<uint8_t, kStepsAtOnce>*>(lists[warp].at + first);
    uint4 rows[kStepsAtOnce][kOwnTiles][2] = {};
#pragma unroll
    for (int i = 0; i < kStepsAtOnce; ++i) {
      int tap = taken.at[i] * kStepVectors + lane % kStepVectors;
      const unsigned vector = layout.tap_vectors.divmod(tap);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) {
        const auto sources = map(t).template sources_of<2>(min(tap, p.taps), own_rows);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const char* const address = reinterpret_cast<const char*>(x + vector) +
                                      uint64_t{sources.at[r]} * layout.row_bytes;
          load_early_if(rows[i][t][r], address, sources.at[r] < unsigned(p.sources));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kStepsAtOnce; ++i) {
      // Even the first is behind a branch, or ptxas would start it before the last gather.
      if (taken.at[i] == kMaxStretches) break;
      multiply<T, columns>(rows[i], weights + unsigned{taken.at[i]} * kStepWeights, sums);
    }
  }

  const OutputArrays<T> output{p.bias.contiguous_item<const T>(item),
                               layout.norm.residual.contiguous_item<const T>(item),
                               p.y.contiguous_item<T>(item), live_rows};
#pragma unroll
  for (int t = 0; t < kOwnTiles; ++t) {
    const int y_rows[] = {__shfl_sync(kFullWarpMask, row, t * kWarpRows + own_rows),
                          __shfl_sync(kFullWarpMask, row, t * kWarpRows + own_rows + 1)};
    epilogue.store(sums[t], output, y_rows, group, 0);
  }
#endif
}

// Runs before the convolution, and lays the weights out as B fragments. A block takes one step.
template <typename T, int columns>
__global__ void __launch_bounds__(columns* kStepVectors)
    arrange_kernel(const __grid_constant__ ConvParams p, const __grid_constant__ Layout layout,
                   int64_t kernels) {
  if (grid_item() >= kernels) return;
  const int vector = blockIdx.x % layout.steps * kStepVectors + threadIdx.x % kStepVectors;
  const int out = operand_column(threadIdx.x / kStepVectors, columns / 4);
  layout.weights[(grid_item() * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x] =
      layout.weight_vector<T>(p, grid_item(), blockIdx.x / layout.steps, vector, out);
}

template <typename T, int columns>
void launch_narrow(const Device& device, Call& call, const ConvParams& p, Layout layout) {
  const int64_t steps = int64_t{p.groups} * layout.steps;
  layout.weights =
      call.scratch<uint4>("weights", product({p.kernels(), steps, columns, kStepVectors}));
  launch(device, arrange_kernel<T, columns>, item_grid(steps, p.kernels()), columns * kStepVectors,
         0, p, layout, p.kernels());
  constexpr int kBlockTiles = kWarps * kTiles<columns>;
  launch(device, narrow_kernel<T, columns>,
         item_grid(ceil_div(p.rows, kBlockTiles * kWarpRows) * p.groups, p.items), kThreads,
         kBlockTiles * layout.map_tile_bytes + Epilogue::shared_bytes(p, layout.norm), p, layout);
}

}  // namespace

bool has_mma_sync() { return attributes_of(narrow_kernel<float, kMaxColumns>).ptxVersion >= 80; }

bool convolve_narrow(const Device& device, Call& call, const ConvParams& p,
                     const ImplicitGemm& gemm) {
  const int64_t steps = ceil_div(int64_t{p.taps} * gemm.tap_vectors.value(), kStepVectors);
  if (p.outs > kMaxColumns || p.taps > kMaxMapTaps || steps > kMaxStretches ||
      call.shares_in_part())
    return false;
  const Layout layout{gemm, int(steps), MapTile::bytes(p.taps), nullptr};
  dispatch_tensor_core_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    if (p.outs <= kMaxColumns / 2)
      return launch_narrow<T, kMaxColumns / 2>(device, call, p, layout);
    launch_narrow<T, kMaxColumns>(device, call, p, layout);
  });
  return true;
}

}  // namespace jaxops::sparse

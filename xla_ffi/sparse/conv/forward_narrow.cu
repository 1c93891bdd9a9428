// The implicit GEMM for groups of up to 32 outputs. Their weights stay in L1, so the time goes on
// the latency of the gathers, which many independent warps hide best.
//
// It is parallel over groups and rows. A warp owns 16 rows, and loads both operands straight into
// mma.sync fragments. A *step* is four vectors of K, one for each of the four lanes that share a
// row. That permutes K, which does no harm, since the weights are permuted alike.
#include "sparse/conv/dispatch.cuh"
#include "sparse/conv/implicit_gemm.cuh"

namespace jaxops::sparse {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kStepVectors = 4;
constexpr int kMaxColumns = 32;
constexpr int kStepsAtOnce = 2;  // whose gathers a warp has in flight; more would cost it warps

struct Layout : ImplicitGemm {
  int steps, map_tile_bytes;
  uint4* weights;  // by kernel, group, step, eight columns, and lane
};

// Adds one step: a vector of each of the lane's two rows, times the weights that start at
// `weights`.
template <typename T, int columns>
__device__ __forceinline__ void multiply(const uint4 (&rows)[2], const uint4* weights,
                                         float (&sums)[columns / 2]) {
  const auto rounded = [](uint32_t word) { return round_operand<T>(word); };
  const uint32_t first[] = {rounded(rows[0].x), rounded(rows[1].x), rounded(rows[0].y),
                            rounded(rows[1].y)};
  const uint32_t second[] = {rounded(rows[0].z), rounded(rows[1].z), rounded(rows[0].w),
                             rounded(rows[1].w)};
#pragma unroll
  for (int j = 0; j < columns / 8; ++j) {
    const uint4 b = __ldg(weights + j * kWarpSize);
    warp_mma<T>(sums + 4 * j, first, b.x, b.y);
    warp_mma<T>(sums + 4 * j, second, b.z, b.w);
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
__global__ void __launch_bounds__(kThreads, blocks_that_fit(kThreads, 8))
    narrow_kernel(const __grid_constant__ ConvParams p, const __grid_constant__ Layout layout) {
#if __CUDA_ARCH__ >= 800
  constexpr int kStepWeights = columns * kStepVectors;
  __shared__ StepList lists[kWarps];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  int row_tile = blockIdx.x;
  const int group = layout.groups.divmod(row_tile);

  // The prologue: load the warp's rows of the map, and list the steps in which they have a tap.
  const int live_rows = min(max(__ldg(p.count.contiguous_item<const int>(item)), 0), p.rows);
  int row = (row_tile * kWarps + warp) * kWarpRows + lane % kWarpRows;
  if (p.order && row < p.rows) row = __ldg(p.order.contiguous_item<const int>(item) + row);
  const MapTile map(dynamic_shared<char>() + warp * layout.map_tile_bytes, p.sources);
  map.start_load(p.table.contiguous_item<const int>(item), p.taps, p.taps,
                 in_range(row, live_rows) ? row : -1);
  const Epilogue epilogue(p, layout.norm, dynamic_shared<char>() + kWarps * layout.map_tile_bytes);
  if (layout.norm.mean) {
    const NormOperands& norm = layout.norm;
    __builtin_assume(!norm.mean.runs && !norm.var.runs && !norm.scale.runs && !norm.bias.runs);
    epilogue.stage_norm(item);
    __syncthreads();
  }
  const Stretches all{0, layout.steps, kStepVectors, 0};
  const int steps = lists[warp].fill(all.touching(layout, map.finish_load(p.taps)));

  // The main loop. This lane's two rows of the MMA are adjacent rows of the map.
  const int own_rows = lane / 4 * 2;
  const uint4* const x =
      opaque(layout.x.contiguous_item<const uint4>(item) + group * layout.tap_vectors.value());
  const int64_t matrix = (p.items_per_kernel == 1 ? item : 0) * p.groups + group;
  const uint4* const weights = opaque(layout.weights + matrix * layout.steps * kStepWeights + lane);
  WarpAccumulators<T, columns, columns / 4> sums;
#pragma unroll 1
  for (int first = 0; first < steps; first += kStepsAtOnce) {
    const auto taken =
        *reinterpret_cast<const Vector<uint8_t, kStepsAtOnce>*>(lists[warp].at + first);
    uint4 rows[kStepsAtOnce][2] = {};
#pragma unroll
    for (int i = 0; i < kStepsAtOnce; ++i) {
      int tap = taken.at[i] * kStepVectors + lane % kStepVectors;
      const unsigned vector = layout.tap_vectors.divmod(tap);
      const auto sources = map.sources_of<2>(min(tap, p.taps), own_rows);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const char* const address =
            reinterpret_cast<const char*>(x + vector) + uint64_t{sources.at[r]} * layout.row_bytes;
        load_early_if(rows[i][r], address, sources.at[r] < unsigned(p.sources));
      }
    }
#pragma unroll
    for (int i = 0; i < kStepsAtOnce; ++i) {
      // Even the first is behind a branch, or ptxas would start it before the last gather.
      if (taken.at[i] == kMaxStretches) break;
      multiply<T, columns>(rows[i], weights + unsigned{taken.at[i]} * kStepWeights, sums.at);
    }
  }

  const OutputArrays<T> output{p.bias.contiguous_item<const T>(item),
                               layout.norm.residual.contiguous_item<const T>(item),
                               p.y.contiguous_item<T>(item), live_rows};
  const int y_rows[] = {__shfl_sync(kFullWarpMask, row, own_rows),
                        __shfl_sync(kFullWarpMask, row, own_rows + 1)};
  epilogue.store(sums, output, y_rows, group, 0);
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
  launch(device, narrow_kernel<T, columns>,
         item_grid(ceil_div(p.rows, kWarps * kWarpRows) * p.groups, p.items), kThreads,
         kWarps * layout.map_tile_bytes + Epilogue::shared_bytes(p, layout.norm), p, layout);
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

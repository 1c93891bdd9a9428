// Pairwise overlaps on CUDA. Few pairs of bounding boxes meet, so both passes first sift the pairs,
// and queue those that need work so that warps stay full.
#include "common/launch.cuh"
#include "convex/table.h"

namespace jaxops::convex {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlockPairs = 8192;
constexpr int kMaxWarps = 8;  // that share one shape's gradient
constexpr int kOthersPerWarp = 1024;

// Parallel over stretches of the flat result.
template <typename V>
__global__ void __launch_bounds__(kThreads)
    overlaps_kernel(const __grid_constant__ PairTables<V> tables, const Divisor rows,
                    const Divisor cols, int64_t size, int block_pairs, const AnyFloatsOut out) {
  __shared__ uint16_t queue[kMaxBlockPairs];
  __shared__ int queued;
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();

  const int64_t first = int64_t{blockIdx.x} * block_pairs;
  const int64_t first_row = first / cols.value(), first_item = first_row / rows.value();
  const int col_0 = first - first_row * cols.value(), row_0 = first_row - first_item * rows.value();
  const int64_t first_col = first_item * cols.value();
  // The rows of both tables for the block's pair i, less those of its first item and row.
  const auto locate = [&](int i, int& row, int& col) {
    row = col_0 + i;
    col = cols.take(row);
    col += rows.divide(row_0 + row) * cols.value();
  };

  const int count = min(int64_t{block_pairs}, size - first);
  const auto* const row_bounds = tables.a.bounds + first_row;
  const auto* const col_bounds = tables.b.bounds + first_col;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    int row, col;
    locate(i, row, col);
    const auto one = row_bounds[row], other = col_bounds[col];
    if (tables.needs_work(one, other)) queue[atomicAdd(&queued, 1)] = i;
    // Even for a queued pair, so that whole sectors are written.
    out.store(first + i, tables.plain_value(one, other));
  }
  __syncthreads();
  for (int next = threadIdx.x; next < queued; next += kThreads) {
    int row, col;
    locate(queue[next], row, col);
    out.store(first + queue[next], tables.overlap(first_row + row, first_col + col).value());
  }
}

// A block for each shape of one operand. Which thread takes which pair depends on the data alone,
// and so does the order of the sums.
template <typename V>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    gradient_kernel(const __grid_constant__ PairTables<V> tables,
                    const __grid_constant__ Batched d_out, bool second, int64_t rows,
                    const __grid_constant__ Batched result) {
  using Real = typename V::Real;
  __shared__ int queues[kMaxWarps][2 * kWarpSize];
  __shared__ Point<Real> warp_sums[kMaxWarps][V::kCapacity];
  if (grid_item() >= rows) return;
  Gatherer<V> shape(tables, d_out, second, grid_item());
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int* const queue = queues[warp];

  int queued = 0;
  for (int base = warp * kWarpSize; base < shape.others() || queued > 0;) {
    for (; base < shape.others() && queued < kWarpSize; base += blockDim.x) {
      const bool wanted = base + lane < shape.others() && shape.hears_from(base + lane);
      const unsigned votes = __ballot_sync(kWholeWarp, wanted);
      if (wanted) queue[queued + __popc(votes & ((1u << lane) - 1))] = base + lane;
      queued += __popc(votes);
    }
    __syncwarp();
    const int taken = min(queued, kWarpSize);
    queued -= taken;
    if (lane < taken) shape.add(queue[queued + lane]);
    __syncwarp();
  }

  for (int i = 0; i < shape.corners(); ++i) {
    Point<Real> sum = shape.sum().at[i];
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      sum += {__shfl_xor_sync(kWholeWarp, sum.x, step), __shfl_xor_sync(kWholeWarp, sum.y, step)};
    }
    if (lane == 0) warp_sums[warp][i] = sum;
  }
  shape.sum().spoilt = __syncthreads_or(shape.sum().spoilt);
  if (threadIdx.x > 0) return;
  for (int i = 0; i < shape.corners(); ++i) {
    Point<Real> sum{};
    for (int other = 0; other < blockDim.x / kWarpSize; ++other) sum += warp_sums[other][i];
    shape.sum().at[i] = sum;
  }
  shape.write(result);
}

}  // namespace

void pairwise_overlaps(const Device& device, const Pairs& p, const Batched& out, Call& call) {
  // Long stretches fill the queue, but every multiprocessor should get a few.
  const int64_t blocks_wanted = 4 * device_attribute(cudaDevAttrMultiProcessorCount);
  const int block_pairs =
      std::min<int64_t>(ceil_div(p.size(), blocks_wanted * kThreads) * kThreads, kMaxBlockPairs);
  dispatch_variant(out.dtype, p.points(), [&](auto variant) {
    using V = decltype(variant);
    launch(device, overlaps_kernel<V>, item_grid(ceil_div(p.size(), block_pairs), 1), kThreads, 0,
           PairTables<V>(device, p, call), Divisor(p.a.count), Divisor(p.b.count), p.size(),
           block_pairs, out.own_floats(0));
  });
}

void pairwise_overlaps_backward(const Device& device, const Pairs& p, const Batched& d_out,
                                const Batched& d_a, const Batched& d_b, Call& call) {
  dispatch_variant((d_a ? d_a : d_b).dtype, p.points(), [&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    for (const bool second : {false, true}) {
      const Batched& result = second ? d_b : d_a;
      const int64_t rows = result ? p.items * (second ? p.b : p.a).count : 0;
      const int warps =
          std::clamp<int>(ceil_div((second ? p.a : p.b).count, kOthersPerWarp), 1, kMaxWarps);
      launch(device, gradient_kernel<V>, item_grid(1, rows), warps * kWarpSize, 0, tables, d_out,
             second, rows, result);
    }
  });
}

}  // namespace jaxops::convex

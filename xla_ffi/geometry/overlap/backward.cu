// The gradients of pairwise overlaps on CUDA. One launch serves both operands.
//
// A block takes a few shapes of one operand. As in the forward pass, the pairs that pass the broad
// phase are compacted into a queue. Here each warp has its own queue, and adds its gradients to its
// own sums in shared memory. Which lane takes which pair depends on the data alone, so the result
// is deterministic.
#include "core/cuda/launch.cuh"
#include "geometry/overlap/pairwise.h"

namespace jaxops::geometry {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kTestsAtOnce = 4;        // broad-phase tests whose loads a thread has in flight
constexpr int kMaxBlockShapes = 64;    // so that a queue entry names its shape in a byte
constexpr int kPairsPerBlock = 16384;  // to test: typically one narrow-phase round for each warp
constexpr int64_t kSumsBudget = 24 << 10;  // bytes, which leaves room for four resident blocks

// How one operand's shapes are divided among blocks. A block has `shapes` of them, `blocks` apart.
// Several warps share the partners of each shape, so that one large shape does not keep the others
// waiting.
template <typename V>
struct Partition {
  OperandGradient<V> side;
  int blocks = 0, shapes = 0, warps_per_shape_log2 = 0;

  size_t sums_bytes() const {
    return (shapes * side.own().points << warps_per_shape_log2) * sizeof(Point<typename V::Real>);
  }

  Partition(const OperandGradient<V>& side, int warps) : side(side) {
    const int64_t partners = std::max(side.other().count, 1);
    warps_per_shape_log2 =
        std::min(ceil_log2(ceil_div(partners, kTestsAtOnce * kWarpSize)), ceil_log2(warps));
    shapes = 1;
    const int64_t most =
        std::min<int64_t>({kPairsPerBlock / partners, kSumsBudget / int64_t(sums_bytes()),
                           side.rows() / (2 * device_attribute(cudaDevAttrMultiProcessorCount))});
    const int64_t wanted = ceil_div(side.rows(), std::clamp<int64_t>(most, 1, kMaxBlockShapes));
    require(wanted < 1 << 30, "there are too many shapes for one call");
    blocks = wanted;
    shapes = blocks ? ceil_div(side.rows(), blocks) : 0;
  }
};

template <typename V>
struct Partitions {
  Partition<V> at[2];
};

// The pairs that have passed a warp's broad phase, and wait for its narrow phase. The broad phase
// stops once a warp's worth is queued, and its last round adds at most kTestsAtOnce for each lane.
struct PairQueue {
  int partner[(kTestsAtOnce + 1) * kWarpSize];
  uint8_t shape[(kTestsAtOnce + 1) * kWarpSize];
};

// One of a block's shapes, in shared memory.
template <typename Real>
struct BlockShape {
  Bounds<Real> bounds;
  int64_t item;
  const Bounds<Real>* partners;
  int index, is_nan;
};

// The broad phase: a warp tests a shape against the partners `first + k * stride + lane`, for k <
// kTestsAtOnce, and appends those that pass to its queue.
template <typename Real>
__device__ __forceinline__ void broad_phase(const BlockShape<Real>* block_shapes, int shape,
                                            int first, int stride, int partners, int lane,
                                            PairQueue& queue, int& queued) {
  const Bounds<Real> bounds = block_shapes[shape].bounds;
  const Bounds<Real>* const others = block_shapes[shape].partners;
  unsigned hits = 0;
#pragma unroll
  for (int k = 0; k < kTestsAtOnce; ++k) {
    const unsigned partner = first + k * stride + lane;
    const bool meets = bounds.meets(load_bounds(others + min(partner, partners - 1)));
    hits |= unsigned(meets & (partner < partners)) << k;
  }
  // In each round, every lane that has hits left appends one.
  for (unsigned votes; (votes = __ballot_sync(kFullWarpMask, hits)); hits &= hits - 1) {
    const int place = queued + __popc(votes & ((1u << lane) - 1));
    queued += __popc(votes);
    if (!hits) continue;
    queue.partner[place] = first + (__ffs(hits) - 1) * stride + lane;
    queue.shape[place] = shape;
  }
}

// A segmented reduction. Each lane has a gradient of `shape`, which is -1 for an idle lane.
// Those of one shape are in adjacent lanes, and the first of them adds their sum to that shape's
// corners in `sums`. The lanes' gradients are then zero again.
template <typename Real, typename Gradient>
__device__ __forceinline__ void flush_gradients(Gradient& gradient, int shape, int points, int lane,
                                                Point<Real>* sums, int first_shape) {
  const unsigned same = __match_any_sync(kFullWarpMask, shape);
  for (int i = 0; i < points; ++i) {
    Point<Real> sum = gradient.at[i];
    if (!__any_sync(kFullWarpMask, sum.x != 0 || sum.y != 0)) continue;
    gradient.at[i] = {};
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const Point<Real> next{__shfl_down_sync(kFullWarpMask, sum.x, step),
                             __shfl_down_sync(kFullWarpMask, sum.y, step)};
      if (same >> lane >> step & 1) sum += next;
    }
    if (shape >= 0 && lane == __ffs(same) - 1) sums[(first_shape + shape) * points + i] += sum;
  }
  gradient.is_nan = false;
}

template <typename V>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, sizeof(typename V::Real) == 4 ? 2 : 1)
    gradient_kernel(const __grid_constant__ Partitions<V> partitions) {
  using Real = typename V::Real;
  __shared__ PairQueue queues[kMaxWarps];
  __shared__ BlockShape<Real> block_shapes[kMaxBlockShapes];

  // The prologue: find the block's operand and shapes, stage those, and zero their sums.
  const bool is_later = blockIdx.x >= partitions.at[0].blocks;
  const Partition<V>& partition = partitions.at[is_later];
  const OperandGradient<V>& side = partition.side;
  const int block = blockIdx.x - (is_later ? partitions.at[0].blocks : 0);
  const auto row_of = [&](int shape) { return int64_t{shape} * partition.blocks + block; };
  const int shapes = partition.shapes - (row_of(partition.shapes - 1) >= side.rows());
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  const int warps_per_shape = 1 << partition.warps_per_shape_log2,
            warp_in_shape = warp & (warps_per_shape - 1), stride = warps_per_shape * kWarpSize;
  const int points = side.own().points, partners = side.other().count;
  Point<Real>* const sums = dynamic_shared<Point<Real>>();  // (warps_per_shape, shapes, points)
  PairQueue& queue = queues[warp];
  if (const int64_t row = row_of(threadIdx.x); threadIdx.x < shapes) {
    block_shapes[threadIdx.x] = {side.tables.search_bounds(load_bounds(side.own().bounds + row)),
                                 row / side.own().count, side.partners(row / side.own().count),
                                 int(row % side.own().count), false};
  }
  for (int i = threadIdx.x; i < warps_per_shape * shapes * points; i += blockDim.x) sums[i] = {};
  __syncthreads();

  // The main loop: each warp alternates between the broad phase, until it has a pair for every
  // lane, and the narrow phase on those pairs. A lane keeps adding to its own gradient until some
  // lane's shape changes.
  int queued = 0, shape = partners > 0 ? warp >> partition.warps_per_shape_log2 : shapes;
  int first_partner = warp_in_shape * kWarpSize, own_shape = -1;
  typename OperandGradient<V>::Gradient gradient(points);
  while (true) {
    while (shape < shapes && queued < kWarpSize) {
      broad_phase(block_shapes, shape, first_partner, stride, partners, lane, queue, queued);
      first_partner += kTestsAtOnce * stride;
      if (first_partner < partners) continue;
      first_partner = warp_in_shape * kWarpSize;
      shape += blockDim.x / kWarpSize >> partition.warps_per_shape_log2;
    }
    __syncwarp();
    const int taken = min(queued, kWarpSize);
    queued -= taken;
    const int next_shape = lane < taken ? queue.shape[queued + lane] : -1;
    if (__any_sync(kFullWarpMask, next_shape != own_shape && own_shape >= 0)) {
      if (gradient.is_nan) atomicOr(&block_shapes[own_shape].is_nan, 1);
      flush_gradients(gradient, own_shape, points, lane, sums, warp_in_shape * shapes);
    }
    if (taken == 0) break;
    own_shape = next_shape;
    if (own_shape >= 0)
      side.add(block_shapes[own_shape].item, block_shapes[own_shape].index,
               queue.partner[queued + lane], gradient);
    __syncwarp();
  }
  __syncthreads();

  // The epilogue: add up the warps' sums, and then a thread writes each shape's gradient.
  for (int i = threadIdx.x; i < shapes * points; i += blockDim.x) {
    for (int other = 1; other < warps_per_shape; ++other)
      sums[i] += sums[other * shapes * points + i];
  }
  __syncthreads();
  if (threadIdx.x >= shapes) return;
  typename OperandGradient<V>::Gradient total(0);
  total.is_nan = block_shapes[threadIdx.x].is_nan;
  for (int i = 0; i < points; ++i) total.at[i] = sums[threadIdx.x * points + i];
  side.write(row_of(threadIdx.x), total);
}

}  // namespace

void pairwise_overlaps_backward(const Device& device, const PairParams& p, const Batched& out,
                                const Batched& d_out, const Batched& d_a, const Batched& d_b,
                                Call& call) {
  p.dispatch([&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    const OperandGradient<V> of_a{tables, out, d_out, d_a, false},
        of_b{tables, out, d_out, d_b, true};
    // If an operand that gets a gradient has fewer shapes than there are multiprocessors, the call
    // lasts as long as one of them takes, so each shape gets more warps.
    const auto has_few = [](const OperandGradient<V>& side) {
      return side.rows() > 0 && side.rows() <= device_attribute(cudaDevAttrMultiProcessorCount);
    };
    const int warps = has_few(of_a) || has_few(of_b) ? kMaxWarps : kMaxWarps / 2;
    Partitions<V> partitions{{Partition<V>(of_a, warps), Partition<V>(of_b, warps)}};
    // The blocks with the most partners to test start first.
    if (p.a.count > p.b.count) std::swap(partitions.at[0], partitions.at[1]);
    launch(device, gradient_kernel<V>, partitions.at[0].blocks + partitions.at[1].blocks,
           warps * kWarpSize,
           std::max(partitions.at[0].sums_bytes(), partitions.at[1].sums_bytes()), partitions);
  });
}

}  // namespace jaxops::geometry

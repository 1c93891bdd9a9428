// Farthest point sampling on CUDA. A block takes one cloud, or for a large one a cluster does.
//
// The steps depend on each other, so the time is that of one step's latency: an update of
// `nearest`, and one maximum over all the cloud's threads.
#include "core/cuda/cluster.cuh"
#include "core/cuda/warp.cuh"
#include "points/farthest/math.h"

namespace jaxops::points {
namespace {

constexpr int kMaxThreads = 1024, kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kPointsPerThread = 4;  // without a tree; fewer warps make the maximum quicker
static_assert(kMaxThreads == kMaxBuckets && kFanOut == kWarpSize);

// The key falls as the distance grows, and that of a retired point is the largest.
template <typename Real>
__device__ __forceinline__ Farthest<Real> farthest_of_warp(const Farthest<Real>& own) {
  constexpr Bits<Real> kNone = ~Bits<Real>{0};
  const Bits<Real> key = own.nearest >= 0 ? kNone - 1 - bit_cast<Bits<Real>>(own.nearest) : kNone;
  const Bits<Real> least = warp_min(key);
  const uint32_t index = warp_min(key == least ? own.index : kNoPoint);
  if (least == kNone) return Farthest<Real>::none();
  return {bit_cast<Real>(kNone - 1 - least), index};
}

// Two buffers take turns from step to step, so that one barrier is enough. Every warp repeats the
// second stage.
template <typename Real>
__device__ __forceinline__ Farthest<Real> farthest_of_block(const Farthest<Real>& own,
                                                            unsigned round) {
  __shared__ Farthest<Real> of_warps[2][kMaxWarps];
  Farthest<Real>* const buffer = of_warps[round % 2];
  const unsigned lane = threadIdx.x % kWarpSize;
  const Farthest<Real> of_warp = farthest_of_warp(own);
  if (lane == 0) buffer[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  return farthest_of_warp(lane < blockDim.x / kWarpSize ? buffer[lane] : Farthest<Real>::none());
}

template <typename Real>
__device__ __forceinline__ Farthest<Real> farthest_of_cluster(const Farthest<Real>& of_block,
                                                              unsigned round,
                                                              ClusterExchange& cluster) {
  const uint64_t bits = bit_cast<Bits<Real>>(of_block.nearest);
  const uint4* const messages =
      cluster.exchange({uint32_t(bits), uint32_t(bits >> 32), of_block.index, 0}, round);
  const uint4 other = messages[min(threadIdx.x % kWarpSize, gridDim.x - 1)];
  return farthest_of_warp(
      Farthest<Real>{bit_cast<Real>(Bits<Real>(uint64_t{other.y} << 32 | other.x)), other.z});
}

// The loop over the steps. update(pick) lowers this thread's points, and returns their farthest.
template <bool kMayBeCluster = false, typename Real, typename Update>
__device__ __forceinline__ void take_steps(const FarthestParams& p, int64_t item,
                                           const Farthest<Real>& first, const Update& update) {
  __shared__ ClusterExchange cluster;
  const bool is_cluster = kMayBeCluster && gridDim.x > 1;
  const auto choose = [&](const Farthest<Real>& own, unsigned round) {
    const Farthest<Real> of_block = farthest_of_block(own, round);
    return (is_cluster ? farthest_of_cluster(of_block, round, cluster) : of_block).index;
  };
  if (is_cluster) cluster.open();
  uint32_t* const picks = p.picks.contiguous_item<uint32_t>(item);
  uint32_t pick = first_pick<Real>(p, item, choose(first, 0));
  int step = 0;
  for (; step < p.samples && in_range(pick, p.cloud.count); ++step) {
    if (threadIdx.x == 0 && blockIdx.x == 0) picks[step] = pick;
    pick = choose(update(pick), step + 1);
  }
  if (is_cluster) cluster.close();
  if (blockIdx.x > 0) return;
  for (int64_t rest = int64_t{step} + threadIdx.x; rest < p.samples; rest += blockDim.x)
    picks[rest] = kNoPoint;
}

// A point of a cloud of up to three dimensions, whose first row is `rows`.
template <typename Real>
__device__ __forceinline__ Point<Real> point_of(const Real* rows, int dims, uint32_t index) {
  const Real* const own = rows + uint64_t{index} * unsigned(dims);
  return {{__ldg(own), dims > 1 ? __ldg(own + 1) : 0, dims > 2 ? __ldg(own + 2) : 0}};
}

// A small cloud of up to three dimensions stays in registers. A thread owns every blockDim.x-th
// point.
template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    few_points_kernel(const __grid_constant__ FarthestParams p) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const Real* const rows = p.cloud.row<Real>(item, 0);
  const auto index = [](int i) { return i * blockDim.x + threadIdx.x; };
  Point<Real> points[kPointsPerThread] = {};
  Real nearest[kPointsPerThread];
  Farthest<Real> first = Farthest<Real>::none();
#pragma unroll
  for (int i = 0; i < kPointsPerThread; ++i) {
    const bool is_live = p.cloud.is_live<Real>(item, index(i));
    if (is_live) points[i] = point_of(rows, p.cloud.dims, index(i));
    nearest[i] = is_live ? kInfinity<Real> : kRetired<Real>;
    first.consider({nearest[i], index(i)});
  }
  take_steps(p, item, first, [&](uint32_t pick) {
    const Point<Real> point = point_of(rows, p.cloud.dims, pick);
    Farthest<Real> farthest = Farthest<Real>::none();
#pragma unroll
    for (int i = 0; i < kPointsPerThread; ++i) {
      nearest[i] = lowered(nearest[i], distance(points[i], point), index(i) == pick);
      if (nearest[i] > farthest.nearest) farthest = {nearest[i], index(i)};
    }
    return farthest;
  });
}

// Without a tree, each step measures every point. A thread owns every blockDim.x-th, and keeps
// their `nearest` in shared memory if `scratch` is null.
template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    all_points_kernel(const __grid_constant__ FarthestParams p, Real* scratch) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  Real* const nearest = scratch ? scratch + item * p.slots() : dynamic_shared<Real>();
  const Real* const __restrict__ rows = p.cloud.row<Real>(item, 0);
  const uint32_t count = p.cloud.count;
  const int dims = p.cloud.dims;

  Farthest<Real> first = Farthest<Real>::none();
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    nearest[i] = p.cloud.is_live<Real>(item, i) ? kInfinity<Real> : kRetired<Real>;
    first.consider({nearest[i], i});
  }
  take_steps(p, item, first, [&](uint32_t pick) {
    Farthest<Real> farthest = Farthest<Real>::none();
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const Real to_pick =
          row_distance<0>(rows + int64_t{i} * dims, rows + int64_t{pick} * dims, dims);
      const Real own = nearest[i] = lowered(nearest[i], to_pick, i == pick);
      if (own > farthest.nearest) farthest = {own, i};
    }
    return farthest;
  });
}

// A warp lowers the points of some leaves, with a lane for each slot, and returns their farthest.
// It loads several leaves at once, so that it waits for L2 only once.
template <typename Real>
__device__ __forceinline__ Farthest<Real> update_leaves(const ItemTree<const Real>& tree,
                                                        const LeafRange& leaves, Real* nearest,
                                                        const Point<Real>& point, uint32_t pick) {
  constexpr int kAtOnce = 24 / sizeof(Real);  // as many as fit a thread's 64 registers
  const int lane = threadIdx.x % kWarpSize;
  Farthest<Real> farthest = Farthest<Real>::none();
  JAXOPS_NO_UNROLL
  for (int first = leaves.begin; first < leaves.end; first += kAtOnce) {
    Real* const own = nearest + int64_t{first} * kFanOut + lane;
    Point<Real> points[kAtOnce] = {};
    Farthest<Real> before[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= leaves.end) continue;
      points[i] = tree.point(first + i, lane);
      before[i] = {own[i * kFanOut], tree.leaf_indices[first + i][lane]};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce && first + i < leaves.end; ++i) {
      const uint32_t index = before[i].index;
      const Real after = lowered(before[i].nearest, distance(point, points[i]), index == pick);
      own[i * kFanOut] = after;
      farthest.consider({after, index});
    }
  }
  return farthest_of_warp(farthest);
}

// With a tree, each thread keeps one bucket in registers, and tests it against the pick. Its warp
// then updates the buckets that can change. Adjacent buckets tend to change together, so they
// belong to different blocks and warps.
template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    buckets_kernel(const __grid_constant__ FarthestParams p, Real* scratch, int bucket_leaves) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto tree = p.tree.of<const Real>(item);
  const Real* const rows = p.cloud.row<Real>(item, 0);
  Real* const nearest = scratch + item * p.slots();
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  const auto leaves_of = [&](int owner) {
    return LeafRange(p.tree, (owner * kMaxWarps + warp) * gridDim.x + blockIdx.x, bucket_leaves);
  };

  for (int owner = 0; owner < kWarpSize; ++owner) {
    const LeafRange leaves = leaves_of(owner);
    for (int leaf = leaves.begin; leaf < leaves.end; ++leaf) {
      const bool is_live = tree.leaf_indices[leaf][lane] != kNoPoint;
      nearest[int64_t{leaf} * kFanOut + lane] = is_live ? kInfinity<Real> : kRetired<Real>;
    }
  }
  Bucket<Real> bucket = Bucket<Real>::of(tree, leaves_of(lane));
  take_steps<true>(p, item, bucket.farthest, [&](uint32_t pick) {
    const Point<Real> point = point_of(rows, p.cloud.dims, pick);
    unsigned owners = __ballot_sync(kFullWarpMask, bucket.can_change(point, pick));
    for (; owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      const Farthest<Real> farthest = update_leaves(tree, leaves_of(owner), nearest, point, pick);
      if (lane == owner) bucket.farthest = farthest;
    }
    return bucket.farthest;
  });
}

// A cluster makes the buckets smaller but the maximum slower. So it grows while a bucket has
// several leaves, and while there are multiprocessors to spare.
template <typename Real>
void sample_with_tree(const Device& device, const FarthestParams& p, Real* nearest) {
  constexpr int kFewLeaves = 3;
  const int64_t spare = device_attribute(cudaDevAttrMultiProcessorCount) / p.items;
  const int64_t most =
      std::min<int64_t>(spare, max_cluster_blocks(buckets_kernel<Real>, kMaxThreads));
  int blocks = 1;
  while (2 * blocks <= most && p.tree.leaves > kFewLeaves * kMaxBuckets * blocks) blocks *= 2;
  launch_clusters(device, buckets_kernel<Real>, item_grid(blocks, p.items), kMaxThreads, p, nearest,
                  int(ceil_div(p.tree.leaves, kMaxBuckets * blocks)));
}

template <typename Real>
void sample_without_tree(const Device& device, const FarthestParams& p, Real* nearest) {
  constexpr size_t kSharedBudget = 32 << 10;  // which every GPU has, beside the static part
  const dim3 grid = item_grid(1, p.items);
  const int64_t warps = ceil_div(p.cloud.count, kPointsPerThread * kWarpSize);
  const int threads = std::clamp<int64_t>(warps, 1, kMaxWarps) * kWarpSize;
  if (p.cloud.dims <= kSpaceDims && warps <= kMaxWarps)
    return launch(device, few_points_kernel<Real>, grid, threads, 0, p);
  const size_t bytes = p.cloud.count * sizeof(Real);
  const bool fits = bytes <= kSharedBudget;
  launch(device, all_points_kernel<Real>, grid, threads, fits ? bytes : 0, p,
         fits ? nullptr : nearest);
}

}  // namespace

void sample_farthest(const Device& device, const FarthestParams& p, void* nearest) {
  dispatch_real(p.dtype, [&](auto real) {
    using Real = decltype(real);
    (p.tree ? sample_with_tree<Real> : sample_without_tree<Real>)(device, p,
                                                                  static_cast<Real*>(nearest));
  });
}

}  // namespace jaxops::points

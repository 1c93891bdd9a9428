// Farthest point sampling on CUDA. A block takes one cloud.
//
// The steps depend on each other, so the time is that of one step's latency: an update of
// `nearest`, and one block-wide maximum.
#include "core/cuda/warp.cuh"
#include "points/farthest/math.h"

namespace jaxops::points {
namespace {

constexpr int kMaxThreads = 1024, kMaxWarps = kMaxThreads / kWarpSize;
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
__device__ __forceinline__ uint32_t farthest_of_block(const Farthest<Real>& own, int step) {
  __shared__ Farthest<Real> of_warps[2][kMaxWarps];
  Farthest<Real>* const buffer = of_warps[step & 1];
  const unsigned lane = threadIdx.x % kWarpSize;
  const Farthest<Real> of_warp = farthest_of_warp(own);
  if (lane == 0) buffer[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  return farthest_of_warp(lane < blockDim.x / kWarpSize ? buffer[lane] : Farthest<Real>::none())
      .index;
}

// The loop over the steps. update(pick) lowers this thread's points, and returns their farthest.
template <typename Real, typename Update>
__device__ __forceinline__ void take_steps(const FarthestParams& p, int64_t item,
                                           const Farthest<Real>& first, const Update& update) {
  uint32_t* const picks = p.picks.contiguous_item<uint32_t>(item);
  uint32_t pick = first_pick<Real>(p, item, farthest_of_block(first, -1));
  int step = 0;
  for (; step < p.samples && in_range(pick, p.cloud.count); ++step) {
    if (threadIdx.x == 0) picks[step] = pick;
    pick = farthest_of_block(update(pick), step);
  }
  for (int64_t rest = int64_t{step} + threadIdx.x; rest < p.samples; rest += blockDim.x)
    picks[rest] = kNoPoint;
}

// Without a tree, each step measures every point. A thread owns every blockDim.x-th, and keeps
// their `nearest` in shared memory if `scratch` is null. A small cloud stays in L1.
template <typename Real, int kDims>
__global__ void __launch_bounds__(kMaxThreads)
    all_points_kernel(const __grid_constant__ FarthestParams p, Real* scratch) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  Real* const nearest = scratch ? scratch + item * p.slots() : dynamic_shared<Real>();
  const Real* const __restrict__ rows = p.cloud.row<Real>(item, 0);
  const uint32_t count = p.cloud.count;
  const int dims = kDims ? kDims : p.cloud.dims;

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
          row_distance<kDims>(rows + int64_t{i} * dims, rows + int64_t{pick} * dims, dims);
      const Real own = nearest[i] = lowered(nearest[i], to_pick, i == pick);
      if (own > farthest.nearest) farthest = {own, i};
    }
    return farthest;
  });
}

// With a tree, each thread keeps one bucket in registers, and tests it against the pick. Its warp
// then updates the buckets that can change, with a lane for each slot of a leaf. Adjacent buckets
// tend to change together, so they belong to different warps.
template <typename Real>
__global__ void __launch_bounds__(kMaxThreads)
    buckets_kernel(const __grid_constant__ FarthestParams p, Real* scratch) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto tree = p.tree.of<const Real>(item);
  Real* const __restrict__ nearest = scratch + item * p.slots();
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  const auto leaves_of = [&](int owner) { return LeafRange(p.tree, owner * kMaxWarps + warp); };

  for (int leaf = warp; leaf < p.tree.leaves; leaf += kMaxWarps) {
    const bool is_live = tree.leaf_indices[leaf][lane] != kNoPoint;
    nearest[int64_t{leaf} * kFanOut + lane] = is_live ? kInfinity<Real> : kRetired<Real>;
  }
  Bucket<Real> bucket = Bucket<Real>::of(tree, leaves_of(lane));
  take_steps(p, item, bucket.farthest, [&](uint32_t pick) {
    const Point<Real> point = p.cloud.point<Real>(item, pick);
    unsigned owners = __ballot_sync(kFullWarpMask, bucket.can_change(point, pick));
    for (; owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      const LeafRange leaves = leaves_of(owner);
      Farthest<Real> farthest = Farthest<Real>::none();
#pragma unroll(16 / sizeof(Real))
      for (int leaf = leaves.begin; leaf < leaves.end; ++leaf) {
        const uint32_t index = tree.leaf_indices[leaf][lane];
        Real& own = nearest[int64_t{leaf} * kFanOut + lane];
        own = lowered(own, distance(point, tree.point(leaf, lane)), index == pick);
        farthest.consider({own, index});
      }
      farthest = farthest_of_warp(farthest);
      if (lane == owner) bucket.farthest = farthest;
    }
    return bucket.farthest;
  });
}

}  // namespace

void sample_farthest(const Device& device, const FarthestParams& p, void* nearest) {
  constexpr int kPointsPerThread = 4;  // fewer warps make the maximum quicker
  constexpr size_t kSharedBudget = 32 << 10;
  dispatch_real(p.dtype, [&](auto real) {
    using Real = decltype(real);
    Real* const scratch = static_cast<Real*>(nearest);
    const dim3 grid = item_grid(1, p.items);
    if (p.tree) return launch(device, buckets_kernel<Real>, grid, kMaxThreads, 0, p, scratch);
    const int64_t warps = ceil_div(p.cloud.count, kPointsPerThread * kWarpSize);
    const size_t bytes = p.cloud.count * sizeof(Real);
    const bool fits = bytes <= kSharedBudget;
    launch(device,
           p.cloud.dims == kSpaceDims ? all_points_kernel<Real, kSpaceDims>
                                      : all_points_kernel<Real, 0>,
           grid, std::clamp<int64_t>(warps, 1, kMaxWarps) * kWarpSize, fits ? bytes : 0, p,
           fits ? nullptr : scratch);
  });
}

}  // namespace jaxops::points

// One step of the fused CRF on two classes, on CUDA. The kernel is persistent: a block takes one
// tile after another, and a thread takes four of a tile's voxels.
//
// For each tile, the block loads the rows of its vertices into shared memory. Each thread slices
// them for its voxels, updates these, and splats into the accumulators in shared memory, which are
// then flushed to the tables. A tile is *plain* if it fits in shared memory and has no voxel that
// is too far. Nearly all are, and the others take a slower general path.
#include "filtering/crf/fused/binary/tile_accumulator.cuh"

namespace jaxops::filtering {
namespace {

template <bool kBackward>
struct Shared {
  TileStorage<kBackward> storages[kLattices];
  ItemArrays arrays;
  Splats pending[kBackward ? kStepPoints : 1];  // each voxel's terms, until their scale is known
};

struct Counts {
  int at[kLattices];  // of a tile's segments
};

template <typename Bilateral, typename Gaussian, bool kIsPlain>
struct Accumulators {
  static constexpr bool kHasFarVoxels = !kIsPlain;
  Bilateral bilateral;
  Gaussian gaussian;
};

// Flushes a tile's sums. `not_finite` has a bit for each lattice, for each of the thread's voxels:
// those then add NaN to their vertices.
template <typename Accumulators>
__device__ __forceinline__ void finish_splat(const Accumulators& accumulators,
                                             unsigned not_finite) {
  __syncthreads();
  accumulators.bilateral.flush();
  accumulators.gaussian.flush();
  JAXOPS_NO_UNROLL
  for (int iter = 0; not_finite; ++iter, not_finite >>= kLattices) {
    if (not_finite & 1) accumulators.bilateral.add_nan(own_place(iter));
    if (not_finite & 2) accumulators.gaussian.add_nan(own_place(iter));
  }
}

// A forward step on one tile. load_inputs(i) gives the inputs of the thread's i-th voxel.
template <int kUnrolled, typename Work, typename Accumulators, typename LoadInputs>
__device__ __forceinline__ void forward_tile(const StepParams& p, const Work& work,
                                             const Accumulators& accumulators,
                                             const LoadInputs& load_inputs) {
  if (p.fields == 0) {
#pragma unroll kUnrolled
    for (int iter = 0; iter < kPointsPerThread; ++iter)
      work.finish(accumulators, load_inputs(iter));
    return;
  }
  unsigned not_finite = 0;
#pragma unroll kUnrolled
  for (int iter = 0; iter < kPointsPerThread; ++iter) {
    if (!is_finite(work.forward(accumulators, load_inputs(iter))))
      not_finite |= 3 << kLattices * iter;
  }
  finish_splat(accumulators, not_finite);
}

// A backward step on one tile. The first loop computes each voxel's gradients and its terms, and
// the second splats those, once the block has agreed on their fixed-point scale.
template <typename Work, typename Accumulators>
__device__ __forceinline__ void backward_tile(const StepParams& p, const Work& work,
                                              Accumulators& accumulators,
                                              typename Work::Sums& sums) {
  Splats* const pending = dynamic_shared<Shared<true>>()->pending;
  unsigned not_finite = 0;
  Splats largest = {};
  auto next = work.load(own_place(0));
  JAXOPS_NO_UNROLL
  for (int iter = 0; iter < kPointsPerThread; ++iter) {
    const auto inputs = next;
    next = work.load(own_place((iter + 1) % kPointsPerThread));
    const Splats splats = pending[inputs.place] = work.backward(accumulators, inputs, sums);
#pragma unroll
    for (int i = 0; i < 2 * kLattices; ++i) {
      const float term = splats.at[i / 2].at[i % 2];
      float& most = largest.at[i / 2].at[i % 2];
      most = is_finite(term) ? fmaxf(most, fabsf(term)) : most;
      not_finite |= !is_finite(term) << (kLattices * iter + i / 2);
    }
  }
  if (p.fields == 0) return;
  accumulators.bilateral.report(largest.at[0]);
  accumulators.gaussian.report(largest.at[1]);
  __syncthreads();
  accumulators.bilateral.take_scales();
  accumulators.gaussian.take_scales();
#pragma unroll
  for (int iter = 0; iter < kPointsPerThread; ++iter)
    work.splat(accumulators, work.load(own_place(iter)), pending[own_place(iter)]);
  finish_splat(accumulators, not_finite);
}

// A step on a tile whose rows are in shared memory already.
template <int kAxes, int kColours, bool kBackward, bool kIsPlain, typename Sums>
__device__ __forceinline__ void step_tile(const StepParams& p, const Elevation<float>& elevation,
                                          int tile, Counts counts, Sums& sums) {
  auto& shared = *dynamic_shared<Shared<kBackward>>();
  const TileStep<kAxes, kColours, kBackward> work(p, elevation, shared.arrays, tile);
  Accumulators<TileAccumulator<kAxes + kColours + 1, kBackward, kIsPlain>,
               TileAccumulator<kAxes + 1, kBackward, kIsPlain>, kIsPlain>
      accumulators{{p, shared.arrays.lattices[0], shared.storages[0], tile, counts.at[0]},
                   {p, shared.arrays.lattices[1], shared.storages[1], tile, counts.at[1]}};
  if constexpr (kBackward) {
    backward_tile(p, work, accumulators, sums);
  } else {
    forward_tile<1>(p, work, accumulators, [&](int iter) { return work.load(own_place(iter)); });
  }
}

// The general path. It is not inlined, so that it costs plain tiles no registers.
template <int kAxes, int kColours, bool kBackward>
__device__ __noinline__ auto step_any_tile(const StepParams& p, const Elevation<float>& elevation,
                                           int tile, Counts counts) {
  typename TileStep<kAxes, kColours, kBackward>::Sums sums = {};
  step_tile<kAxes, kColours, kBackward, false>(p, elevation, tile, counts, sums);
  return sums;
}

// One warp prefetches a tile's first vertices, and in the backward pass its other arrays too.
template <int kAxes, int kColours, bool kBackward>
__device__ __forceinline__ void prefetch_tile(const StepParams& p,
                                              const Elevation<float>& elevation,
                                              const ItemArrays& arrays, int tile) {
  constexpr int kLineBytes = 128, kLineEntries = kLineBytes / sizeof(uint16_t);
  const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int l = 0; l < kLattices; ++l) {
    const unsigned entries = (kAxes + (l == 0) * kColours + 1) * kStepPoints,
                   first = tile * entries;
    for (unsigned i = 0; kBackward && i < entries; i += kWarpSize * kLineEntries)
      prefetch(arrays.lattices[l].order + (first + min(i + lane * kLineEntries, entries - 1)));
    prefetch(arrays.lattices[l].vertices + (first + lane % (l == 0 ? 8 : 2) * kWarpSize));
  }
  if (kBackward)
    TileStep<kAxes, kColours, kBackward>(p, elevation, arrays, tile)
        .prefetch_voxel(lane * (kStepPoints / kWarpSize));
}

// Loads a tile's rows into shared memory, between two barriers, and returns whether the tile is
// plain. Meanwhile it loads `count`, this lane's count of segments, for the `next` tile.
template <bool kBackward>
__device__ __forceinline__ bool load_tile(const StepParams& p, Shared<kBackward>& shared, int tile,
                                          const Counts& counts, int next, int& count) {
  __syncthreads();
  const int next_count = shared.arrays.lattices[threadIdx.x % kLattices].segments(next);
  const bool is_far = load_rows(p, shared.arrays, tile, counts.at, shared.storages);
  count = next_count;
  return !__syncthreads_or(is_far ||
                           max(counts.at[0], counts.at[1]) * max(p.fields, 1) > kMaxStoredSegments);
}

// The launch bounds are the most blocks that leave a thread the registers for its voxels.
template <int kAxes, int kColours, bool kBackward>
__global__ void __launch_bounds__(kTileThreads, kBackward       ? 3
                                                : kColours == 1 ? 6
                                                                : 5)
    step_kernel(const __grid_constant__ StepParams p,
                const __grid_constant__ Elevation<float> elevation) {
  using Work = TileStep<kAxes, kColours, kBackward>;
  auto& shared = *dynamic_shared<Shared<kBackward>>();
  const ItemArrays& arrays = shared.arrays;
  const int64_t item = grid_item();
  const int tiles = p.lattices[0].cloud.tiling.tiles;
  if (item >= p.lattices[0].cloud.items || p.skips(item)) return;
  // The prologue: resolve the item's addresses, and zero the accumulators.
  if (threadIdx.x == 0) shared.arrays = {p, item};
  JAXOPS_NO_UNROLL
  for (int i = threadIdx.x; i < sizeof(shared.storages) / sizeof(uint4); i += kTileThreads)
    reinterpret_cast<uint4*>(shared.storages)[i] = {};
  __syncthreads();

  // The main loop, over tiles. Even lanes hold the bilateral lattice's count of segments.
  typename Work::Sums sums = {};
  int count = arrays.lattices[threadIdx.x % kLattices].segments(blockIdx.x);
  JAXOPS_NO_UNROLL
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    // The shuffles also prove to the compiler that all lanes have the same counts.
    const Counts counts{__shfl_sync(kFullWarpMask, count, 0), __shfl_sync(kFullWarpMask, count, 1)};
    const int next = min(tile + gridDim.x, tiles - 1);
    if (threadIdx.x >= kTileThreads - kWarpSize)
      prefetch_tile<kAxes, kColours, kBackward>(p, elevation, arrays, next);
    if constexpr (kBackward) {
      if (load_tile(p, shared, tile, counts, next, count)) {
        step_tile<kAxes, kColours, true, true>(p, elevation, tile, counts, sums);
        continue;
      }
    } else {
      // The voxels' loads are in flight while the tile's rows are loaded.
      const PreloadedSegments<kAxes + kColours + 1> bilateral(arrays.lattices[0], tile);
      const PreloadedSegments<kAxes + 1> gaussian(arrays.lattices[1], tile);
      const Work work(p, elevation, arrays, tile);
      typename Work::VoxelInputs inputs[kPointsPerThread];
#pragma unroll
      for (int iter = 0; iter < kPointsPerThread; ++iter)
        inputs[iter] =
            work.load(own_place(iter), [](const float* address) { return __ldcg(address); });
      if (load_tile(p, shared, tile, counts, next, count)) {
        const Accumulators<PreloadedAccumulator<kAxes + kColours + 1>,
                           PreloadedAccumulator<kAxes + 1>, true>
            accumulators{{p, arrays.lattices[0], shared.storages[0], tile, counts.at[0], bilateral},
                         {p, arrays.lattices[1], shared.storages[1], tile, counts.at[1], gaussian}};
        forward_tile<kPointsPerThread>(p, Work(p, elevation, arrays, tile), accumulators,
                                       [&](int iter) { return inputs[iter]; });
        continue;
      }
    }
    sums += step_any_tile<kAxes, kColours, kBackward>(p, elevation, tile, counts);
  }
  // The epilogue: a block is one part of the sums for the gradients of c and the scales.
  if constexpr (kBackward) {
    const float sum = block_sums<kTileThreads>(sums);
    if (threadIdx.x < Work::kTerms)
      p.sums.contiguous_item<float>(item)[blockIdx.x * Work::kTerms + threadIdx.x] += sum;
  }
}

}  // namespace

void run_binary_step(const Device& device, const StepParams& p) {
  const Cloud& cloud = p.lattices[0].cloud;
  dispatch_axes_and_colours(p, [&](auto axes, auto colours) {
    constexpr int kAxes = decltype(axes)::value, kColours = decltype(colours)::value;
    const auto kernel =
        p.is_backward ? step_kernel<kAxes, kColours, true> : step_kernel<kAxes, kColours, false>;
    const size_t bytes = p.is_backward ? sizeof(Shared<true>) : sizeof(Shared<false>);
    const int64_t resident =
        std::max<int64_t>(resident_blocks(kernel, kTileThreads, bytes) / cloud.items, 1);
    const int64_t blocks =
        std::min<int64_t>({resident, cloud.tiling.tiles, p.is_backward ? p.parts : resident});
    launch(device, kernel, item_grid(blocks, cloud.items), kTileThreads, bytes, p,
           Elevation<float>());
  });
}

}  // namespace jaxops::filtering

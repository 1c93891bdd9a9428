// A sweep on CUDA. A block takes one tile after another.
#include "filtering/crf/fused/tile_accumulator.cuh"

namespace jaxops::filtering {
namespace {

template <bool kBackward>
struct Shared {
  Room<kBackward> rooms[kLattices];
  ItemScene scene;
  Splats pending[kBackward ? kSweepPoints : 1];
};

struct Counts {
  int at[kLattices];  // of a tile's segments
};

template <typename Bilateral, typename Gaussian, bool kIsPlain>
struct Stages {
  static constexpr bool kHasFarVoxels = !kIsPlain;
  Bilateral bilateral;
  Gaussian gaussian;
};

// `spoilt` has a bit for each lattice in each turn.
template <typename Stages>
__device__ __forceinline__ void finish_splat(const Stages& stages, unsigned spoilt) {
  __syncthreads();
  stages.bilateral.flush();
  stages.gaussian.flush();
  JAXOPS_ROLLED
  for (int turn = 0; spoilt; ++turn, spoilt >>= kLattices) {
    if (spoilt & 1) stages.bilateral.spoil(own_place(turn));
    if (spoilt & 2) stages.gaussian.spoil(own_place(turn));
  }
}

template <int kUnrolled, typename Work, typename Stages, typename Give>
__device__ __forceinline__ void go_forward(const Sweep& p, const Work& work, const Stages& stages,
                                           const Give& give) {
  if (p.fields == 0) {
#pragma unroll kUnrolled
    for (int turn = 0; turn < kTurns; ++turn) work.finish(stages, give(turn));
    return;
  }
  unsigned spoilt = 0;
#pragma unroll kUnrolled
  for (int turn = 0; turn < kTurns; ++turn) {
    if (!is_finite(work.forward(stages, give(turn)))) spoilt |= 3 << kLattices * turn;
  }
  finish_splat(stages, spoilt);
}

template <typename Work, typename Stages>
__device__ __forceinline__ void go_backward(const Sweep& p, const Work& work, Stages& stages,
                                            typename Work::Sums& sums) {
  Splats* const pending = dynamic_shared<Shared<true>>()->pending;
  unsigned spoilt = 0;
  Splats largest = {};
  auto next = work.load(own_place(0));
  JAXOPS_ROLLED
  for (int turn = 0; turn < kTurns; ++turn) {
    const auto given = next;
    next = work.load(own_place((turn + 1) % kTurns));
    const Splats splats = pending[given.place] = work.backward(stages, given, sums);
#pragma unroll
    for (int i = 0; i < 2 * kLattices; ++i) {
      const float term = splats.at[i / 2].at[i % 2];
      float& most = largest.at[i / 2].at[i % 2];
      most = is_finite(term) ? fmaxf(most, fabsf(term)) : most;
      spoilt |= !is_finite(term) << (kLattices * turn + i / 2);
    }
  }
  if (p.fields == 0) return;
  stages.bilateral.report(largest.at[0]);
  stages.gaussian.report(largest.at[1]);
  __syncthreads();
  stages.bilateral.take_scales();
  stages.gaussian.take_scales();
  JAXOPS_ROLLED
  for (int turn = 0; turn < kTurns; ++turn)
    work.splat(stages, work.load(own_place(turn)), pending[own_place(turn)]);
  finish_splat(stages, spoilt);
}

// For a tile whose rooms are filled.
template <int kAxes, int kColours, bool kBackward, bool kIsPlain, typename Sums>
__device__ __forceinline__ void sweep_tile(const Sweep& p, const Stretches<float>& stretches,
                                           int tile, Counts counts, Sums& sums) {
  auto& shared = *dynamic_shared<Shared<kBackward>>();
  const Sweeper<kAxes, kColours, kBackward> work(p, stretches, shared.scene, tile);
  Stages<Stage<kAxes + kColours + 1, kBackward, kIsPlain>, Stage<kAxes + 1, kBackward, kIsPlain>,
         kIsPlain>
      stages{{p, shared.scene.lattices[0], shared.rooms[0], tile, counts.at[0]},
             {p, shared.scene.lattices[1], shared.rooms[1], tile, counts.at[1]}};
  if constexpr (kBackward) {
    go_backward(p, work, stages, sums);
  } else {
    go_forward<1>(p, work, stages, [&](int turn) { return work.load(own_place(turn)); });
  }
}

// Out of line, so that it costs plain tiles no registers.
template <int kAxes, int kColours, bool kBackward>
__device__ __noinline__ auto sweep_any_tile(const Sweep& p, const Stretches<float>& stretches,
                                            int tile, Counts counts) {
  typename Sweeper<kAxes, kColours, kBackward>::Sums sums = {};
  sweep_tile<kAxes, kColours, kBackward, false>(p, stretches, tile, counts, sums);
  return sums;
}

// One warp starts bringing a tile's first vertices to L2, and backward its other arrays too.
template <int kAxes, int kColours, bool kBackward>
__device__ __forceinline__ void expect_tile(const Sweep& p, const Stretches<float>& stretches,
                                            const ItemScene& scene, int tile) {
  constexpr int kLineBytes = 128, kLineEntries = kLineBytes / sizeof(uint16_t);
  const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int l = 0; l < kLattices; ++l) {
    const unsigned entries = (kAxes + (l == 0) * kColours + 1) * kSweepPoints,
                   first = tile * entries;
    for (unsigned i = 0; kBackward && i < entries; i += kWarpSize * kLineEntries)
      prefetch(scene.lattices[l].order + (first + min(i + lane * kLineEntries, entries - 1)));
    prefetch(scene.lattices[l].vertices + (first + lane % (l == 0 ? 8 : 2) * kWarpSize));
  }
  if (kBackward)
    Sweeper<kAxes, kColours, kBackward>(p, stretches, scene, tile)
        .expect(lane * (kSweepPoints / kWarpSize));
}

template <int kAxes, int kColours, bool kBackward>
__global__ void __launch_bounds__(kTileThreads, kBackward       ? 4
                                                : kColours == 1 ? 6
                                                                : 5)
    sweep_kernel(const __grid_constant__ Sweep p,
                 const __grid_constant__ Stretches<float> stretches) {
  using Work = Sweeper<kAxes, kColours, kBackward>;
  auto& shared = *dynamic_shared<Shared<kBackward>>();
  const ItemScene& scene = shared.scene;
  const int64_t item = grid_item();
  const int tiles = p.lattices[0].cloud.tiling.tiles;
  if (item >= p.lattices[0].cloud.items || p.skips(item)) return;
  if (threadIdx.x == 0) shared.scene = {p, item};
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < sizeof(shared.rooms) / sizeof(uint4); i += kTileThreads)
    reinterpret_cast<uint4*>(shared.rooms)[i] = {};
  __syncthreads();

  typename Work::Sums sums = {};
  int count = scene.lattices[threadIdx.x % kLattices].segments(blockIdx.x);
  JAXOPS_ROLLED
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    // Said through a shuffle, so that the compiler knows that the lanes agree.
    const Counts counts{__shfl_sync(kWholeWarp, count, 0), __shfl_sync(kWholeWarp, count, 1)};
    const int next = min(tile + gridDim.x, tiles - 1);
    if (threadIdx.x >= kTileThreads - kWarpSize)
      expect_tile<kAxes, kColours, kBackward>(p, stretches, scene, next);
    const auto fills_plainly = [&] {
      __syncthreads();
      const int next_count = scene.lattices[threadIdx.x % kLattices].segments(next);
      const bool is_far = fill_rooms(p, scene, tile, counts.at, shared.rooms);
      count = next_count;
      return !__syncthreads_or(is_far ||
                               max(counts.at[0], counts.at[1]) * max(p.fields, 1) > kRoom);
    };
    if constexpr (kBackward) {
      if (fills_plainly()) {
        sweep_tile<kAxes, kColours, true, true>(p, stretches, tile, counts, sums);
        continue;
      }
    } else {
      // The voxels' loads fly while the rooms are filled.
      const HeldOrder<kAxes + kColours + 1> bilateral(scene.lattices[0], tile);
      const HeldOrder<kAxes + 1> gaussian(scene.lattices[1], tile);
      const Work work(p, stretches, scene, tile);
      typename Work::Given given[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        given[turn] =
            work.load(own_place(turn), [](const float* address) { return __ldcg(address); });
      if (fills_plainly()) {
        const Stages<HeldStage<kAxes + kColours + 1>, HeldStage<kAxes + 1>, true> stages{
            {p, scene.lattices[0], shared.rooms[0], tile, counts.at[0], bilateral},
            {p, scene.lattices[1], shared.rooms[1], tile, counts.at[1], gaussian}};
        go_forward<kTurns>(p, Work(p, stretches, scene, tile), stages,
                           [&](int turn) { return given[turn]; });
        continue;
      }
    }
    sums += sweep_any_tile<kAxes, kColours, kBackward>(p, stretches, tile, counts);
  }
  if constexpr (kBackward) {
    const float sum = block_sums<kTileThreads>(sums);
    if (threadIdx.x < Work::kTerms)
      p.sums.own_item<float>(item)[blockIdx.x * Work::kTerms + threadIdx.x] += sum;
  }
}

}  // namespace

void sweep(const Device& device, const Sweep& p) {
  const Cloud& cloud = p.lattices[0].cloud;
  dispatch_scene(p, [&](auto axes, auto colours) {
    constexpr int kAxes = decltype(axes)::value, kColours = decltype(colours)::value;
    const auto kernel =
        p.is_backward ? sweep_kernel<kAxes, kColours, true> : sweep_kernel<kAxes, kColours, false>;
    const size_t bytes = p.is_backward ? sizeof(Shared<true>) : sizeof(Shared<false>);
    const int64_t room =
        std::max<int64_t>(resident_blocks(kernel, kTileThreads, bytes) / cloud.items, 1);
    const int64_t blocks =
        std::min<int64_t>({room, cloud.tiling.tiles, p.is_backward ? p.parts : room});
    launch(device, kernel, item_grid(blocks, cloud.items), kTileThreads, bytes, p,
           Stretches<float>());
  });
}

}  // namespace jaxops::filtering

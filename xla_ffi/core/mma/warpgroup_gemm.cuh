// A warpgroup's GEMM on Hopper's wgmma, with both operand tiles in shared memory.
//
// Each step adds A B^T to the accumulators, where the tile A has 64 rows and B has `columns` rows.
// With `transposed`, which needs 16-bit elements, it adds A^T B instead. Both operands then have 64
// rows, and B is one tile for each 64 columns, one after another.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <typename T, int columns, bool transposed = false>
class WarpgroupGemm {
  static constexpr int kAccumulators = columns / 2, kParts = 4, kPartDepth = 32 / sizeof(T);
  static constexpr int kPartVectors =
      transposed ? kPartDepth * kTileRowVectors : kTileRowVectors / kParts;
  static constexpr int kSpacing = transposed ? kWarpgroupTileBytes : sizeof(uint4);

 public:
  __device__ WarpgroupGemm() { fence_accumulators(accumulators_); }

  // Issues one step, as four wgmmas along K. It runs asynchronously until `finish`.
  __device__ __forceinline__ void start(SharedAddress a, SharedAddress b) {
    fence_accumulators(accumulators_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      mma_part(tile_descriptor(a, part * kPartVectors, kSpacing),
               tile_descriptor(b, part * kPartVectors, kSpacing),
               std::make_index_sequence<kAccumulators>{});
    }
    cute::warpgroup_commit_batch();
  }

  // Waits until only the last `pending` steps may still be running.
  template <int pending = 0>
  __device__ __forceinline__ void finish() {
    cute::warpgroup_wait<pending>();
    fence_accumulators(accumulators_);
  }

  // For an epilogue: calls visit(row, column, pair) on this thread's accumulators, two adjacent
  // columns at a time.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit&& visit) const {
    const int lane = threadIdx.x % kWarpSize;
    const int row = threadIdx.x % kWarpgroupThreads / kWarpSize * kWarpRows + lane / 4;
#pragma unroll
    for (int i = 0; i < kAccumulators; i += 2) {
      visit(row + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2,
            Vector<float, 2>{accumulators_[i], accumulators_[i + 1]});
    }
  }

 private:
  template <size_t... I>
  __device__ __forceinline__ void mma_part(uint64_t a, uint64_t b, std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    constexpr auto kMajor = transposed ? gmma::Major::MN : gmma::Major::K;
    using Shape = cute::Shape<cute::Int<kWarpgroupRows>, cute::Int<columns>, cute::Int<kPartDepth>>;
    using Atom = decltype(gmma::ss_op_selector<TileElement<T>, TileElement<T>, float, Shape, kMajor,
                                               kMajor>());
    Atom::fma(a, b, accumulators_[I]...);
  }

  float accumulators_[kAccumulators] = {};
};
#endif

}  // namespace jaxops

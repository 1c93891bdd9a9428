// A team's running matrix product of tiles in shared memory, on Hopper's wgmma.
//
// Each step adds A times B transposed, where A has 64 rows and B has `columns`. With `transposed`,
// which takes 16-bit elements, it adds A transposed times B. Both then have 64 rows, and B has a
// tile for each 64 columns, one after another.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops {

constexpr int kTeamTileBytes = kTeamRows * kTileRowBytes;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <typename T, int columns, bool transposed = false>
class TeamProduct {
  static constexpr int kSums = columns / 2, kParts = 4, kPartDepth = 32 / sizeof(T);
  static constexpr int kPartVectors =
      transposed ? kPartDepth * kTileRowVectors : kTileRowVectors / kParts;
  static constexpr int kSpacing = transposed ? kTeamTileBytes : sizeof(uint4);

 public:
  __device__ TeamProduct() { fence_sums(sums_); }

  // A step runs on until `finish`.
  __device__ __forceinline__ void start(SharedAddress a, SharedAddress b) {
    fence_sums(sums_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      add_part(tile_descriptor(a, part * kPartVectors, kSpacing),
               tile_descriptor(b, part * kPartVectors, kSpacing),
               std::make_index_sequence<kSums>{});
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void finish() {
    cute::warpgroup_wait<0>();
    fence_sums(sums_);
  }

  // Calls visit(row, column, pair) for this thread's sums, two adjacent columns at a time.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit&& visit) const {
    const int lane = threadIdx.x % kWarpSize;
    const int row = threadIdx.x % kTeamThreads / kWarpSize * kWarpRows + lane / 4;
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      visit(row + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2, Pack<float, 2>{sums_[i], sums_[i + 1]});
    }
  }

 private:
  template <size_t... I>
  __device__ __forceinline__ void add_part(uint64_t a, uint64_t b, std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    constexpr auto kMajor = transposed ? gmma::Major::MN : gmma::Major::K;
    using Shape = cute::Shape<cute::Int<kTeamRows>, cute::Int<columns>, cute::Int<kPartDepth>>;
    using Atom = decltype(gmma::ss_op_selector<TileElement<T>, TileElement<T>, float, Shape, kMajor,
                                               kMajor>());
    Atom::fma(a, b, sums_[I]...);
  }

  float sums_[kSums] = {};
};
#endif

}  // namespace jaxops

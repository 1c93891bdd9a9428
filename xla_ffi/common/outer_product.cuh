// A team's running sum of outer products, on Hopper's wgmma, for 16-bit elements.
//
// Each step adds A transposed times B. Both have 64 rows, in tiles that lie one after another: A
// has one, and B one for each 64 columns.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/launch.cuh"
#include "common/tile.cuh"

namespace jaxops {

constexpr int kOuterTileBytes = kTeamRows * kTileRowBytes;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <typename T, int columns>
class OuterProduct {
  static constexpr int kSums = columns / 2, kPartRows = 16;

 public:
  __device__ void start(SharedAddress a, SharedAddress b) {
    fence_sums(sums_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int row = 0; row < kTeamRows; row += kPartRows) {
      add_part(tile_descriptor(a, row * kTileRowVectors, kOuterTileBytes),
               tile_descriptor(b, row * kTileRowVectors, kOuterTileBytes),
               std::make_index_sequence<kSums>{});
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void finish() {
    cute::warpgroup_wait<0>();
    fence_sums(sums_);
  }

  // Calls visit(row, column, pair) for this thread's sums, two adjacent columns at a time.
  template <typename Visit>
  __device__ void for_each_pair(Visit&& visit) const {
    const int lane = threadIdx.x % kWarpSize;
    const int row = threadIdx.x % kTeamThreads / kWarpSize * kWarpRows + lane / 4;
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      visit(row + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2, Pack<float, 2>{sums_[i], sums_[i + 1]});
    }
  }

 private:
  template <size_t... I>
  __device__ void add_part(uint64_t a, uint64_t b, std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    using Shape = cute::Shape<cute::Int<kTeamRows>, cute::Int<columns>, cute::Int<kPartRows>>;
    using Atom = decltype(gmma::ss_op_selector<TileElement<T>, TileElement<T>, float, Shape,
                                               gmma::Major::MN, gmma::Major::MN>());
    Atom::fma(a, b, sums_[I]...);
  }

  float sums_[kSums] = {};
};
#endif

}  // namespace jaxops

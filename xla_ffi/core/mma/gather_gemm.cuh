// A warpgroup's GEMM on tensor cores, whose A operand is gathered row by row, as in an implicit
// GEMM.
//
// A warpgroup owns 64 rows of accumulators. In each step, every warp loads 128 bytes of each of its
// 16 rows from a tile of its own into registers (`load_a`). The warpgroup then multiplies them by a
// tile of weights in shared memory (`mma`). Hopper uses wgmma with A in registers, and Ampere and
// later chips use mma.sync.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "core/mma/warp_accumulators.cuh"

namespace jaxops {

constexpr int kWarpTileBytes = kWarpRows * kTileRowBytes;

// Which axis of the weights is innermost in their tile. Only Hopper reads N-major tiles, and only
// of 16-bit elements. Such an operand is one tile of 64 rows for each 64 columns.
enum class Major { kK, kN };

template <typename T, int columns, int run, Major major>
class GatherGemm {
  static constexpr int kParts = kTileRowVectors / 2, kPartDepth = 32 / sizeof(T);

 public:
  WarpAccumulators<T, columns, run> accumulators;

  // Moves the warp's tile of A to registers, after which the tile may be filled again.
  __device__ void load_a(SharedAddress rows) {
    const int lane = threadIdx.x % kWarpSize;
    const SharedAddress first = rows + swizzled_index(lane % 16, lane / 16) * sizeof(uint4);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      ldmatrix_x4(rows_[part], first ^ 2 * part * sizeof(uint4));
#pragma unroll
      for (uint32_t& word : rows_[part]) word = round_operand<T>(word);
    }
  }

  // Adds the product of the loaded rows with a tile of weights, and waits until that is done. On
  // Hopper, `meanwhile` is called while the tensor cores work. Elsewhere it is called first.
  template <typename Meanwhile>
  __device__ void mma(SharedAddress weights, const Meanwhile& meanwhile) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    fence_accumulators(accumulators.at);
    cute::warpgroup_arrive();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint64_t tile =
          major == Major::kK
              ? tile_descriptor(weights, 2 * part)
              : tile_descriptor(weights, part * kPartDepth * kTileRowVectors, kWarpgroupTileBytes);
      mma_part(rows_[part], tile, std::make_index_sequence<columns / 2>{});
    }
    cute::warpgroup_commit_batch();
    meanwhile();
    cute::warpgroup_wait<0>();
    fence_accumulators(accumulators.at);
#else
    meanwhile();
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SharedAddress first =
          weights + swizzled_index(lane % 8, 4 * half + lane / 8) * sizeof(uint4);
#pragma unroll
      for (int row = 0; row < columns; row += 8) {
        uint32_t b[4];
        ldmatrix_x4(b, first + row * kTileRowBytes);
        warp_mma<T>(accumulators.at + row / 2, rows_[2 * half], b[0], b[1]);
        warp_mma<T>(accumulators.at + row / 2, rows_[2 * half + 1], b[2], b[3]);
      }
    }
#endif
  }

 private:
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  template <size_t... I>
  __device__ void mma_part(const uint32_t (&a)[4], uint64_t tile, std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    constexpr auto kMajor = major == Major::kK ? gmma::Major::K : gmma::Major::MN;
    using Shape = cute::Shape<cute::Int<kWarpgroupRows>, cute::Int<columns>, cute::Int<kPartDepth>>;
    using Atom = decltype(gmma::rs_op_selector<TileElement<T>, TileElement<T>, float, Shape,
                                               gmma::Major::K, kMajor>());
    Atom::fma(a[0], a[1], a[2], a[3], tile, accumulators.at[I]...);
  }
#endif

  uint32_t rows_[kParts][4];
};

}  // namespace jaxops

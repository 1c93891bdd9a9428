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

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops {

constexpr int kWarpTileBytes = kWarpRows * kTileRowBytes;
constexpr int kColumnRun = 8;                 // adjacent output columns that a lane holds
constexpr int kColumnBlock = 4 * kColumnRun;  // a tile's width is a multiple of this

// The output column that belongs in a row of the weight tile. The MMA gives a lane two adjacent
// accumulator columns out of every eight. With the weights permuted like this, those are kColumnRun
// adjacent output columns, and the epilogue stores whole vectors.
JAXOPS_HD int weight_column(int row) { return (row & ~30) | (row & 6) << 2 | (row & 24) >> 2; }

template <typename T, int columns>
class GatherGemm {
  static constexpr int kAccumulators = columns / 2, kParts = kTileRowVectors / 2;
  static constexpr int kWidth = sizeof(uint4) / sizeof(T);

 public:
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

  // Adds the product of the loaded rows with a tile of weights, and waits until that is done.
  __device__ void mma(SharedAddress weights) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    fence_accumulators(accumulators_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      mma_part(rows_[part], tile_descriptor(weights, 2 * part),
               std::make_index_sequence<kAccumulators>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_accumulators(accumulators_);
#else
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SharedAddress first =
          weights + swizzled_index(lane % 8, 4 * half + lane / 8) * sizeof(uint4);
#pragma unroll
      for (int row = 0; row < columns; row += 8) {
        uint32_t b[4];
        ldmatrix_x4(b, first + row * kTileRowBytes);
        warp_mma<T>(accumulators_ + row / 2, rows_[2 * half], b[0], b[1]);
        warp_mma<T>(accumulators_ + row / 2, rows_[2 * half + 1], b[2], b[3]);
      }
    }
#endif
  }

  // Calls visit(r, column, accumulator) on this lane's accumulators. They lie in two of the warp's
  // rows, `lane / 4 + 8 * r` for r = 0 and 1.
  template <typename Visit>
  __device__ void for_each_accumulator(Visit&& visit) {
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) visit(i / 2 % 2, column_of(i), accumulators_[i]);
  }

  // Calls update(column, vectors) for this lane's runs of 16 bytes of T, in both its rows.
  template <typename Update>
  __device__ void update_vectors(Update&& update) {
#pragma unroll
    for (int i = 0; i < kAccumulators; i += 2 * kWidth) {
      Vector<float, kWidth> vectors[] = {vector_at(i), vector_at(i + 2)};
      update(column_of(i), vectors);
#pragma unroll
      for (int c = 0; c < 2 * kWidth; ++c) {
        accumulators_[in_vector(i + c / kWidth * 2, c % kWidth)] =
            vectors[c / kWidth].at[c % kWidth];
      }
    }
  }

  // Stores the first `width` columns of this lane's two rows, unless they are null.
  __device__ void store(T* const (&rows)[2], int width, bool in_vectors) {
    if (!in_vectors) {
      return for_each_accumulator([&](int r, int column, float accumulator) {
        if (rows[r] && column < width) rows[r][column] = narrow<T>(accumulator);
      });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int left = (rows[r] ? width : 0) - column_of(0);
      T* const row = opaque(rows[r] + column_of(0));
#pragma unroll
      for (int i = 2 * r; i < kAccumulators; i += 2 * kWidth) {
        if (offset_of(i) < left) store_vector(row + offset_of(i), vector_at(i));
      }
    }
  }

  __device__ void clear() {
#pragma unroll
    for (float& accumulator : accumulators_) accumulator = 0;
  }

 private:
  // The output column of an accumulator, counted from the lane's first.
  __device__ static constexpr int offset_of(int accumulator) {
    return accumulator / 16 * kColumnBlock + accumulator / 4 % 4 * 2 + accumulator % 2;
  }
  __device__ static int column_of(int accumulator) {
    return threadIdx.x % 4 * kColumnRun + offset_of(accumulator);
  }
  __device__ static constexpr int in_vector(int first, int c) { return first + c / 2 * 4 + c % 2; }

  __device__ Vector<float, kWidth> vector_at(int first) const {
    Vector<float, kWidth> vector;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) vector.at[c] = accumulators_[in_vector(first, c)];
    return vector;
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  template <size_t... I>
  __device__ void mma_part(const uint32_t (&a)[4], uint64_t tile, std::index_sequence<I...>) {
    using Shape =
        cute::Shape<cute::Int<kWarpgroupRows>, cute::Int<columns>, cute::Int<32 / sizeof(T)>>;
    using Atom =
        decltype(cute::SM90::GMMA::rs_op_selector<TileElement<T>, TileElement<T>, float, Shape>());
    Atom::fma(a[0], a[1], a[2], a[3], tile, accumulators_[I]...);
  }
#endif

  uint32_t rows_[kParts][4];
  float accumulators_[kAccumulators] = {};
};

}  // namespace jaxops

// A running matrix product on tensor cores, whose left operand each warp gathers for itself.
//
// A team of four warps owns 64 rows of sums. In each step, a warp takes 128 bytes of each of its 16
// rows from a tile of its own, and the team multiplies them by a tile of weights that `TileRing`
// has brought. Hopper uses wgmma, and Ampere and later chips mma.sync.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "core/cuda/launch.cuh"
#include "core/mma/operand_tile.cuh"

namespace jaxops {

constexpr int kWarpTileBytes = kWarpRows * kTileRowBytes;
constexpr int kColumnRun = 8;                 // adjacent sums that a lane holds
constexpr int kColumnBlock = 4 * kColumnRun;  // a tile has a whole number of these

// The column of sums that a row of weights makes: in this order, a lane stores whole vectors.
JAXOPS_HD int weight_column(int row) { return (row & ~30) | (row & 6) << 2 | (row & 24) >> 2; }

template <typename T, int columns>
class GatherProduct {
  static constexpr int kSums = columns / 2, kParts = kTileRowVectors / 2;
  static constexpr int kWidth = sizeof(uint4) / sizeof(T);

 public:
  // Moves the warp's tile to registers, so that it can be filled again.
  __device__ void take(SharedAddress rows) {
    const int lane = threadIdx.x % kWarpSize;
    const SharedAddress first = rows + tile_vector(lane % 16, lane / 16) * sizeof(uint4);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      load_matrices(rows_[part], first ^ 2 * part * sizeof(uint4));
#pragma unroll
      for (uint32_t& word : rows_[part]) word = tile_word<T>(word);
    }
  }

  // Multiplies the rows taken. It returns when it is done.
  __device__ void add(SharedAddress weights) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    fence_sums(sums_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      add_part(rows_[part], tile_descriptor(weights, 2 * part), std::make_index_sequence<kSums>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_sums(sums_);
#else
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SharedAddress first =
          weights + tile_vector(lane % 8, 4 * half + lane / 8) * sizeof(uint4);
#pragma unroll
      for (int row = 0; row < columns; row += 8) {
        uint32_t b[4];
        load_matrices(b, first + row * kTileRowBytes);
        add_warp_product<T>(sums_ + row / 2, rows_[2 * half], b[0], b[1]);
        add_warp_product<T>(sums_ + row / 2, rows_[2 * half + 1], b[2], b[3]);
      }
    }
#endif
  }

  // Calls visit(r, column, sum) for this lane's sums, in the warp's rows `lane / 4 + 8 * r`.
  template <typename Visit>
  __device__ void for_each_sum(Visit&& visit) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) visit(i / 2 % 2, column_of(i), sums_[i]);
  }

  // Calls update(column, vectors) for this lane's runs of 16 bytes of T, in both its rows.
  template <typename Update>
  __device__ void update_vectors(Update&& update) {
#pragma unroll
    for (int i = 0; i < kSums; i += 2 * kWidth) {
      Pack<float, kWidth> vectors[] = {vector_at(i), vector_at(i + 2)};
      update(column_of(i), vectors);
#pragma unroll
      for (int c = 0; c < 2 * kWidth; ++c) {
        sums_[in_vector(i + c / kWidth * 2, c % kWidth)] = vectors[c / kWidth].at[c % kWidth];
      }
    }
  }

  // Stores the first `width` columns of this lane's two rows, unless they are null.
  __device__ void store(T* const (&rows)[2], int width, bool in_vectors) {
    if (!in_vectors) {
      return for_each_sum([&](int r, int column, float sum) {
        if (rows[r] && column < width) rows[r][column] = narrow<T>(sum);
      });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int left = (rows[r] ? width : 0) - column_of(0);
      T* const row = opaque(rows[r] + column_of(0));
#pragma unroll
      for (int i = 2 * r; i < kSums; i += 2 * kWidth) {
        if (offset_of(i) < left) store_pack(row + offset_of(i), vector_at(i));
      }
    }
  }

  __device__ void clear() {
#pragma unroll
    for (float& sum : sums_) sum = 0;
  }

 private:
  __device__ static constexpr int offset_of(int sum) {
    return sum / 16 * kColumnBlock + sum / 4 % 4 * 2 + sum % 2;
  }
  __device__ static int column_of(int sum) { return threadIdx.x % 4 * kColumnRun + offset_of(sum); }
  __device__ static constexpr int in_vector(int first, int c) { return first + c / 2 * 4 + c % 2; }

  __device__ Pack<float, kWidth> vector_at(int first) const {
    Pack<float, kWidth> vector;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) vector.at[c] = sums_[in_vector(first, c)];
    return vector;
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  template <size_t... I>
  __device__ void add_part(const uint32_t (&a)[4], uint64_t tile, std::index_sequence<I...>) {
    using Shape = cute::Shape<cute::Int<kTeamRows>, cute::Int<columns>, cute::Int<32 / sizeof(T)>>;
    using Atom =
        decltype(cute::SM90::GMMA::rs_op_selector<TileElement<T>, TileElement<T>, float, Shape>());
    Atom::fma(a[0], a[1], a[2], a[3], tile, sums_[I]...);
  }
#endif

  uint32_t rows_[kParts][4];
  float sums_[kSums] = {};
};

}  // namespace jaxops

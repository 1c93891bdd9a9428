// A running matrix product on tensor cores, whose left operand is gathered straight into registers.
//
// A team of four warps owns 64 rows of sums. In each step, four lanes bring 128 bytes of two rows,
// from anywhere, and the team multiplies them by a tile of weights that `TileRing` has brought to
// shared memory. The order of a sum's terms and of its columns is free, so both are chosen to let a
// lane load and store whole vectors; `weight_vector` and `weight_column` lay out a tile to match.
// Hopper uses wgmma, and Ampere and later chips mma.sync.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/launch.cuh"
#include "common/tile.cuh"

namespace jaxops {

constexpr int kTeamThreads = 128, kWarpRows = 16;
constexpr int kTeamRows = kTeamThreads / kWarpSize * kWarpRows;
constexpr int kColumnRun = 8;                 // adjacent sums that a lane holds
constexpr int kColumnBlock = 4 * kColumnRun;  // a tile has a whole number of these

// Word `word` of vector `vector` of a row of weights meets word `vector % 4` of this vector of the
// gathered row.
JAXOPS_HD int weight_vector(int vector, int word) { return vector / 4 * 4 + word; }

// The column of sums that a row of weights makes.
JAXOPS_HD int weight_column(int row) { return (row & ~30) | (row & 6) << 2 | (row & 24) >> 2; }

// What a lane brings to one step: at[half][r] is vector `4 * half + lane % 4` of the warp's row
// `lane / 4 * 2 + r`.
struct Gathered {
  uint4 at[2][2];
};

template <typename T, int columns>
class GatherProduct {
  static constexpr int kSums = columns / 2, kParts = kTileRowVectors / 2;

 public:
  // Takes over a step's rows, so that the next step's can be loaded in their place.
  __device__ void take(const Gathered& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto words = bit_cast<Pack<uint32_t, 4>>(rows.at[half][r]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t& word = rows_[2 * half + i / 2][i % 2 * 2 + r];
          word = tile_word<T>(words.at[i]);
          asm volatile("" : "+r"(word)::"memory");
        }
      }
    }
  }

  // Multiplies the rows taken. It returns when it is done.
  __device__ void add(const uint4* weights) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    cute::GmmaDescriptor tile;
    tile.bitfield.leading_byte_offset_ = 1;
    tile.bitfield.stride_byte_offset_ = kTileAlignment / sizeof(uint4);
    tile.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    tile.reg32_[0] += cute::cast_smem_ptr_to_uint(weights) % (1 << 18) / sizeof(uint4);
    fence_sums();
    cute::warpgroup_arrive();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      add_part(rows_[part], tile.desc_ + 2 * part, std::make_index_sequence<kSums>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_sums();
#elif __CUDA_ARCH__ >= 800
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int row = 0; row < columns; row += 8) {
        uint32_t b[4];
        const uint4& vector = weights[tile_vector(row + lane % 8, 4 * half + lane / 8)];
        cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<const cute::uint128_t&>(vector), b[0], b[1],
                                      b[2], b[3]);
        add_warp_product<T>(sums_ + row / 2, rows_[2 * half], b[0], b[1]);
        add_warp_product<T>(sums_ + row / 2, rows_[2 * half + 1], b[2], b[3]);
      }
    }
#endif
  }

  // Calls visit(r, column, sums) for this lane's runs of sums, in the rows that it gathered.
  template <typename Visit>
  __device__ void for_each_run(Visit&& visit) const {
#pragma unroll
    for (int block = 0; block < columns; block += kColumnBlock) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        Pack<float, kColumnRun> run;
#pragma unroll
        for (int i = 0; i < kColumnRun; ++i)
          run.at[i] = sums_[block / 2 + i / 2 * 4 + 2 * r + i % 2];
        visit(r, block + threadIdx.x % 4 * kColumnRun, run);
      }
    }
  }

 private:
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  template <size_t... I>
  __device__ void add_part(const uint32_t (&a)[4], uint64_t tile, std::index_sequence<I...>) {
    using Shape = cute::Shape<cute::Int<kTeamRows>, cute::Int<columns>, cute::Int<32 / sizeof(T)>>;
    using Atom =
        decltype(cute::SM90::GMMA::rs_op_selector<TileElement<T>, TileElement<T>, float, Shape>());
    Atom::fma(a[0], a[1], a[2], a[3], tile, sums_[I]...);
  }

  __device__ void fence_sums() {
#pragma unroll
    for (float& sum : sums_) cute::warpgroup_fence_operand(sum);
  }
#endif

  uint32_t rows_[kParts][4];
  float sums_[kSums] = {};
};

}  // namespace jaxops

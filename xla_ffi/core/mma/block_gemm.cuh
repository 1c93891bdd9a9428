// A block's running matrix product on tensor cores, fed through shared memory.
//
// Each step adds A times B transposed to a (kTileRows, columns) sum in float32. Hopper uses wgmma,
// and Ampere and later chips mma.sync. Turing's plain arithmetic runs only for a program that was
// exported on another machine, since one that is lowered on Turing calls cuBLAS.
#pragma once

#include "core/mma/warpgroup_gemm.cuh"

namespace jaxops {

constexpr int kTileThreads = 512;
constexpr int kTileRows = 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A team takes a quarter.
template <typename T, int columns>
class TileProduct {
 public:
  // One step, which may run on until `finish`.
  __device__ __forceinline__ void start(const uint4* a, const uint4* b) {
    own_.start(__cvta_generic_to_shared(a) + top() * kTileRowBytes,
               __cvta_generic_to_shared(b) + left() * kTileRowBytes);
  }

  __device__ __forceinline__ void finish() { own_.finish(); }

  // Calls visit(row, column, pair) for this thread's sums, two adjacent columns at a time.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit&& visit) const {
    own_.for_each_pair([&](int row, int column, const Pack<float, 2>& pair) {
      visit(top() + row, left() + column, pair);
    });
  }

 private:
  __device__ int top() const { return team_ % 2 * kTeamRows; }
  __device__ int left() const { return team_ / 2 * (columns / 2); }

  const unsigned team_ = warp_index() / kTeamWarps;
  TeamProduct<T, columns / 2> own_;
};

#elif __CUDA_ARCH__ >= 800

// A warp takes a sixteenth.
template <typename T, int columns>
class TileProduct {
  static constexpr int kRows = kTileRows / 4, kColumns = columns / 4;

 public:
  __device__ __forceinline__ void start(const uint4* a, const uint4* b) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t rows[kRows / kWarpRows][2][4];
#pragma unroll
      for (int i = 0; i < kRows / kWarpRows * 2; ++i) {
        const int vector =
            tile_vector(top() + i / 2 * kWarpRows + lane % 16, 4 * half + i % 2 * 2 + lane / 16);
        load_matrices(rows[i / 2][i % 2], __cvta_generic_to_shared(a + vector));
      }
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        uint32_t words[4];
        load_matrices(words, __cvta_generic_to_shared(
                                 b + tile_vector(left() + lane % 8, 4 * half + lane / 8)) +
                                 8 * j * kTileRowBytes);
#pragma unroll
        for (int i = 0; i < kRows / kWarpRows * 2; ++i) {
          add_warp_product<T>(sums_[i / 2][j], rows[i / 2][i % 2], words[i % 2 * 2],
                              words[i % 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void finish() {}

  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit&& visit) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const float* const pair = sums_[i / 2][j] + i % 2 * 2;
        visit(top() + 8 * i + lane / 4, left() + 8 * j + lane % 4 * 2,
              Pack<float, 2>{pair[0], pair[1]});
      }
    }
  }

 private:
  __device__ static int top() { return threadIdx.x / kWarpSize % 4 * kRows; }
  __device__ static int left() { return threadIdx.x / kWarpSize / 4 * kColumns; }

  float sums_[kRows / kWarpRows][kColumns / 8][4] = {};
};

#else

template <typename T, int columns>
class TileProduct {
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kPairs = kTileRows * columns / 2 / kTileThreads;

  __device__ static int row() { return threadIdx.x % kTileRows; }
  __device__ static int column(int i) { return (threadIdx.x / kTileRows * kPairs + i) * 2; }

 public:
  __device__ __forceinline__ void start(const uint4* a, const uint4* b) {
#pragma unroll 1
    for (int vector = 0; vector < kTileRowVectors; ++vector) {
      const auto values = widen_bits<T, kWidth>(a[tile_vector(row(), vector)]);
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        sums_[i / 2].at[i % 2] +=
            dot(values, widen_bits<T, kWidth>(b[tile_vector(column(0) + i, vector)]));
      }
    }
  }

  __device__ __forceinline__ void finish() {}

  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) visit(row(), column(i), sums_[i]);
  }

 private:
  Pack<float, 2> sums_[kPairs] = {};
};

#endif

}  // namespace jaxops

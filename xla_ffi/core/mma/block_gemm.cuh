// A block's GEMM on tensor cores, with both operand tiles in shared memory.
//
// Each step adds A B^T to (kGemmRows, columns) accumulators, over 128 bytes of K. A main loop calls
// `start`, fills the next tiles, and calls `finish`. The epilogue reads the result with
// `for_each_pair`.
//
// There are three implementations: wgmma for Hopper, mma.sync for Ampere and later chips, and plain
// arithmetic for Turing. The last runs only for a program that was exported on another machine,
// since one that is lowered on Turing calls cuBLAS instead.
#pragma once

#include "core/mma/warpgroup_gemm.cuh"

namespace jaxops {

constexpr int kGemmThreads = 512;
constexpr int kGemmRows = 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The four warpgroups form a 2x2 grid over the accumulators.
template <typename T, int columns>
class BlockGemm {
 public:
  // Issues one step, which runs asynchronously until `finish`.
  __device__ __forceinline__ void start(const uint4* a, const uint4* b) {
    quarter_.start(__cvta_generic_to_shared(a) + top() * kTileRowBytes,
                   __cvta_generic_to_shared(b) + left() * kTileRowBytes);
  }

  __device__ __forceinline__ void finish() { quarter_.finish(); }

  // Calls visit(row, column, pair) on this thread's accumulators, two adjacent columns at a time.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit&& visit) const {
    quarter_.for_each_pair([&](int row, int column, const Vector<float, 2>& pair) {
      visit(top() + row, left() + column, pair);
    });
  }

 private:
  __device__ int top() const { return warpgroup_ % 2 * kWarpgroupRows; }
  __device__ int left() const { return warpgroup_ / 2 * (columns / 2); }

  const unsigned warpgroup_ = warp_index() / kWarpgroupWarps;
  WarpgroupGemm<T, columns / 2> quarter_;
};

#elif __CUDA_ARCH__ >= 800

// The sixteen warps form a 4x4 grid over the accumulators.
template <typename T, int columns>
class BlockGemm {
  static constexpr int kRows = kGemmRows / 4, kColumns = columns / 4;

 public:
  __device__ __forceinline__ void start(const uint4* a, const uint4* b) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t rows[kRows / kWarpRows][2][4];
#pragma unroll
      for (int i = 0; i < kRows / kWarpRows * 2; ++i) {
        const int vector =
            swizzled_index(top() + i / 2 * kWarpRows + lane % 16, 4 * half + i % 2 * 2 + lane / 16);
        ldmatrix_x4(rows[i / 2][i % 2], __cvta_generic_to_shared(a + vector));
      }
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        uint32_t words[4];
        ldmatrix_x4(words, __cvta_generic_to_shared(
                               b + swizzled_index(left() + lane % 8, 4 * half + lane / 8)) +
                               8 * j * kTileRowBytes);
#pragma unroll
        for (int i = 0; i < kRows / kWarpRows * 2; ++i) {
          warp_mma<T>(accumulators_[i / 2][j], rows[i / 2][i % 2], words[i % 2 * 2],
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
        const float* const pair = accumulators_[i / 2][j] + i % 2 * 2;
        visit(top() + 8 * i + lane / 4, left() + 8 * j + lane % 4 * 2,
              Vector<float, 2>{pair[0], pair[1]});
      }
    }
  }

 private:
  __device__ static int top() { return threadIdx.x / kWarpSize % 4 * kRows; }
  __device__ static int left() { return threadIdx.x / kWarpSize / 4 * kColumns; }

  float accumulators_[kRows / kWarpRows][kColumns / 8][4] = {};
};

#else

template <typename T, int columns>
class BlockGemm {
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kPairs = kGemmRows * columns / 2 / kGemmThreads;

  __device__ static int row() { return threadIdx.x % kGemmRows; }
  __device__ static int column(int i) { return (threadIdx.x / kGemmRows * kPairs + i) * 2; }

 public:
  __device__ __forceinline__ void start(const uint4* a, const uint4* b) {
#pragma unroll 1
    for (int vector = 0; vector < kTileRowVectors; ++vector) {
      const auto values = widen_bits<T, kWidth>(a[swizzled_index(row(), vector)]);
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        accumulators_[i / 2].at[i % 2] +=
            dot(values, widen_bits<T, kWidth>(b[swizzled_index(column(0) + i, vector)]));
      }
    }
  }

  __device__ __forceinline__ void finish() {}

  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) visit(row(), column(i), accumulators_[i]);
  }

 private:
  Vector<float, 2> accumulators_[kPairs] = {};
};

#endif

}  // namespace jaxops

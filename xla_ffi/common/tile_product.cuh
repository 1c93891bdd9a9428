// A block's running matrix product on tensor cores, fed through shared memory.
//
// Each step adds A times B transposed to a (kTileRows, columns) sum in float32. Hopper uses wgmma,
// Ampere and later chips mma.sync, and Turing plain arithmetic.
#pragma once

#include <cute/tensor.hpp>

#include "common/tile.cuh"

namespace jaxops {

constexpr int kTileThreads = 512;
constexpr int kTileRows = 128;

#if __CUDA_ARCH__ >= 800

template <typename T, int columns>
class TileProduct {
  using Element = TileElement<T>;
  using Depth = cute::Int<kTileRowVectors * 16 / sizeof(T)>;
  using SumShape = cute::Shape<cute::Int<kTileRows>, cute::Int<columns>>;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Quarter = cute::Shape<cute::Int<kTileRows / 2>, cute::Int<columns / 2>, Depth>;
  using Atom = decltype(cute::GMMA::ss_op_selector<Element, Element, float, Quarter>());
  using Workers = cute::Shape<cute::_2, cute::_2, cute::_1>;  // groups of four warps
#else
  using Atom = WarpAtom<T>;
  using Workers = cute::Shape<cute::_4, cute::_4, cute::_1>;  // warps
#endif
  using Mma = decltype(cute::make_tiled_mma(Atom{}, cute::Layout<Workers>{}));

  template <int rows>
  __device__ static auto as_tensor(const uint4* tile) {
    return cute::make_tensor(cute::make_smem_ptr(reinterpret_cast<const Element*>(tile)),
                             cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<Element>{},
                                                 cute::Shape<cute::Int<rows>, Depth>{}));
  }

 public:
  __device__ TileProduct() { cute::clear(sums_); }

  // One step, which on Hopper runs on until `finish`.
  __device__ void start(const uint4* a, const uint4* b) {
    Mma mma;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // The shuffle shows the compiler that a warp agrees on the tiles' descriptors.
    const auto own = mma.get_slice(__shfl_sync(0xffffffff, threadIdx.x / 128, 0) * 128);
    const auto a_parts = own.make_fragment_A(own.partition_A(as_tensor<kTileRows>(a)));
    const auto b_parts = own.make_fragment_B(own.partition_B(as_tensor<columns>(b)));
    cute::warpgroup_fence_operand(sums_);
    cute::warpgroup_arrive();
    cute::gemm(mma, a_parts, b_parts, sums_);
    cute::warpgroup_commit_batch();
#else
    const auto own = mma.get_slice(threadIdx.x);
    cute::gemm(mma, own.partition_A(as_tensor<kTileRows>(a)),
               own.partition_B(as_tensor<columns>(b)), sums_);
#endif
  }

  __device__ void finish() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    cute::warpgroup_wait<0>();
    cute::warpgroup_fence_operand(sums_);
#endif
  }

  // Calls visit(row, column, pair) for this thread's sums, two adjacent columns at a time.
  template <typename Visit>
  __device__ void for_each_pair(Visit&& visit) const {
    const auto places =
        Mma{}.get_slice(threadIdx.x).partition_C(cute::make_identity_tensor(SumShape{}));
#pragma unroll
    for (int i = 0; i < kTileRows * columns / kTileThreads; i += 2) {
      visit(cute::get<0>(places(i)), cute::get<1>(places(i)),
            Pack<float, 2>{sums_(i), sums_(i + 1)});
    }
  }

 private:
  decltype(cute::partition_fragment_C(Mma{}, SumShape{})) sums_;
};

#else

template <typename T, int columns>
class TileProduct {
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kPairs = kTileRows * columns / 2 / kTileThreads;

  __device__ static int row() { return threadIdx.x % kTileRows; }
  __device__ static int column(int i) { return (threadIdx.x / kTileRows * kPairs + i) * 2; }

 public:
  __device__ void start(const uint4* a, const uint4* b) {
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

  __device__ void finish() {}

  template <typename Visit>
  __device__ void for_each_pair(Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) visit(row(), column(i), sums_[i]);
  }

 private:
  Pack<float, 2> sums_[kPairs] = {};
};

#endif

}  // namespace jaxops

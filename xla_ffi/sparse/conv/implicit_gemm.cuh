// Sparse convolution as an implicit GEMM on tensor cores: what its two kernels share.
//
// M runs over the output rows, N over a group's output channels, and K over the taps and their
// input channels. K is one line of 16-byte vectors, tap after tap. So narrow taps share an MMA, and
// no width wastes any. Both kernels skip the parts of K in which some adjacent rows have no tap,
// which is why the rows come sorted by their taps.
#pragma once

#include "sparse/conv/epilogue.cuh"
#include "sparse/conv/map_tile.cuh"

// Turing never runs these two kernels, so there they are empty, and their helpers go unused.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace jaxops::sparse {

// The A operand, and the norm that follows.
struct ImplicitGemm {
  Batched x;  // each group is filled up to whole vectors
  unsigned row_bytes;
  FastDivmod tap_vectors;  // of one group
  FastDivmod groups;
  NormOperands norm;  // absent without a mean

  // The weights of output `out` for one vector of K, as a B operand. They are 0 past either end.
  template <typename T>
  __device__ uint4 weight_vector(const ConvParams& p, int64_t copy, int group, int vector,
                                 int out) const {
    constexpr int kWidth = sizeof(uint4) / sizeof(T);
    const int in = tap_vectors.divmod(vector) * kWidth, tap = vector;
    Vector<float, kWidth> values = {};
    if (tap < p.taps && out < p.outs) {
      const T* const first =
          p.kernel.item<const T>(copy * p.items_per_kernel) + p.weight_index(tap, group, in, out);
      const int pitch = p.transposed ? 1 : p.out_channels();
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values.at[i] = widen(first[min(i, p.ins - 1 - in) * pitch]);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values.at[i] = in + i < p.ins ? values.at[i] : 0;
    }
    return operand_bits<T>(values);
  }
};

// A kernel skips K in *stretches* of equal length, and has a bit for each of up to this many.
constexpr int kMaxStretches = 64;

// Some adjacent stretches of K, within no more taps than a MapTile holds.
struct Stretches {
  int first, count, vectors;  // the last is the length of each
  int first_tap;

  // Turns a bit for each of some taps into a bit for each stretch that touches any of them. A whole
  // warp calls this.
  __device__ uint64_t touching(const ImplicitGemm& gemm, unsigned some_taps) const {
    const auto meets = [&](int index) {
      const int vector = (first + index) * vectors;
      const int low = gemm.tap_vectors.divide(vector);
      const int high = gemm.tap_vectors.divide(vector + vectors - 1);
      const unsigned met =
          __funnelshift_rc(some_taps, 0, low - first_tap) & ((2 << (high - low)) - 1);
      return __ballot_sync(kFullWarpMask, index < count && met);
    };
    const int lane = threadIdx.x % kWarpSize;
    return uint64_t{meets(kWarpSize + lane)} << kWarpSize | meets(lane);
  }
};

// For few outputs and few weights. It returns false if it has done nothing.
bool convolve_narrow(const Device& device, Call& call, const ConvParams& p,
                     const ImplicitGemm& gemm);
// For any call. It returns whether it has applied the norm, if there is one.
bool convolve_wide(const Device& device, Call& call, const ConvParams& p, const ImplicitGemm& gemm);

}  // namespace jaxops::sparse

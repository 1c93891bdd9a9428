// Batch norm with given statistics, fused into the convolution's epilogue. It rounds the
// accumulators to T first, so that it gives the same bits as a separate `normalise`.
#pragma once

#include "core/math/fast_math.h"
#include "core/mma/gather_gemm.cuh"
#include "sparse/norm/params.h"

namespace jaxops::sparse {

// Shared memory holds each channel's mean, gain and bias.
class NormEpilogue {
 public:
  static constexpr int kMaxChannels = 1024;
  static constexpr int bytes(int channels) { return 3 * channels * sizeof(float); }

  __device__ NormEpilogue(const NormOperands& p, char* memory, int channels)
      : p_(p), staged_(reinterpret_cast<float*>(memory)), channels_(channels) {}

  // The whole block calls this, and then passes a barrier.
  __device__ void stage(int64_t item) const {
    const float *const mean = p_.mean.item<const float>(item), *const var =
                                                                   p_.var.item<const float>(item);
    const AnyFloats scale = p_.scale.floats(item), bias = p_.bias.floats(item);
#pragma unroll 1
    for (int c = threadIdx.x; c < channels_; c += blockDim.x) {
      const float values[] = {mean[c], var[c], p_.scale ? scale.load<float>(c) : 1,
                              p_.bias ? bias.load<float>(c) : 0};
      staged_[c] = values[0];
      staged_[channels_ + c] = values[2] * reciprocal_sqrt(values[1] + float(p_.epsilon));
      staged_[2 * channels_ + c] = values[3];
    }
  }

  // The tile has `width` channels from `first` on, in whole vectors. `residuals` are at that
  // channel in the lane's two rows, or null.
  template <typename T, int columns>
  __device__ void apply(GatherGemm<T, columns>& gemm, int first, int width,
                        const T* const (&residuals)[2]) const {
    constexpr int kWidth = sizeof(uint4) / sizeof(T);
    using Vector = Vector<float, kWidth>;
    gemm.update_vectors([&](int column, Vector(&sums)[2]) {
      const float* const own = staged_ + first + min(column, width - kWidth);
      const auto part = [&](int i) {
        return *reinterpret_cast<const Vector*>(own + i * channels_);
      };
      const Vector mean = part(0), gain = part(1), bias = part(2);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Vector residual =
            load_vector<kWidth>(residuals[r] + column, residuals[r] && column < width);
        const Vector x = widen_bits<T, kWidth>(narrow_bits<T>(sums[r]));
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          const float y = before_relu(x.at[c], mean.at[c], gain.at[c], bias.at[c], residual.at[c]);
          sums[r].at[c] = p_.relu && y < 0 ? 0 : y;
        }
      }
    });
  }

 private:
  const NormOperands& p_;
  float* const staged_;
  const int channels_;
};

}  // namespace jaxops::sparse

// The epilogue of the convolution's tensor-core kernels. It adds the bias, applies any batch norm
// with given statistics, zeroes the padding rows, and stores a warp's accumulators.
#pragma once

#include "core/math/fast_math.h"
#include "core/mma/warp_accumulators.cuh"
#include "sparse/conv/params.h"

namespace jaxops::sparse {

// One item's arrays.
template <typename T>
struct OutputArrays {
  const T *bias, *residual;
  T* y;
  int live_rows;

  __device__ static OutputArrays of(const ConvParams& p, const NormOperands& norm, int64_t item) {
    return {p.bias.item<const T>(item), norm.residual.item<const T>(item),
            p.y.contiguous_item<T>(item), p.live_rows(item)};
  }
};

class Epilogue {
 public:
  // Shared memory holds each channel's mean, gain and bias.
  static constexpr int kMaxNormChannels = 1024;
  static int shared_bytes(const ConvParams& p, const NormOperands& norm) {
    return norm.mean ? 3 * p.out_channels() * sizeof(float) : 0;
  }

  // There is no norm without a mean.
  __device__ Epilogue(const ConvParams& p, const NormOperands& norm, char* memory)
      : p_(p), norm_(norm), staged_(reinterpret_cast<float*>(memory)) {}

  // With a norm, the whole block calls this, and then passes a barrier.
  __device__ void stage_norm(int64_t item) const {
    const float* const mean = norm_.mean.item<const float>(item);
    const float* const var = norm_.var.item<const float>(item);
    const AnyFloats scale = norm_.scale.floats(item), bias = norm_.bias.floats(item);
    const int channels = p_.out_channels();
#pragma unroll 1
    for (int c = threadIdx.x; c < channels; c += blockDim.x) {
      const float values[] = {mean[c], var[c], norm_.scale ? scale.load<float>(c) : 1,
                              norm_.bias ? bias.load<float>(c) : 0};
      staged_[c] = values[0];
      staged_[channels + c] = values[2] * reciprocal_sqrt(values[1] + float(norm_.epsilon));
      staged_[2 * channels + c] = values[3];
    }
  }

  // The accumulators are those of a group's outputs from `first_out` on. `rows` are this lane's two
  // rows of y, which are not stored if they are out of range.
  template <typename T, int columns, int run>
  __device__ __forceinline__ void store(WarpAccumulators<T, columns, run>& sums,
                                        const OutputArrays<T>& arrays, const int (&rows)[2],
                                        int group, int first_out) const {
    const int first_channel = group * p_.outs + first_out, width = p_.outs - first_out;
    T* y[2];
    const T* residuals[2];
    bool is_live[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t place = int64_t{rows[r]} * p_.out_channels() + first_channel;
      y[r] = in_range(rows[r], p_.rows) ? arrays.y + place : nullptr;
      is_live[r] = in_range(rows[r], arrays.live_rows);
      residuals[r] = is_live[r] && arrays.residual ? arrays.residual + place : nullptr;
    }
    if (arrays.bias) {
      const T* const bias = arrays.bias + first_channel;
      sums.for_each(
          [&](int, int column, float& sum) { sum += widen(bias[min(column, width - 1)]); });
    }
    if (norm_.mean) normalise(sums, first_channel, width, residuals);
    if (!__all_sync(kFullWarpMask, is_live[0] && is_live[1])) {
      sums.for_each([&](int r, int, float& sum) { sum = is_live[r] ? sum : 0; });
    }
    // Weights are unpermuted only where they are read in place, in whole tiles.
    if (run == kUnpermutedRun || p_.outs % sums.kWidth == 0) return sums.store_vectors(y, width);
    sums.store_elements(y, width);
  }

 private:
  // It rounds the accumulators to T first, so that it gives the same bits as a separate
  // `normalise`. There are `width` channels from `first` on, in whole vectors. `residuals` are at
  // that channel in the lane's two rows, or null.
  template <typename T, int columns, int run>
  __device__ __forceinline__ void normalise(WarpAccumulators<T, columns, run>& accumulators,
                                            int first, int width,
                                            const T* const (&residuals)[2]) const {
    constexpr int kWidth = WarpAccumulators<T, columns, run>::kWidth;
    using Floats = Vector<float, kWidth>;
    accumulators.update_vectors([&](int column, Floats(&sums)[2]) {
      const float* const own = staged_ + first + min(column, width - kWidth);
      const auto part = [&](int i) {
        return *reinterpret_cast<const Floats*>(own + i * p_.out_channels());
      };
      const Floats mean = part(0), gain = part(1), bias = part(2);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Floats residual =
            load_vector<kWidth>(residuals[r] + column, residuals[r] && column < width);
        const Floats x = widen_bits<T, kWidth>(narrow_bits<T>(sums[r]));
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          const float y = before_relu(x.at[c], mean.at[c], gain.at[c], bias.at[c], residual.at[c]);
          sums[r].at[c] = norm_.relu && y < 0 ? 0 : y;
        }
      }
    });
  }

  const ConvParams& p_;
  const NormOperands& norm_;
  float* const staged_;
};

}  // namespace jaxops::sparse

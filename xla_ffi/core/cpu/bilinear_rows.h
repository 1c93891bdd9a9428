// The CPU's inner loops for a bilinear sample of a channels-last image. They run over the channels,
// which the compiler vectorises.
#pragma once

#include "core/dtype.h"
#include "core/math/bilinear_cell.h"

namespace jaxops {

// Some adjacent channels of an image, whose pixels are `stride` elements apart.
template <typename T>
struct ChannelSlice {
  using Real = Accumulator<std::remove_const_t<T>>;
  T* data;
  int64_t stride;
  int channels;

  // sum[c] += the sample's channel c.
  void gather(const BilinearTerms<Real>& terms, Real* sum) const {
    for (int k = 0; k < kCellCorners; ++k) {
      if (terms.pixels.at[k] == kAbsentPixel) continue;
      const T* const pixel = data + terms.pixels.at[k] * stride;
      const Real weight = terms.weights.at[k];
#pragma omp simd
      for (int c = 0; c < channels; ++c) sum[c] += weight * widen(pixel[c]);
    }
  }

  // The transpose of `gather`.
  template <typename Cotangent>
  void scatter(const BilinearTerms<Real>& terms, const Cotangent* dy) const {
    for (int k = 0; k < kCellCorners; ++k) {
      if (terms.pixels.at[k] == kAbsentPixel) continue;
      T* const pixel = data + terms.pixels.at[k] * stride;
      const Real weight = terms.weights.at[k];
#pragma omp simd
      for (int c = 0; c < channels; ++c) pixel[c] += weight * widen(dy[c]);
    }
  }

  // The dot product of `dy` with each corner's channels.
  Vector<Real, kCellCorners> dots(const BilinearCell<Real>& cell, const T* dy) const {
    Vector<Real, kCellCorners> dots = {};
    for (int k = 0; k < kCellCorners; ++k) {
      if (cell.pixels.at[k] == kAbsentPixel) continue;
      const T* const pixel = data + cell.pixels.at[k] * stride;
      Real sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int c = 0; c < channels; ++c) sum += widen(dy[c]) * widen(pixel[c]);
      dots.at[k] = sum;
    }
    return dots;
  }
};

constexpr int kSliceChannels = 256;  // few enough for their sums to fit on the stack

// Writes one row of a result, which is the sum of some samples. add_samples(slice, sum) gathers
// them for a slice of the channels.
template <typename T, typename AddSamples>
void write_sum_of_samples(const ChannelSlice<const T>& image, T* row,
                          const AddSamples& add_samples) {
  for (int first = 0; first < image.channels; first += kSliceChannels) {
    const int channels = std::min(kSliceChannels, image.channels - first);
    Accumulator<T> sum[kSliceChannels];
    std::fill_n(sum, channels, 0);
    add_samples(ChannelSlice<const T>{image.data + first, image.stride, channels}, sum);
    for (int c = 0; c < channels; ++c) row[first + c] = narrow<T>(sum[c]);
  }
}

}  // namespace jaxops

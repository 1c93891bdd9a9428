// The GPU's inner loops for a bilinear sample of a channels-last image. A thread takes kWidth
// adjacent channels, with one load for each corner.
#pragma once

#include "core/cuda/vector_access.cuh"
#include "core/ffi/batched.h"
#include "core/math/bilinear_cell.h"

namespace jaxops {

// A thread's channels of an image, whose pixels are `stride` elements apart.
template <typename T, int kWidth>
struct ChannelVector {
  using Real = Accumulator<T>;
  using Values = Vector<Real, kWidth>;
  const T* data;
  unsigned stride;

  __device__ Values load(int pixel) const {
    const T* const address = data + uint64_t{stride} * unsigned(pixel);
    if constexpr (kWidth == 1) return {pixel == kAbsentPixel ? 0 : widen(*address)};
    if constexpr (kWidth > 1) return load_vector<kWidth>(address, pixel != kAbsentPixel);
  }

  // sum += the sample.
  __device__ void gather(const BilinearTerms<Real>& terms, Values& sum) const {
#pragma unroll
    for (int k = 0; k < kCellCorners; ++k)
      multiply_add(sum, terms.weights.at[k], load(terms.pixels.at[k]));
  }

  // The dot product of `dy` with each corner's channels.
  __device__ Vector<Real, kCellCorners> dots(const Vector<int, kCellCorners>& pixels,
                                             const Values& dy) const {
    Vector<Real, kCellCorners> dots;
#pragma unroll
    for (int k = 0; k < kCellCorners; ++k) dots.at[k] = dot(dy, load(pixels.at[k]));
    return dots;
  }

  __device__ static void store(T* address, const Values& values) {
    if constexpr (kWidth == 1) *address = narrow<T>(values.at[0]);
    if constexpr (kWidth > 1) store_vector(address, values);
  }
};

// Calls body(element, width), where the width is an integral constant: as many channels as fill 16
// bytes, if the rows divide into such vectors, and otherwise 1.
template <typename Body>
void dispatch_channel_vector(DType dtype, int channels, bool is_aligned, Body&& body) {
  dispatch_float(dtype, [&](auto element) {
    constexpr int kWidth = sizeof(uint4) / sizeof(element);
    if constexpr (sizeof(element) < sizeof(double)) {
      if (is_aligned && channels % kWidth == 0)
        return body(element, std::integral_constant<int, kWidth>{});
    }
    body(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace jaxops

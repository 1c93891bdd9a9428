// The CPU's inner loops over a slice of channels, for one tap of an image or a volume.
#pragma once

#include "deform/conv/any_axes.h"

namespace jaxops::deform {

constexpr int kMaxSlice = 256;  // channels in flight, in arrays on the stack

// One item's arrays, restricted to `width` channels from `channel` on, all within one run.
template <typename T, typename Params>
class ChannelSlice {
 public:
  using Real = Accumulator<T>;
  static constexpr int kCorners = Sampler<Params>::kCorners;

  ChannelSlice(const Params& p, int64_t item, int channel, int width)
      : sampler(p, item, channel),
        channel(channel),
        width(width),
        p_(p),
        x_(p.x.template item<const T>(item) + channel),
        kernel_(p.kernel ? p.kernel.template item<const T>(item) + channel : nullptr) {}

  auto locate(const typename Sampler<Params>::Place& place, int tap) const {
    return sampler.template locate<Real>(place, tap);
  }

  template <typename AnyTap>
  void sample(const AnyTap& tap, Real* out) const {
    blend(image_rows(tap), sampler.weights(tap), out);
  }

  // Multiplies `values` by the tap's weights.
  template <typename AnyTap>
  void weigh([[maybe_unused]] const AnyTap& tap, int index, Real* values) const {
    if (p_.weighting == Weighting::kFixed) {
      const T* weights = kernel_ + int64_t{index} * p_.channels;
      for (int c = 0; c < width; ++c) values[c] *= widen(weights[c]);
    } else if constexpr (Params::kAxes == 2) {
      if (p_.weighting != Weighting::kScope) return;
      Real weights[kMaxSlice];
      blend(scope_rows(tap), scope_weights(tap), weights);
      for (int c = 0; c < width; ++c) values[c] *= weights[c];
    }
  }

  // Reads the cotangent of a tap's term; `pixel` counts from the call's first.
  void cotangent(const T* d_out, int64_t pixel, int tap, Real* out) const {
    const T* source = d_out + out_offset(pixel, tap);
    for (int c = 0; c < width; ++c) out[c] = widen(source[c]);
  }

  void store(const Real* values, T* out, int64_t pixel, int tap) const {
    T* target = out + out_offset(pixel, tap);
    for (int c = 0; c < width; ++c) target[c] = narrow<T>(values[c]);
  }

  template <typename AnyTap>
  Vector<Real, kCorners> image_dots(const AnyTap& tap, const Real* values) const {
    return dots(image_rows(tap), values);
  }
  Corners<Real> scope_dots(const Tap<Real>& tap, const Real* values) const {
    return dots(scope_rows(tap), values);
  }

  // The transpose of `sample`, for the corners in the bit mask `corners`.
  template <typename AnyTap>
  void scatter_to_image(const AnyTap& tap, unsigned corners, const Real* values, Real* d_x) const {
    const auto weights = sampler.weights(tap);
    for (int k = 0; k < kCorners; ++k) {
      if (corners >> k & 1) add_row(d_x, sampler.corner(tap.image, k), weights.at[k], values);
    }
  }

  // The transpose of reading the tap's weights.
  template <typename AnyTap>
  void scatter_to_kernel([[maybe_unused]] const AnyTap& tap, int index, const Real* values,
                         double* d_kernel) const {
    if (p_.weighting == Weighting::kFixed) return add_row(d_kernel, index, 1, values);
    if constexpr (Params::kAxes == 2) {
      const Corners<Real> weights = scope_weights(tap);
      for (int k = 0; k < 4; ++k) {
        if (tap.scope.inside >> k & 1)
          add_row(d_kernel, corner_index(tap.scope, k, p_.cols.scope), weights.at[k], values);
      }
    }
  }

  const Sampler<Params> sampler;
  const int channel, width;

 private:
  // The channels at each corner of a cell. A corner outside the array reads zeros.
  template <int kCount>
  using Rows = Array<const T*, kCount>;
  static constexpr T kZeros[kMaxSlice] = {};

  template <int kCount, typename IndexOf>
  Rows<kCount> rows_of(const T* array, unsigned inside, const IndexOf& index_of) const {
    Rows<kCount> rows;
    for (int k = 0; k < kCount; ++k)
      rows.at[k] = inside >> k & 1 ? array + index_of(k) * p_.channels : kZeros;
    return rows;
  }
  template <typename AnyTap>
  Rows<kCorners> image_rows(const AnyTap& tap) const {
    return rows_of<kCorners>(x_, tap.image.inside,
                             [&](int k) { return sampler.corner(tap.image, k); });
  }
  Rows<4> scope_rows(const Tap<Real>& tap) const {
    return rows_of<4>(kernel_, tap.scope.inside,
                      [&](int k) { return corner_index(tap.scope, k, p_.cols.scope); });
  }
  static Corners<Real> scope_weights(const Tap<Real>& tap) {
    return corner_weights(tap.scope.down, tap.scope.right, Real{1});
  }

  int64_t out_offset(int64_t pixel, int tap) const {
    return pixel * p_.out_pixel_stride() + out_channel_ + p_.out_tap_offset(tap);
  }

  template <int kCount>
  void blend(const Rows<kCount>& rows, const Vector<Real, kCount>& weights,
             Real* __restrict out) const {
#pragma omp simd
    for (int c = 0; c < width; ++c) {
      Real sum = weights.at[0] * widen(rows.at[0][c]);
      JAXOPS_UNROLL
      for (int k = 1; k < kCount; ++k) sum += weights.at[k] * widen(rows.at[k][c]);
      out[c] = sum;
    }
  }

  // Four corners at a time, as named variables, since only those make a vectorised reduction.
  template <int kCount>
  Vector<Real, kCount> dots(const Rows<kCount>& rows, const Real* values) const {
    Vector<Real, kCount> sums;
    for (int k = 0; k < kCount; k += 4) {
      const T* const* const v = rows.at + k;
      Real a = 0, b = 0, d = 0, e = 0;
#pragma omp simd reduction(+ : a, b, d, e)
      for (int c = 0; c < width; ++c) {
        a += values[c] * widen(v[0][c]);
        b += values[c] * widen(v[1][c]);
        d += values[c] * widen(v[2][c]);
        e += values[c] * widen(v[3][c]);
      }
      sums.at[k] = a, sums.at[k + 1] = b, sums.at[k + 2] = d, sums.at[k + 3] = e;
    }
    return sums;
  }

  template <typename Sum>
  void add_row(Sum* array, int64_t row, Real weight, const Real* values) const {
    Sum* __restrict target = array + row * p_.channels + channel;
    for (int c = 0; c < width; ++c) target[c] += weight * values[c];
  }

  const Params& p_;
  const T *x_, *kernel_;
  const int64_t out_channel_ = p_.out_channel_offset(channel);
};

}  // namespace jaxops::deform

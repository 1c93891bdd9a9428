// Interpolation in an image or a volume: from a position to the pixels that it reads, which are its
// *taps*, and their weights. The modes and paddings are those of grid_sample.
//
// Interpolation is separable, so `Taps` works out each axis alone and `Stencil` takes the outer
// product.
#pragma once

#include "core/dtype.h"
#include "core/math/bilinear.h"

namespace jaxops {

enum class Mode { kBilinear, kNearest, kBicubic };
enum class Padding { kZeros, kBorder, kReflection };

// A position in pixels, along x, y and perhaps z.
template <typename Real, int kAxes>
using Position = Array<Real, kAxes>;

// One axis of an image, and how coordinates outside it are padded.
template <typename Real>
struct ImageAxis {
  int size;        // under kMaxCoordinate
  Real last;       // the last pixel's coordinate, rounded down if Real cannot hold it
  Real low, span;  // reflection mirrors at `low` and `low + span`

  ImageAxis() = default;
  ImageAxis(int size, bool align_corners)
      : size(size), last(size - 1), low(align_corners ? 0 : -0.5), span(size - align_corners) {
    if (double{last} > size - 1) last = std::nextafter(last, Real{0});
  }

  // Folds u between the mirrors, and negates `padding_slope` if u is in a mirrored copy of the
  // image. Infinity becomes NaN.
  JAXOPS_HD Real reflect(Real u, Real& padding_slope) const {
    if (low <= u && u <= low + span) return u;
    if (span == 0) return u - u;
    const Real folded = std::fmod(std::abs(u - low), 2 * span);
    if ((u < low) != (folded > span)) padding_slope = -padding_slope;
    return low + (folded > span ? 2 * span - folded : folded);
  }

  // For an index at most two steps outside.
  JAXOPS_HD int pad(int index, Padding padding) const {
    if (padding == Padding::kReflection) {
      const int gap = low != 0;
      for (int turn = 0; turn < 2; ++turn) {
        if (index < 0) index = -gap - index;
        if (index >= size) index = 2 * (size - 1) + gap - index;
      }
    }
    return std::min(std::max(index, 0), size - 1);
  }
};

// The pixels that a coordinate reads along one axis: 1 for nearest, 2 for linear, 4 for cubic.
template <typename Real, int kTaps>
struct Taps {
  int index[kTaps];
  bool present[kTaps];  // only these may be read
  Real weight[kTaps], slope[kTaps];
  Real padding_slope;  // the derivative of the padded coordinate by the given one: 1, -1 or 0
  bool is_nan;

  JAXOPS_HD void locate(Real u, const ImageAxis<Real>& axis, Padding padding) {
    padding_slope = 1;
    if (padding == Padding::kReflection) u = axis.reflect(u, padding_slope);
    is_nan = u != u;
    // The cubic pads each tap instead, and so levels out one pixel beyond the edge.
    constexpr Real kMargin = kTaps == 4;
    if (padding != Padding::kZeros) {
      if (!(-kMargin < u && u < axis.last + kMargin)) padding_slope = 0;
      u = u > -kMargin ? std::min(u, axis.last + kMargin) : -kMargin;
    }
    const Split<Real> place = split<Real>(kTaps == 1 ? std::rint(u) : u);
    JAXOPS_UNROLL
    for (int k = 0; k < kTaps; ++k) {
      index[k] = place.whole + k - (kTaps == 4);
      if (kTaps == 4 && padding != Padding::kZeros) index[k] = axis.pad(index[k], padding);
      present[k] = in_range(index[k], axis.size);
    }
    weigh(place.fraction);
  }

  // For a linear coordinate strictly between the outer pixels, which no padding moves.
  JAXOPS_HD void locate_inside(Real u) {
    const Real whole = std::floor(u);
    padding_slope = 1, is_nan = false;
    index[0] = static_cast<int>(whole), index[1] = index[0] + 1;
    present[0] = present[1] = true;
    weigh(u - whole);
  }

 private:
  // Sets each tap's weight and its derivative, for the fraction t of the way between two pixels.
  JAXOPS_HD void weigh(Real t) {
    const Real s = 1 - t;
    if constexpr (kTaps == 1) {
      weight[0] = 1, slope[0] = 0;
    } else if constexpr (kTaps == 2) {
      weight[0] = s, slope[0] = -1;
      weight[1] = t, slope[1] = 1;
    } else {
      constexpr Real a = -0.75;  // Keys' cubic convolution kernel, with PyTorch's parameter
      weight[0] = a * t * s * s, slope[0] = a * s * (s - 2 * t);
      weight[1] = 1 + t * t * ((a + 2) * t - (a + 3)),
      slope[1] = t * (3 * (a + 2) * t - 2 * (a + 3));
      weight[2] = 1 + s * s * ((a + 2) * s - (a + 3)),
      slope[2] = s * (2 * (a + 3) - 3 * (a + 2) * s);
      weight[3] = a * s * t * t, slope[3] = a * t * (2 * s - t);
    }
  }
};

// An image, as the samplers see it. Offsets count elements, in an unsigned Index.
template <typename Real, int kAxes, typename Index>
struct Image {
  ImageAxis<Real> axis[kAxes];
  Index stride[kAxes];
  Padding padding;

  // Whether all linear taps of the position are in the image, and have some weight.
  JAXOPS_HD bool surrounds(const Position<Real, kAxes>& position) const {
    bool all = true;
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const Real u = position.at[a];
      all &= (u > 0) & (u < axis[a].last) & (u != std::floor(u));
    }
    return all;
  }
};

// All taps of a point. The index of a tap has the digits (x, y, z) in base kTaps, with x the
// lowest. kInside is the fast path for positions that the image surrounds: it skips the padding,
// which is half the work.
template <typename Real, int kAxes, int kTaps, typename Index, bool kInside = false>
class Stencil {
 public:
  static constexpr int kSize = kTaps * kTaps * (kAxes == 3 ? kTaps : 1);

  // A point that is not `enabled` has no taps, and its position must be finite. A point with a NaN
  // position has none either.
  JAXOPS_HD Stencil(const Image<Real, kAxes, Index>& image, const Position<Real, kAxes>& position,
                    bool enabled) {
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      if constexpr (kInside)
        along_[a].locate_inside(position.at[a]);
      else
        along_[a].locate(position.at[a], image.axis[a], image.padding);
      is_nan_ |= along_[a].is_nan;
      JAXOPS_UNROLL
      for (int k = 0; k < kTaps; ++k) offsets_[a][k] = Index(along_[a].index[k]) * image.stride[a];
    }
    JAXOPS_UNROLL
    for (int k = 0; k < kTaps; ++k) along_[0].present[k] &= kInside || (enabled && !is_nan_);
  }

  // With this, and with -0 in place of absent taps, an integer position returns its pixel bit for
  // bit, even beside an infinite neighbour.
  JAXOPS_HD void drop_weightless_taps() {
    if constexpr (kTaps == 2 && !kInside) {
      JAXOPS_UNROLL
      for (int a = 0; a < kAxes; ++a) along_[a].present[1] &= along_[a].weight[1] != 0;
    }
  }

  JAXOPS_HD bool is_nan() const { return is_nan_; }
  // What the weighted taps are added to.
  JAXOPS_HD Real start() const { return is_nan_ ? kNaN<Real> : has(0) ? -Real{0} : Real{0}; }

  JAXOPS_HD bool has(int tap) const {
    bool all = true;
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) all &= along_[a].present[digit(tap, a)];
    return all;
  }

  JAXOPS_HD Index offset(int tap) const {
    Index sum = 0;
    JAXOPS_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) sum += offsets_[a][digit(tap, a)];
    return sum;
  }

  JAXOPS_HD Real weight(int tap) const {
    Real product = 1;
    JAXOPS_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) product *= along_[a].weight[digit(tap, a)];
    return product;
  }

  // The gradient of the position u. With dots[t] = sum over channels of dy * x[tap t],
  //   d u_a = padding_slope_a *
  //           sum over t of dots[t] * slope_a(t) * product over b != a of weight_b(t).
  JAXOPS_HD Position<Real, kAxes> gradient(const Real (&dots)[kSize], bool has_cotangent) const {
    Position<Real, kAxes> result;
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const Real slope = along_[a].padding_slope * contract<kAxes - 1>(dots, a);
      result.at[a] = !has_cotangent                 ? 0
                     : is_nan_                      ? kNaN<Real>
                     : along_[a].padding_slope == 0 ? 0
                                                    : slope;
    }
    return result;
  }

 private:
  static JAXOPS_HD constexpr int place_value(int axis) {
    return axis == 0 ? 1 : axis == 1 ? kTaps : kTaps * kTaps;
  }
  static JAXOPS_HD constexpr int digit(int tap, int axis) {
    return tap / place_value(axis) % kTaps;
  }

  // Contracts `dots` with the weights along axes 0 to kAxis, or with the slopes along
  // `sloped_axis`. Taking one axis at a time makes the slope of a flat image exactly 0.
  template <int kAxis>
  JAXOPS_HD Real contract(const Real* dots, int sloped_axis) const {
    if constexpr (kAxis < 0) {
      return *dots;
    } else {
      const Real* const factors = kAxis == sloped_axis ? along_[kAxis].slope : along_[kAxis].weight;
      Real sum = factors[0] * contract<kAxis - 1>(dots, sloped_axis);
      JAXOPS_UNROLL
      for (int k = 1; k < kTaps; ++k) {
        sum += factors[k] * contract<kAxis - 1>(dots + k * place_value(kAxis), sloped_axis);
      }
      return sum;
    }
  }

  Taps<Real, kTaps> along_[kAxes];
  Index offsets_[kAxes][kTaps];
  bool is_nan_ = false;
};

// Calls body(stencil), with the cheapest stencil that serves. On the GPU, a whole warp calls this.
template <int kTaps, bool kTriesInside = kTaps == 2, typename Real, int kAxes, typename Index,
          typename Body>
JAXOPS_HD void with_stencil(const Image<Real, kAxes, Index>& image,
                            const Position<Real, kAxes>& position, bool enabled, Body&& body) {
  if constexpr (kTriesInside) {
    bool inside = enabled & image.surrounds(position);
#ifdef __CUDA_ARCH__
    inside = __all_sync(~0u, inside);
#endif
    if (inside) return body(Stencil<Real, kAxes, kTaps, Index, true>(image, position, true));
  }
  body(Stencil<Real, kAxes, kTaps, Index>(image, position, enabled));
}

}  // namespace jaxops

// Separable interpolation in any number of axes: the weights of the pixels around a position, which
// are its *taps*, and the interpolant's derivatives by the position.
//
// This file knows nothing of images. Its callers decide where the taps lie, and what those outside
// the image hold.
#pragma once

#include <cmath>

#include "core/vector.h"

namespace jaxops {

// Images and positions stay under this size, so that a displacement of this size is outside every
// image, and every sum fits an int.
constexpr int kMaxCoordinate = 1 << 30;

// A coordinate as floor and fraction. The fraction is NaN if and only if the coordinate is.
template <typename Real>
struct Split {
  int whole;
  Real fraction;
};

// An infinite or huge coordinate becomes -kMaxCoordinate, which is outside every image.
template <typename Real, typename Source>
JAXOPS_HD Split<Real> split(Source coordinate) {
  constexpr Source kLimit = kMaxCoordinate;
  const Source bounded = std::abs(coordinate) < kLimit ? coordinate : -kLimit;
  const Source whole = std::floor(bounded);
  const Source fraction = coordinate != coordinate ? coordinate : bounded - whole;
  return {static_cast<int>(whole), static_cast<Real>(fraction)};
}

// The weights along one axis, at the fraction t of the way between two pixels. There is one tap for
// nearest, two for linear and four for cubic interpolation. An `order` of 0 asks for the weights,
// and 1 or 2 for that derivative of theirs by t.
//   share(total, k, order)   is total * weight_k;
//   blend(values, order)     is the sum over k of values[k] * weight_k.
template <typename Real, int kTaps>
struct AxisWeights;

template <typename Real>
struct AxisWeights<Real, 1> {
  Real t;

  JAXOPS_HD Real share(Real total, int, int order) const { return order == 0 ? total : 0; }
  JAXOPS_HD Real blend(const Real (&values)[1], int order) const {
    return share(values[0], 0, order);
  }
};

// The weights are 1 - t and t. Neither form below computes 1 - t, which saves an instruction.
template <typename Real>
struct AxisWeights<Real, 2> {
  Real t;

  JAXOPS_HD Real share(Real total, int k, int order) const {
    if (order == 0) return k == 0 ? total - total * t : total * t;
    return order == 2 ? 0 : k == 0 ? -total : total;
  }
  JAXOPS_HD Real blend(const Real (&values)[2], int order) const {
    const Real slope = values[1] - values[0];
    return order == 0 ? values[0] + t * slope : order == 1 ? slope : 0;
  }
};

// Keys' cubic convolution kernel, with PyTorch's parameter. It is symmetric, so taps 2 and 3 mirror
// taps 1 and 0, with 1 - t for t.
template <typename Real>
struct AxisWeights<Real, 4> {
  Real t;

  JAXOPS_HD Real share(Real total, int k, int order) const { return total * weight(k, order); }
  JAXOPS_HD Real blend(const Real (&values)[4], int order) const {
    Real sum = values[0] * weight(0, order);
    JAXOPS_UNROLL
    for (int k = 1; k < 4; ++k) sum += values[k] * weight(k, order);
    return sum;
  }

 private:
  JAXOPS_HD Real weight(int k, int order) const {
    constexpr Real a = -0.75;
    const bool is_mirrored = k >= 2, is_outer = k == 0 || k == 3;
    const Real u = is_mirrored ? 1 - t : t, v = is_mirrored ? t : 1 - t;
    if (order == 0) return is_outer ? a * u * v * v : 1 + u * u * ((a + 2) * u - (a + 3));
    if (order == 2) return is_outer ? 2 * a * (u - 2 * v) : 6 * (a + 2) * u - 2 * (a + 3);
    const Real slope = is_outer ? a * v * (v - 2 * u) : u * (3 * (a + 2) * u - 2 * (a + 3));
    return is_mirrored ? -slope : slope;
  }
};

// A derivative by the position, as the axes along which it is taken. The default is the value.
struct Along {
  int first = -1, second = -1;

  JAXOPS_HD constexpr int order(int axis) const { return (first == axis) + (second == axis); }
};

// The outer product of the axes' weights. The index of a tap has a digit in base kTaps for each
// axis. The lowest is that of axis 0, which is x.
template <typename Real, int kAxes, int kTaps>
struct Interpolator {
  // The step from a tap to its neighbour along an axis.
  static JAXOPS_HD constexpr int place_value(int axis) {
    return (axis > 0 ? kTaps : 1) * (axis > 1 ? kTaps : 1) * (axis > 2 ? kTaps : 1);
  }
  static JAXOPS_HD constexpr int digit(int tap, int axis) {
    return tap / place_value(axis) % kTaps;
  }
  static constexpr int kSize = place_value(kAxes);

  AxisWeights<Real, kTaps> axes[kAxes];

  // A tap's weight or a derivative of it, times `scale`.
  JAXOPS_HD Real weight(int tap, Real scale = 1, Along along = {}) const {
    JAXOPS_UNROLL
    for (int a = kAxes - 1; a >= 0; --a)
      scale = axes[a].share(scale, digit(tap, a), along.order(a));
    return scale;
  }

  // The interpolant of kSize values, or a derivative of it. Blending one axis at a time makes the
  // slope of a flat image exactly 0. The compiler shares the work of several calls.
  template <int kAxis = kAxes - 1>
  JAXOPS_HD Real blend(const Real* values, Along along = {}) const {
    Real line[kTaps];
    JAXOPS_UNROLL
    for (int k = 0; k < kTaps; ++k) {
      if constexpr (kAxis == 0) {
        line[k] = values[k];
      } else {
        line[k] = blend<kAxis - 1>(values + k * place_value(kAxis), along);
      }
    }
    return axes[kAxis].blend(line, along.order(kAxis));
  }
};

}  // namespace jaxops

// 2-D points, and an exact orientation predicate.
#pragma once

#include <cmath>
#include <limits>

#include "core/dtype.h"

namespace jaxops::geometry {

template <typename Real>
struct alignas(2 * sizeof(Real)) Point {
  Real x, y;

  JAXOPS_HD Point operator+(Point b) const { return {x + b.x, y + b.y}; }
  JAXOPS_HD Point operator-(Point b) const { return {x - b.x, y - b.y}; }
  JAXOPS_HD Point operator*(Real s) const { return {x * s, y * s}; }
  JAXOPS_HD void operator+=(Point b) { *this = *this + b; }
  JAXOPS_HD bool operator==(Point b) const { return (x == b.x) & (y == b.y); }
  JAXOPS_HD bool operator<(Point b) const { return (x < b.x) | ((x == b.x) & (y < b.y)); }

  // This vector, rotated by a quarter turn from +x towards +y.
  JAXOPS_HD Point perpendicular() const { return {-y, x}; }
  JAXOPS_HD Real max_norm() const { return std::max(std::abs(x), std::abs(y)); }
  JAXOPS_HD bool finite() const { return is_finite(x) && is_finite(y); }
};

template <typename Real>
JAXOPS_HD Real dot(Point<Real> a, Point<Real> b) {
  return a.x * b.x + a.y * b.y;
}

template <typename Real>
JAXOPS_HD Real cross(Point<Real> a, Point<Real> b) {
  return a.x * b.y - a.y * b.x;
}

// Lengths are divided by 8, which is exact, so that a sum of a few differences of finite
// coordinates cannot overflow.
constexpr float kEighth = 0.125f;

template <typename Real>
JAXOPS_HD Point<Real> difference_in_eighths(Point<Real> to, Point<Real> from) {
  return to * kEighth - from * kEighth;
}

// The exponent of a floating-point number, read from and written to its bits.
template <typename Real>
struct FloatBits {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  static constexpr int kShift = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;

  JAXOPS_HD static int exponent(Real x) {
    return int(bit_cast<Bits>(std::abs(x)) >> kShift) - kBias;
  }
  JAXOPS_HD static Real power_of_two(int exponent) {
    return bit_cast<Real>(Bits(exponent + kBias) << kShift);
  }
};

// The power of two that brings `size` into [1, 2), or as near as a normal number does.
template <typename Real>
JAXOPS_HD Real unit_scale(Real size) {
  using Float = FloatBits<Real>;
  return Float::power_of_two(std::max(-Float::exponent(size), 1 - Float::kBias));
}

// The sign of an exact sum. The terms become an expansion: parts whose bits do not overlap, so that
// the largest has the sign of the whole (Shewchuk, 1997).
template <int N>
JAXOPS_HD int sign_of_sum(double (&terms)[N]) {
  for (int i = 1; i < N; ++i) {
    for (int j = 0; j < i; ++j) {
      const double sum = terms[i] + terms[j], taken = sum - terms[i];
      terms[j] = (terms[i] - (sum - taken)) + (terms[j] - taken);
      terms[i] = sum;
    }
  }
  int sign = 0;
  for (int i = 0; i < N; ++i) sign = terms[i] > 0 ? 1 : terms[i] < 0 ? -1 : sign;
  return sign;
}

// The sign of the orientation determinant, expanded into six exact products. A double holds a
// product of floats. A product of doubles takes two doubles, and scaling first keeps both in range.
template <typename Real>
JAXOPS_OUT_OF_LINE int exact_orientation(Point<Real> a, Point<Real> b, Point<Real> c) {
  constexpr int kParts = sizeof(Real) / sizeof(float);
  const double scale =
      kParts == 1 ? 1 : unit_scale(std::max(a.max_norm(), std::max(b.max_norm(), c.max_norm())));
  const Real xs[] = {a.x, b.x, c.x, -b.x, -c.x, -a.x}, ys[] = {b.y, c.y, a.y, a.y, b.y, c.y};
  double terms[6 * kParts];
  for (int i = 0; i < 6; ++i) {
    const double u = xs[i] * scale, v = ys[i] * scale;
    terms[i] = std::fma(u, v, 0.0);  // a product that no compiler can fuse into a later sum
    if constexpr (kParts == 2) terms[6 + i] = std::fma(u, v, -terms[i]);
  }
  return sign_of_sum(terms);
}

// The cross product of two differences of points, and whether its sign is certain.
template <typename Real>
struct FilteredCross {
  Real value;
  bool is_certain;

  JAXOPS_HD FilteredCross(Point<Real> u, Point<Real> v) {
    using Limits = std::numeric_limits<Real>;
    constexpr Real kUnderflow = Limits::min() / Limits::epsilon();
    const Real first = u.x * v.y, second = u.y * v.x;
    // The error bound covers every rounding, whichever products the compiler fuses. After an
    // overflow it is infinite or NaN, and the comparison fails.
    const Real bound = 4 * Limits::epsilon() * (std::abs(first) + std::abs(second)) + kUnderflow;
    value = first - second;
    is_certain = std::abs(value) > bound;
  }
};

// Returns 1 if a, b, c turn from +x towards +y, -1 if they turn the other way, and 0 if they are
// collinear. The answer is exact: the filter decides nearly all cases, and the rest go to
// `exact_orientation`.
template <typename Real>
JAXOPS_HD int orientation(Point<Real> a, Point<Real> b, Point<Real> c) {
  const FilteredCross<Real> turn(b - a, c - a);
  if (turn.is_certain) return turn.value > 0 ? 1 : -1;
  return exact_orientation(a, b, c);
}

}  // namespace jaxops::geometry

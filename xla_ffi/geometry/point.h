// Points, and the exact test of which way three of them turn.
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

  // Turned a quarter from +x towards +y.
  JAXOPS_HD Point left() const { return {-y, x}; }
  JAXOPS_HD Real reach() const { return std::max(std::abs(x), std::abs(y)); }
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

// Lengths are kept in eighths, so that no sum of a few differences overflows.
constexpr float kEighth = 0.125f;

template <typename Real>
JAXOPS_HD Point<Real> eighths(Point<Real> to, Point<Real> from) {
  return to * kEighth - from * kEighth;
}

// The power of two that brings `size` into [1, 2), or as near as a normal number does.
template <typename Real>
JAXOPS_HD Real unit_scale(Real size) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  constexpr int kShift = std::numeric_limits<Real>::digits - 1;
  constexpr Bits kBias = std::numeric_limits<Real>::max_exponent - 1;
  const Bits exponent = bit_cast<Bits>(std::abs(size)) >> kShift;
  return bit_cast<Real>((exponent < 2 * kBias ? 2 * kBias - exponent : 1) << kShift);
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

// The determinant as six products. A double holds a product of floats; a product of doubles takes
// two, and scaling first keeps both in range.
template <typename Real>
JAXOPS_OUT_OF_LINE int exact_turn(Point<Real> a, Point<Real> b, Point<Real> c) {
  constexpr int kParts = sizeof(Real) / sizeof(float);
  const double scale =
      kParts == 1 ? 1 : unit_scale(std::max(a.reach(), std::max(b.reach(), c.reach())));
  const Real left[] = {a.x, b.x, c.x, -b.x, -c.x, -a.x}, right[] = {b.y, c.y, a.y, a.y, b.y, c.y};
  double terms[6 * kParts];
  for (int i = 0; i < 6; ++i) {
    const double u = left[i] * scale, v = right[i] * scale;
    terms[i] = std::fma(u, v, 0.0);  // a product that no compiler can fuse into a later sum
    if constexpr (kParts == 2) terms[6 + i] = std::fma(u, v, -terms[i]);
  }
  return sign_of_sum(terms);
}

// 1 if a, b, c turn from +x towards +y, -1 if the other way, 0 if they are in line. Exactly.
template <typename Real>
JAXOPS_HD int turn(Point<Real> a, Point<Real> b, Point<Real> c) {
  using Limits = std::numeric_limits<Real>;
  constexpr Real kUnderflow = Limits::min() / Limits::epsilon();
  const Real left = (b.x - a.x) * (c.y - a.y), right = (b.y - a.y) * (c.x - a.x);
  // The bound covers every rounding here, whichever products the compiler fuses. After an overflow
  // it is infinite or NaN, and the comparison fails.
  const Real bound = 4 * Limits::epsilon() * (std::abs(left) + std::abs(right)) + kUnderflow;
  if (std::abs(left - right) > bound) return left > right ? 1 : -1;
  return exact_turn(a, b, c);
}

}  // namespace jaxops::geometry

// An outline in a *frame*: moved next to the origin, and scaled by a power of two to be about 1
// across. What is computed there does not depend on where a shape lies, or on how large it is.
#pragma once

#include "geometry/point.h"

namespace jaxops::geometry {

template <typename Real>
struct FramedOutline {
  const Point<Real>* corners;
  int count;
  Real scale;         // of eighths
  Point<Real> shift;  // in the frame

  JAXOPS_HD int after(int i) const { return i + 1 < count ? i + 1 : 0; }
  JAXOPS_HD Point<Real> between(int to, int from) const {
    return difference_in_eighths(corners[to], corners[from]) * scale;
  }
  // Only for an outline with an area. A flat one may lie so far out, for its size, that this
  // product overflows.
  JAXOPS_HD Point<Real> at(int i) const { return corners[i] * (scale * kEighth) + shift; }
  // Not a difference of `at`: after that rounding, a very short edge could point anywhere, and its
  // half-plane would cut through the outline.
  JAXOPS_HD Point<Real> edge(int i) const { return between(after(i), i); }

  JAXOPS_HD Real area() const {
    if (count < 3) return 0;
    Real twice = 0;
    Point<Real> before = between(1, 0);
    JAXOPS_NO_UNROLL
    for (int i = 2; i < count; ++i) {
      const Point<Real> corner = between(i, 0);
      twice += cross(before, corner);
      before = corner;
    }
    return std::max(twice / 2, Real{0});
  }
};

}  // namespace jaxops::geometry

// The heights of a pair of 3-D boxes, which turn the areas of their footprints into volumes.
#pragma once

#include "geometry/point.h"

namespace jaxops::geometry {

// Flat shapes have the height 1, which the compiler folds away.
template <typename Real>
struct UnitHeights {
  static constexpr Real a = 1, b = 1, shared = 1, joint = 1;
};

// All are scaled by a power of two, so that the joint height is about 1.
template <typename Real>
struct PairHeights {
  Real a, b, shared, joint;
  Real apart;  // from the first box's centre up to the second's
  Real scale;  // of eighths

  PairHeights() = default;
  // Each box is (z, height).
  JAXOPS_HD PairHeights(Point<Real> first, Point<Real> second) {
    apart = difference_in_eighths(second, first).x;
    a = first.y * kEighth, b = second.y * kEighth;
    scale = unit_scale(std::max(std::abs(apart), std::max(a, b)));
    apart *= scale, a *= scale, b *= scale;
    shared = std::max(std::min(std::min(a, b), (a + b) / 2 - std::abs(apart)), Real{0});
    joint = std::max(std::max(a, b), (a + b) / 2 + std::abs(apart));
  }

  // The gradient of one box's (z, height), from those of its own, the shared and the joint height.
  // Its top bounds the shared height if it is the lower top, and otherwise the joint one. Its
  // bottom does likewise, if it is the higher bottom. Ties count half.
  JAXOPS_HD Point<Real> backward(bool second, Real d_own, Real d_shared, Real d_joint) const {
    const Real up = second ? -apart : apart, taller = (second ? a - b : b - a) / 2;
    const auto d_face = [&](Real inwards) {
      return d_own + (inwards > 0 ? d_shared : inwards < 0 ? d_joint : (d_shared + d_joint) / 2);
    };
    const Real d_top = d_face(taller + up), d_bottom = -d_face(taller - up);
    return {d_top + d_bottom, (d_top - d_bottom) / 2};
  }
};

}  // namespace jaxops::geometry

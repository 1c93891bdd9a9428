// The gradient of an outline's area, and of the area that it shares with another, by its corners.
//
// If the part [t0, t1] of an edge bounds an area, then moving the edge's ends sweeps that part
// along the outward normal n, which is as long as the edge. The far end gets n w, where
// w = (t1^2 - t0^2) / 2, and the near end gets n (t1 - t0 - w). The outline's own area has the
// whole of each edge, so both ends get n / 2. The shared area has the part that lies in the other
// outline. Unlike the derivative of the sweep itself, this stays bounded for parallel edges.
#pragma once

#include "core/math/fast_math.h"
#include "geometry/framed_outline.h"

namespace jaxops::geometry {

// The parts [t0, t1] of some consecutive edges that lie in another outline, by Cyrus-Beck clipping.
// Several are clipped together, so that they share the loads of that outline.
template <typename Real>
struct ClippedEdges {
  static constexpr int kCount = 4;
  Real t0[kCount] = {}, t1[kCount] = {};

  // Clips the edges of `own` from `first` on.
  JAXOPS_HD void clip(const FramedOutline<Real>& own, int first, const FramedOutline<Real>& other) {
    Point<Real> ends[kCount + 1];
    JAXOPS_UNROLL
    for (int k = 0; k <= kCount; ++k) ends[k] = own.at(first + k < own.count ? first + k : 0);
    JAXOPS_UNROLL
    for (int k = 0; k < kCount; ++k) t1[k] = 1;
    JAXOPS_NO_UNROLL
    for (int j = 0, before = other.count - 1; j < other.count; before = j++) {
      // A depth is how far a point is inside this edge's half-plane, times the edge's length.
      const Point<Real> corner = other.at(j), edge = other.between(j, before);
      Real near_depth = cross(edge, ends[0] - corner);
      JAXOPS_UNROLL
      for (int k = 0; k < kCount; ++k) {
        const Real far_depth = cross(edge, ends[k + 1] - corner);
        // For a parallel edge, t is +inf inside the half-plane, -inf outside, and NaN on its line.
        const Real t = near_depth * fast_reciprocal(near_depth - far_depth);
        const bool enters = near_depth < far_depth;
        t0[k] = enters ? fast_max(t0[k], t) : t0[k];
        t1[k] = enters ? t1[k] : fast_min(t1[k], t);
        near_depth = far_depth;
      }
    }
  }
};

// Sets `gradient` to that of d_own * (the area of `own`) + d_shared * (the area that it shares with
// `other`). Unless they `intersect`, the second term is 0.
template <typename Real>
JAXOPS_HD void set_area_gradient(const FramedOutline<Real>& own, const FramedOutline<Real>& other,
                                 bool intersect, Real d_own, Real d_shared, Point<Real>* gradient) {
  if (own.count < 3) {
    gradient[0] = gradient[1] = {};
    return;
  }
  Point<Real> from_edge_before{};
  JAXOPS_NO_UNROLL
  for (int first = 0; first < own.count; first += ClippedEdges<Real>::kCount) {
    ClippedEdges<Real> inside;
    if (intersect) inside.clip(own, first, other);
    JAXOPS_UNROLL
    for (int k = 0; k < inside.kCount; ++k) {
      if (first + k >= own.count) break;
      const Real t0 = saturate(inside.t0[k]), t1 = fast_max(t0, inside.t1[k]);
      const Real far_weight = (t1 - t0) * (t1 + t0) / 2, near_weight = t1 - t0 - far_weight;
      const Point<Real> normal = own.edge(first + k).perpendicular() * -1;
      gradient[first + k] = from_edge_before + normal * (d_own / 2 + d_shared * near_weight);
      from_edge_before = normal * (d_own / 2 + d_shared * far_weight);
    }
  }
  gradient[0] += from_edge_before;
}

}  // namespace jaxops::geometry

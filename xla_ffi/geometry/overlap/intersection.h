// The area that two convex outlines share, by a sweep from left to right.
//
// A vertical line through each corner cuts the pair into *slabs*. Within a slab, each outline lies
// between two straight edges, so the shared area has a closed form. That form is continuous in the
// corners, so edges that touch or coincide are no special case. The sweep takes time linear in the
// corners, and builds no polygon: a GPU thread keeps all its state in registers.
#pragma once

#include "core/ffi/device.h"
#include "core/math/fast_math.h"
#include "geometry/framed_outline.h"

namespace jaxops::geometry {

// A monotone chain of an outline, from its leftmost corner: the lower one if `direction` is 1, and
// the upper one if it is -1. It holds the edge that the sweep has reached.
template <typename Real, int direction>
class Chain {
 public:
  // Finds the first edge that ends to the right of x, if there is one.
  JAXOPS_HD Chain(const FramedOutline<Real>& outline, Real x)
      : index_(direction > 0 ? 1 : outline.count - 1), end_(outline.at(index_)) {
    Point<Real> start = outline.at(0);
    JAXOPS_NO_UNROLL
    for (const int last = outline.count - index_; ends_by(x) && index_ != last;) {
      start = end_;
      end_ = outline.at(index_ += direction);
    }
    set_start(start);
  }

  JAXOPS_HD int end_index() const { return index_; }
  JAXOPS_HD Real end_x() const { return end_.x; }
  JAXOPS_HD bool ends_by(Real x) const { return !(end_.x > x); }

  // The result lies on the edge, even if that is vertical.
  JAXOPS_HD Real y_at(Real x) const {
    return end_.y - rise_ * saturate((end_.x - x) * inverse_run_);
  }

  JAXOPS_HD void take_next_edge(const FramedOutline<Real>& outline) {
    const Point<Real> start = end_;
    end_ = outline.at(index_ += direction);
    set_start(start);
  }

 private:
  JAXOPS_HD void set_start(Point<Real> start) {
    rise_ = end_.y - start.y;
    inverse_run_ = fast_reciprocal(end_.x - start.x);
  }

  int index_;
  Point<Real> end_;
  Real rise_, inverse_run_;
};

// Both chains of an outline. They start at its leftmost corner, and meet at its rightmost.
template <typename Real>
struct SweptOutline {
  FramedOutline<Real> outline;
  Chain<Real, 1> bottom;
  Chain<Real, -1> top;

  JAXOPS_HD SweptOutline(const FramedOutline<Real>& outline, Real x)
      : outline(outline), bottom(outline, x), top(outline, x) {}

  JAXOPS_HD Real next_x() const { return fast_min(bottom.end_x(), top.end_x()); }

  // Whether the outline ends at or before x. The bottom counts its corners up and the top down, so
  // it does if their next edges would take the two indices past each other.
  JAXOPS_HD bool ends_by(Real x) const {
    return bottom.end_index() + bottom.ends_by(x) > top.end_index() - top.ends_by(x);
  }

  // Replaces the edges that end at x. The outline must not end there.
  JAXOPS_HD void pass(Real x) {
    if (bottom.ends_by(x)) bottom.take_next_edge(outline);
    if (top.ends_by(x)) top.take_next_edge(outline);
  }
};

// How two outlines, a and b, lie on one vertical line.
template <typename Real>
struct Section {
  Real x;
  Real above, below;      // how far a sticks out of b, at the top and at the bottom
  Real a_reach, b_reach;  // how far the top of each is above the bottom of the other
  Real shared;            // the length that both cover

  JAXOPS_HD Section(const SweptOutline<Real>& a, const SweptOutline<Real>& b, Real x) : x(x) {
    const Real a_top = a.top.y_at(x), a_bottom = a.bottom.y_at(x);
    const Real b_top = b.top.y_at(x), b_bottom = b.bottom.y_at(x);
    above = a_top - b_top, below = b_bottom - a_bottom;
    a_reach = a_top - b_bottom, b_reach = b_top - a_bottom;
    shared = fast_max(fast_min(a_top, b_top) - fast_max(a_bottom, b_bottom), Real{0});
  }
};

// A CPU saves divisions by skipping terms that are 0. In a warp, some lane usually needs each.
constexpr bool kSkipsZeros = !kIsCuda;

// The shared area between two sections, which have no corner between them. Let t run from 0 to 1
// across this slab. The outlines overlap on the part [t0, t1] where both reaches are positive, and
// there the shared length is concave and piecewise linear. Its integral is a trapezoid, and a
// triangle on top of that for each place where two edges cross. No term is negative, so none
// cancels, and outlines that are apart get exactly 0.
template <typename Real>
JAXOPS_HD Real slab_area(const Section<Real>& left, const Section<Real>& right) {
  // A reach that is negative on one side stays so for |reach| / |its change| of the slab.
  const Real a_rate = fast_reciprocal(std::abs(right.a_reach - left.a_reach));
  const Real b_rate = fast_reciprocal(std::abs(right.b_reach - left.b_reach));
  const auto apart = [&](const Section<Real>& side) {
    if (kSkipsZeros && side.shared > 0) return Real{0};
    return fast_max(saturate(-side.a_reach * a_rate), saturate(-side.b_reach * b_rate));
  };
  const Real t0 = apart(left), t1 = fast_max(1 - apart(right), t0);

  // Two tops, or two bottoms, cross at the t where the gap between them is 0. The slope of the
  // shared length falls there by |the gap's change|, so twice the triangle is this times
  // (t - t0) (t1 - t).
  const auto twice_triangle = [&](Real left_gap, Real right_gap) {
    if (kSkipsZeros && (left_gap < 0) == (right_gap < 0)) return Real{0};
    const Real change = left_gap - right_gap, t = saturate(left_gap * fast_reciprocal(change));
    return std::abs(change) * saturate((t - t0) * (t1 - t));
  };
  const Real twice = (left.shared + right.shared) * (t1 - t0) +
                     twice_triangle(left.above, right.above) +
                     twice_triangle(left.below, right.below);
  return twice * (right.x - left.x) / 2;
}

template <typename Real>
struct Intersection {
  Real area;
  bool is_nested;  // one outline lies within the other
};

// Both outlines must have at least three corners.
template <typename Real>
JAXOPS_HD Intersection<Real> intersect(const FramedOutline<Real>& first,
                                       const FramedOutline<Real>& second) {
  const Real start = fast_max(first.at(0).x, second.at(0).x);
  SweptOutline<Real> a(first, start), b(second, start);
  if (a.ends_by(start) || b.ends_by(start)) return {0, false};

  Section<Real> left(a, b, start);
  // The most that a has stuck out of b so far, and the least. The second is negative if b has stuck
  // out of a.
  const Real before = second.at(0).x - first.at(0).x;
  Real most = fast_max(before, fast_max(left.above, left.below));
  Real least = fast_min(before, fast_min(left.above, left.below));
  Real area = 0;
  // Each round takes at least one chain to its next edge.
  JAXOPS_NO_UNROLL
  while (true) {
    const Section<Real> right(a, b, fast_min(a.next_x(), b.next_x()));
    area += slab_area(left, right);
    most = fast_max(most, fast_max(right.above, right.below));
    least = fast_min(least, fast_min(right.above, right.below));
    const bool a_ends = a.ends_by(right.x), b_ends = b.ends_by(right.x);
    if (a_ends | b_ends) return {area, (a_ends && most <= 0) || (b_ends && least >= 0)};
    a.pass(right.x);
    b.pass(right.x);
    left = right;
  }
}

}  // namespace jaxops::geometry

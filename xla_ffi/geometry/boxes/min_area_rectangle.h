// The enclosing rectangle of least area, and its gradient.
//
// One side of that rectangle lies along an edge of the convex hull. So each edge is tried in turn,
// and the hull is projected on its direction and on the perpendicular.
#pragma once

#include "geometry/outline.h"

namespace jaxops::geometry {

// How a rectangle is returned: as a box in one of three conventions for the angle, or as the
// corners of the kLe90 box.
enum class Form { kLe90, kLe135, kOpenCv, kCorners };

// The rectangle is the set of points u * axis + v * axis.perpendicular(), with u and v in two
// intervals.
template <typename V>
class Rectangle {
  using Real = typename V::Real;

 public:
  // The outline must be finite. The variant's lanes share out its edges.
  JAXOPS_HD Rectangle(const Outline<Real>& outline, Form form) : hull_(outline.in_own_frame()) {
    if (hull_.count == 1) return;
    Real least = std::numeric_limits<Real>::infinity();
    for (int i = V::lane(); i < (hull_.count == 2 ? 1 : hull_.count); i += V::kLanes) {
      const Point<Real> axis = direction(i);
      const Real area = project(axis).length() * project(axis.perpendicular()).length();
      if (area < least) least = area, edge_ = i;
    }
    edge_ = V::least_of_lanes(least, edge_);
    axis_ = direction(edge_);
    u_ = project(axis_);
    if (hull_.count > 2) v_ = project(axis_.perpendicular());

    // Rounding must not decide which side of a square is the long one.
    square_ = std::abs(u_.length() - v_.length()) <=
              4 * std::numeric_limits<Real>::epsilon() * u_.length();
    for (int turns = 0; turns < 3 && !has_form(form); ++turns) {
      const Interval across = {-u_.high, -u_.low, u_.at_high, u_.at_low};
      axis_ = axis_.perpendicular();
      u_ = v_;
      v_ = across;
    }
  }

  JAXOPS_HD Point<Real> corner(int k) const {
    const Point<Real> signs = corner_signs<Real>(k);
    return to_world(u_.end(signs.x), v_.end(signs.y));
  }
  JAXOPS_HD Point<Real> centre() const { return to_world(u_.middle(), v_.middle()); }
  JAXOPS_HD Point<Real> size() const {
    const Real height = square_ ? u_.length() : v_.length();
    return {u_.length() / hull_.scale / kEighth, height / hull_.scale / kEighth};
  }
  JAXOPS_HD Real angle() const { return std::atan2(axis_.y + 0, axis_.x); }

  // Adds the gradient of the hull's corners. The chosen edge and the four extreme corners are held
  // fixed, as they are almost everywhere. With e the unit axis and n its perpendicular, each end of
  // an interval is u = dot(p, e) or v = dot(p, n) for its extreme corner p. So:
  //   1. The cotangent of the result gives d_u and d_v for the four ends, and a part of d_angle.
  //   2. An extreme corner gets e d_u or n d_v, and adds d_u dot(p, n) or -d_v dot(p, e) to
  //      d_angle.
  //   3. The angle is that of the chosen edge, whose ends get ±(its unit normal) d_angle / length.
  JAXOPS_HD void add_gradient(Form form, const Real* cotangent, Point<Real>* gradient) const {
    Real d_u[2] = {}, d_v[2] = {};  // of the low and the high end
    Real d_angle = 0;               // in the frame's lengths
    const auto add_point = [&](Point<Real> d, Real u_share, Real v_share) {
      const Real along = dot(d, axis_), across = dot(d, axis_.perpendicular());
      d_u[0] += along * (1 - u_share);
      d_u[1] += along * u_share;
      d_v[0] += across * (1 - v_share);
      d_v[1] += across * v_share;
      d_angle +=
          across * (u_.low + u_share * u_.length()) - along * (v_.low + v_share * v_.length());
    };
    if (form == Form::kCorners) {
      for (int k = 0; k < 4; ++k) {
        const Point<Real> signs = corner_signs<Real>(k);
        add_point({cotangent[2 * k], cotangent[2 * k + 1]}, signs.x > 0, signs.y > 0);
      }
    } else {
      add_point({cotangent[0], cotangent[1]}, 0.5f, 0.5f);
      for (int end = 0; end < 2; ++end) {
        d_u[end] += end ? cotangent[2] : -cotangent[2];
        d_v[end] += end ? cotangent[3] : -cotangent[3];
      }
      d_angle += cotangent[4] * (hull_.scale * kEighth);
    }
    for (int end = 0; end < 2; ++end) {
      const int i = end ? u_.at_high : u_.at_low, j = end ? v_.at_high : v_.at_low;
      gradient[i] += axis_ * d_u[end];
      gradient[j] += axis_.perpendicular() * d_v[end];
      d_angle += d_u[end] * dot(hull_.between(i, 0), axis_.perpendicular()) -
                 d_v[end] * dot(hull_.between(j, 0), axis_);
    }
    if (hull_.count == 1) return;
    const Point<Real> along = direction(edge_);
    const Real length = std::max(dot(hull_.edge(edge_), along), std::numeric_limits<Real>::min());
    gradient[hull_.after(edge_)] += along.perpendicular() * (d_angle / length);
    gradient[edge_] += along.perpendicular() * -(d_angle / length);
  }

 private:
  struct Interval {
    Real low, high;
    int at_low, at_high;  // the corners there

    JAXOPS_HD Real length() const { return high - low; }
    JAXOPS_HD Real middle() const { return (low + high) / 2; }
    JAXOPS_HD Real end(Real sign) const { return sign > 0 ? high : low; }
  };

  JAXOPS_HD Point<Real> direction(int i) const {
    const Point<Real> from = hull_.corners[i], to = hull_.corners[hull_.after(i)];
    Point<Real> edge = (to - from).finite() ? to - from : difference_in_eighths(to, from);
    if (edge == Point<Real>{}) return {1, 0};  // a subnormal difference, flushed to zero
    edge = edge * unit_scale(edge.max_norm());
    const Real length = std::sqrt(dot(edge, edge));
    return {edge.x / length, edge.y / length};
  }

  JAXOPS_HD Interval project(Point<Real> axis) const {
    Interval span{};
    for (int i = 1; i < hull_.count; ++i) {
      const Real place = dot(hull_.between(i, 0), axis);
      if (place < span.low) span = {place, span.high, i, span.at_high};
      if (place > span.high) span = {span.low, place, span.at_low, i};
    }
    return span;
  }

  // Whether the axis obeys the convention. Exactly one of the four quarter turns does.
  JAXOPS_HD bool has_form(Form form) const {
    const Real x = axis_.x, y = axis_.y;
    if (form == Form::kOpenCv) return x > 0 && y >= 0;
    if (square_) return x >= -y && x > y;
    if (u_.length() < v_.length()) return false;
    if (form == Form::kLe135) return x > -y || (x == -y && x > 0);
    return x > 0 || (x == 0 && y < 0);
  }

  JAXOPS_HD Point<Real> to_world(Real u, Real v) const {
    const Point<Real> local = axis_ * u + axis_.perpendicular() * v, first = hull_.corners[0];
    const Point<Real> moved = {local.x / hull_.scale, local.y / hull_.scale};
    const Point<Real> direct = first + moved * (1 / kEighth);
    return direct.finite() ? direct : (first * kEighth + moved) * (1 / kEighth);
  }

  FramedOutline<Real> hull_;
  int edge_ = 0;
  Point<Real> axis_ = {1, 0};
  Interval u_{}, v_{};
  bool square_ = false;
};

}  // namespace jaxops::geometry

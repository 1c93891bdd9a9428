// The overlap of two convex outlines, and its gradient.
#pragma once

#include "core/math/fast_math.h"
#include "geometry/outline.h"

namespace jaxops::geometry {

enum class Measure { kIou, kIof, kGiou, kGiouLoss };

JAXOPS_HD bool is_generalised(Measure measure) { return measure >= Measure::kGiou; }

// An outline in a pair's frame, where the pair is about 1 across.
template <typename Real>
struct Placed {
  const Point<Real>* corners;
  int count;
  Point<Real> shift;  // of the first corner, in eighths
  Real scale;

  JAXOPS_HD int after(int i) const { return i + 1 < count ? i + 1 : 0; }
  JAXOPS_HD Point<Real> between(int to, int from) const {
    return eighths(corners[to], corners[from]) * scale;
  }
  JAXOPS_HD Point<Real> at(int i) const {
    return (eighths(corners[i], corners[0]) + shift) * scale;
  }
  // Not a difference of `at`: after that rounding, a very short edge could point anywhere, and its
  // half-plane would cut through the outline.
  JAXOPS_HD Point<Real> edge(int i) const { return between(after(i), i); }

  JAXOPS_HD Real area() const {
    Real twice = 0;
    for (int i = 2; i < count; ++i) twice += cross(between(i - 1, 0), between(i, 0));
    return std::max(twice / 2, Real{0});
  }

  // Adds `factor` times the derivative of the area.
  JAXOPS_HD void add_area_gradient(Real factor, Point<Real>* gradient) const {
    for (int i = 0, before = count - 1; count > 2 && i < count; before = i++) {
      gradient[i] += between(before, after(i)).left() * (factor / 2);
    }
  }
};

// Clips `subject` by each edge of `window`. Returns the area, or -1 if nothing is left.
//
// Each cut removes only the run of corners round the one that is farthest out. Any other corner
// outside is there by rounding alone, and keeping it bounds the growth to one corner a cut.
template <int capacity, typename Real>
JAXOPS_HD Real intersection_area(const Placed<Real>& subject, const Placed<Real>& window) {
  Point<Real> buffers[2][2 * capacity];
  Point<Real>*in = buffers[0], *out = buffers[1];
  int count = subject.count;
  for (int i = 0; i < count; ++i) in[i] = subject.at(i);

  for (int j = 0; j < window.count; ++j) {
    const Point<Real> start = window.at(j), edge = window.edge(j);
    const auto depth = [&](int i) {
      return std::fma(edge.x, in[i].y - start.y, -(edge.y * (in[i].x - start.x)));
    };
    int farthest = 0;
    Real least = 0, most = 0;
    for (int i = 0; i < count; ++i) {
      const Real d = depth(i);
      farthest = d < least ? i : farthest;
      least = std::min(least, d);
      most = std::max(most, d);
    }
    if (least == 0) continue;
    if (most == 0) return -1;

    const auto round = [&](int step) {
      return farthest + step - (farthest + step < count ? 0 : count);
    };
    int first = 1, last = count - 1;
    while (first < last && depth(round(first)) <= 0) ++first;
    while (last > first && depth(round(last)) <= 0) --last;
    const auto crossing = [&](int inside, int outside) {
      const Real kept = depth(inside);
      return in[inside] + (in[outside] - in[inside]) * (kept / (kept - depth(outside)));
    };
    int size = 0;
    out[size++] = crossing(round(first), round(first - 1));
    for (int step = first; step <= last; ++step) out[size++] = in[round(step)];
    out[size++] = crossing(round(last), round(last + 1));
    Point<Real>* const spare = in;
    in = out;
    out = spare;
    count = size;
  }
  Real twice = 0;
  for (int i = 2; i < count; ++i) twice += cross(in[i - 1] - in[0], in[i] - in[0]);
  return std::max(twice / 2, Real{0});
}

// If the part [t0, t1] of an edge lies in the other outline, moving its ends sweeps that part along
// the edge's normal n: by n w for the far end, where w = (t1^2 - t0^2) / 2, and by n (t1 - t0 - w)
// for the near end. Unlike the derivative of the clipping, this is bounded for parallel edges.
template <typename Real>
JAXOPS_HD void add_intersection_gradient(const Placed<Real>& own, const Placed<Real>& other,
                                         Real factor, Point<Real>* gradient) {
  // Edges that meet each half-plane together, so that a GPU has work while it waits.
  constexpr int kEdges = 4;
  JAXOPS_ROLLED
  for (int first = 0; first < own.count; first += kEdges) {
    Point<Real> ends[kEdges + 1];
    Real t0[kEdges], t1[kEdges];
    JAXOPS_UNROLLED
    for (int k = 0; k <= kEdges; ++k) ends[k] = own.at(first + k < own.count ? first + k : 0);
    JAXOPS_UNROLLED
    for (int k = 0; k < kEdges; ++k) t0[k] = 0, t1[k] = 1;
    JAXOPS_ROLLED
    for (int j = 0; j < other.count; ++j) {
      const Point<Real> start = other.at(j), edge = other.edge(j);
      Real d0 = cross(edge, ends[0] - start);
      JAXOPS_UNROLLED
      for (int k = 0; k < kEdges; ++k) {
        const Real d1 = cross(edge, ends[k + 1] - start), t = d0 * reciprocal(d0 - d1);
        const Real entry = d1 <= 0 ? 1 : t, exit = d0 <= 0 ? 0 : t;
        t0[k] = d0 < 0 && entry > t0[k] ? entry : t0[k];
        t1[k] = d1 < 0 && exit < t1[k] ? exit : t1[k];
        d0 = d1;
      }
    }
    JAXOPS_UNROLLED
    for (int k = 0; k < kEdges; ++k) {
      const int i = first + k;
      if (i >= own.count || t1[k] <= t0[k]) continue;
      const Point<Real> normal = own.edge(i).left() * -factor;
      const Real w = (t1[k] - t0[k]) * (t1[k] + t0[k]) / 2;
      gradient[i] += normal * (t1[k] - t0[k] - w);
      gradient[own.after(i)] += normal * w;
    }
  }
}

// Neither outline may be masked, and the generalised measures are for point sets alone.
template <typename Real, int capacity>
class Overlap {
 public:
  JAXOPS_HD static Real of(Measure measure, const Outline<Real>& a, const Outline<Real>& b) {
    Room room;
    return Overlap(measure, a, b, room).value();
  }

  // `ratio` is the pair's I/U or I/A, if that is known.
  JAXOPS_HD static void add_gradient(Measure measure, const Outline<Real>& a,
                                     const Outline<Real>& b, bool second, Real cotangent,
                                     CornerGradient<Real, capacity>& sum, Real ratio = kNaN<Real>) {
    Room room;
    Overlap(measure, a, b, room, ratio).add_gradient(second, cotangent, sum);
  }

 private:
  // Lent to the object, since a member array would move all of it out of registers.
  using Room = uint8_t[2 * capacity];

  JAXOPS_HD Overlap(Measure measure, const Outline<Real>& a, const Outline<Real>& b, Room& room,
                    Real ratio = kNaN<Real>)
      : measure_(measure), finite_(a.count > 0 && b.count > 0), hull_(room) {
    if (!finite_) return;
    equal_ = a.count > 2 && a.count == b.count && a.origin == b.origin;
    for (int i = 0; equal_ && i < a.count; ++i) equal_ = a.corners[i] == b.corners[i];
    if (equal_) return;

    // The frame sits on the smaller outline, which so keeps its precision however small it is.
    const bool a_is_smaller = a.reach <= b.reach;
    const Point<Real> apart = eighths(b.origin, a.origin) + eighths(b.corners[0], a.corners[0]);
    const Real scale = unit_scale(std::max(apart.reach(), std::max(a.reach, b.reach)));
    a_ = {a.corners, a.count, a_is_smaller ? Point<Real>{} : apart * -1, scale};
    b_ = {b.corners, b.count, a_is_smaller ? apart : Point<Real>{}, scale};
    const Real area_a = a_.area(), area_b = b_.area();
    Real shared = -1;
    if (ratio > 0) {
      shared = ratio * (measure == Measure::kIof ? area_a : (area_a + area_b) / (1 + ratio));
    } else if (a.count > 2 && b.count > 2) {
      const Placed<Real> smaller = a_is_smaller ? a_ : b_, larger = a_is_smaller ? b_ : a_;
      shared = intersection_area<capacity>(smaller, larger);
    }
    meet_ = shared >= 0;
    shared = std::min(std::max(shared, Real{0}), std::min(area_a, area_b));
    const Real either = area_a + area_b - shared;
    over_base_ = reciprocal(measure == Measure::kIof ? area_a : either);
    if (over_base_ > 0)
      ratio_ = std::min(shared / (measure == Measure::kIof ? area_a : either), Real{1});
    if (is_generalised(measure)) enclose(either);
  }

  JAXOPS_HD Real value() const {
    if (!finite_) return kNaN<Real>;
    if (equal_) return measure_ == Measure::kGiouLoss ? 0 : 1;
    if (!is_generalised(measure_)) return ratio_;
    const Real giou = ratio_ + (filled_ - 1);
    return measure_ == Measure::kGiouLoss ? 1 - giou : giou;
  }

  // With I, U and C the areas of intersection, union and joint hull, and A and B the outlines':
  //   d(I/U) = ((1 + I/U) dI - I/U (dA + dB)) / U      d(I/A) = (dI - I/A dA) / A
  //   d(U/C) = (dA + dB - dI - U/C dC) / C
  JAXOPS_HD void add_gradient(bool second, Real cotangent,
                              CornerGradient<Real, capacity>& sum) const {
    sum.spoilt |= !finite_;
    if (!finite_ || equal_) return;
    const Placed<Real> own = second ? b_ : a_, other = second ? a_ : b_;
    const bool iof = measure_ == Measure::kIof;
    CornerGradient<Real, capacity> local(own.count);
    own.add_area_gradient(over_hull_ - (iof && second ? 0 : ratio_ * over_base_), local.at);
    if (meet_) {
      add_intersection_gradient(own, other, (iof ? 1 : 1 + ratio_) * over_base_ - over_hull_,
                                local.at);
    }
    for (int i = 0, before = hull_count_ - 1; hull_count_ > 2 && i < hull_count_; before = i++) {
      const int corner = hull_[i] - (second ? a_.count : 0);
      if (corner < 0 || corner >= own.count) continue;
      const Point<Real> span = joint(hull_[i + 1 < hull_count_ ? i + 1 : 0], hull_[before]);
      local.at[corner] += span.left() * (filled_ * over_hull_ / 2);
    }
    if (measure_ == Measure::kGiouLoss) cotangent = -cotangent;
    // In this order, only a product that is truly too large overflows.
    for (int i = 0; i < own.count; ++i)
      sum.at[i] += local.at[i] * cotangent * (own.scale * kEighth);
  }

  // An area this small, for a pair 1 across, counts as zero.
  JAXOPS_HD static Real reciprocal(Real area) { return area > Real(0x1p-62) ? 1 / area : 0; }

  // The corners of both outlines are numbered together, the first's first.
  JAXOPS_HD Point<Real> joint_corner(int i) const {
    return i < a_.count ? a_.corners[i] : b_.corners[i - a_.count];
  }
  JAXOPS_HD Point<Real> joint(int to, int from) const {
    return eighths(joint_corner(to), joint_corner(from)) * a_.scale;
  }

  JAXOPS_HD void enclose(Real either) {
    Point<Real> points[2 * capacity];
    for (int i = 0; i < a_.count + b_.count; ++i) points[i] = joint_corner(i);
    hull_count_ = find_hull<2 * capacity>(points, a_.count + b_.count, hull_);
    Real twice = 0;
    for (int i = 2; i < hull_count_; ++i) {
      twice += cross(joint(hull_[i - 1], hull_[0]), joint(hull_[i], hull_[0]));
    }
    over_hull_ = reciprocal(twice / 2);
    if (over_hull_ > 0) filled_ = std::min(either / (twice / 2), Real{1});
  }

  Measure measure_;
  bool finite_, equal_ = false, meet_ = false;
  uint8_t* hull_;  // the corners of the joint hull
  Placed<Real> a_{}, b_{};
  Real ratio_ = 0, over_base_ = 0;   // I/U and 1/U, or I/A and 1/A
  Real filled_ = 0, over_hull_ = 0;  // U/C and 1/C
  int hull_count_ = 0;
};

}  // namespace jaxops::geometry

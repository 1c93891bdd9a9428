// The overlap of two convex outlines, and its gradient. This is the narrow phase of the pairwise
// ops and of NMS.
//
// A pair is first moved to a frame of its own, which sits on the smaller outline and is scaled by a
// power of two. The results therefore do not depend on where the pair lies, or on how large it is.
#pragma once

#include "core/math/bits.h"
#include "core/math/fast_math.h"
#include "geometry/outline.h"
#include "geometry/overlap/heights.h"

namespace jaxops::geometry {

enum class Measure { kIou, kIof, kGiou, kGiouLoss };

JAXOPS_HD bool is_generalised(Measure measure) { return measure >= Measure::kGiou; }

// An outline in a pair's frame, where the pair is about 1 across.
template <typename Real>
struct FramedOutline {
  const Point<Real>* corners;
  int count;
  Point<Real> shift;  // of the first corner, in eighths
  Real scale;

  JAXOPS_HD int after(int i) const { return i + 1 < count ? i + 1 : 0; }
  JAXOPS_HD Point<Real> between(int to, int from) const {
    return difference_in_eighths(corners[to], corners[from]) * scale;
  }
  JAXOPS_HD Point<Real> at(int i) const {
    return (difference_in_eighths(corners[i], corners[0]) + shift) * scale;
  }
  // Not a difference of `at`: after that rounding, a very short edge could point anywhere, and its
  // half-plane would cut through the outline.
  JAXOPS_HD Point<Real> edge(int i) const { return between(after(i), i); }

  JAXOPS_HD Real area() const {
    Real twice = 0;
    for (int i = 2; i < count; ++i) twice += cross(between(i - 1, 0), between(i, 0));
    return std::max(twice / 2, Real{0});
  }

  // Adds `factor` times the gradient of the area. By the shoelace formula, that of corner i is half
  // the perpendicular of p[i - 1] - p[i + 1].
  JAXOPS_HD void add_area_gradient(Real factor, Point<Real>* gradient) const {
    for (int i = 0, before = count - 1; count > 2 && i < count; before = i++) {
      gradient[i] += between(before, after(i)).perpendicular() * (factor / 2);
    }
  }
};

// Sutherland-Hodgman clipping of `subject` by each edge of `window`. Returns the area that is left,
// or -1 if nothing is.
//
// Each cut removes only the run of corners around the one that is farthest outside. Any other
// corner that is outside is there by rounding alone. Keeping it bounds the growth to one corner for
// each cut, which is what makes the buffers large enough for any input.
template <int capacity, typename Real>
JAXOPS_HD Real intersection_area(const FramedOutline<Real>& subject,
                                 const FramedOutline<Real>& window) {
  using Bits = std::conditional_t<2 * capacity <= 32, uint32_t, uint64_t>;  // one for each corner
  Point<Real> buffers[2][2 * capacity];
  Point<Real>*in = buffers[0], *out = buffers[1];
  int count = subject.count;
  for (int i = 0; i < count; ++i) in[i] = subject.at(i);

  for (int j = 0; j < window.count; ++j) {
    const Point<Real> start = window.at(j), edge = window.edge(j);
    // How far a corner is inside the edge's half-plane, times the edge's length.
    const auto depth = [&](int i) {
      return std::fma(edge.x, in[i].y - start.y, -(edge.y * (in[i].x - start.x)));
    };
    int farthest = 0;
    Real least = 0;
    Bits inside = 0;
    JAXOPS_NO_UNROLL
    for (int i = count - 1; i >= 0; --i) {
      const Real d = depth(i);
      farthest = d <= least ? i : farthest;
      least = std::min(least, d);
      inside = 2 * inside + (d > 0);
    }
    if (least == 0) continue;  // all inside
    if (!inside) return -1;

    // Counting from the farthest corner, those from `first` to `last` stay.
    const auto corner_at = [&](int step) {
      return farthest + step - (farthest + step < count ? 0 : count);
    };
    const Bits wrapped = inside & ((Bits{1} << farthest) - 1);
    const Bits rotated = inside >> farthest | wrapped << 1 << (count - 1 - farthest);
    const int first = lowest_bit(rotated), last = highest_bit(rotated);
    const auto crossing = [&](int inside, int outside) {
      const Real kept = depth(inside);
      return in[inside] + (in[outside] - in[inside]) * (kept / (kept - depth(outside)));
    };
    int size = 0;
    out[size++] = crossing(corner_at(first), corner_at(first - 1));
    JAXOPS_NO_UNROLL
    for (int step = first; step <= last; ++step) out[size++] = in[corner_at(step)];
    out[size++] = crossing(corner_at(last), corner_at(last + 1));
    Point<Real>* const spare = in;
    in = out;
    out = spare;
    count = size;
  }
  Real twice = 0;
  for (int i = 2; i < count; ++i) twice += cross(in[i - 1] - in[0], in[i] - in[0]);
  return std::max(twice / 2, Real{0});
}

// Adds `factor` times the gradient of the intersection's area by the corners of `own`.
//
// If the part [t0, t1] of an edge lies in the other outline, then moving the edge's ends sweeps
// that part along the outward normal n, which is as long as the edge. The far end gets n w, where w
// = (t1^2 - t0^2) / 2, and the near end gets n (t1 - t0 - w). Unlike the derivative of the clipping
// itself, this stays bounded for parallel edges.
template <typename Real>
JAXOPS_HD void add_intersection_gradient(const FramedOutline<Real>& own,
                                         const FramedOutline<Real>& other, Real factor,
                                         Point<Real>* gradient) {
  // Four edges are clipped together, so that a GPU thread has independent work to hide latency.
  constexpr int kEdges = 4;
  JAXOPS_NO_UNROLL
  for (int first = 0; first < own.count; first += kEdges) {
    Point<Real> ends[kEdges + 1];
    Real t0[kEdges], t1[kEdges];
    JAXOPS_UNROLL
    for (int k = 0; k <= kEdges; ++k) ends[k] = own.at(first + k < own.count ? first + k : 0);
    JAXOPS_UNROLL
    for (int k = 0; k < kEdges; ++k) t0[k] = 0, t1[k] = 1;
    JAXOPS_NO_UNROLL
    for (int j = 0; j < other.count; ++j) {
      const Point<Real> start = other.at(j), edge = other.edge(j);
      Real d0 = cross(edge, ends[0] - start);
      JAXOPS_UNROLL
      for (int k = 0; k < kEdges; ++k) {
        const Real d1 = cross(edge, ends[k + 1] - start), t = d0 * fast_reciprocal(d0 - d1);
        const Real entry = d1 <= 0 ? 1 : t, exit = d0 <= 0 ? 0 : t;
        t0[k] = d0 < 0 && entry > t0[k] ? entry : t0[k];
        t1[k] = d1 < 0 && exit < t1[k] ? exit : t1[k];
        d0 = d1;
      }
    }
    JAXOPS_UNROLL
    for (int k = 0; k < kEdges; ++k) {
      const int i = first + k;
      if (i >= own.count || t1[k] <= t0[k]) continue;
      const Point<Real> normal = own.edge(i).perpendicular() * -factor;
      const Real w = (t1[k] - t0[k]) * (t1[k] + t0[k]) / 2;
      gradient[i] += normal * (t1[k] - t0[k] - w);
      gradient[own.after(i)] += normal * w;
    }
  }
}

// One of the Measures of a pair of outlines. Neither may be masked. For 3-D boxes, each area is
// multiplied by its height.
template <typename V>
class Overlap {
  using Real = typename V::Real;
  static constexpr int kCapacity = V::kCapacity;

 public:
  JAXOPS_HD static Real of(Measure measure, const Outline<Real>& a, const Outline<Real>& b) {
    HullStorage storage;
    return Overlap(measure, a, b, storage).value();
  }

  // Adds the gradient of the first outline, or of the `second`, to `sum`. `ratio` is the pair's IoU
  // or IoF, if that is known.
  JAXOPS_HD static void add_gradient(Measure measure, const Outline<Real>& a,
                                     const Outline<Real>& b, bool second, Real cotangent,
                                     CornerGradient<Real, kCapacity>& sum,
                                     Real ratio = kNaN<Real>) {
    HullStorage storage;
    Overlap(measure, a, b, storage, ratio).add_gradient(second, cotangent, sum);
  }

 private:
  // Storage for the joint hull. The caller owns it, since a member array would move the whole
  // object from registers to local memory.
  using HullStorage = uint8_t[2 * kCapacity];

  JAXOPS_HD Overlap(Measure measure, const Outline<Real>& a, const Outline<Real>& b,
                    HullStorage& storage, Real ratio = kNaN<Real>)
      : measure_(measure), finite_(a.count > 0 && b.count > 0), hull_(storage) {
    if (!finite_) return;
    equal_ = a.count > 2 && a.count == b.count && a.origin == b.origin;
    for (int i = 0; equal_ && i < a.count; ++i) equal_ = a.corners[i] == b.corners[i];
    if constexpr (V::kHasHeight) {
      const Point<Real> first = a.corners[kHeightEntry], second = b.corners[kHeightEntry];
      equal_ = equal_ && first == second && first.y > 0;
      heights_ = {first, second};
    }
    if (equal_) return;

    // The frame sits on the smaller outline, which so keeps its precision however small it is.
    const bool a_is_smaller = a.extent <= b.extent;
    second_origin_ = difference_in_eighths(b.origin, a.origin);
    const Point<Real> apart = second_origin_ + difference_in_eighths(b.corners[0], a.corners[0]);
    const Real scale = unit_scale(std::max(apart.max_norm(), std::max(a.extent, b.extent)));
    a_ = {a.corners, a.count, a_is_smaller ? Point<Real>{} : apart * -1, scale};
    b_ = {b.corners, b.count, a_is_smaller ? apart : Point<Real>{}, scale};
    area_a_ = a_.area(), area_b_ = b_.area();
    const Real size_a = area_a_ * heights_.a, size_b = area_b_ * heights_.b;
    if (ratio > 0) {
      shared_area_ = ratio * (measure == Measure::kIof ? size_a : (size_a + size_b) / (1 + ratio));
      shared_area_ /= heights_.shared;
    } else if (a.count > 2 && b.count > 2 && heights_.shared > 0) {
      const FramedOutline<Real> smaller = a_is_smaller ? a_ : b_, larger = a_is_smaller ? b_ : a_;
      shared_area_ = intersection_area<kCapacity>(smaller, larger);
    }
    intersect_ = shared_area_ >= 0;
    shared_area_ = std::min(std::max(shared_area_, Real{0}), std::min(area_a_, area_b_));
    const Real intersection = shared_area_ * heights_.shared;
    const Real union_size = size_a + size_b - intersection;
    inverse_base_ = inverse_area(measure == Measure::kIof ? size_a : union_size);
    if (inverse_base_ > 0)
      ratio_ = std::min(intersection / (measure == Measure::kIof ? size_a : union_size), Real{1});
    if (is_generalised(measure)) find_joint_hull(union_size);
  }

  JAXOPS_HD Real value() const {
    if (!finite_) return kNaN<Real>;
    if (equal_) return measure_ == Measure::kGiouLoss ? 0 : 1;
    if (!is_generalised(measure_)) return ratio_;
    const Real giou = ratio_ + (union_over_hull_ - 1);
    return measure_ == Measure::kGiouLoss ? 1 - giou : giou;
  }

  // With I, U and C the areas of intersection, union and joint hull, and A and B the outlines':
  //   d(I/U) = ((1 + I/U) dI - I/U (dA + dB)) / U      d(I/A) = (dI - I/A dA) / A
  //   d(U/C) = (dA + dB - dI - U/C dC) / C
  JAXOPS_HD void add_gradient(bool second, Real cotangent,
                              CornerGradient<Real, kCapacity>& sum) const {
    sum.is_nan |= !finite_;
    if (!finite_ || equal_) return;
    const FramedOutline<Real> own = second ? b_ : a_, other = second ? a_ : b_;
    const bool iof = measure_ == Measure::kIof;
    CornerGradient<Real, kCapacity> local(own.count);
    const Real d_own = inverse_hull_ - (iof && second ? 0 : ratio_ * inverse_base_);
    const Real d_shared = (iof ? 1 : 1 + ratio_) * inverse_base_ - inverse_hull_;
    const Real d_joint = -union_over_hull_ * inverse_hull_;
    own.add_area_gradient(d_own * (second ? +heights_.b : +heights_.a), local.at);
    if (intersect_) add_intersection_gradient(own, other, d_shared * heights_.shared, local.at);
    for (int i = 0, before = hull_count_ - 1; hull_count_ > 2 && i < hull_count_; before = i++) {
      const int corner = hull_[i] - (second ? a_.count : 0);
      if (corner < 0 || corner >= own.count) continue;
      const Point<Real> span = joint(hull_[i + 1 < hull_count_ ? i + 1 : 0], hull_[before]);
      local.at[corner] += span.perpendicular() * (d_joint * heights_.joint / -2);
    }
    if (measure_ == Measure::kGiouLoss) cotangent = -cotangent;
    // In this order, only a product that is truly too large overflows.
    for (int i = 0; i < own.count; ++i)
      sum.at[i] += local.at[i] * cotangent * (own.scale * kEighth);
    if constexpr (V::kHasHeight) {
      const Point<Real> d_height = heights_.backward(second, d_own * (second ? area_b_ : area_a_),
                                                     d_shared * shared_area_, d_joint * hull_area_);
      sum.at[kHeightEntry] += d_height * cotangent * (heights_.scale * kEighth);
    }
  }

  // An area this small, for a pair 1 across, counts as zero.
  JAXOPS_HD static Real inverse_area(Real area) { return area > Real(0x1p-62) ? 1 / area : 0; }

  // The corners of both outlines are numbered together, the first's first. They are in eighths,
  // from the first's origin. Point sets all have one origin, so theirs are exact.
  JAXOPS_HD Point<Real> joint_corner(int i) const {
    const bool is_first = i < a_.count;
    const Point<Real> corner = is_first ? a_.corners[i] : b_.corners[i - a_.count];
    return corner * kEighth + (is_first ? Point<Real>{} : second_origin_);
  }
  JAXOPS_HD Point<Real> joint(int to, int from) const {
    return (joint_corner(to) - joint_corner(from)) * a_.scale;
  }

  // Finds the joint hull of both outlines, for GIoU. `union_size` is U.
  JAXOPS_HD void find_joint_hull(Real union_size) {
    Point<Real> points[2 * kCapacity];
    for (int i = 0; i < a_.count + b_.count; ++i) points[i] = joint_corner(i);
    hull_count_ = find_hull<2 * kCapacity, V::kLanes>(points, a_.count + b_.count, hull_);
    Real twice = 0;
    for (int i = 2; i < hull_count_; ++i) {
      twice += cross(joint(hull_[i - 1], hull_[0]), joint(hull_[i], hull_[0]));
    }
    hull_area_ = twice / 2;
    const Real size = hull_area_ * heights_.joint;
    inverse_hull_ = inverse_area(size);
    if (inverse_hull_ > 0) union_over_hull_ = std::min(union_size / size, Real{1});
  }

  Measure measure_;
  bool finite_, equal_ = false, intersect_ = false;
  uint8_t* hull_;  // the corners of the joint hull
  FramedOutline<Real> a_{}, b_{};
  Point<Real> second_origin_{};
  std::conditional_t<V::kHasHeight, PairHeights<Real>, UnitHeights<Real>> heights_{};
  Real area_a_ = 0, area_b_ = 0, shared_area_ = -1, hull_area_ = 0;
  Real ratio_ = 0, inverse_base_ = 0;            // I/U and 1/U, or I/A and 1/A
  Real union_over_hull_ = 0, inverse_hull_ = 0;  // U/C and 1/C
  int hull_count_ = 0;
};

}  // namespace jaxops::geometry

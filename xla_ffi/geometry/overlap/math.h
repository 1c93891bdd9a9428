// The overlap of two convex outlines, and its gradient. This is the narrow phase of the pairwise
// ops and of NMS. A pair is first moved to a frame of its own (framed_outline.h).
#pragma once

#include "geometry/outline.h"
#include "geometry/overlap/area_gradient.h"
#include "geometry/overlap/heights.h"
#include "geometry/overlap/intersection.h"

namespace jaxops::geometry {

enum class Measure { kIou, kIof, kGiou, kGiouLoss };

JAXOPS_HD bool is_generalised(Measure measure) { return measure >= Measure::kGiou; }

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
    // The first corners, which the frame needs anyway, spare nearly every pair the loop.
    equal_ =
        a.count > 2 && a.count == b.count && a.origin == b.origin && a.corners[0] == b.corners[0];
    for (int i = 1; equal_ && i < a.count; ++i) equal_ = a.corners[i] == b.corners[i];
    if constexpr (V::kHasHeight) {
      const Point<Real> first = a.corners[kHeightEntry], second = b.corners[kHeightEntry];
      equal_ = equal_ && first == second && first.y > 0;
      heights_ = {first, second};
    }
    if (equal_) return;

    find_frame(a, b);
    area_a_ = a.area_in_frame(a_.scale), area_b_ = b.area_in_frame(b_.scale);
    const Real size_a = area_a_ * heights_.a, size_b = area_b_ * heights_.b;
    if (ratio > 0) {
      shared_area_ = ratio * (measure == Measure::kIof ? size_a : (size_a + size_b) / (1 + ratio));
      shared_area_ /= heights_.shared;
      intersect_ = true;
    } else if (a.count > 2 && b.count > 2 && heights_.shared > 0) {
      const Intersection<Real> shared = intersect(a_, b_);
      intersect_ = shared.is_nested || shared.area > 0;
      // An outline that lies within the other shares exactly its own area, so that its IoF is 1.
      if (intersect_) shared_area_ = shared.is_nested ? std::min(area_a_, area_b_) : shared.area;
    }
    shared_area_ = std::min(shared_area_, std::min(area_a_, area_b_));
    const Real intersection = shared_area_ * heights_.shared;
    const Real union_size = size_a + size_b - intersection;
    inverse_base_ = inverse_area(measure == Measure::kIof ? size_a : union_size);
    if (inverse_base_ > 0)
      ratio_ = std::min(intersection / (measure == Measure::kIof ? size_a : union_size), Real{1});
    if (is_generalised(measure)) find_joint_hull(union_size);
  }

  // The frame sits on the smaller outline, which so keeps its precision however small it is.
  JAXOPS_HD void find_frame(const Outline<Real>& a, const Outline<Real>& b) {
    second_origin_ = difference_in_eighths(b.origin, a.origin);
    const Point<Real> apart = second_origin_ + difference_in_eighths(b.corners[0], a.corners[0]);
    const Real size = std::max(apart.max_norm(), std::max(a.extent(), b.extent()));
    // An eighth of the scale must be a normal number too.
    const Real scale = std::max(unit_scale(size), std::numeric_limits<Real>::min() / kEighth);
    // Swapping the outlines gives the same frame, and so changes no bit of their IoU.
    const bool on_a = a.exponent != b.exponent ? a.exponent < b.exponent
                      : a.area != b.area       ? a.area < b.area
                                               : Point<Real>{} < apart;
    const Point<Real> shift = (on_a ? a.corners[0] : b.corners[0]) * -kEighth;
    a_ = {a.corners, a.count, scale, (on_a ? shift : shift - second_origin_) * scale};
    b_ = {b.corners, b.count, scale, (on_a ? shift + second_origin_ : shift) * scale};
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
    const Real d_own = inverse_hull_ - (iof && second ? 0 : ratio_ * inverse_base_);
    const Real d_shared = (iof ? 1 : 1 + ratio_) * inverse_base_ - inverse_hull_;
    const Real d_joint = -union_over_hull_ * inverse_hull_;
    Point<Real> local[kCapacity];
    set_area_gradient(own, other, intersect_, d_own * (second ? +heights_.b : +heights_.a),
                      d_shared * heights_.shared, local);
    for (int i = 0, before = hull_count_ - 1; hull_count_ > 2 && i < hull_count_; before = i++) {
      const int corner = hull_[i] - (second ? a_.count : 0);
      if (corner < 0 || corner >= own.count) continue;
      const Point<Real> span = joint(hull_[i + 1 < hull_count_ ? i + 1 : 0], hull_[before]);
      local[corner] += span.perpendicular() * (d_joint * heights_.joint / -2);
    }
    if (measure_ == Measure::kGiouLoss) cotangent = -cotangent;
    // In this order, only a product that is truly too large overflows.
    for (int i = 0; i < own.count; ++i) sum.at[i] += local[i] * cotangent * (own.scale * kEighth);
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
  Real area_a_ = 0, area_b_ = 0, shared_area_ = 0, hull_area_ = 0;
  Real ratio_ = 0, inverse_base_ = 0;            // I/U and 1/U, or I/A and 1/A
  Real union_over_hull_ = 0, inverse_hull_ = 0;  // U/C and 1/C
  int hull_count_ = 0;
};

}  // namespace jaxops::geometry

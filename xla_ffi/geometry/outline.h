// From an operand's point sets or rotated boxes to convex *outlines*, and from the gradient of an
// outline's corners back to that of the operand.
//
// An outline is a convex polygon, whose corners start at the leftmost and turn from +x towards +y.
// It is the convex hull of a point set, or the four corners of a box.
#pragma once

#include "core/ffi/batched.h"
#include "geometry/framed_outline.h"
#include "geometry/variant.h"

namespace jaxops::geometry {

// In the order of the kinds' codes in geometry/kinds.py.
enum class ShapeKind {
  kPointSets,
  kBoxes,        // (centre x, centre y, width, height, angle)
  kBoxes3d,      // (centre x, y, z, size along x, y, z, yaw)
  kUprightBoxes  // (x1, y1, x2, y2), which only NMS takes, and which need no outline
};
constexpr int kBoxNumbers = 5, kBox3dNumbers = 7;

// An operand, which has `count` shapes in each item.
struct Shapes {
  Batched data;  // (count, points, 2), or (count, numbers) for boxes
  Batched mask;  // (count), or absent
  int count;
  int points;  // for boxes, the entries of an outline
  ShapeKind kind;

  JAXOPS_HD bool has_boxes() const { return kind != ShapeKind::kPointSets; }
  JAXOPS_HD int numbers() const {
    return kind == ShapeKind::kBoxes     ? kBoxNumbers
           : kind == ShapeKind::kBoxes3d ? kBox3dNumbers
                                         : 2 * points;
  }
  JAXOPS_HD bool masked(int64_t item, int index) const {
    return mask && !mask.item<const uint8_t>(item)[index];
  }
  JAXOPS_HD AnyFloats at(int64_t item, int index) const {
    const int64_t bytes = int64_t{index} * numbers() * byte_width(data.dtype);
    return {data.item<const char>(item) + bytes, data.dtype};
  }
};

// Calls `body` with the variant for the overlaps of such shapes.
template <typename Body>
void dispatch_overlap_variant(DType dtype, ShapeKind kind, int points, Body&& body) {
  if (kind != ShapeKind::kBoxes3d) return dispatch_variant(dtype, points, body);
  if (dtype == DType::kFloat64) return body(Variant<double, kBox3dEntries>{});
  body(Variant<float, kBox3dEntries>{});
}

template <typename Real>
JAXOPS_HD Point<Real> load_point(const AnyFloats& numbers, int index) {
  if (numbers.dtype == DType::kFloat32) {  // with no branch between the two loads
    return {numbers.load<Real, float>(2 * index), numbers.load<Real, float>(2 * index + 1)};
  }
  return {numbers.load<Real>(2 * index), numbers.load<Real>(2 * index + 1)};
}

template <typename Real>
JAXOPS_HD void store_point(const AnyFloatsOut& numbers, int64_t index, Point<Real> point) {
  numbers.store(2 * index, point.x);
  numbers.store(2 * index + 1, point.y);
}

// The sides of the box that corner k lies on: -1 or 1 along its width, and along its height.
template <typename Real>
JAXOPS_HD Point<Real> corner_signs(int k) {
  return {Real(k == 1 || k == 2 ? 1 : -1), Real(k >= 2 ? 1 : -1)};
}

template <typename Real, bool kHasHeight = false>
struct Box {
  // Where the size and the angle are among its numbers.
  static constexpr int kSize = kHasHeight ? 3 : 2, kAngle = 2 * kSize;
  Point<Real> centre, size, axis;
  Real z = 0, height = 0;
  bool finite;

  JAXOPS_HD explicit Box(const AnyFloats& numbers) : centre(load_point<Real>(numbers, 0)) {
    if constexpr (kHasHeight) {
      z = numbers.load<Real>(2), height = numbers.load<Real>(5);
      size = {numbers.load<Real>(3), numbers.load<Real>(4)};
    } else {
      size = load_point<Real>(numbers, 1);
    }
    const Real angle = numbers.load<Real>(kAngle);
    axis = {std::cos(angle), std::sin(angle)};
    finite =
        centre.finite() && size.finite() && is_finite(angle) && Point<Real>{z, height}.finite();
  }

  // Corner k, relative to the centre.
  JAXOPS_HD Point<Real> corner(int k) const {
    const Point<Real> signs = corner_signs<Real>(k);
    return axis * (signs.x * std::abs(size.x) / 2) +
           axis.perpendicular() * (signs.y * std::abs(size.y) / 2);
  }

  JAXOPS_HD bool is_flat() const { return size.x == 0 || size.y == 0; }

  // The k for which `corner(k)` is corner i of the box's outline, which starts at the leftmost. The
  // outline of a flat box is the diagonal from corner 0 to corner 2.
  JAXOPS_HD int corner_of_outline(int i) const {
    const int leftmost = axis.y > 0 ? (axis.x > 0 ? 3 : 2) : (axis.x > 0 ? 0 : 1);
    return (is_flat() ? 2 * i : leftmost + i) % 4;
  }

  // The gradient of the box's numbers, from the gradients d_k of its corners c_k:
  //   d centre = sum of d_k,   d angle = sum of cross(c_k, d_k),
  //   d width = sum of ±dot(d_k, axis) / 2,   d height = sum of ±dot(d_k, axis rotated) / 2.
  JAXOPS_HD void backward(const Point<Real>* d_corners, Real* gradient) const {
    Point<Real> d_centre{}, d_size{};
    Real d_angle = 0;
    for (int k = 0; k < 4; ++k) {
      const Point<Real> signs = corner_signs<Real>(k), d = d_corners[k];
      d_centre += d;
      d_size += {signs.x * dot(d, axis) / 2, signs.y * dot(d, axis.perpendicular()) / 2};
      d_angle += cross(corner(k), d);
    }
    gradient[0] = d_centre.x;
    gradient[1] = d_centre.y;
    gradient[kSize] = size.x < 0 ? -d_size.x : d_size.x;
    gradient[kSize + 1] = size.y < 0 ? -d_size.y : d_size.y;
    gradient[kAngle] = d_angle;
    if constexpr (kHasHeight) {
      const Point<Real> d = d_corners[kHeightEntry];
      gradient[2] = d.x, gradient[5] = height < 0 ? -d.y : d.y;
    }
  }
};

// An axis-aligned bounding box, for the broad phase. That of a masked shape is NaN, and so meets
// nothing. That of a non-finite shape is the whole plane, so that all its pairs are visited and
// become NaN.
template <typename Real>
struct alignas(16) Bounds {
  Point<Real> low, high;

  JAXOPS_HD static Bounds everywhere(Real far = std::numeric_limits<Real>::infinity()) {
    return {{-far, -far}, {far, far}};
  }
  JAXOPS_HD bool masked() const { return low.x != low.x; }
  JAXOPS_HD bool meets(const Bounds& other) const {
    return (low.x <= other.high.x) & (other.low.x <= high.x) & (low.y <= other.high.y) &
           (other.low.y <= high.y);
  }
};

// What describes an outline, beside its corners. It must fit in four Reals, since that is the
// scratch memory that files from `jax.export` reserve for it.
template <typename Real>
struct alignas(16) OutlineSummary {
  static constexpr int kNotFinite = -1, kMasked = -2;

  Point<Real> origin;  // corners count from here: a box's centre, so that far boxes lose nothing
  Real area;           // in the outline's own frame, where its extent is 1
  int16_t count;       // of corners, or one of the two codes above; under 3, there is no area
  int16_t exponent;    // of the extent

  // From the first corner to the farthest, in eighths, and rounded down to a power of two.
  JAXOPS_HD Real extent() const { return FloatBits<Real>::power_of_two(exponent); }
  JAXOPS_HD Real area_in_frame(Real scale) const {
    return area * (extent() * scale) * (extent() * scale);
  }
};
static_assert(sizeof(OutlineSummary<float>) == 4 * sizeof(float));

template <typename Real>
struct Outline : OutlineSummary<Real> {
  const Point<Real>* corners;

  // Scaled but not shifted, so it is for differences of corners, and not for `at`.
  JAXOPS_HD FramedOutline<Real> in_own_frame() const {
    return {corners, this->count, unit_scale(this->extent()), {}};
  }
};

// Finds a shape's outline. It fills `corners`, and `sources` with the corners' indices in a point
// set. Both need room for shapes.points, which is at most the variant's capacity.
template <typename V, typename Real>
JAXOPS_HD OutlineSummary<Real> trace_outline(const Shapes& shapes, int64_t item, int index,
                                             Point<Real>* corners, uint8_t* sources) {
  if (shapes.masked(item, index)) return {{}, 0, OutlineSummary<Real>::kMasked, 0};
  const AnyFloats numbers = shapes.at(item, index);
  OutlineSummary<Real> summary{{}, 0, OutlineSummary<Real>::kNotFinite, 0};
  if (V::kHasHeight || shapes.has_boxes()) {
    const Box<Real, V::kHasHeight> box(numbers);
    if (!box.finite) return summary;
    for (int i = 0; i < 4; ++i) corners[i] = box.corner(box.corner_of_outline(i));
    summary.origin = box.centre;
    summary.count = box.is_flat() ? 2 : 4;
    if constexpr (V::kHasHeight) corners[kHeightEntry] = {box.z, std::abs(box.height)};
  } else {
    Point<Real> points[V::kCapacity];
    bool finite = true;
    for (int i = 0; i < shapes.points; ++i) {
      points[i] = load_point<Real>(numbers, i);
      finite &= points[i].finite();
    }
    if (!finite) return summary;
    summary.count = find_hull<V::kCapacity, V::kLanes>(points, shapes.points, sources);
    for (int i = 0; i < summary.count; ++i) corners[i] = points[sources[i]];
  }
  Real extent = std::numeric_limits<Real>::min();
  for (int i = 1; i < summary.count; ++i)
    extent = std::max(extent, difference_in_eighths(corners[i], corners[0]).max_norm());
  summary.exponent = FloatBits<Real>::exponent(extent);
  summary.area = Outline<Real>{summary, corners}.in_own_frame().area();
  return summary;
}

template <typename Real>
JAXOPS_HD Bounds<Real> bounds_of(const Outline<Real>& outline) {
  if (outline.count == outline.kMasked) return Bounds<Real>::everywhere(kNaN<Real>);
  if (outline.count < 0) return Bounds<Real>::everywhere();
  Point<Real> low = outline.corners[0], high = low;
  for (int i = 1; i < outline.count; ++i) {
    const Point<Real> corner = outline.corners[i];
    low = {std::min(low.x, corner.x), std::min(low.y, corner.y)};
    high = {std::max(high.x, corner.x), std::max(high.y, corner.y)};
  }
  return {outline.origin + low, outline.origin + high};
}

// An outline in a thread's local memory.
template <typename V>
struct LocalOutline {
  using Real = typename V::Real;
  Point<Real> corners[V::kCapacity];
  uint8_t sources[V::kCapacity];
  OutlineSummary<Real> summary;

  JAXOPS_HD LocalOutline(const Shapes& shapes, int64_t item, int index = 0) {
    summary = trace_outline<V>(shapes, item, index, corners, sources);
  }
  JAXOPS_HD Outline<Real> view() const { return {summary, corners}; }
};

// An accumulator for the gradient of an outline's corners.
template <typename Real, int capacity>
struct CornerGradient {
  Point<Real> at[capacity];
  bool is_nan = false;  // a NaN result with a non-zero cotangent depends on the shape

  JAXOPS_HD explicit CornerGradient(int corners) {
    for (int i = 0; i < outline_entries<capacity>(corners); ++i) at[i] = {};
  }

  // Writes the gradient of the whole shape into `result`, which is laid out as the operand is.
  JAXOPS_HD void write(const Shapes& shapes, int64_t item, int index, int corners,
                       const uint8_t* sources, const Batched& result) const {
    Real* const out = result.contiguous_item<Real>(item) + int64_t{index} * shapes.numbers();
    for (int i = 0; i < shapes.numbers(); ++i) {
      out[i] = is_nan ? kNaN<Real> : 0;
    }
    if (is_nan) return;
    constexpr bool kHasHeight = capacity == kBox3dEntries;
    if (kHasHeight || shapes.has_boxes()) {
      if (corners <= 0) return;
      const Box<Real, kHasHeight> box(shapes.at(item, index));
      Point<Real> d[kBox3dEntries] = {};
      for (int i = 0; i < corners; ++i) d[box.corner_of_outline(i)] = at[i];
      if constexpr (kHasHeight) d[kHeightEntry] = at[kHeightEntry];
      box.backward(d, out);
    } else {
      for (int i = 0; i < corners; ++i) {
        out[2 * sources[i]] = at[i].x;
        out[2 * sources[i] + 1] = at[i].y;
      }
    }
  }
};

}  // namespace jaxops::geometry

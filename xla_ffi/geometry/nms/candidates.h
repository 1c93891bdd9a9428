// The candidates of NMS, prepared for comparison, on either back end.
#pragma once

#include "core/parallel/for_each.h"
#include "geometry/nms/params.h"
#include "geometry/outline_table.h"
#include "geometry/overlap/math.h"

namespace jaxops::geometry {

// Shapes that are compared by intersecting their outlines.
template <typename V>
struct OutlineShapes : OutlineTable<V> {
  using OutlineTable<V>::OutlineTable;

  // Returns whether the shape is unmasked and finite, and has an area.
  JAXOPS_HD bool prepare(int64_t row, const Shapes& shapes, int64_t item, int index) const {
    this->trace(row, shapes, item, index);
    return this->summaries[row].count > 2;
  }
  JAXOPS_HD auto iou(int64_t first, int64_t second) const {
    return Overlap<V>::of(Measure::kIou, this->outline(first), this->outline(second));
  }
};

// Axis-aligned boxes, which are their own bounds.
template <typename Real_>
struct UprightShapes {
  using Real = Real_;
  Bounds<Real>* bounds;

  UprightShapes(Call& call, const Shapes& shapes)
      : bounds(call.scratch<Bounds<Real>>("bounds", call.items() * shapes.count)) {}

  JAXOPS_HD bool prepare(int64_t row, const Shapes& shapes, int64_t item, int index) const {
    const AnyFloats numbers = shapes.at(item, index);
    const Point<Real> one = load_point<Real>(numbers, 0), other = load_point<Real>(numbers, 1);
    bounds[row] = {lower(one, other), upper(one, other)};
    return !shapes.masked(item, index) && one.finite() && other.finite() && one.x != other.x &&
           one.y != other.y;
  }

  // For boxes that meet. Each axis is scaled by a power of two, so that areas neither overflow nor
  // vanish, and stay exact if they were.
  JAXOPS_HD Real iou(int64_t first, int64_t second) const {
    const Bounds<Real> a = bounds[first], b = bounds[second];
    const Point<Real> sides_a = difference_in_eighths(a.high, a.low),
                      sides_b = difference_in_eighths(b.high, b.low),
                      longer = upper(sides_a, sides_b);
    const Real scale_x = unit_scale(longer.x), scale_y = unit_scale(longer.y);
    const auto area = [&](Point<Real> sides) { return (sides.x * scale_x) * (sides.y * scale_y); };
    const Real shared = area(difference_in_eighths(lower(a.high, b.high), upper(a.low, b.low)));
    return shared > 0 ? std::min(shared / (area(sides_a) + area(sides_b) - shared), Real{1}) : 0;
  }

 private:
  JAXOPS_HD static Point<Real> lower(Point<Real> a, Point<Real> b) {
    return {std::min(a.x, b.x), std::min(a.y, b.y)};
  }
  JAXOPS_HD static Point<Real> upper(Point<Real> a, Point<Real> b) {
    return {std::max(a.x, b.x), std::max(a.y, b.y)};
  }
};

// The candidates' shapes and labels, by rank. The constructor fills them in, with a task for each
// rank.
template <typename Table>
struct RankedCandidates {
  using Real = typename Table::Real;
  NmsParams p;
  Table table;
  uint64_t* labels;

  RankedCandidates(const Device& device, const NmsParams& problem, Call& call)
      : p(problem),
        table(call, p.shapes),
        labels(call.scratch<uint64_t>("labels", p.items * p.shapes.count)) {
    for_each(device, p.items * p.shapes.count, *this);
  }

  // Prepares one rank. What takes no part in suppression gets bounds that meet nothing.
  JAXOPS_HD void operator()(int64_t row) const {
    const int64_t item = row / p.shapes.count;
    const int index = p.candidate(item, row % p.shapes.count);
    if (index < 0 || !table.prepare(row, p.shapes, item, index))
      table.bounds[row] = Bounds<Real>::everywhere(kNaN<Real>);
    labels[row] = index >= 0 ? p.label(item, index) : 0;
  }

  // The narrow phase, for two rows whose labels agree and whose bounds meet.
  JAXOPS_HD bool suppresses(int64_t item, int64_t earlier, int64_t later) const {
    return table.iou(earlier, later) > p.threshold<Real>(item);
  }
};

// Prepares the candidates, and calls `body` with them.
template <typename Body>
void with_ranked_candidates(const Device& device, const NmsParams& p, Call& call, Body&& body) {
  const DType dtype = p.shapes.data.dtype;
  if (p.shapes.kind == ShapeKind::kUprightBoxes) {
    if (dtype == DType::kFloat64)
      return body(RankedCandidates<UprightShapes<double>>(device, p, call));
    return body(RankedCandidates<UprightShapes<float>>(device, p, call));
  }
  dispatch_overlap_variant(dtype, p.shapes.kind, p.shapes.points, [&](auto variant) {
    body(RankedCandidates<OutlineShapes<decltype(variant)>>(device, p, call));
  });
}

}  // namespace jaxops::geometry

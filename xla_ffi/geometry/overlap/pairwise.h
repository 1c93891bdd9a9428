// What the pairwise overlap kernels of both back ends share.
//
// A *broad phase* compares the bounding boxes of all pairs. Only those that meet go to the *narrow
// phase*, which intersects the outlines.
#pragma once

#include "geometry/outline_table.h"
#include "geometry/overlap/params.h"
#include "geometry/shape_tasks.h"

namespace jaxops::geometry {

// The outline tables of both operands. The constructor fills them, with a task for each shape.
template <typename V>
struct PairTables {
  using Real = typename V::Real;
  PairParams p;
  OutlineTable<V> a, b;

  PairTables(const Device& device, const PairParams& pairs, Call& call)
      : p(pairs), a(call, p.a), b(call, p.b) {
    for_each_shape<V>(device, p.items * (p.a.count + p.b.count),
                      [&](auto variant) { return Trace<decltype(variant)>{p, a, b}; });
  }

  // Traces one shape of either operand.
  template <typename Tracer>
  struct Trace {
    PairParams p;
    OutlineTable<V> a, b;

    JAXOPS_HD void operator()(int64_t row) const {
      const bool second = row >= p.items * a.count;
      const OutlineTable<V>& table = second ? b : a;
      if (second) row -= p.items * a.count;
      table.template trace<Tracer>(row, second ? p.b : p.a, row / table.count, row % table.count);
    }
  };

  // The bounds that the broad phase uses for one shape of a pair. GIoU is not trivial even for
  // shapes that are far apart, so there every pair passes.
  JAXOPS_HD Bounds<Real> search_bounds(const Bounds<Real>& bounds) const {
    return is_generalised(p.measure) && !bounds.masked() ? Bounds<Real>::everywhere() : bounds;
  }
  // The result for a pair that the broad phase rejects. Such a pair has no gradient.
  JAXOPS_HD Real trivial_value(const Bounds<Real>& one, const Bounds<Real>& other) const {
    return one.masked() || other.masked() ? Real(p.masked_value) : 0;
  }

  JAXOPS_HD Real overlap(int64_t row_a, int64_t row_b) const {
    return Overlap<V>::of(p.measure, a.outline(row_a), b.outline(row_b));
  }
};

// The backward pass for one operand: d shape_i = sum over j of d_out[i, j] * d overlap(i, j). Each
// of its shapes gathers this sum from its partners in the other operand, so there are no atomics.
template <typename V>
struct OperandGradient {
  using Real = typename V::Real;
  using Gradient = CornerGradient<Real, V::kCapacity>;
  PairTables<V> tables;
  Batched out, d_out, result;
  bool second;  // whether this is the second operand

  JAXOPS_HD const OutlineTable<V>& own() const { return second ? tables.b : tables.a; }
  JAXOPS_HD const OutlineTable<V>& other() const { return second ? tables.a : tables.b; }
  JAXOPS_HD int64_t rows() const { return result ? tables.p.items * own().count : 0; }
  JAXOPS_HD int corners(int64_t row) const { return own().summaries[row].count; }

  // The bounds of the shapes that those of this item are paired with.
  JAXOPS_HD const Bounds<Real>* partners(int64_t item) const {
    return other().bounds + item * other().count;
  }

  // Adds the gradient from one pair to `sum`.
  JAXOPS_HD void add(int64_t item, int index, int partner, Gradient& sum) const {
    const int64_t i = second ? partner : index, j = second ? index : partner;
    const int64_t pair = i * tables.b.count + j;
    const Real ratio = out ? out.item<const Real>(item)[pair] : kNaN<Real>;
    const Real cotangent = d_out.floats(item).template load<Real>(pair);
    if (cotangent == 0 || ratio == 0) return;
    Overlap<V>::add_gradient(tables.p.measure, tables.a.outline(item * tables.a.count + i),
                             tables.b.outline(item * tables.b.count + j), second, cotangent, sum,
                             ratio);
  }

  JAXOPS_HD void write(int64_t row, const Gradient& sum) const {
    sum.write(second ? tables.p.b : tables.p.a, row / own().count, row % own().count, corners(row),
              own().sources + row * own().points, result);
  }
};

}  // namespace jaxops::geometry

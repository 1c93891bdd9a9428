// Outlines traced once into scratch memory, for the ops that compare each with many others.
#pragma once

#include "core/parallel/for_each.h"
#include "geometry/overlap/params.h"

namespace jaxops::geometry {

#ifdef __CUDACC__
// Through the read-only cache, so that the load need not wait for earlier stores.
template <typename Real>
__device__ Bounds<Real> load_bounds(const Bounds<Real>* bounds) {
  uint4 words[sizeof(Bounds<Real>) / sizeof(uint4)];
  for (int i = 0; i < sizeof(words) / sizeof(uint4); ++i)
    words[i] = __ldg(reinterpret_cast<const uint4*>(bounds) + i);
  return bit_cast<Bounds<Real>>(words);
}
#endif

// Row `item * count + index` holds that shape. Its size is also worked out in calls.py.
template <typename V>
struct Table {
  using Real = typename V::Real;
  int count, points;
  Bounds<Real>* bounds;
  Summary<Real>* summaries;
  Point<Real>* corners;
  uint8_t* sources;

  Table(Call& call, const Shapes& shapes) : count(shapes.count), points(shapes.points) {
    const int64_t rows = call.items() * count;
    bounds = call.scratch<Bounds<Real>>(rows);
    summaries = call.scratch<Summary<Real>>(rows);
    corners = call.scratch<Point<Real>>(rows * points);
    sources = call.scratch<uint8_t>(rows * points);
  }

  JAXOPS_HD Outline<Real> outline(int64_t row) const {
    return {summaries[row], corners + row * points};
  }

  JAXOPS_HD void trace(int64_t row, const Shapes& shapes, int64_t item, int index) const {
    const OwnOutline<Real, V::kCapacity> own(shapes, item, index);
    bounds[row] = bounds_of(own.view());
    summaries[row] = own.summary;
    for (int i = 0; i < own.summary.count; ++i) {
      corners[row * points + i] = own.corners[i];
      if (!shapes.boxes) sources[row * points + i] = own.sources[i];
    }
  }
};

// Both operands of a pairwise call.
template <typename V>
struct PairTables {
  using Real = typename V::Real;
  Pairs p;
  Table<V> a, b;

  PairTables(const Device& device, const Pairs& pairs, Call& call)
      : p(pairs), a(call, p.a), b(call, p.b) {
    for_each(device, p.items * (p.a.count + p.b.count), *this);
  }

  // Traces one shape of either operand.
  JAXOPS_HD void operator()(int64_t row) const {
    const bool second = row >= p.items * a.count;
    const Table<V>& table = second ? b : a;
    if (second) row -= p.items * a.count;
    table.trace(row, second ? p.b : p.a, row / table.count, row % table.count);
  }

  // A pair must be worked out if this, of one shape, meets the other's bounds. Any other has the
  // value `plain_value`, and no gradient.
  JAXOPS_HD Bounds<Real> reach(const Bounds<Real>& bounds) const {
    return is_generalised(p.measure) && !bounds.masked() ? Bounds<Real>::everywhere() : bounds;
  }
  JAXOPS_HD Real plain_value(const Bounds<Real>& one, const Bounds<Real>& other) const {
    return one.masked() || other.masked() ? Real(p.masked_value) : 0;
  }

  JAXOPS_HD Real overlap(int64_t row_a, int64_t row_b) const {
    return Overlap<Real, V::kCapacity>::of(p.measure, a.outline(row_a), b.outline(row_b));
  }
};

// One operand of a pairwise call, whose shapes gather their gradients from those of the other.
template <typename V>
struct Side {
  using Real = typename V::Real;
  using Gradient = CornerGradient<Real, V::kCapacity>;
  PairTables<V> tables;
  Batched out, d_out, result;
  bool second;

  JAXOPS_HD const Table<V>& own() const { return second ? tables.b : tables.a; }
  JAXOPS_HD const Table<V>& other() const { return second ? tables.a : tables.b; }
  JAXOPS_HD int64_t rows() const { return result ? tables.p.items * own().count : 0; }
  JAXOPS_HD int corners(int64_t row) const { return own().summaries[row].count; }

  // The bounds of the shapes that those of this item are paired with.
  JAXOPS_HD const Bounds<Real>* partners(int64_t item) const {
    return other().bounds + item * other().count;
  }

  JAXOPS_HD void add(int64_t item, int index, int partner, Gradient& sum) const {
    const int64_t i = second ? partner : index, j = second ? index : partner;
    const int64_t pair = i * tables.b.count + j;
    const Real cotangent = d_out.floats(item).template load<Real>(pair);
    const Real ratio = out ? out.item<const Real>(item)[pair] : kNaN<Real>;
    if (cotangent == 0 || ratio == 0) return;
    Overlap<Real, V::kCapacity>::add_gradient(
        tables.p.measure, tables.a.outline(item * tables.a.count + i),
        tables.b.outline(item * tables.b.count + j), second, cotangent, sum, ratio);
  }

  JAXOPS_HD void write(int64_t row, const Gradient& sum) const {
    sum.write(second ? tables.p.b : tables.p.a, row / own().count, row % own().count, corners(row),
              own().sources + row * own().points, result);
  }
};

// The candidates of NMS, by rank.
template <typename V>
struct Ranked {
  using Real = typename V::Real;
  Suppression p;
  Table<V> table;
  uint64_t* labels;

  Ranked(const Device& device, const Suppression& problem, Call& call)
      : p(problem), table(call, p.shapes), labels(call.scratch<uint64_t>(p.items * table.count)) {
    for_each(device, p.items * table.count, *this);
  }

  // Traces one rank. What takes no part in suppression gets bounds that meet nothing.
  JAXOPS_HD void operator()(int64_t row) const {
    const int64_t item = row / table.count;
    const int index = p.candidate(item, row % table.count);
    if (index >= 0) table.trace(row, p.shapes, item, index);
    if (index < 0 || table.summaries[row].count < 0) {
      table.bounds[row] = bounds_of<Real>({{{}, 0, Summary<Real>::kMasked}, nullptr});
    }
    labels[row] = index >= 0 ? p.label(item, index) : 0;
  }

  // For two rows whose labels agree and whose bounds meet.
  JAXOPS_HD bool suppresses(int64_t earlier, int64_t later) const {
    using Pair = Overlap<Real, V::kCapacity>;
    return Pair::of(Measure::kIou, table.outline(earlier), table.outline(later)) >
           Real(p.threshold);
  }
};

}  // namespace jaxops::geometry

// Outlines traced once into scratch memory, for the ops that compare each with many others.
#pragma once

#include "common/for_each.h"
#include "convex/problem.h"

namespace jaxops::convex {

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

  // Whether a pair must be worked out. Any other has the value `plain_value`, and no gradient.
  JAXOPS_HD bool needs_work(const Bounds<Real>& one, const Bounds<Real>& other) const {
    return is_generalised(p.measure) ? !one.masked() && !other.masked() : one.meets(other);
  }
  JAXOPS_HD Real plain_value(const Bounds<Real>& one, const Bounds<Real>& other) const {
    return one.masked() || other.masked() ? Real(p.masked_value) : 0;
  }

  JAXOPS_HD Overlap<Real, V::kCapacity> overlap(int64_t row_a, int64_t row_b) const {
    return {p.measure, a.outline(row_a), b.outline(row_b)};
  }
};

// One shape of a pairwise call, as it gathers its gradient from the shapes of the other operand.
template <typename V>
class Gatherer {
 public:
  using Real = typename V::Real;

  JAXOPS_HD Gatherer(const PairTables<V>& tables, const Batched& d_out, bool second, int64_t row)
      : tables_(tables),
        own_(second ? tables.b : tables.a),
        second_(second),
        row_(row),
        item_(row / own_.count),
        index_(row - item_ * own_.count),
        others_(second ? tables.a.count : tables.b.count),
        corners_(own_.summaries[row].count),
        bounds_(own_.bounds[row]),
        other_bounds_((second ? tables.a : tables.b).bounds + item_ * others_),
        d_out_(d_out.floats(item_)),
        sum_(corners_) {}

  JAXOPS_HD int others() const { return others_; }
  JAXOPS_HD int corners() const { return corners_; }
  JAXOPS_HD CornerGradient<Real, V::kCapacity>& sum() { return sum_; }

  JAXOPS_HD bool hears_from(int other) const {
    return tables_.needs_work(bounds_, other_bounds_[other]) && cotangent(other) != 0;
  }

  JAXOPS_HD void add(int other) {
    const int64_t other_row = item_ * others_ + other;
    tables_.overlap(second_ ? other_row : row_, second_ ? row_ : other_row)
        .add_gradient(second_, cotangent(other), sum_);
  }

  JAXOPS_HD void write(const Batched& result) const {
    sum_.write(second_ ? tables_.p.b : tables_.p.a, item_, index_, corners_,
               own_.sources + row_ * own_.points, result);
  }

 private:
  JAXOPS_HD Real cotangent(int other) const {
    const int64_t i = second_ ? other : index_, j = second_ ? index_ : other;
    return d_out_.load<Real>(i * tables_.b.count + j);
  }

  const PairTables<V>& tables_;
  const Table<V>& own_;
  const bool second_;
  const int64_t row_, item_;
  const int index_, others_, corners_;
  const Bounds<Real> bounds_;
  const Bounds<Real>* const other_bounds_;
  const AnyFloats d_out_;
  CornerGradient<Real, V::kCapacity> sum_;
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
    return Pair(Measure::kIou, table.outline(earlier), table.outline(later)).value() >
           Real(p.threshold);
  }
};

}  // namespace jaxops::convex

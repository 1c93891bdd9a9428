// The candidates of NMS, prepared for comparison, on either back end.
#pragma once

#include "core/parallel/for_each.h"
#include "geometry/nms/params.h"
#include "geometry/outline_table.h"
#include "geometry/overlap/math.h"

namespace jaxops::geometry {

// The candidates' outlines and labels, by rank. The constructor fills them in, with a task for each
// rank.
template <typename V>
struct RankedCandidates {
  using Real = typename V::Real;
  NmsParams p;
  OutlineTable<V> table;
  uint64_t* labels;

  RankedCandidates(const Device& device, const NmsParams& problem, Call& call)
      : p(problem),
        table(call, p.shapes),
        labels(call.scratch<uint64_t>("labels", p.items * table.count)) {
    for_each(device, p.items * table.count, *this);
  }

  // Traces one rank. What takes no part in suppression gets bounds that meet nothing.
  JAXOPS_HD void operator()(int64_t row) const {
    const int64_t item = row / table.count;
    const int index = p.candidate(item, row % table.count);
    if (index >= 0) table.trace(row, p.shapes, item, index);
    if (index < 0 || table.summaries[row].count < 0) {
      table.bounds[row] = bounds_of<Real>({{{}, 0, OutlineSummary<Real>::kMasked}, nullptr});
    }
    labels[row] = index >= 0 ? p.label(item, index) : 0;
  }

  // The narrow phase, for two rows whose labels agree and whose bounds meet.
  JAXOPS_HD bool suppresses(int64_t item, int64_t earlier, int64_t later) const {
    using Pair = Overlap<V>;
    return Pair::of(Measure::kIou, table.outline(earlier), table.outline(later)) >
           p.threshold<Real>(item);
  }
};

}  // namespace jaxops::geometry

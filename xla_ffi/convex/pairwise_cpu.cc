// Pairwise overlaps on the CPU: parallel over the shapes of one operand.
#include "convex/table.h"

namespace jaxops::convex {

void pairwise_overlaps(const Device& device, const Pairs& p, const Batched& out, Call& call) {
  dispatch_variant(out.dtype, p.points(), [&](auto variant) {
    const PairTables<decltype(variant)> tables(device, p, call);
    const AnyFloatsOut values = out.own_floats(0);
    for_each(device, p.items * p.a.count, [&](int64_t row) {
      const auto own = tables.a.bounds[row];
      const int64_t first = row / p.a.count * p.b.count;
      for (int j = 0; j < p.b.count; ++j) {
        const auto other = tables.b.bounds[first + j];
        values.store(row * p.b.count + j, tables.needs_work(own, other)
                                              ? tables.overlap(row, first + j).value()
                                              : tables.plain_value(own, other));
      }
    });
  });
}

void pairwise_overlaps_backward(const Device& device, const Pairs& p, const Batched& d_out,
                                const Batched& d_a, const Batched& d_b, Call& call) {
  dispatch_variant((d_a ? d_a : d_b).dtype, p.points(), [&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    for (const bool second : {false, true}) {
      const Batched& result = second ? d_b : d_a;
      for_each(device, result ? p.items * (second ? p.b : p.a).count : 0, [&](int64_t row) {
        Gatherer<V> shape(tables, d_out, second, row);
        for (int other = 0; other < shape.others(); ++other) {
          if (shape.hears_from(other)) shape.add(other);
        }
        shape.write(result);
      });
    }
  });
}

}  // namespace jaxops::convex

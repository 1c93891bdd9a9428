// Pairwise overlaps on the CPU. A task takes one shape of one operand, and all its partners.
#include "geometry/overlap/pairwise.h"

namespace jaxops::geometry {

void pairwise_overlaps(const Device& device, const PairParams& p, const Batched& out, Call& call) {
  p.dispatch([&](auto variant) {
    const PairTables<decltype(variant)> tables(device, p, call);
    const AnyFloatsOut values = out.output_floats(0);
    for_each(device, p.items * p.a.count, [&](int64_t row) {
      const auto own = tables.search_bounds(tables.a.bounds[row]);
      const int64_t first = row / p.a.count * p.b.count;
      for (int j = 0; j < p.b.count; ++j) {
        const auto other = tables.b.bounds[first + j];
        values.store(row * p.b.count + j, own.meets(other) ? tables.overlap(row, first + j)
                                                           : tables.trivial_value(own, other));
      }
    });
  });
}

void pairwise_overlaps_backward(const Device& device, const PairParams& p, const Batched& out,
                                const Batched& d_out, const Batched& d_a, const Batched& d_b,
                                Call& call) {
  p.dispatch([&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    for (const bool second : {false, true}) {
      const OperandGradient<V> side{tables, out, d_out, second ? d_b : d_a, second};
      for_each(device, side.rows(), [&](int64_t row) {
        // Summed in blocks, since a shape may meet so many that one float32 sum would drift.
        constexpr int kBlock = 512;
        const int corners = side.corners(row);
        typename OperandGradient<V>::Gradient total(corners);
        const auto own = tables.search_bounds(side.own().bounds[row]);
        const int64_t item = row / side.own().count, index = row % side.own().count;
        const auto* const partners = side.partners(item);
        for (int first = 0; first < side.other().count; first += kBlock) {
          typename OperandGradient<V>::Gradient sum(corners);
          const int end = std::min(first + kBlock, side.other().count);
          for (int partner = first; partner < end; ++partner) {
            if (own.meets(partners[partner])) side.add(item, index, partner, sum);
          }
          total.is_nan |= sum.is_nan;
          for (int i = 0; i < outline_entries<V::kCapacity>(corners); ++i) total.at[i] += sum.at[i];
        }
        side.write(row, total);
      });
    }
  });
}

}  // namespace jaxops::geometry

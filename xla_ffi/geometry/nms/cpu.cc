// NMS on the CPU: each candidate is compared with those kept so far. Parallel over items.
#include "geometry/nms/candidates.h"

namespace jaxops::geometry {

void suppress(const Device& device, const NmsParams& p, Call& call) {
  dispatch_variant(p.shapes.data.dtype, p.shapes.points, [&](auto variant) {
    const RankedCandidates<decltype(variant)> ranked(device, p, call);
    int32_t* const all_kept = call.scratch<int32_t>("kept", p.items * p.shapes.count);
    device.parallel_for(p.items, [&](int64_t item) {
      const int64_t base = item * p.shapes.count;
      int32_t* const kept = all_kept + base;  // ranks
      int count = 0;
      for (int rank = 0; rank < p.shapes.count && count <= p.max_kept; ++rank) {
        if (p.candidate(item, rank) < 0) continue;
        const int64_t row = base + rank;
        const auto suppresses = [&](int other) {
          return ranked.labels[base + other] == ranked.labels[row] &&
                 ranked.table.bounds[base + other].meets(ranked.table.bounds[row]) &&
                 ranked.suppresses(item, base + other, row);
        };
        if (std::none_of(kept, kept + count, suppresses)) kept[count++] = rank;
      }
      for (int i = 0; i < p.max_kept; ++i) {
        p.indices.contiguous_item<int32_t>(item)[i] = i < count ? p.candidate(item, kept[i]) : -1;
      }
      *p.kept.contiguous_item<int32_t>(item) = std::min(count, p.max_kept);
      *p.overflow.contiguous_item<bool>(item) = count > p.max_kept;
    });
  });
}

}  // namespace jaxops::geometry

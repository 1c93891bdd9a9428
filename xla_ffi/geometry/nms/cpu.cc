// NMS on the CPU: each candidate is looked up among those kept so far. Parallel over items.
#include "geometry/nms/kept.h"

namespace jaxops::geometry {

void suppress(const Device& device, const NmsParams& p, Call& call) {
  const KeptShapes kept_shapes(device, p, call, /*is_searched=*/true);
  with_ranked_candidates(device, p, call, [&](const auto& ranked) {
    device.parallel_for(p.items, [&](int64_t item) {
      int32_t* const kept = kept_shapes.ranks(item);
      int count = 0;
      for (int rank = 0; rank < p.shapes.count && count <= p.max_kept; ++rank) {
        if (p.candidate(item, rank) < 0 || kept_shapes.suppress(ranked, item, rank, count, 0))
          continue;
        kept[count++] = rank;
        if (kept_shapes.uses_grid()) kept_shapes.enter(ranked, item, rank);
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

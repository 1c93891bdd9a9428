// Builds a lattice on the CPU: parallel over tiles, and then over vertices.
#include "common/for_each.h"
#include "lattice/numbering.h"

namespace jaxops::lattice {
namespace {

constexpr int kTilesPerTask = 4, kTilesPerLinkTask = 8;

template <typename Real, typename D>
void build_tile(const Building& p, const Features<Real, D>& features, int64_t item, int number) {
  constexpr int kPoints = kTilePoints<D>, kMostEntries = kPoints * (D::kMost + 1);
  constexpr int kSlotsLog2 = ceil_log2(kMostEntries * 5 / 4), kSlots = 1 << kSlotsLog2;
  const Tile<D> tile(p.lattice.cloud, number);
  const Numbering<Real, D> numbering(p, features, item);
  const D dims = features.dims;
  const int64_t first = int64_t{number} * features.entries();
  int* const vertices = p.lattice.vertices.own_item<int>(item) + first;

  Simplex<Real, D> simplices[kPoints];
  int16_t segment_in_slot[kSlots], absent_segment[3] = {-1, -1, -1};
  uint16_t segment_of[kMostEntries], leaders[kMostEntries], sizes[kMostEntries];
  std::fill_n(segment_in_slot, kSlots, -1);
  int segments = 0, left_out = 0;
  const auto new_segment = [&](int entry, int code) {
    leaders[segments] = entry, sizes[segments] = 0, vertices[segments] = code;
    return segments++;
  };
  const auto find_segment = [&](const Key<D>& key, int entry) {
    for (int slot = key.hash(dims) >> (64 - kSlotsLog2);; slot = (slot + 1) % kSlots) {
      int16_t& segment = segment_in_slot[slot];
      if (segment < 0) return segment = new_segment(entry, numbering.insert(key, first + entry));
      const int leader = leaders[segment];
      if (key.equals(simplices[leader % kPoints].key(leader / kPoints), dims)) return segment;
    }
  };

  for (int place = 0; place < kPoints; ++place) {
    const Point point = tile.point(place);
    const auto values = features.unscaled(tile, point);
    const bool masked =
        !point.is_real || (p.mask && !p.mask.item<const uint8_t>(item)[point.index]);
    const int absence = masked ? kMasked : features.absence(values);
    if (point.is_real) p.not_finite.own_item<bool>(item)[point.index] = absence == kNotFinite;
    left_out += absence < kMasked;
    if (!absence) simplices[place] = features.ranked_simplex(values);
    if (absence && absent_segment[~absence] < 0)
      absent_segment[~absence] = new_segment(place, absence);
    for (int k = 0; k < dims.corners(); ++k) {
      const int entry = k * kPoints + place;
      segment_of[entry] =
          absence ? absent_segment[~absence] : find_segment(simplices[place].key(k), entry);
      ++sizes[segment_of[entry]];
    }
  }
  numbering.count_left_out(left_out);

  uint16_t* const order = p.lattice.order.own_item<uint16_t>(item) + first;
  if (!p.lattice.is_sorted) {
    for (int entry = 0; entry < features.entries(); ++entry)
      order[unsorted_index(entry)] = segment_of[entry];
    p.lattice.starts.own_item<uint16_t>(item)[number] = segments;
    return;
  }
  uint16_t* const starts = p.lattice.starts.own_item<uint16_t>(item) + first / kChunk;
  uint16_t* const next = leaders;  // place of each segment
  for (int segment = 0, place = 0; segment < segments; place += sizes[segment++])
    next[segment] = place;
  for (int entry = 0; entry < features.entries(); ++entry) {
    const int segment = segment_of[entry], place = next[segment]++;
    order[place] = entry | (--sizes[segment] == 0 ? kEndsSegment : 0);
    if (place % kChunk == 0) starts[place / kChunk] = segment;
  }
}

template <typename Real, typename D>
void build_all(const Device& device, const Building& p) {
  const Lattice& lattice = p.lattice;
  const Cloud& cloud = lattice.cloud;
  const Stretches<Real> stretches;
  for_each_stretch(device, cloud.items, cloud.tiling.tiles, kTilesPerTask,
                   [&](int64_t item, int begin, int end) {
                     const Features<Real, D> features(cloud, stretches, item);
                     for (int tile = begin; tile < end; ++tile) build_tile(p, features, item, tile);
                   });

  // Each task takes the same share of the tiles and of the vertices.
  const int64_t tasks = ceil_div(cloud.tiling.tiles, kTilesPerLinkTask);
  for_each_stretch(device, cloud.items, tasks, 1, [&](int64_t item, int64_t task, int64_t) {
    const int size = lattice.size(item);
    if (size < 0) return;
    const Features<Real, D> features(cloud, stretches, item);
    const Numbering<Real, D> numbering(p, features, item);
    for (int64_t tile = task * cloud.tiling.tiles / tasks;
         tile < (task + 1) * cloud.tiling.tiles / tasks; ++tile) {
      int* const vertices = lattice.vertices.own_item<int>(item) + tile * lattice.entries;
      for (int i = count_segments(lattice, item, tile); i-- > 0;) {
        if (vertices[i] >= 0) vertices[i] = numbering.vertex_in(vertices[i]);
      }
    }
    for (int vertex = task * size / tasks; vertex < (task + 1) * size / tasks; ++vertex) {
      for (int axis = 0; axis < features.dims.corners(); ++axis) numbering.link(vertex, axis);
    }
  });
}

}  // namespace

void build(const Device& device, const Building& p) {
  dispatch_cloud(p.lattice.cloud, [&](auto real, auto dims) {
    build_all<decltype(real), decltype(dims)>(device, p);
  });
}

}  // namespace jaxops::lattice

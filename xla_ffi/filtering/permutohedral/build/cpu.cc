// Builds a lattice on the CPU, in the phases of numbering.h. Each is parallel over tiles.
#include <numeric>

#include "core/parallel/for_each.h"
#include "filtering/permutohedral/build/vertex_table.h"

namespace jaxops::filtering {
namespace {

constexpr int kTilesPerTask = 4, kTilesPerShare = 8;

// Leaves each segment with its first entry, or its Absence.
template <typename Real, typename D>
void build_tile(const Building& p, const Features<Real, D>& features, int64_t item, int number) {
  constexpr int kPoints = kTilePoints<D>, kMostEntries = kPoints * (D::kMost + 1);
  constexpr int kSlotsLog2 = ceil_log2(kMostEntries * 5 / 4), kSlots = 1 << kSlotsLog2;
  const Tile<D> tile(p.lattice.cloud, number);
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
      if (segment < 0) return segment = new_segment(entry, entry);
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
  const VertexTable table(p, item);
  table.count_left_out(left_out);
  table.add_segments(segments);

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

// A task takes the same fraction of an item's tiles, of its slots and of its vertices.
struct Share {
  int64_t item, index, shares;

  template <typename Body>
  void over(int64_t count, const Body& body) const {
    for (int64_t i = index * count / shares; i < (index + 1) * count / shares; ++i) body(i);
  }

  // Calls body(segment, its word in `vertices`) for those of a tile that are not absent.
  template <typename Body>
  void over_segments(const Lattice& lattice, int tile, const Body& body) const {
    int* const vertices = lattice.vertices.own_item<int>(item);
    const int first = tile * lattice.entries, end = first + count_segments(lattice, item, tile);
    for (int segment = first; segment < end; ++segment) {
      if (vertices[segment] >= 0) body(segment, vertices[segment]);
    }
  }
};

template <typename Body>
void for_each_share(const Device& device, const Cloud& cloud, const Body& body) {
  const int64_t shares = ceil_div(cloud.tiling.tiles, kTilesPerShare);
  for_each_stretch(device, cloud.items, shares, 1,
                   [&](int64_t item, int64_t index, int64_t) { body(Share{item, index, shares}); });
}

void clear_tables(const Device& device, const Building& p) {
  for_each_share(device, p.lattice.cloud, [&](const Share& share) {
    const VertexTable table(p, share.item);
    share.over(table.slots_needed(), [&](int slot) { table.clear(slot); });
  });
}

void rank_owners(const Device& device, const Building& p) {
  const Cloud& cloud = p.lattice.cloud;
  for_each_share(device, cloud, [&](const Share& share) {
    const VertexTable table(p, share.item);
    share.over(cloud.tiling.tiles, [&](int tile) {
      int owned = 0;
      share.over_segments(p.lattice, tile, [&](int segment, int slot) {
        if (table.owner(slot) == unsigned(segment)) table.set_rank(slot, tile, owned++);
      });
      table.of_tile(tile) = owned;
    });
    share.over(table.link_words(), [&](int64_t word) { table.reset_links(word); });
  });
  for (int64_t item = 0; item < cloud.items; ++item) {
    const VertexTable table(p, item);
    std::exclusive_scan(&table.of_tile(0), &table.of_tile(0) + cloud.tiling.tiles,
                        &table.of_tile(0), 0);
    table.publish_size();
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
  clear_tables(device, p);
  for_each_share(device, cloud, [&](const Share& share) {
    const Features<Real, D> features(cloud, stretches, share.item);
    const Numbering<Real, D> numbering(p, features, share.item);
    share.over(cloud.tiling.tiles, [&](int tile) {
      share.over_segments(lattice, tile, [&](int segment, int& word) {
        word = numbering.insert(segment, tile * lattice.entries + word);
      });
    });
  });
  rank_owners(device, p);
  for_each_share(device, cloud, [&](const Share& share) {
    const Features<Real, D> features(cloud, stretches, share.item);
    const Numbering<Real, D> numbering(p, features, share.item);
    share.over(cloud.tiling.tiles, [&](int tile) {
      share.over_segments(lattice, tile, [&](int, int& word) {
        word = numbering.overflows() ? 0 : numbering.vertex_in(word);
      });
    });
    const bool is_one_way = lattice.is_one_way(numbering.size());
    share.over(numbering.size(), [&](int place) {
      for (int axis = 0; axis < features.dims.corners(); ++axis)
        numbering.link(place, axis, is_one_way);
    });
  });
}

}  // namespace

void build(const Device& device, const Building& p) {
  dispatch_cloud(p.lattice.cloud, [&](auto real, auto dims) {
    build_all<decltype(real), decltype(dims)>(device, p);
  });
}

}  // namespace jaxops::filtering

// Builds a lattice on the CPU, in the phases of vertex_table.h. Each is parallel over tiles.
#include <numeric>

#include "core/parallel/for_each.h"
#include "filtering/permutohedral/build/vertex_table.h"

namespace jaxops::filtering {
namespace {

constexpr int kTilesPerTask = 4, kTilesPerFraction = 8;

// Leaves each segment with its first entry, or its sentinel.
template <typename Real, typename D>
void build_tile(const BuildParams& p, const Features<Real, D>& features, int64_t item, int number) {
  constexpr int kPoints = kTilePoints<D>, kMostEntries = kPoints * (D::kMax + 1);
  constexpr int kSlotsLog2 = ceil_log2(kMostEntries * 5 / 4), kSlots = 1 << kSlotsLog2;
  const Tile<D> tile(p.lattice.cloud, number);
  const D dims = features.dims;
  const int64_t first = int64_t{number} * features.entries();
  int* const vertices = p.lattice.vertices.contiguous_item<int>(item) + first;

  Simplex<Real, D> simplices[kPoints];
  int16_t segment_in_slot[kSlots], absent_segment[3] = {-1, -1, -1};
  uint16_t segment_of[kMostEntries], representatives[kMostEntries], sizes[kMostEntries];
  std::fill_n(segment_in_slot, kSlots, -1);
  int segments = 0, left_out = 0;
  const auto new_segment = [&](int entry, int code) {
    representatives[segments] = entry, sizes[segments] = 0, vertices[segments] = code;
    return segments++;
  };
  const auto find_segment = [&](const Key<D>& key, int entry) {
    for (int slot = key.hash(dims) >> (64 - kSlotsLog2);; slot = (slot + 1) % kSlots) {
      int16_t& segment = segment_in_slot[slot];
      if (segment < 0) return segment = new_segment(entry, entry);
      const int representative = representatives[segment];
      if (key.equals(simplices[representative % kPoints].key(representative / kPoints), dims))
        return segment;
    }
  };

  for (int place = 0; place < kPoints; ++place) {
    const Point point = tile.point(place);
    const auto values = features.unscaled(tile, point);
    const bool masked =
        !point.is_real || (p.mask && !p.mask.item<const uint8_t>(item)[point.index]);
    const int sentinel = masked ? kMasked : features.sentinel(values);
    if (point.is_real)
      p.not_finite.contiguous_item<bool>(item)[point.index] = sentinel == kNotFinite;
    left_out += sentinel < kMasked;
    if (!sentinel) simplices[place] = features.ranked_simplex(values);
    if (sentinel && absent_segment[~sentinel] < 0)
      absent_segment[~sentinel] = new_segment(place, sentinel);
    for (int k = 0; k < dims.corners(); ++k) {
      const int entry = k * kPoints + place;
      segment_of[entry] =
          sentinel ? absent_segment[~sentinel] : find_segment(simplices[place].key(k), entry);
      ++sizes[segment_of[entry]];
    }
  }
  const VertexTable table(p, item);
  table.count_left_out(left_out);
  table.add_segments(segments);

  uint16_t* const order = p.lattice.order.contiguous_item<uint16_t>(item) + first;
  if (!p.lattice.is_sorted) {
    for (int entry = 0; entry < features.entries(); ++entry)
      order[unsorted_index(entry)] = segment_of[entry];
    p.lattice.starts.contiguous_item<uint16_t>(item)[number] = segments;
    return;
  }
  uint16_t* const starts = p.lattice.starts.contiguous_item<uint16_t>(item) + first / kChunk;
  uint16_t* const next = representatives;  // place of each segment
  for (int segment = 0, place = 0; segment < segments; place += sizes[segment++])
    next[segment] = place;
  for (int entry = 0; entry < features.entries(); ++entry) {
    const int segment = segment_of[entry], place = next[segment]++;
    order[place] = entry | (--sizes[segment] == 0 ? kEndsSegment : 0);
    if (place % kChunk == 0) starts[place / kChunk] = segment;
  }
}

// A task takes the same fraction of an item's tiles, of its slots and of its vertices.
struct Fraction {
  int64_t item, index, fractions;

  template <typename Body>
  void over(int64_t count, const Body& body) const {
    for (int64_t i = index * count / fractions; i < (index + 1) * count / fractions; ++i) body(i);
  }

  // Calls body(segment, its word in `vertices`) for those of a tile that are not absent.
  template <typename Body>
  void over_segments(const Lattice& lattice, int tile, const Body& body) const {
    int* const vertices = lattice.vertices.contiguous_item<int>(item);
    const int first = tile * lattice.entries, end = first + count_segments(lattice, item, tile);
    for (int segment = first; segment < end; ++segment) {
      if (vertices[segment] >= 0) body(segment, vertices[segment]);
    }
  }
};

template <typename Body>
void for_each_fraction(const Device& device, const Cloud& cloud, const Body& body) {
  const int64_t fractions = ceil_div(cloud.tiling.tiles, kTilesPerFraction);
  for_each_range(device, cloud.items, fractions, 1, [&](int64_t item, int64_t index, int64_t) {
    body(Fraction{item, index, fractions});
  });
}

void clear_tables(const Device& device, const BuildParams& p) {
  for_each_fraction(device, p.lattice.cloud, [&](const Fraction& fraction) {
    const VertexTable table(p, fraction.item);
    fraction.over(table.slots_needed(), [&](int slot) { table.clear(slot); });
  });
}

void rank_owners(const Device& device, const BuildParams& p) {
  const Cloud& cloud = p.lattice.cloud;
  for_each_fraction(device, cloud, [&](const Fraction& fraction) {
    const VertexTable table(p, fraction.item);
    fraction.over(cloud.tiling.tiles, [&](int tile) {
      int owned = 0;
      fraction.over_segments(p.lattice, tile, [&](int segment, int slot) {
        if (table.owner(slot) == unsigned(segment)) table.set_rank(slot, tile, owned++);
      });
      table.of_tile(tile) = owned;
    });
    fraction.over(table.link_words(), [&](int64_t word) { table.reset_links(word); });
  });
  for (int64_t item = 0; item < cloud.items; ++item) {
    const VertexTable table(p, item);
    std::exclusive_scan(&table.of_tile(0), &table.of_tile(0) + cloud.tiling.tiles,
                        &table.of_tile(0), 0);
    table.publish_size();
  }
}

template <typename Real, typename D>
void build_all(const Device& device, const BuildParams& p) {
  const Lattice& lattice = p.lattice;
  const Cloud& cloud = lattice.cloud;
  const Elevation<Real> elevation;
  for_each_range(device, cloud.items, cloud.tiling.tiles, kTilesPerTask,
                 [&](int64_t item, int begin, int end) {
                   const Features<Real, D> features(cloud, elevation, item);
                   for (int tile = begin; tile < end; ++tile) build_tile(p, features, item, tile);
                 });
  clear_tables(device, p);
  for_each_fraction(device, cloud, [&](const Fraction& fraction) {
    const Features<Real, D> features(cloud, elevation, fraction.item);
    const Numbering<Real, D> numbering(p, features, fraction.item);
    fraction.over(cloud.tiling.tiles, [&](int tile) {
      fraction.over_segments(lattice, tile, [&](int segment, int& word) {
        word = numbering.insert(segment, tile * lattice.entries + word);
      });
    });
  });
  rank_owners(device, p);
  for_each_fraction(device, cloud, [&](const Fraction& fraction) {
    const Features<Real, D> features(cloud, elevation, fraction.item);
    const Numbering<Real, D> numbering(p, features, fraction.item);
    fraction.over(cloud.tiling.tiles, [&](int tile) {
      fraction.over_segments(lattice, tile, [&](int, int& word) {
        word = numbering.overflows() ? 0 : numbering.vertex_in(word);
      });
    });
    const bool is_one_way = lattice.is_one_way(numbering.size());
    fraction.over(numbering.size(), [&](int place) {
      for (int axis = 0; axis < features.dims.corners(); ++axis)
        numbering.link(place, axis, is_one_way);
    });
  });
}

}  // namespace

void build(const Device& device, const BuildParams& p) {
  dispatch_cloud(p.lattice.cloud, [&](auto real, auto dims) {
    build_all<decltype(real), decltype(dims)>(device, p);
  });
}

}  // namespace jaxops::filtering

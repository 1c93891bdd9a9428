// A built lattice, the checked arguments of its ops, and what each back end provides for them.
//
// A tile's entries are sorted by vertex, and those of one vertex form a *segment*. That makes the
// splat a sum over segments, and a point's vertices are found by undoing the sort. A lattice that
// is not sorted instead has each entry's segment in `order`, and each tile's number of them in
// `starts`. Nothing that is read from a lattice is trusted as an index: it may have been made by
// hand.
#pragma once

#include "common/call.h"
#include "common/device.h"
#include "lattice/cloud.h"

namespace jaxops::lattice {

constexpr int kChunk = 8;                  // entries that are read together
constexpr unsigned kEndsSegment = 0x8000;  // a flag on a sorted entry

// Where `order` has the segment of an entry, if it is not sorted: a GPU thread's four lie together.
JAXOPS_HD unsigned unsorted_index(unsigned entry) {
  return (entry & ~511u) | entry % 128 * 4 | entry / 128 % 4;
}

enum Count { kVertices, kLeftOut, kCounts };

struct Lattice {
  Cloud cloud;
  bool is_sorted;
  int capacity, entries;  // entries of a tile
  Batched order;          // uint16 (tiles, entries): the sorted entries
  Batched starts;         // uint16 (tiles, entries / kChunk): the segment of each chunk's first
  Batched vertices;       // int32 (tiles, entries): a vertex or an Absence, for each segment only
  Batched neighbours;     // int32 (dims + 1, capacity, 2), or -1; for real vertices only
  Batched counts;         // int32 (kCounts)

  // How many vertices an item has, or -1 if they did not fit.
  JAXOPS_HD int size(int64_t item) const {
    const int count = counts.item<const int>(item)[kVertices];
    return 0 <= count && count <= capacity ? count : -1;
  }
};

constexpr int kSlotRun = 4, kBoxNumbers = 2 * kMaxKnownDims;

struct Building {
  Lattice lattice;
  Batched mask;        // bool (points), or absent
  Batched not_finite;  // bool (points): the unmasked points with such a feature
  // Scratch, for all items:
  int slots;  // of an item's hash table: odd, and more than its capacity and than kSlotRun
  uint64_t* table;
  int* vertex_in_slot;
  uint64_t* name_of_vertex;
  int* boxes;  // the bounds of each tile's keys
};

// Values are planar, (channels, points). A table holds them at the vertices in packs of `width`
// channels, (packs, capacity, width); rows past the last vertex are never touched.
struct Filtering {
  Lattice lattice;
  int channels, width, packs;
  double alpha;
  Batched values, table;  // the table is the values' splat, blurred
  Batched out;            // the filter; backward, the values' gradient
  // Backward. Any gradient may be absent; those of the features have been zeroed if they are sums.
  Batched d_out, d_table;  // the cotangent, and its splat, blurred in reverse
  Batched d_colour, d_scales;

  template <typename Row>
  JAXOPS_HD Row* own_pack(const Batched& table, int64_t item, int index) const {
    return table.own_item<Row>(item) + int64_t{index} * lattice.capacity;
  }
};

// A pass blurs along one axis, or two.
constexpr int kNoAxis = -1;
struct BlurAxes {
  int first, second;
};

// None is called without points, nor the filters' without channels.
void build(const Device& device, const Building& p);
void clear(const Device& device, const Filtering& p, const Batched& table);
void splat(const Device& device, const Filtering& p, const Batched& values, const Batched& table);
void blur(const Device& device, const Filtering& p, BlurAxes axes, const Batched& from,
          const Batched& to);
void slice(const Device& device, const Filtering& p);
void slice_backward(const Device& device, const Filtering& p, Call& call);

}  // namespace jaxops::lattice

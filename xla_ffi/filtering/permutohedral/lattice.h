// A built lattice, the checked arguments of its ops, and what each back end provides for them.
//
// A tile's entries are sorted by vertex, and those of one vertex form a *segment*. That makes the
// splat a sum over segments, and a point's vertices are found by undoing the sort. A lattice that
// is not sorted instead has each entry's segment in `order`, and each tile's number of them in
// `starts`. Nothing that is read from a lattice is trusted as an index: it may have been made by
// hand.
//
// XLA may build a lattice twice and mix the arrays of the two copies, so every number in them
// depends on the operands alone.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "filtering/permutohedral/cloud.h"

namespace jaxops::filtering {

constexpr int kChunk = 8;                  // entries that are read together
constexpr unsigned kEndsSegment = 0x8000;  // a flag on a sorted entry

// Where `order` has the segment of an entry, if it is not sorted: a GPU thread's four lie together.
JAXOPS_HD unsigned unsorted_index(unsigned entry) {
  return (entry & ~511u) | entry % 128 * 4 | entry / 128 % 4;
}

enum Count { kVertices, kLeftOut, kCounts };

// Along each axis a vertex has a next and a previous neighbour, and `neighbours` holds that pair,
// with -1 for one that is absent. A lattice with more vertices than there are pairs has *one-way
// links* in the same words instead: one for each vertex, with its next neighbour or kNoNext, and
// with the flag kHasNoPrevious.
constexpr unsigned kHasNoPrevious = 1u << 31, kNoNext = kHasNoPrevious - 1;

struct Lattice {
  Cloud cloud;
  bool is_sorted;
  int capacity, entries;  // entries of a tile
  int pairs;              // from half the capacity to all of it
  Batched order;          // uint16 (tiles, entries): the sorted entries
  Batched starts;         // uint16 (tiles, entries / kChunk): the segment of each chunk's first
  Batched vertices;       // int32 (tiles, entries): a vertex or an Absence, for each segment only
  Batched neighbours;     // int32 (dims + 1, pairs, 2); for real vertices only
  Batched counts;         // int32 (kCounts); after an overflow, one vertex more than the capacity

  // How many vertices an item has, or -1 if they did not fit.
  JAXOPS_HD int size(int64_t item) const {
    const int count = counts.item<const int>(item)[kVertices];
    return 0 <= count && count <= capacity ? count : -1;
  }

  JAXOPS_HD bool is_one_way(int size) const { return size > pairs; }
};

constexpr int kSlotRun = 4, kBoxNumbers = 2 * kMaxKnownDims;

// The slots of a hash table for so many keys. It is odd, so that probing in steps of kSlotRun
// reaches them all.
JAXOPS_HD int slots_for(int keys) {
  return std::min<int64_t>(int64_t{keys} * 3 / 2 + kSlotRun, INT32_MAX) | 1;
}

struct TableUse {
  int slots, claimed;
};

struct Building {
  Lattice lattice;
  Batched mask;        // bool (points), or absent
  Batched not_finite;  // bool (points): the unmasked points with such a feature
  // Scratch, for all items. numbering.h explains it.
  int most_slots;  // of an item's hash table
  uint64_t* names;
  unsigned* owners;
  int* claimed_slots;
  TableUse* uses;
  int* boxes;  // the bounds of each tile's keys; once these are inserted, each tile's first vertex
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
  bool adds_to_colours;  // whether other passes, for other channels, add to d_colour too
  double* scale_sums;    // scratch on the CPU: up to kScaleSumParts for each feature of each item
  // `blur` skips an item with fewer vertices than the first, or more than the last.
  int least_vertices = 0, most_vertices = INT32_MAX;

  JAXOPS_HD int vertices_to_blur(int64_t item) const {
    const int size = lattice.size(item);
    return least_vertices <= size && size <= most_vertices ? size : 0;
  }

  template <typename Row>
  JAXOPS_HD const Row* pack(const Batched& table, int64_t item, int index) const {
    return table.item<const Row>(item) + int64_t{index} * lattice.capacity;
  }
  // For a table that no two items share.
  template <typename Row>
  JAXOPS_HD Row* own_pack(const Batched& table, int64_t item, int index) const {
    return table.own_item<Row>(item) + int64_t{index} * lattice.capacity;
  }
};

constexpr int kScaleSumParts = 256;  // also in jaxops/lattice/calls.py

// A pass blurs along one axis, or two. With none it copies.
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
void slice_backward(const Device& device, const Filtering& p);

}  // namespace jaxops::filtering

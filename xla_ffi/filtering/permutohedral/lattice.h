// The permutohedral lattice of Adams, Baek and Davis (2010), as it is stored between calls.
//
// Each point lies in a simplex of the lattice, and has barycentric weights on its D + 1 corners
// (simplex.h). A filter *splats* the points' values onto those vertices, *blurs* the vertices along
// each of the lattice's D + 1 axes, and *slices* the result at the points.
//
// The points are cut into compact *tiles* (cloud.h), since neighbouring pixels share most of their
// vertices. An *entry* is one corner of one point of a tile. The entries of a tile that have the
// same vertex form a *segment*, and the lattice stores one vertex number for each segment. There
// are two forms:
//   - Sorted, which is the usual one. `order` lists a tile's entries segment by segment. The splat
//     is then a segmented sum, and a point's vertices are found by undoing the sort.
//   - Unsorted, for the fused CRF of two classes. `order` has each entry's segment, and `starts`
//     has each tile's number of segments.
//
// Nothing that is read from a lattice is trusted as an index, since a caller may have changed it.
// And XLA may build a lattice twice and mix the arrays of the two copies, so every number in them
// depends on the operands alone.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "filtering/permutohedral/cloud.h"

namespace jaxops::filtering {

constexpr int kChunk = 8;  // sorted entries that a thread reads together, as 16 bytes
constexpr unsigned kEndsSegment = 0x8000;  // the flag on the last sorted entry of a segment

// Where `order` has the segment of an entry, in the unsorted form. A GPU thread takes four points
// of a tile that are 128 apart, and this puts their entries side by side.
JAXOPS_HD unsigned unsorted_index(unsigned entry) {
  return (entry & ~511u) | entry % 128 * 4 | entry / 128 % 4;
}

// The elements of `counts`: the vertices, and the points that could not join the lattice.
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
  Batched vertices;       // int32 (tiles, entries): a vertex or a sentinel, for each segment only
  Batched neighbours;     // int32 (dims + 1, pairs, 2); for real vertices only
  Batched counts;         // int32 (kCounts); after an overflow, one vertex more than the capacity

  // How many vertices an item has, or -1 if they did not fit.
  JAXOPS_HD int size(int64_t item) const {
    const int count = counts.item<const int>(item)[kVertices];
    return 0 <= count && count <= capacity ? count : -1;
  }

  JAXOPS_HD bool is_one_way(int size) const { return size > pairs; }
};

}  // namespace jaxops::filtering

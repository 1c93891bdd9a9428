// Reads the tiles of a sorted lattice on the CPU.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

// Calls on_entry(entry, vertex) for a tile's sorted entries, and on_end(vertex) after each segment.
template <typename OnEntry, typename OnEnd>
void walk_tile(const Lattice& lattice, int64_t item, int tile, const OnEntry& on_entry,
               const OnEnd& on_end) {
  const int64_t first = int64_t{tile} * lattice.entries;
  const uint16_t* const order = lattice.order.item<const uint16_t>(item) + first;
  const int* vertex = lattice.vertices.item<const int>(item) + first;
  for (int i = 0; i < lattice.entries; ++i) {
    on_entry(std::min<int>(order[i] % kEndsSegment, lattice.entries - 1), *vertex);
    if (order[i] >= kEndsSegment) on_end(*vertex++);
  }
}

// One of some equal `parts` of an item's vertices. A task of a splat adds only to its own part.
class VertexRange {
 public:
  VertexRange(const Lattice& lattice, int64_t item, int64_t part, int64_t parts) {
    const int size = std::max(lattice.size(item), 0);
    first_ = part * size / parts;
    count_ = (part + 1) * size / parts - first_;
  }

  bool has(int vertex) const { return unsigned(vertex) - first_ < count_; }

  // Whether a tile has any of them.
  bool meets(const Lattice& lattice, int64_t item, int tile) const {
    const int64_t first = int64_t{tile} * lattice.entries;
    const uint16_t* const order = lattice.order.item<const uint16_t>(item) + first;
    const int* const vertices = lattice.vertices.item<const int>(item) + first;
    int segments = 0;
    for (int i = 0; i < lattice.entries; ++i) segments += order[i] >= kEndsSegment;
    return std::any_of(vertices, vertices + segments, [&](int vertex) { return has(vertex); });
  }

 private:
  unsigned first_, count_;
};

}  // namespace jaxops::filtering

// Eight consecutive sorted entries of a tile, which a GPU thread reads as one vector.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

struct StoredChunk {
  uint4 order;
  uint16_t start;
};

// The entries, and the segment of the first. Both are clamped, and so are safe as indices.
struct SortedChunk {
  uint32_t flags[kChunk / 2], entries[kChunk / 2];  // each word holds two of 16 bits
  unsigned segment;

  __device__ SortedChunk(const StoredChunk& stored, unsigned tile_entries)
      : flags{stored.order.x, stored.order.y, stored.order.z, stored.order.w},
        segment(min(unsigned{stored.start}, tile_entries - kChunk)) {
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i)
      entries[i] = __vminu2(flags[i] & (kEndsSegment - 1) * 0x10001, (tile_entries - 1) * 0x10001);
  }

  __device__ unsigned entry(int i) const {
    return i % 2 ? entries[i / 2] >> 16 : entries[i / 2] & 0xffff;
  }
  __device__ bool ends(int i) const { return flags[i / 2] & kEndsSegment << i % 2 * 16; }
  __device__ int segments_ended() const {
    uint32_t all = 0;
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) all |= (flags[i] & kEndsSegment * 0x10001) >> i;
    return __popc(all);
  }

  // Calls visit(entry, vertex) for each entry. `vertices` are those of the tile's segments.
  template <typename Visit>
  __device__ __forceinline__ void for_each_vertex(const int* vertices, const Visit& visit) const {
    int own[kChunk];
    unsigned current = segment;
#pragma unroll
    for (int i = 0; i < kChunk; current += ends(i++)) own[i] = __ldg(vertices + current);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) visit(entry(i), own[i]);
  }
};

}  // namespace jaxops::filtering

// What the lattice's kernels share: a block takes one tile, for one group of packs of channels, and
// a thread takes a few of its points.
#pragma once

#include "core/cuda/warp.cuh"
#include "filtering/permutohedral/filter/slice.h"

namespace jaxops::filtering {

constexpr int kTileThreads = 128;

__device__ inline unsigned lanes_below() { return (1u << threadIdx.x % kWarpSize) - 1; }

// A block's tile of a sorted lattice.
template <typename D>
struct TileWork {
  static constexpr int kPoints = kTilePoints<D>, kPointsPerThread = kPoints / kTileThreads;
  static constexpr int kRounds = ceil_div((D::kMax + 1) * kPoints / kChunk, kTileThreads);

  // Eight sorted entries, and the segment of the first. Both are clamped, and so are safe as
  // indices. Each word holds two 16-bit entries.
  struct Chunk {
    uint32_t flags[kChunk / 2], entries[kChunk / 2];  // in pairs
    unsigned segment;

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
  };

  struct StoredChunk {
    uint4 order;
    uint16_t start;
  };

  int number, group, size;
  D dims;
  Tile<D> tile;
  const uint4* order;
  const uint16_t* starts;
  const int* vertices;

  __device__ TileWork(const FilterParams& p, FastDivmod groups, int64_t item)
      : number(blockIdx.x),
        group(groups.divmod(number)),
        size(p.lattice.size(item)),
        dims{p.lattice.cloud.dims},
        tile(p.lattice.cloud, number) {
    const unsigned first = number * entries();
    order =
        opaque(reinterpret_cast<const uint4*>(p.lattice.order.item<const uint16_t>(item) + first) +
               threadIdx.x);
    starts = opaque(p.lattice.starts.item<const uint16_t>(item) + first / kChunk + threadIdx.x);
    vertices = opaque(p.lattice.vertices.item<const int>(item) + first);
    if (threadIdx.x < 8) prefetch(vertices + kWarpSize * threadIdx.x);
  }

  __device__ unsigned entries() const { return dims.corners() * kPoints; }
  __device__ Point point(int iter) const { return tile.point(place(iter)); }
  static __device__ unsigned place(int iter) {
    return iter * kTileThreads + threadIdx.x % kTileThreads;
  }
  __device__ bool has_chunk(int round) const { return place(round) < entries() / kChunk; }

  __device__ StoredChunk load_chunk(int round) const {
    if (!has_chunk(round)) return {};
    return {__ldg(order + round * kTileThreads), __ldg(starts + round * kTileThreads)};
  }

  __device__ Chunk unpack(const StoredChunk& stored) const {
    Chunk chunk{{stored.order.x, stored.order.y, stored.order.z, stored.order.w},
                {},
                min(unsigned{stored.start}, entries() - kChunk)};
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i)
      chunk.entries[i] =
          __vminu2(chunk.flags[i] & (kEndsSegment - 1) * 0x10001, (entries() - 1) * 0x10001);
    return chunk;
  }

  // Fills `found`, in shared memory, with the vertex of each entry. It ends with a barrier.
  __device__ void unsort(int* found) const {
    StoredChunk stored[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) stored[round] = load_chunk(round);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!has_chunk(round)) continue;
      Chunk chunk = unpack(stored[round]);
      int own[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; chunk.segment += chunk.ends(i++))
        own[i] = __ldg(vertices + chunk.segment);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) found[chunk.entry(i)] = own[i];
    }
    __syncthreads();
  }
};

template <typename... Parameters, typename... Arguments>
void launch_on_tiles(const Device& device, void (*kernel)(FilterParams, FastDivmod, Parameters...),
                     const FilterParams& p, int groups, size_t shared_bytes,
                     const Arguments&... arguments) {
  const Cloud& cloud = p.lattice.cloud;
  launch(device, kernel, item_grid(int64_t{cloud.tiling.tiles} * groups, cloud.items), kTileThreads,
         shared_bytes, p, FastDivmod(groups), arguments...);
}

}  // namespace jaxops::filtering

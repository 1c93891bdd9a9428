// What the lattice's kernels share: a block takes one tile, for one group of packs of channels, and
// a thread takes a few of its points.
#pragma once

#include "core/cuda/warp.cuh"
#include "filtering/permutohedral/filter/slice.h"
#include "filtering/permutohedral/sorted_chunk.cuh"

namespace jaxops::filtering {

constexpr int kTileThreads = 128;

__device__ inline unsigned lanes_below() { return (1u << threadIdx.x % kWarpSize) - 1; }

// A block's tile of a sorted lattice.
template <typename D>
struct TileWork {
  static constexpr int kPoints = kTilePoints<D>, kPointsPerThread = kPoints / kTileThreads;
  static constexpr int kRounds = ceil_div((D::kMax + 1) * kPoints / kChunk, kTileThreads);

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

  // Fills `found`, in shared memory, with the vertex of each entry. It ends with a barrier.
  __device__ void unsort(int* found) const {
    StoredChunk stored[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) stored[round] = load_chunk(round);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!has_chunk(round)) continue;
      const SortedChunk chunk(stored[round], entries());
      chunk.for_each_vertex(vertices, [&](unsigned entry, int vertex) { found[entry] = vertex; });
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

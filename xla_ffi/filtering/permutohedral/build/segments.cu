// The first half of building a lattice on CUDA: a block finds the segments of one tile in shared
// memory. Only one key for each segment then goes to the global hash table (vertices.cu).
//
// Each entry marks a *cell* that stands for its vertex, and the marked cells are then numbered in
// order. If the tile's keys lie in a small box, the cell is the key's place in that box
// (key_box.cuh). Otherwise it is the vertex's representative entry (tile_hash_table.cuh).
#include <cub/block/block_scan.cuh>

#include "core/cuda/warp.cuh"
#include "filtering/permutohedral/build/key_box.cuh"
#include "filtering/permutohedral/build/vertex_table.h"
#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {
namespace {

constexpr int kCellsPerVector = sizeof(uint4) / sizeof(uint16_t);
constexpr int kAbsentCells = kCellsPerVector;  // the first cells: cell ~s is for sentinel s
constexpr int kWarps = kTileThreads / kWarpSize;
static_assert(sizeof(uint16_t) * (kAbsentCells + (1 << kMaxBoxBits)) <= kTileTableBytes);

using TileScan = cub::BlockScan<unsigned, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// For the counting sort. At first it counts a segment's entries in each warp, and then it holds the
// last place in the order that those may take.
struct alignas(uint2) Tally {
  uint16_t of_warp[kWarps];
};

// The shared memory after this holds, one phase after another, the hash table, the cells, and for
// the sort the entries in order followed by the tallies.
template <typename D>
struct alignas(uint4) Shared {
  Box<D> box;
  TileScan::TempStorage scan;

  template <typename T>
  __device__ T* memory() {
    return reinterpret_cast<T*>(this + 1);
  }

  static size_t bytes(const Lattice& lattice) {
    const size_t sorting = lattice.entries * (sizeof(uint16_t) + sizeof(Tally));
    return sizeof(Shared) + std::max<size_t>(kTileTableBytes, lattice.is_sorted ? sorting : 0);
  }
};

// Replaces the mark in each marked cell with the number of a segment, and writes each segment's
// cell or sentinel to `vertices`. Returns the number of segments.
template <typename D>
__device__ __forceinline__ unsigned number_cells(Shared<D>& shared, int vectors, int* vertices) {
  const auto marks_in = [&](int vector) {
    const uint4 marks = shared.template memory<uint4>()[vector];
    const unsigned pairs = marks.x | marks.y << 2 | marks.z << 4 | marks.w << 6;
    return (pairs | pairs >> 15) & 0xff;
  };
  unsigned own = 0, next, segments;
  JAXOPS_NO_UNROLL
  for (int i = threadIdx.x; i < vectors; i += kTileThreads) own += __popc(marks_in(i));
  TileScan(shared.scan).ExclusiveSum(own, next, segments);
  JAXOPS_NO_UNROLL
  for (int i = threadIdx.x; own > 0; i += kTileThreads) {
    JAXOPS_NO_UNROLL
    for (unsigned bits = marks_in(i); bits; ++next, --own) {
      const int bit = 31 - __clz(bits), cell = i * kCellsPerVector + bit;
      bits ^= 1 << bit;
      shared.template memory<uint16_t>()[cell] = next;
      vertices[next] = cell < kAbsentCells ? ~cell : cell - kAbsentCells;
    }
  }
  return segments;
}

// A number for each of a thread's entries.
template <typename D>
using Entries = unsigned[TileWork<D>::kPointsPerThread][D::kMax + 1];

// Turns each entry's segment into (segment << 16 | how many of its entries come before it in this
// warp), and tallies them. Lanes with equal segments find each other by a ballot on each bit, since
// atomics would rank them in any order.
template <typename D>
__device__ __forceinline__ void rank_in_warp(D dims, unsigned segments, Tally* tallies,
                                             Entries<D>& own) {
  const unsigned warp = warp_index();
#pragma unroll
  for (int iter = 0; iter < TileWork<D>::kPointsPerThread; ++iter) {
    unsigned others[D::kMax + 1] = {};  // the lanes with another segment
    JAXOPS_NO_UNROLL
    for (unsigned bit = 1; bit < segments; bit *= 2) {
#pragma unroll
      for (int k = 0; k < dims.corners(); ++k) {
        const bool is_set = own[iter][k] & bit;
        others[k] |= __ballot_sync(kFullWarpMask, is_set) ^ (is_set ? kFullWarpMask : 0);
      }
    }
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) {
      uint16_t& tally = tallies[own[iter][k]].of_warp[warp];
      const unsigned earlier = tally, lower_peers = ~others[k] & lanes_below();
      __syncwarp();
      if (lower_peers == 0) tally = earlier + __popc(~others[k]);
      __syncwarp();
      own[iter][k] = own[iter][k] << 16 | (earlier + __popc(lower_peers));
    }
  }
}

// A counting sort, which writes the tile's entries in the order of their segments. A segment is
// filled from its end, so the entry that ends it is the first of its first warp.
template <typename D>
__device__ __forceinline__ void sort(const Lattice& lattice, Shared<D>& shared, unsigned segments,
                                     Entries<D>& own) {
  using Work = TileWork<D>;
  const D dims{lattice.cloud.dims};
  const unsigned entries = dims.corners() * Work::kPoints, first = blockIdx.x * entries;
  uint16_t* const sorted = shared.template memory<uint16_t>();
  Tally* const tallies = reinterpret_cast<Tally*>(sorted + entries);

  // Count each segment's entries.
  __syncthreads();
  JAXOPS_NO_UNROLL
  for (int i = threadIdx.x; i < segments; i += kTileThreads) tallies[i] = {};
  __syncthreads();
  rank_in_warp(dims, segments, tallies, own);
  __syncthreads();

  // Turn the counts into places. A thread takes adjacent segments.
  const unsigned each = (segments + kTileThreads - 1) / kTileThreads, begin = threadIdx.x * each,
                 end = min(begin + each, segments);
  const auto size_of = [](Tally tally) {
    return tally.of_warp[0] + tally.of_warp[1] + tally.of_warp[2] + tally.of_warp[3];
  };
  unsigned taken = 0;
  JAXOPS_NO_UNROLL
  for (unsigned i = begin; i < end; ++i) taken += size_of(tallies[i]);
  TileScan(shared.scan).ExclusiveSum(taken, taken);
  JAXOPS_NO_UNROLL
  for (unsigned i = begin; i < end; ++i) {
    Tally tally = tallies[i];
    taken += size_of(tally);
    unsigned filled = 0;
#pragma unroll
    for (uint16_t& word : tally.of_warp) {
      const unsigned count = word;
      word = (taken - 1 - filled) | (filled == 0 ? kEndsSegment : 0);
      filled += count;
    }
    tallies[i] = tally;
  }
  __syncthreads();

  // Move the entries there, and store the tile.
  uint16_t* const starts =
      opaque(lattice.starts.contiguous_item<uint16_t>(grid_item()) + first / kChunk);
  const unsigned warp = warp_index();
#pragma unroll
  for (int iter = 0; iter < Work::kPointsPerThread; ++iter) {
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) {
      const unsigned segment = own[iter][k] >> 16, before = own[iter][k] & 0xffff;
      const unsigned last = tallies[segment].of_warp[warp], place = last % kEndsSegment - before;
      sorted[place] =
          (k * Work::kPoints + Work::place(iter)) | (before == 0 ? last & kEndsSegment : 0);
      if (place % kChunk == 0) starts[place / kChunk] = segment;
    }
  }
  __syncthreads();
  uint4* const order =
      reinterpret_cast<uint4*>(lattice.order.contiguous_item<uint16_t>(grid_item()) + first);
  JAXOPS_NO_UNROLL
  for (int i = threadIdx.x; i < entries / kChunk; i += kTileThreads)
    order[i] = reinterpret_cast<const uint4*>(sorted)[i];
}

// Calls body(i, k) for corner k of each of the thread's points.
template <typename D, typename Body>
__device__ __forceinline__ void for_each_entry(D dims, const Body& body) {
#pragma unroll
  for (int iter = 0; iter < TileWork<D>::kPointsPerThread; ++iter) {
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) body(iter, k);
  }
}

// A thread's points, once they are embedded. `sentinels` is 0 for a point that joins the lattice.
template <typename Real, typename D>
using Simplices = Simplex<Real, D>[TileWork<D>::kPointsPerThread];
template <typename D>
using Sentinels = int[TileWork<D>::kPointsPerThread];

// Widens the tile's box to hold the keys of the thread's points. It ends with a barrier.
template <typename Real, typename D>
__device__ __forceinline__ void bound_keys(const Simplices<Real, D>& simplices,
                                           const Sentinels<D>& sentinels, Box<D>& box) {
#pragma unroll
  for (int j = 0; j < D::kMax; ++j) {
    float low = INFINITY, high = -INFINITY;
#pragma unroll
    for (int iter = 0; iter < TileWork<D>::kPointsPerThread; ++iter) {
      // fminf and fmaxf ignore the NaN of an absent point.
      const float least = simplices[iter].least(j) + (sentinels[iter] ? kNaN<float> : 0);
      low = fminf(low, least), high = fmaxf(high, least);
    }
    atomicMin(box.low + j, __float2int_rz(low));  // nvcc merges a warp's atomics into one
    atomicMax(box.high + j, __float2int_rz(high + 1));
  }
  __syncthreads();
}

// Sets each of the thread's entries to its vertex's representative, for a tile whose box is not
// small.
template <typename Real, typename D>
__device__ __forceinline__ void find_representatives(const Cloud& cloud,
                                                     const Elevation<Real>& elevation, D dims,
                                                     bool tags_suffice,
                                                     const Simplices<Real, D>& simplices,
                                                     const Sentinels<D>& sentinels,
                                                     Shared<D>& shared, Entries<D>& own) {
  using Work = TileWork<D>;
  auto* const slots = shared.template memory<typename Tags<D>::Slot>();
  for (int i = threadIdx.x; i < kTileTableBytes / sizeof(uint4); i += kTileThreads)
    shared.template memory<uint4>()[i] = {~0u, ~0u, ~0u, ~0u};
  __syncthreads();
  if (D::kIsKnown && tags_suffice) {
#pragma unroll
    for (int iter = 0; iter < Work::kPointsPerThread; ++iter) {
      const auto found = find_slots(slots, Work::place(iter), !sentinels[iter], simplices[iter],
                                    dims, [](int, unsigned) { return true; });
#pragma unroll
      for (int k = 0; k < dims.corners(); ++k) own[iter][k] = found.at[k];
    }
  } else {
    unsigned present = 0;
#pragma unroll
    for (int iter = 0; iter < Work::kPointsPerThread; ++iter) present |= !sentinels[iter] << iter;
    CornerSlots<D> found[Work::kPointsPerThread] = {};
    find_slots_by_key(slots, cloud, elevation, present, found);
    for_each_entry(dims, [&](int iter, int k) { own[iter][k] = found[iter].at[k]; });
  }
  __syncthreads();
  for_each_entry(dims, [&](int iter, int k) { own[iter][k] = uint16_t(slots[own[iter][k]]); });
  __syncthreads();
}

// A block takes a tile. It leaves each segment's word of `vertices` with its cell, or its sentinel.
// The launch bounds are the most blocks that leave a thread the registers for its entries.
template <typename Real, typename D>
__global__ void __launch_bounds__(kTileThreads, !D::kIsKnown   ? 1
                                                : D::kMax <= 4 ? 6
                                                               : 4)
    segments_kernel(const __grid_constant__ BuildParams p,
                    const __grid_constant__ Elevation<Real> elevation) {
  using Work = TileWork<D>;
  constexpr int kPointsPerThread = Work::kPointsPerThread;
  const int64_t item = grid_item();
  const Cloud& cloud = p.lattice.cloud;
  if (item >= cloud.items) return;
  const Features<Real, D> features(cloud, elevation, item);
  const D dims = features.dims;
  const Tile<D> tile(cloud, blockIdx.x);
  const unsigned entries = features.entries(), first = blockIdx.x * entries;
  Shared<D>& shared = *dynamic_shared<Shared<D>>();

  // Load the thread's points.
  const uint8_t* const mask = opaque(p.mask.item<const uint8_t>(item));
  typename Features<Real, D>::Values values[kPointsPerThread];
  Point points[kPointsPerThread];
  bool takes_part[kPointsPerThread];
#pragma unroll
  for (int iter = 0; iter < kPointsPerThread; ++iter) {
    const Point point = points[iter] = tile.point(Work::place(iter));
    values[iter] = features.unscaled(tile, point);
    takes_part[iter] = point.is_real & (!p.mask || read_only(mask + point.index));
  }
  if (threadIdx.x < D::kMax)
    shared.box.low[threadIdx.x] = INT32_MAX, shared.box.high[threadIdx.x] = INT32_MIN;

  // Embed them, count those that cannot join the lattice, and find the box of the tile's keys.
  bool* const not_finite = opaque(p.not_finite.contiguous_item<bool>(item));
  __builtin_assume(__isGlobal(not_finite));
  Simplex<Real, D> simplices[kPointsPerThread];
  int sentinels[kPointsPerThread], left_out = 0;
#pragma unroll
  for (int iter = 0; iter < kPointsPerThread; ++iter) {
    const int own = features.sentinel(values[iter]);
    const int sentinel = sentinels[iter] = takes_part[iter] ? own : kMasked;
    if (points[iter].is_real) not_finite[points[iter].index] = sentinel == kNotFinite;
    left_out += sentinel < kMasked;
    if (D::kIsKnown) simplices[iter] = features.ranked_simplex(values[iter]);
  }
  if (__syncthreads_or(left_out)) {
    left_out = lane_group_sum(left_out, kWarpSize);
    if (threadIdx.x % kWarpSize == 0) VertexTable(p, item).count_left_out(left_out);
  }
  if constexpr (D::kIsKnown) bound_keys<Real, D>(simplices, sentinels, shared.box);

  // Find each entry's cell.
  const KeyGrid<D> grid(shared.box);
  Entries<D> own;  // their cells, and then their segments
  if (D::kIsKnown && grid.is_small) {
    for_each_entry(dims, [&](int iter, int k) { own[iter][k] = grid.cell(simplices[iter], k); });
  } else {
    find_representatives<Real, D>(cloud, elevation, dims, grid.tags_suffice, simplices, sentinels,
                                  shared, own);
  }

  // Mark the cells, number those that are marked, and read the numbers back.
  uint16_t* const cells = shared.template memory<uint16_t>();
  const int vectors =
      ceil_div(kAbsentCells + (grid.is_small ? grid.size() : entries), kCellsPerVector);
  JAXOPS_NO_UNROLL
  for (int i = threadIdx.x; i < vectors; i += kTileThreads) shared.template memory<uint4>()[i] = {};
  __syncthreads();
  for_each_entry(dims, [&](int iter, int k) {
    own[iter][k] = sentinels[iter] ? ~sentinels[iter] : kAbsentCells + own[iter][k];
    cells[own[iter][k]] = 1;
  });
  __syncthreads();
  const unsigned segments =
      number_cells(shared, vectors, p.lattice.vertices.contiguous_item<int>(item) + first);
  __syncthreads();
  for_each_entry(dims, [&](int iter, int k) { own[iter][k] = cells[own[iter][k]]; });
  if (threadIdx.x == 0) {
    VertexTable(p, item).add_segments(segments);
    if (D::kIsKnown) *box_of<D>(p, item) = shared.box;
  }

  // Store the entries, in either form.
  if (p.lattice.is_sorted) {
    sort<D>(p.lattice, shared, segments, own);
  } else if constexpr (D::kIsKnown) {
    uint16_t* const order = p.lattice.order.contiguous_item<uint16_t>(item) + first +
                            unsorted_index(threadIdx.x % kTileThreads);
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k)
      *reinterpret_cast<uint2*>(order + k * Work::kPoints) = {own[0][k] | own[1][k] << 16,
                                                              own[2][k] | own[3][k] << 16};
    if (threadIdx.x == 0) p.lattice.starts.contiguous_item<uint16_t>(item)[blockIdx.x] = segments;
  }
}

}  // namespace

void build(const Device& device, const BuildParams& p) {
  const Cloud& cloud = p.lattice.cloud;
  dispatch_cloud(cloud, [&](auto real, auto dims) {
    using Real = decltype(real);
    using D = decltype(dims);
    const Elevation<Real> elevation;
    launch(device, segments_kernel<Real, D>, item_grid(cloud.tiling.tiles, cloud.items),
           kTileThreads, Shared<D>::bytes(p.lattice), p, elevation);
  });
  number_vertices(device, p);
}

}  // namespace jaxops::filtering

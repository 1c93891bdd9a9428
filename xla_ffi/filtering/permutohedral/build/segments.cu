// Builds a lattice on CUDA. A block finds a tile's segments in shared memory, so that only one key
// for each goes to the hash table in global memory.
//
// Each entry marks a *cell* that stands for its vertex, and the marked cells are then numbered. If
// the tile's keys lie in a small box, the cell is the key's place in it, and else its leader.
#include <cub/block/block_scan.cuh>

#include "core/cuda/warp.cuh"
#include "filtering/permutohedral/build/key_box.cuh"
#include "filtering/permutohedral/build/vertex_table.h"
#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {
namespace {

constexpr int kCellsPerVector = sizeof(uint4) / sizeof(uint16_t);
constexpr int kAbsentCells = kCellsPerVector;  // come first: cell ~absence
constexpr int kWarps = kTileThreads / kWarpSize;
static_assert(sizeof(uint16_t) * (kAbsentCells + (1 << kMaxBoxBits)) <= kTileTableBytes);

using TileScan = cub::BlockScan<unsigned, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// A segment's entries in each warp; then the last place in the order that those may take.
struct alignas(uint2) Tally {
  uint16_t of_warp[kWarps];
};

// The memory after this holds, one phase after another, the hash table of leaders, the cells, and
// for sorting the entries in order followed by the tallies.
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

// Turns each marked cell into the number of a segment, and writes the segments' cells or Absences
// to `vertices`. Returns how many there are.
template <typename D>
__device__ __forceinline__ unsigned number_cells(Shared<D>& shared, int vectors, int* vertices) {
  const auto marks_in = [&](int vector) {
    const uint4 marks = shared.template memory<uint4>()[vector];
    const unsigned pairs = marks.x | marks.y << 2 | marks.z << 4 | marks.w << 6;
    return (pairs | pairs >> 15) & 0xff;
  };
  unsigned own = 0, next, segments;
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < vectors; i += kTileThreads) own += __popc(marks_in(i));
  TileScan(shared.scan).ExclusiveSum(own, next, segments);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; own > 0; i += kTileThreads) {
    JAXOPS_ROLLED
    for (unsigned bits = marks_in(i); bits; ++next, --own) {
      const int bit = 31 - __clz(bits), cell = i * kCellsPerVector + bit;
      bits ^= 1 << bit;
      shared.template memory<uint16_t>()[cell] = next;
      vertices[next] = cell < kAbsentCells ? ~cell : cell - kAbsentCells;
    }
  }
  return segments;
}

template <typename D>
using Entries = unsigned[TileWork<D>::kPointsPerThread][D::kMost + 1];

// Turns each entry's segment into (segment << 16 | how many of its entries come before it in this
// warp), and tallies them. Lanes with equal segments find each other by a ballot on each bit, since
// atomics would rank them in any order.
template <typename D>
__device__ __forceinline__ void rank_in_warp(D dims, unsigned segments, Tally* tallies,
                                             Entries<D>& own) {
  const unsigned warp = warp_index();
#pragma unroll
  for (int turn = 0; turn < TileWork<D>::kPointsPerThread; ++turn) {
    unsigned others[D::kMost + 1] = {};  // the lanes with another segment
    JAXOPS_ROLLED
    for (unsigned bit = 1; bit < segments; bit *= 2) {
#pragma unroll
      for (int k = 0; k < dims.corners(); ++k) {
        const bool is_set = own[turn][k] & bit;
        others[k] |= __ballot_sync(kWholeWarp, is_set) ^ (is_set ? kWholeWarp : 0);
      }
    }
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) {
      uint16_t& tally = tallies[own[turn][k]].of_warp[warp];
      const unsigned earlier = tally, lower_peers = ~others[k] & lanes_below();
      __syncwarp();
      if (lower_peers == 0) tally = earlier + __popc(~others[k]);
      __syncwarp();
      own[turn][k] = own[turn][k] << 16 | (earlier + __popc(lower_peers));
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
  JAXOPS_ROLLED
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
  JAXOPS_ROLLED
  for (unsigned i = begin; i < end; ++i) taken += size_of(tallies[i]);
  TileScan(shared.scan).ExclusiveSum(taken, taken);
  JAXOPS_ROLLED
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
  uint16_t* const starts = opaque(lattice.starts.own_item<uint16_t>(grid_item()) + first / kChunk);
  const unsigned warp = warp_index();
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn) {
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) {
      const unsigned segment = own[turn][k] >> 16, before = own[turn][k] & 0xffff;
      const unsigned last = tallies[segment].of_warp[warp], place = last % kEndsSegment - before;
      sorted[place] =
          (k * Work::kPoints + Work::place(turn)) | (before == 0 ? last & kEndsSegment : 0);
      if (place % kChunk == 0) starts[place / kChunk] = segment;
    }
  }
  __syncthreads();
  uint4* const order =
      reinterpret_cast<uint4*>(lattice.order.own_item<uint16_t>(grid_item()) + first);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < entries / kChunk; i += kTileThreads)
    order[i] = reinterpret_cast<const uint4*>(sorted)[i];
}

// A block takes a tile. It leaves each segment with its cell, or its Absence.
template <typename Real, typename D>
__global__ void __launch_bounds__(kTileThreads, !D::kIsKnown    ? 1
                                                : D::kMost <= 4 ? 6
                                                                : 4)
    segments_kernel(const __grid_constant__ Building p,
                    const __grid_constant__ Stretches<Real> stretches) {
  using Work = TileWork<D>;
  constexpr int kTurns = Work::kPointsPerThread;
  const int64_t item = grid_item();
  const Cloud& cloud = p.lattice.cloud;
  if (item >= cloud.items) return;
  const Features<Real, D> features(cloud, stretches, item);
  const D dims = features.dims;
  const Tile<D> tile(cloud, blockIdx.x);
  const unsigned entries = features.entries(), first = blockIdx.x * entries;
  Shared<D>& shared = *dynamic_shared<Shared<D>>();

  const uint8_t* const mask = opaque(p.mask.item<const uint8_t>(item));
  typename Features<Real, D>::Values values[kTurns];
  Point points[kTurns];
  bool takes_part[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const Point point = points[turn] = tile.point(Work::place(turn));
    values[turn] = features.unscaled(tile, point);
    takes_part[turn] = point.is_real & (!p.mask || read_only(mask + point.index));
  }
  if (threadIdx.x < D::kMost)
    shared.box.low[threadIdx.x] = INT32_MAX, shared.box.high[threadIdx.x] = INT32_MIN;

  bool* const not_finite = opaque(p.not_finite.own_item<bool>(item));
  __builtin_assume(__isGlobal(not_finite));
  Simplex<Real, D> simplices[kTurns];
  int absences[kTurns], left_out = 0;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int own = features.absence(values[turn]);
    const int absence = absences[turn] = takes_part[turn] ? own : kMasked;
    if (points[turn].is_real) not_finite[points[turn].index] = absence == kNotFinite;
    left_out += absence < kMasked;
    if (D::kIsKnown) simplices[turn] = features.ranked_simplex(values[turn]);
  }
  if (__syncthreads_or(left_out)) {
    left_out = team_sum(left_out, kWarpSize);
    if (threadIdx.x % kWarpSize == 0) VertexTable(p, item).count_left_out(left_out);
  }
  if constexpr (D::kIsKnown) {
#pragma unroll
    for (int j = 0; j < D::kMost; ++j) {
      float low = INFINITY, high = -INFINITY;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const float least = simplices[turn].least(j) + (absences[turn] ? kNaN<float> : 0);
        low = fminf(low, least), high = fmaxf(high, least);
      }
      atomicMin(shared.box.low + j, __float2int_rz(low));  // nvcc makes one atomic of a warp's
      atomicMax(shared.box.high + j, __float2int_rz(high + 1));
    }
    __syncthreads();
  }

  // Find each entry's cell.
  const Grid<D> grid(shared.box);
  Entries<D> own;  // their cells, and then their segments
  const auto each_entry = [&](const auto& body) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int k = 0; k < dims.corners(); ++k) body(turn, k);
    }
  };
  if (D::kIsKnown && grid.is_small) {
    each_entry([&](int turn, int k) { own[turn][k] = grid.cell(simplices[turn], k); });
  } else {
    auto* const slots = shared.template memory<typename Tags<D>::Slot>();
    for (int i = threadIdx.x; i < kTileTableBytes / sizeof(uint4); i += kTileThreads)
      shared.template memory<uint4>()[i] = {~0u, ~0u, ~0u, ~0u};
    __syncthreads();
    if (D::kIsKnown && grid.tags_suffice) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const auto found = find_slots(slots, Work::place(turn), !absences[turn], simplices[turn],
                                      dims, [](int, unsigned) { return true; });
#pragma unroll
        for (int k = 0; k < dims.corners(); ++k) own[turn][k] = found.at[k];
      }
    } else {
      unsigned wanted = 0;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) wanted |= !absences[turn] << turn;
      CornerSlots<D> found[kTurns] = {};
      find_slots_by_key(slots, cloud, stretches, wanted, found);
      each_entry([&](int turn, int k) { own[turn][k] = found[turn].at[k]; });
    }
    __syncthreads();
    each_entry([&](int turn, int k) { own[turn][k] = uint16_t(slots[own[turn][k]]); });
    __syncthreads();
  }

  // Mark the cells, number those that are marked, and read the numbers back.
  uint16_t* const cells = shared.template memory<uint16_t>();
  const int vectors =
      ceil_div(kAbsentCells + (grid.is_small ? grid.size() : entries), kCellsPerVector);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < vectors; i += kTileThreads) shared.template memory<uint4>()[i] = {};
  __syncthreads();
  each_entry([&](int turn, int k) {
    own[turn][k] = absences[turn] ? ~absences[turn] : kAbsentCells + own[turn][k];
    cells[own[turn][k]] = 1;
  });
  __syncthreads();
  const unsigned segments =
      number_cells(shared, vectors, p.lattice.vertices.own_item<int>(item) + first);
  __syncthreads();
  each_entry([&](int turn, int k) { own[turn][k] = cells[own[turn][k]]; });
  if (threadIdx.x == 0) {
    VertexTable(p, item).add_segments(segments);
    if (D::kIsKnown) *box_of<D>(p, item) = shared.box;
  }

  if (p.lattice.is_sorted) {
    sort<D>(p.lattice, shared, segments, own);
  } else if constexpr (D::kIsKnown) {
    uint16_t* const order = p.lattice.order.own_item<uint16_t>(item) + first +
                            unsorted_index(threadIdx.x % kTileThreads);
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k)
      *reinterpret_cast<uint2*>(order + k * Work::kPoints) = {own[0][k] | own[1][k] << 16,
                                                              own[2][k] | own[3][k] << 16};
    if (threadIdx.x == 0) p.lattice.starts.own_item<uint16_t>(item)[blockIdx.x] = segments;
  }
}

}  // namespace

void build(const Device& device, const Building& p) {
  const Cloud& cloud = p.lattice.cloud;
  dispatch_cloud(cloud, [&](auto real, auto dims) {
    using Real = decltype(real);
    using D = decltype(dims);
    const Stretches<Real> stretches;
    launch(device, segments_kernel<Real, D>, item_grid(cloud.tiling.tiles, cloud.items),
           kTileThreads, Shared<D>::bytes(p.lattice), p, stretches);
  });
  number_vertices(device, p);
}

}  // namespace jaxops::filtering

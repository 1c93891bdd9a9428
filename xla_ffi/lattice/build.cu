// Builds a lattice on CUDA. A block finds a tile's segments in shared memory, so that only one key
// for each goes to the hash table in global memory.
//
// Each entry marks a *cell* that stands for its vertex, and the marked cells are then numbered. If
// the tile's keys lie in a small box, the cell is the key's place in it, and else its leader.
#include "common/warp.cuh"
#include "lattice/key_box.cuh"
#include "lattice/numbering.h"
#include "lattice/tile.cuh"

namespace jaxops::lattice {
namespace {

constexpr int kCellsPerVector = sizeof(uint4) / sizeof(uint16_t);
constexpr int kAbsentCells = kCellsPerVector;  // come first: cell ~absence
constexpr int kMaxLeaderCells = kAbsentCells + (kMaxDims + 1) * kTilePoints<Dims<0>>;

template <typename D>
struct Shared {
  union {
    alignas(uint4) uint16_t cells[kAbsentCells + (1 << kMaxBoxBits)];
    struct {
      uint16_t leader_cells[kMaxLeaderCells];
      uint64_t slots[kTileSlots<D>];
    } hashed;
  };
  Box<D> box;
  unsigned segments, cursor;
  // There follow the cell of each segment and, for sorting, its tally.

  __device__ uint16_t* listed() { return reinterpret_cast<uint16_t*>(this + 1); }
  __device__ unsigned* tallies(int entries) {
    return reinterpret_cast<unsigned*>(listed() + entries);
  }

  static size_t bytes(const Lattice& lattice) {
    return sizeof(Shared) +
           lattice.entries * (sizeof(uint16_t) + lattice.is_sorted * sizeof(unsigned));
  }

  // Turns each mark into the number of a segment.
  __device__ void number_cells(int vectors) {
    JAXOPS_ROLLED
    for (int i = threadIdx.x; i < vectors; i += kTileThreads) {
      const uint4 marks = reinterpret_cast<const uint4*>(cells)[i];
      const unsigned pairs = marks.x | marks.y << 2 | marks.z << 4 | marks.w << 6;
      unsigned bits = (pairs | pairs >> 15) & 0xff;
      JAXOPS_ROLLED
      for (unsigned next = bits ? atomicAdd(&segments, __popc(bits)) : 0; bits; ++next) {
        const int bit = 31 - __clz(bits), cell = i * kCellsPerVector + bit;
        bits ^= 1 << bit;
        cells[cell] = next, listed()[next] = cell;
      }
    }
  }
};

template <typename D>
using Entries = unsigned[TileWork<D>::kPointsPerThread][D::kMost + 1];

// Writes the tile's entries in the order of their segments, which get new numbers: a segment's
// tally ends with that in its upper half.
template <typename D>
__device__ __forceinline__ void sort(const Lattice& lattice, Shared<D>& shared, Entries<D>& own) {
  using Work = TileWork<D>;
  const D dims{lattice.cloud.dims};
  const unsigned entries = dims.corners() * Work::kPoints, first = blockIdx.x * entries;
  unsigned* const tallies = shared.tallies(entries);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < shared.segments; i += kTileThreads) tallies[i] = 0;
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn) {
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k)
      own[turn][k] = own[turn][k] << 16 | atomicAdd(tallies + own[turn][k], 1);
  }
  __syncthreads();
  // One addition gives a segment both its number and its place.
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < shared.segments; i += kTileThreads)
    tallies[i] += atomicAdd(&shared.cursor, 1 << 16 | tallies[i]) - 1;
  __syncthreads();

  uint16_t* const sorted = shared.cells;
  uint16_t* const starts = opaque(lattice.starts.own_item<uint16_t>(grid_item()) + first / kChunk);
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn) {
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) {
      const unsigned segment = tallies[own[turn][k] >> 16], before = own[turn][k] & 0xffff;
      const unsigned place = (segment & 0xffff) - before;
      sorted[place] = (k * Work::kPoints + Work::place(turn)) | (before == 0 ? kEndsSegment : 0);
      if (place % kChunk == 0) starts[place / kChunk] = segment >> 16;
    }
  }
  __syncthreads();
  uint4* const order =
      reinterpret_cast<uint4*>(lattice.order.own_item<uint16_t>(grid_item()) + first);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < entries / kChunk; i += kTileThreads)
    order[i] = reinterpret_cast<const uint4*>(sorted)[i];
}

// Leaves each segment with its cell, or its Absence.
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
  const Numbering<Real, D> numbering(p, features, item);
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
  if (threadIdx.x == 0) shared.segments = shared.cursor = 0;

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
    if (threadIdx.x % kWarpSize == 0) numbering.count_left_out(left_out);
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

  const Grid<D> grid(shared.box);
  const int vectors =
      ceil_div(kAbsentCells + (grid.is_small ? grid.size() : entries), kCellsPerVector);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < vectors; i += kTileThreads)
    reinterpret_cast<uint4*>(shared.cells)[i] = {};
  uint64_t* const slots = shared.hashed.slots;
  for (int i = 0; !grid.is_small && i < kTileSlots<D>; i += kTileThreads)
    slots[i + threadIdx.x] = kEmpty;
  __syncthreads();

  Entries<D> own;  // their cells, and then their segments
  const auto mark = [&](const auto& find) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto cell = find(turn);
#pragma unroll
      for (int k = 0; k < dims.corners(); ++k) {
        unsigned present = kAbsentCells + cell(k);
        asm volatile("" : "+r"(present));  // or nvcc would work each out under a branch of its own
        own[turn][k] = absences[turn] ? ~absences[turn] : present;
        shared.cells[own[turn][k]] = 1;
      }
    }
  };
  if (D::kIsKnown && grid.is_small) {
    mark([&](int turn) { return [&, turn](int k) { return grid.cell(simplices[turn], k); }; });
  } else if (D::kIsKnown && grid.tags_suffice) {
    mark([&](int turn) {
      const auto leaders = find_leaders(slots, Work::place(turn), !absences[turn], simplices[turn],
                                        dims, [](int, unsigned) { return true; });
      return [leaders](int k) { return leaders.at[k]; };
    });
  } else {
    unsigned wanted = 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) wanted |= !absences[turn] << turn;
    Leaders<D> leaders[kTurns] = {};
    find_leaders_by_key(slots, cloud, stretches, wanted, leaders);
    mark([&](int turn) { return [&, turn](int k) { return leaders[turn].at[k]; }; });
  }
  __syncthreads();
  shared.number_cells(vectors);
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) own[turn][k] = shared.cells[own[turn][k]];
  }

  if (p.lattice.is_sorted) {
    sort<D>(p.lattice, shared, own);
  } else if constexpr (D::kIsKnown) {
    uint16_t* const order = p.lattice.order.own_item<uint16_t>(item) + first +
                            unsorted_index(threadIdx.x % kTileThreads);
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k)
      *reinterpret_cast<uint2*>(order + k * Work::kPoints) = {own[0][k] | own[1][k] << 16,
                                                              own[2][k] | own[3][k] << 16};
    if (threadIdx.x == 0) p.lattice.starts.own_item<uint16_t>(item)[blockIdx.x] = shared.segments;
  }

  if (D::kIsKnown && threadIdx.x == 0) *box_of<D>(p, item) = shared.box;
  int* const vertices = p.lattice.vertices.own_item<int>(item) + first;
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < shared.segments; i += kTileThreads) {
    const int cell = shared.listed()[i];
    vertices[p.lattice.is_sorted ? shared.tallies(entries)[i] >> 16 : i] =
        cell < kAbsentCells ? ~cell : cell - kAbsentCells;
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

}  // namespace jaxops::lattice

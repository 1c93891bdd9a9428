// Builds a lattice on CUDA. A block finds a tile's segments in shared memory, so that only one key
// for each goes to the hash table in global memory.
//
// Each entry marks a *cell* that stands for its vertex, and the marked cells are then numbered. If
// the tile's keys lie in a small box, the cell is the key's place in it, and else its leader.
#include "common/warp.cuh"
#include "lattice/leaders.cuh"
#include "lattice/numbering.h"
#include "lattice/tile.cuh"

namespace jaxops::lattice {
namespace {

constexpr int kMaxBoxBits = 13;
constexpr int kCellsPerVector = sizeof(uint4) / sizeof(uint16_t);
constexpr int kAbsentCells = kCellsPerVector;  // come first: cell ~absence
constexpr int kMaxLeaderCells = kAbsentCells + (kMaxDims + 1) * kTilePoints<Dims<0>>;

// The bounds of a tile's keys.
template <typename D>
struct Box {
  int low[D::kMost], high[D::kMost];
};

template <typename D>
__device__ Box<D>* box_of(const Building& p, int64_t item) {
  return reinterpret_cast<Box<D>*>(p.boxes + (item * p.lattice.cloud.tiling.tiles + blockIdx.x) *
                                                 kBoxNumbers);
}

// A box whose sides are powers of two, with its cells in row-major order.
template <typename D>
struct Grid {
  int low[D::kMost], shift[D::kMost + 1];
  bool is_small = D::kIsKnown, tags_suffice = D::kIsKnown;

  __device__ explicit Grid(const Box<D>& box) {
    shift[0] = 0;
#pragma unroll
    for (int j = 0; D::kIsKnown && j < D::kMost; ++j) {
      const int span = box.high[j] - unsigned(low[j] = box.low[j]);  // 1 if there is no point
      shift[j + 1] = shift[j] + 32 - __clz(span);
      is_small &= Key<D>::packs(low[j]) && Key<D>::packs(box.high[j]);
      tags_suffice &= span < Tags<D>::kReach;
    }
    is_small = is_small && shift[D::kMost] <= kMaxBoxBits;
  }

  __device__ unsigned size() const { return 1 << shift[D::kMost]; }

  // In floats, which hold these small whole numbers exactly.
  template <typename Real>
  __device__ unsigned cell(const Simplex<Real, D>& simplex, int corner) const {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves a whole number in the lowest bits
    float sum = kRounder, all = 0;
#pragma unroll
    for (int j = 0; j < D::kMost; ++j) {
      const float unit = 1 << shift[j];
      sum += unit * (simplex.last(j) - low[j]), all += unit;
    }
#pragma unroll
    for (int j = 0; j <= D::kMost && corner < D::kMost; ++j)
      sum += simplex.raised(j, corner) * (j < D::kMost ? float(1 << shift[j]) : -all);
    return __float_as_uint(sum) - __float_as_uint(kRounder);
  }

  __device__ Key<D> key(unsigned cell) const {
    Key<D> key;
#pragma unroll
    for (int j = 0; j < D::kMost; ++j)
      key.at[j] = low[j] + ((cell & ((1 << shift[j + 1]) - 1)) >> shift[j]);
    return key;
  }
};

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

constexpr int kLeastInsertThreads = 64, kMostInsertThreads = 256;

// Turns the segments' cells into slots of the global table.
template <typename Real, typename D>
__global__ void __launch_bounds__(kMostInsertThreads)
    insert_kernel(const __grid_constant__ Building p,
                  const __grid_constant__ Stretches<Real> stretches) {
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Features<Real, D> features(p.lattice.cloud, stretches, item);
  const Numbering<Real, D> numbering(p, features, item);
  const Grid<D> grid(*box_of<D>(p, item));
  const unsigned first = blockIdx.x * features.entries();
  int* const vertices = p.lattice.vertices.own_item<int>(item) + first;
  const int segments = count_segments(p.lattice, item, blockIdx.x);
  JAXOPS_ROLLED
  for (int base = 0; base < segments; base += blockDim.x) {
    const int i = base + threadIdx.x, cell = i < segments ? vertices[i] : kMasked;
    if (cell >= 0) {
      vertices[i] = numbering.insert(
          D::kIsKnown && grid.is_small ? grid.key(cell) : features.key(first + cell), first + cell);
    }
    __syncwarp();
  }
}

// Turns the segments' slots into vertices, and finds the vertices' neighbours.
template <typename Real, typename D>
__global__ void __launch_bounds__(kTileThreads)
    link_kernel(const __grid_constant__ Building p,
                const __grid_constant__ Stretches<Real> stretches) {
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const int size = p.lattice.size(item);
  if (size < 0) return;
  const Features<Real, D> features(p.lattice.cloud, stretches, item);
  const Numbering<Real, D> numbering(p, features, item);
  const int64_t thread = blockIdx.x * kTileThreads + threadIdx.x,
                threads = gridDim.x * kTileThreads;
  if (const int64_t tile = thread / kWarpSize; tile < p.lattice.cloud.tiling.tiles) {
    constexpr int kAtOnce = 4;
    int* const vertices = p.lattice.vertices.own_item<int>(item) + tile * features.entries();
    const int segments = count_segments(p.lattice, item, tile);
    JAXOPS_ROLLED
    for (int i = threadIdx.x % kWarpSize; i < segments; i += kAtOnce * kWarpSize) {
      int codes[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j)
        codes[j] = i + j * kWarpSize < segments ? vertices[i + j * kWarpSize] : kMasked;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j)
        codes[j] = codes[j] < 0 ? codes[j] : numbering.vertex_in(codes[j]);
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (codes[j] >= 0) vertices[i + j * kWarpSize] = codes[j];
      }
    }
  }
  const int axes = features.dims.corners();
  JAXOPS_ROLLED
  for (int64_t task = thread; task < int64_t{size} * axes; task += threads)
    numbering.link(task / axes, task % axes);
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
    // Inserts wait for memory, so few tiles get more threads each.
    const bool are_few =
        cloud.items * cloud.tiling.tiles < 16 * device_attribute(cudaDevAttrMultiProcessorCount);
    launch(device, insert_kernel<Real, D>, item_grid(cloud.tiling.tiles, cloud.items),
           are_few ? kMostInsertThreads : kLeastInsertThreads, 0, p, stretches);
    const int64_t links = ceil_div(int64_t{p.lattice.capacity} * dims.corners(), kTileThreads);
    const int64_t blocks = std::max<int64_t>(ceil_div(cloud.tiling.tiles, kTileThreads / kWarpSize),
                                             2 * striding_grid(links, cloud.items).x);
    launch(device, link_kernel<Real, D>, item_grid(blocks, cloud.items), kTileThreads, 0, p,
           stretches);
  });
}

}  // namespace jaxops::lattice

// Builds a lattice on CUDA. A block sorts a tile's entries by vertex in shared memory, so that only
// one entry of each segment goes to the hash table in global memory.
#include "common/warp.cuh"
#include "lattice/numbering.h"

namespace jaxops::lattice {
namespace {

constexpr int kTileSlotsLog2 = 10, kTileSlots = 1 << kTileSlotsLog2;
constexpr int kTileProbes = 12;  // after which an entry makes a segment of its own
constexpr int kEntryBits = 16, kTagBits = 64 - kEntryBits;
constexpr uint64_t kEmpty = ~uint64_t{0};

// The tile's slots hold a tag and an entry. Tags of keys that lie close together are all different.
template <typename D>
struct Tags {
  static constexpr int kBitsPerDim = D::kIsKnown ? std::min(kTagBits / D::kMost, 24) : 0;

  template <typename Real>
  static __device__ uint64_t of(const Simplex<Real, D>& simplex, int corner, D dims) {
    if constexpr (!D::kIsKnown) return simplex.key(corner).hash(dims) >> kEntryBits << kEntryBits;
    // The packed key is linear, so it is that of the last corner plus the steps to this one.
    const Key<D> last = simplex.key(D::kMost);
    uint64_t tag = 0, all = 0;
#pragma unroll
    for (int j = 0; j < D::kMost; ++j) {
      const uint64_t unit = uint64_t{1} << (kEntryBits + j * kBitsPerDim);
      tag += last.at[j] * unit;
      all += unit;
    }
#pragma unroll
    for (int j = 0; j <= D::kMost && corner < D::kMost; ++j) {
      if (simplex.is_raised(j, corner))
        tag += j < D::kMost ? uint64_t{1} << (kEntryBits + j * kBitsPerDim) : -all;
    }
    return tag;
  }

  // Whether all corners of a simplex with this key are close to the centre.
  static __device__ bool are_close(const Key<D>& key, const Key<D>& centre) {
    bool close = D::kIsKnown;
#pragma unroll
    for (int j = 0; D::kIsKnown && j < D::kMost; ++j)
      close &= abs(key.at[j] - centre.at[j]) < (1 << kBitsPerDim) / 2 - 2;
    return close;
  }
};

// A segment's *leader* is the entry that came first. These are those of a point's corners.
template <typename D>
struct Leaders {
  uint16_t at[D::kMost + 1];
};

template <typename Real, typename D, typename Confirm>
__device__ __forceinline__ Leaders<D> find_leaders(const Simplex<Real, D>& simplex, D dims,
                                                   const Confirm& confirm) {
  uint64_t* const slots = dynamic_shared<uint64_t>();
  Leaders<D> leaders;
#pragma unroll
  for (int k = 0; k < dims.corners(); ++k) {
    const unsigned entry = leaders.at[k] = k * kTilePoints<D> + threadIdx.x;
    const uint64_t tag = Tags<D>::of(simplex, k, dims);
    unsigned slot = (uint32_t(tag >> 32) * 0x9e3779b1u + uint32_t(tag >> 16) * 0x85ebca6bu) >>
                    (32 - kTileSlotsLog2);
    JAXOPS_ROLLED
    for (int probes = 0; probes < kTileProbes; ++probes, slot = (slot + probes) % kTileSlots) {
      // Most entries find their vertex there already, and a load is much cheaper than a swap.
      uint64_t found = static_cast<volatile uint64_t*>(slots)[slot];
      if (found == kEmpty)
        found = atomicCAS(reinterpret_cast<unsigned long long*>(slots + slot), kEmpty, tag | entry);
      if (found == kEmpty) break;
      if ((found ^ tag) >> kEntryBits != 0 || !confirm(k, uint16_t(found))) continue;
      leaders.at[k] = uint16_t(found);
      break;
    }
  }
  return leaders;
}

// For a tile whose tags may clash. Out of line, so that it costs the usual path no registers.
template <typename Real, typename D>
__device__ __noinline__ Leaders<D> find_leaders_by_key(const Cloud& cloud,
                                                       const Stretches<Real>& stretches) {
  const Features<Real, D> features(cloud, stretches, grid_item());
  const Tile<D> tile(cloud, blockIdx.x);
  const auto simplex = features.ranked_simplex(features.unscaled(tile, tile.point(threadIdx.x)));
  return find_leaders(simplex, features.dims, [&](int corner, unsigned other) {
    return simplex.key(corner).equals(features.key(tile, other), features.dims);
  });
}

constexpr size_t sort_shared_bytes(int entries) {
  return kTileSlots * sizeof(uint64_t) + entries * (sizeof(unsigned) + 2 * sizeof(uint16_t));
}

template <typename Real, typename D>
__global__ void __launch_bounds__(kTilePoints<D>, 3)
    sort_kernel(const __grid_constant__ Building p,
                const __grid_constant__ Stretches<Real> stretches) {
  constexpr int kPoints = kTilePoints<D>;
  const int64_t item = grid_item();
  const Cloud& cloud = p.lattice.cloud;
  if (item >= cloud.items) return;
  const Features<Real, D> features(cloud, stretches, item);
  const D dims = features.dims;
  const Tile<D> tile(cloud, blockIdx.x);
  const unsigned entries = features.entries(), first = blockIdx.x * entries;

  uint64_t* const slots = dynamic_shared<uint64_t>();
  unsigned* const tallies = reinterpret_cast<unsigned*>(slots + kTileSlots);  // by leader
  uint16_t* const sorted = reinterpret_cast<uint16_t*>(tallies + entries);
  uint16_t* const leaders = sorted + entries;
  __shared__ Key<D> centre;
  __shared__ int absent_leader[3];
  __shared__ unsigned leader_count, cursor;

  const Point point = tile.point(threadIdx.x);
  const auto values = features.unscaled(tile, point);
  const bool masked = !point.is_real || (p.mask && !p.mask.item<const bool>(item)[point.index]);
  for (int i = 0; i < kTileSlots; i += kPoints) slots[i + threadIdx.x] = kEmpty;
  for (int k = 0; k < dims.corners(); ++k) tallies[k * kPoints + threadIdx.x] = 0;
  if (threadIdx.x < 3) absent_leader[threadIdx.x] = -1;
  if (threadIdx.x == 0) leader_count = cursor = 0;

  const int absence = masked ? kMasked : features.absence(values);
  if (point.is_real) p.not_finite.own_item<bool>(item)[point.index] = absence == kNotFinite;
  const auto simplex = features.ranked_simplex(values);
  const Key<D> first_key = simplex.key(dims.count());  // unused if absent; conversions saturate
  if (D::kIsKnown && threadIdx.x % kWarpSize + 1 == __ffs(__ballot_sync(kWholeWarp, !absence))) {
#pragma unroll
    for (int j = 0; j < D::kMost; ++j)
      atomicExch(centre.at + j, first_key.at[j]);  // any mixture will do
  }
  const int left_out = __syncthreads_count(absence < kMasked);
  const bool tags_suffice = __syncthreads_and(absence || Tags<D>::are_close(first_key, centre));

  Leaders<D> own;
  if (absence) {
    const int found = atomicCAS(absent_leader + ~absence, -1, threadIdx.x);
#pragma unroll
    for (int k = 0; k < dims.corners(); ++k) own.at[k] = found < 0 ? threadIdx.x : found;
  } else if (D::kIsKnown && tags_suffice) {
    own = find_leaders(simplex, dims, [](int, unsigned) { return true; });
  } else {
    own = find_leaders_by_key<Real, D>(cloud, stretches);
  }
  using Bits = std::conditional_t<D::kIsKnown, uint32_t, uint64_t>;
  Bits led = 0;                        // the corners that are leaders
  unsigned memberships[D::kMost + 1];  // the leader, and how many came before
#pragma unroll
  for (int k = 0; k < dims.corners(); ++k) {
    led |= Bits{own.at[k] == k * kPoints + threadIdx.x} << k;
    memberships[k] = own.at[k] << 16 | atomicAdd(tallies + own.at[k], 1);
  }
  JAXOPS_ROLLED
  for (unsigned place = led ? atomicAdd(&leader_count, __popcll(led)) : 0; led; led &= led - 1) {
    leaders[place++] = (__ffsll(led) - 1) * kPoints + threadIdx.x;
  }
  __syncthreads();

  // One addition gives a segment both its number and its place. Its tally then holds those.
  const int segments = leader_count;
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < segments; i += kPoints) {
    const int leader = leaders[i];
    const unsigned size = tallies[leader];
    const unsigned segment = tallies[leader] = atomicAdd(&cursor, 1 << 16 | size) + size - 1;
    int code = leader;
    for (int kind = 0; kind < 3; ++kind) code = absent_leader[kind] == leader ? ~kind : code;
    p.lattice.vertices.own_item<int>(item)[first + (segment >> 16)] = code;
  }
  __syncthreads();

  uint16_t* const starts = opaque(p.lattice.starts.own_item<uint16_t>(item) + first / kChunk);
#pragma unroll
  for (int k = 0; k < dims.corners(); ++k) {
    const unsigned segment = tallies[memberships[k] >> 16], before = memberships[k] & 0xffff;
    const unsigned place = (segment & 0xffff) - before;
    sorted[place] = (k * kPoints + threadIdx.x) | (before == 0 ? kEndsSegment : 0);
    if (place % kChunk == 0) starts[place / kChunk] = segment >> 16;
  }
  __syncthreads();
  uint4* const order = reinterpret_cast<uint4*>(p.lattice.order.own_item<uint16_t>(item) + first);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < entries / kChunk; i += kPoints)
    order[i] = reinterpret_cast<const uint4*>(sorted)[i];

  if (threadIdx.x == 0 && left_out > 0)
    atomicAdd(p.lattice.counts.own_item<int>(item) + kLeftOut, left_out);
}

constexpr int kThreads = 128;

// Turns the segments' leaders into slots of the global table.
template <typename Real, typename D>
__global__ void __launch_bounds__(kThreads)
    insert_kernel(const __grid_constant__ Building p,
                  const __grid_constant__ Stretches<Real> stretches) {
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Features<Real, D> features(p.lattice.cloud, stretches, item);
  const Numbering<Real, D> numbering(p, features, item);
  const Tile<D> tile(p.lattice.cloud, blockIdx.x);
  const unsigned first = blockIdx.x * features.entries();
  int* const vertices = p.lattice.vertices.own_item<int>(item) + first;
  const int segments = count_segments(p.lattice, item, blockIdx.x);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < segments; i += kThreads) {
    const int leader = vertices[i];
    if (leader >= 0) vertices[i] = numbering.insert(features.key(tile, leader), first + leader);
  }
}

// Turns the segments' slots into vertices, and finds the vertices' neighbours.
template <typename Real, typename D>
__global__ void __launch_bounds__(kThreads)
    link_kernel(const __grid_constant__ Building p,
                const __grid_constant__ Stretches<Real> stretches) {
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const int size = p.lattice.size(item);
  if (size < 0) return;
  const Features<Real, D> features(p.lattice.cloud, stretches, item);
  const Numbering<Real, D> numbering(p, features, item);
  const int64_t thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  if (const int tile = blockIdx.x; tile < p.lattice.cloud.tiling.tiles) {
    int* const vertices = p.lattice.vertices.own_item<int>(item) + tile * features.entries();
    const int segments = count_segments(p.lattice, item, tile);
    JAXOPS_ROLLED
    for (int i = threadIdx.x; i < segments; i += kThreads) {
      if (vertices[i] >= 0) vertices[i] = numbering.vertex_in(vertices[i]);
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
    launch(device, sort_kernel<Real, D>, item_grid(cloud.tiling.tiles, cloud.items), kTilePoints<D>,
           sort_shared_bytes(p.lattice.entries), p, stretches);
    launch(device, insert_kernel<Real, D>, item_grid(cloud.tiling.tiles, cloud.items), kThreads, 0,
           p, stretches);
    const int64_t links = ceil_div(int64_t{p.lattice.capacity} * dims.corners(), kThreads);
    const int64_t blocks =
        std::max<int64_t>(cloud.tiling.tiles, striding_grid(links, cloud.items).x);
    launch(device, link_kernel<Real, D>, item_grid(blocks, cloud.items), kThreads, 0, p, stretches);
  });
}

}  // namespace jaxops::lattice

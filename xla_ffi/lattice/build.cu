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

  static __device__ uint64_t of(const Key<D>& key, D dims) {
    if constexpr (!D::kIsKnown) return key.hash(dims) >> kEntryBits << kEntryBits;
    uint64_t tag = 0;
#pragma unroll
    for (int j = 0; j < D::kMost; ++j)
      tag += uint64_t(int64_t{key.at[j]}) << (kEntryBits + j * kBitsPerDim);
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

template <typename Real, typename D>
__device__ __noinline__ bool same_vertex(const Cloud& cloud, const Stretches<Real>& stretches,
                                         unsigned entry, unsigned other) {
  const Features<Real, D> features(cloud, stretches, grid_item());
  return features.key(entry).equals(features.key(other), features.dims);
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

  // A segment's *leader* is the entry that came first.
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
  const auto simplex = features.ranked_simplex(absence ? decltype(values){} : values);
  const Key<D> first_key = simplex.key(dims.count());
  if (D::kIsKnown && threadIdx.x % kWarpSize + 1 == __ffs(__ballot_sync(kWholeWarp, !absence))) {
#pragma unroll
    for (int j = 0; j < D::kMost; ++j)
      atomicExch(centre.at + j, first_key.at[j]);  // any mixture will do
  }
  const int left_out = __syncthreads_count(absence < kMasked);
  const bool tags_suffice = __syncthreads_and(absence || Tags<D>::are_close(first_key, centre));

  using Bits = std::conditional_t<D::kIsKnown, uint32_t, uint64_t>;
  Bits led = 0;                        // the corners that are leaders
  unsigned memberships[D::kMost + 1];  // the leader, and how many came before
#pragma unroll
  for (int k = 0; k < dims.corners(); ++k) {
    const int entry = k * kPoints + threadIdx.x;
    int leader = entry;
    if (absence) {
      const int found =
          k > 0 ? memberships[0] >> 16 : atomicCAS(absent_leader + ~absence, -1, entry);
      if (found >= 0) leader = found;
    } else {
      const uint64_t tag = Tags<D>::of(simplex.key(k), dims);
      unsigned slot = (uint32_t(tag >> 32) * 0x9e3779b1u + uint32_t(tag >> 16) * 0x85ebca6bu) >>
                      (32 - kTileSlotsLog2);
      JAXOPS_ROLLED
      for (int probes = 0; probes < kTileProbes; ++probes, slot = (slot + 1) % kTileSlots) {
        const uint64_t found =
            atomicCAS(reinterpret_cast<unsigned long long*>(slots + slot), kEmpty, tag | entry);
        if (found == kEmpty) break;
        if ((found ^ tag) >> kEntryBits != 0) continue;
        if (!tags_suffice &&
            !same_vertex<Real, D>(cloud, stretches, first + entry, first + uint16_t(found)))
          continue;
        leader = uint16_t(found);
        break;
      }
    }
    led |= Bits{leader == entry} << k;
    memberships[k] = leader << 16 | atomicAdd(tallies + leader, 1);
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
    const unsigned size = tallies[leaders[i]];
    tallies[leaders[i]] = atomicAdd(&cursor, 1 << 16 | size) + size - 1;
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

  if (threadIdx.x >= segments) return;
  const Numbering<Real, D> numbering(p, features, item);
  if (threadIdx.x == 0 && left_out > 0) numbering.count_left_out(left_out);
  JAXOPS_ROLLED
  for (int i = threadIdx.x; i < segments; i += kPoints) {
    const int leader = leaders[i];
    int code = 0;
    for (int kind = 0; kind < 3; ++kind) code = absent_leader[kind] == leader ? ~kind : code;
    if (code == 0) code = numbering.insert(features.key(tile, leader), first + leader);
    p.lattice.vertices.own_item<int>(item)[first + (tallies[leader] >> 16)] = code;
  }
}

constexpr int kThreads = 256;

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
  for (int64_t tile = thread / kWarpSize; tile < p.lattice.cloud.tiling.tiles;
       tile += threads / kWarpSize) {
    int* const vertices = p.lattice.vertices.own_item<int>(item) + tile * features.entries();
    const int segments = count_segments(p.lattice, item, tile);
    for (int i = thread % kWarpSize; i < segments; i += kWarpSize) {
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
    const int64_t work = std::max<int64_t>(int64_t{p.lattice.capacity} * dims.corners(),
                                           int64_t{cloud.tiling.tiles} * kWarpSize);
    launch(device, link_kernel<Real, D>, striding_grid(ceil_div(work, kThreads), cloud.items),
           kThreads, 0, p, stretches);
  });
}

}  // namespace jaxops::lattice

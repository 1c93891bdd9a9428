// The second half of building a lattice on CUDA: each segment's key goes to the global hash table.
#include "lattice/key_box.cuh"
#include "lattice/numbering.h"

namespace jaxops::lattice {
namespace {

constexpr int kLeastInsertThreads = 32, kMostInsertThreads = 256;

// Drops the first, and appends `last`.
template <typename T, int N>
__device__ __forceinline__ void rotate(T (&ring)[N], T last) {
#pragma unroll
  for (int i = 0; i < N; ++i) ring[i] = i + 1 < N ? ring[(i + 1) % N] : last;
}

// Turns the segments' cells into slots of the global table.
template <typename Real, typename D>
__global__ void __launch_bounds__(kMostInsertThreads, D::kIsKnown ? 4 : 1)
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
  using Search = typename Numbering<Real, D>::Search;
  // All new numbers come from one counter, so a warp asks for those of several turns at once.
  constexpr int kTurns = 4;
  const int lane = threadIdx.x % kWarpSize;
  JAXOPS_ROLLED
  for (int base = threadIdx.x; base - lane < segments; base += kTurns * blockDim.x) {
    Search searches[kTurns] = {};
    unsigned present = 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = base + turn * blockDim.x;
      searches[turn].slot = i < segments ? vertices[i] : kMasked;
    }
    // Rolled, since working a key out takes much code. The searches move round instead.
    JAXOPS_ROLLED
    for (int turn = 0; turn < kTurns; ++turn) {
      Search search = searches[0];
      if (const int cell = search.slot; cell >= 0) {
        present |= 1 << turn;
        search = numbering.search(
            D::kIsKnown && grid.is_small ? grid.key(cell) : features.key(first + cell),
            first + cell);
      }
      rotate(searches, search);
    }
    unsigned unfinished = present;
    int rounds = 0;
    do {
      unsigned claimed = 0;
      JAXOPS_ROLLED
      for (int turn = 0; turn < kTurns; ++turn) {
        Search search = searches[0];
        if (unfinished >> turn & 1) {
          const auto outcome = numbering.probe(search);
          unfinished ^= (outcome != numbering.kUnfinished) << turn;
          claimed |= (outcome == numbering.kClaimed) << turn;
        }
        rotate(searches, search);
      }
      unsigned votes[kTurns];
      int count = 0;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        count += __popc(votes[turn] = __ballot_sync(kWholeWarp, claimed >> turn & 1));
      int next = __shfl_sync(kWholeWarp, lane == 0 && count ? numbering.take_numbers(count) : 0, 0);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (claimed >> turn & 1)
          numbering.add_vertex(searches[turn], next + __popc(votes[turn] & ((1u << lane) - 1)));
        next += __popc(votes[turn]);
      }
    } while (__any_sync(kWholeWarp, unfinished && numbering.goes_on(++rounds)));
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (present >> turn & 1) vertices[base + turn * blockDim.x] = searches[turn].slot;
    }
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

void number_vertices(const Device& device, const Building& p) {
  const Cloud& cloud = p.lattice.cloud;
  dispatch_cloud(cloud, [&](auto real, auto dims) {
    using Real = decltype(real);
    using D = decltype(dims);
    const Stretches<Real> stretches;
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

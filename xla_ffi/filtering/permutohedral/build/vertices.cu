// The second half of building a lattice on CUDA: phases 2 to 6 of vertex_table.h, with a kernel for
// each.
#include <cub/block/block_load.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>

#include "filtering/permutohedral/build/key_box.cuh"
#include "filtering/permutohedral/build/vertex_table.h"

namespace jaxops::filtering {
namespace {

constexpr int kLeastInsertThreads = 32, kMostInsertThreads = 256;

constexpr int kClearThreads = 256, kScanThreads = 512, kScanTilesPerThread = 16;
constexpr int kAtOnce = 8;  // segments whose loads a lane has in flight

// Phase 2. Parallel over the slots that the segments could need.
__global__ void __launch_bounds__(kClearThreads)
    clear_kernel(const __grid_constant__ BuildParams p) {
  if (grid_item() >= p.lattice.cloud.items) return;
  const VertexTable table(p, grid_item());
  const unsigned slots = table.slots_needed();
  for (unsigned slot = blockIdx.x * kClearThreads + threadIdx.x; slot < slots;
       slot += gridDim.x * kClearThreads) {
    table.clear(slot);
  }
}

// Drops the first element, and appends `last`. A loop that is not unrolled can so visit an array
// that stays in registers.
template <typename T, int N>
__device__ __forceinline__ void rotate(T (&ring)[N], T last) {
#pragma unroll
  for (int i = 0; i < N; ++i) ring[i] = i + 1 < N ? ring[(i + 1) % N] : last;
}

// Each lane of `insert_kernel` has this many searches under way. All places in the list of claimed
// slots come from one counter, so a warp reserves those of several searches with one atomic.
constexpr int kSearches = 4;

// A warp appends the slots that it has just claimed to the list. Bit i of `claimed` is for
// searches[i].
template <typename Numbering>
__device__ __forceinline__ void list_claimed_slots(
    const Numbering& numbering, const typename Numbering::Search (&searches)[kSearches],
    unsigned claimed, int lane) {
  unsigned votes[kSearches];
  int count = 0;
#pragma unroll
  for (int s = 0; s < kSearches; ++s)
    count += __popc(votes[s] = __ballot_sync(kFullWarpMask, claimed >> s & 1));
  int next = __shfl_sync(kFullWarpMask, lane == 0 && count ? numbering.take_places(count) : 0, 0);
#pragma unroll
  for (int s = 0; s < kSearches; ++s) {
    if (claimed >> s & 1) numbering.list(next + __popc(votes[s] & lanes_below()), searches[s].slot);
    next += __popc(votes[s]);
  }
}

// Phase 3. A block takes a tile, and turns its segments' cells into slots of the global table.
template <typename Real, typename D>
__global__ void __launch_bounds__(kMostInsertThreads, D::kIsKnown ? 4 : 1)
    insert_kernel(const __grid_constant__ BuildParams p,
                  const __grid_constant__ Elevation<Real> elevation) {
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Features<Real, D> features(p.lattice.cloud, elevation, item);
  const Numbering<Real, D> numbering(p, features, item);
  const KeyGrid<D> grid(*box_of<D>(p, item));
  const unsigned first = blockIdx.x * features.entries();
  int* const vertices = p.lattice.vertices.contiguous_item<int>(item) + first;
  const int segments = count_segments(p.lattice, item, blockIdx.x);
  using Search = typename Numbering<Real, D>::Search;

  const int lane = threadIdx.x % kWarpSize;
  JAXOPS_NO_UNROLL
  for (int base = threadIdx.x; base - lane < segments; base += kSearches * blockDim.x) {
    // Load the segments' cells, and turn each into its key and its first slot.
    Search searches[kSearches] = {};
    unsigned present = 0;
#pragma unroll
    for (int s = 0; s < kSearches; ++s) {
      const int i = base + s * blockDim.x;
      searches[s].slot = i < segments ? vertices[i] : kMasked;
    }
    // This is not unrolled, since computing a key takes much code. The searches rotate instead.
    JAXOPS_NO_UNROLL
    for (int s = 0; s < kSearches; ++s) {
      Search search = searches[0];
      if (const int cell = search.slot; cell >= 0) {
        present |= 1 << s;
        search = numbering.search(
            D::kIsKnown && grid.is_small ? grid.key(cell) : features.key(first + cell),
            first + cell);
      }
      rotate(searches, search);
    }
    // Probe in rounds, until every search has found or claimed its slot.
    unsigned unfinished = present;
    int rounds = 0;
    do {
      unsigned claimed = 0;
      JAXOPS_NO_UNROLL
      for (int s = 0; s < kSearches; ++s) {
        Search search = searches[0];
        if (unfinished >> s & 1) {
          const auto outcome = numbering.probe(search);
          unfinished ^= (outcome != numbering.kUnfinished) << s;
          claimed |= (outcome == numbering.kClaimed) << s;
        }
        rotate(searches, search);
      }
      list_claimed_slots(numbering, searches, claimed, lane);
    } while (__any_sync(kFullWarpMask, unfinished && numbering.keeps_probing(++rounds)));

    // Store the slots, and bid for them.
#pragma unroll
    for (int s = 0; s < kSearches; ++s) {
      if (!(present >> s & 1)) continue;
      vertices[base + s * blockDim.x] = searches[s].slot;
      numbering.bid(searches[s].slot, first + base + s * blockDim.x);
    }
  }
}

// Phase 4. A warp takes a tile, and ranks the segments that own their vertices. Then all threads
// reset the links.
__global__ void __launch_bounds__(kTileThreads) rank_kernel(const __grid_constant__ BuildParams p) {
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const VertexTable table(p, item);
  const int64_t thread = blockIdx.x * int64_t{kTileThreads} + threadIdx.x;
  if (const int tile = thread / kWarpSize; tile < p.lattice.cloud.tiling.tiles) {
    const int* const vertices = p.lattice.vertices.contiguous_item<int>(item);
    const unsigned first = tile * p.lattice.entries,
                   end = first + count_segments(p.lattice, item, tile);
    int owned = 0;
    JAXOPS_NO_UNROLL
    for (unsigned base = first; base < end; base += kAtOnce * kWarpSize) {
      const auto segment = [&](int j) { return base + j * kWarpSize + threadIdx.x % kWarpSize; };
      int slots[kAtOnce];
      unsigned owners[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j)
        slots[j] = segment(j) < end ? vertices[segment(j)] : kMasked;
      // These loads bypass L1. If lanes without a slot read slot 0, they would all queue for it.
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) owners[j] = slots[j] >= 0 ? table.owner(slots[j]) : 0;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const bool owns = slots[j] >= 0 && owners[j] == segment(j);
        const unsigned votes = __ballot_sync(kFullWarpMask, owns);
        if (owns) table.set_rank(slots[j], tile, owned + __popc(votes & lanes_below()));
        owned += __popc(votes);
      }
    }
    if (threadIdx.x % kWarpSize == 0) table.of_tile(tile) = owned;
  }
  const int64_t words = table.link_words();
  for (int64_t word = thread; word < words; word += gridDim.x * int64_t{kTileThreads})
    table.reset_links(word);
}

// Phase 5. One block takes an item, and turns the tiles' counts into their prefix sums.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ BuildParams p) {
  using Scan = cub::BlockScan<int, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Load =
      cub::BlockLoad<int, kScanThreads, kScanTilesPerThread, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Store =
      cub::BlockStore<int, kScanThreads, kScanTilesPerThread, cub::BLOCK_STORE_WARP_TRANSPOSE>;
  __shared__ union {
    Load::TempStorage load;
    Scan::TempStorage scan;
    Store::TempStorage store;
  } storage;
  if (grid_item() >= p.lattice.cloud.items) return;
  const VertexTable table(p, grid_item());
  const int tiles = p.lattice.cloud.tiling.tiles;
  for (int base = 0, before = 0; base < tiles; base += kScanThreads * kScanTilesPerThread) {
    int counts[kScanTilesPerThread], total;
    Load(storage.load).Load(&table.of_tile(base), counts, tiles - base, 0);
    __syncthreads();
    Scan(storage.scan).ExclusiveScan(counts, counts, before, cuda::std::plus<>{}, total);
    __syncthreads();
    Store(storage.store).Store(&table.of_tile(base), counts, tiles - base);
    before += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) table.publish_size();
}

// Phase 6. A warp takes a tile, and turns its segments' slots into vertices. Then all threads
// stride over the vertices and axes, and look up the neighbours.
template <typename Real, typename D>
__global__ void __launch_bounds__(kTileThreads)
    link_kernel(const __grid_constant__ BuildParams p,
                const __grid_constant__ Elevation<Real> elevation) {
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Features<Real, D> features(p.lattice.cloud, elevation, item);
  const Numbering<Real, D> numbering(p, features, item);
  const int size = numbering.size();
  const int64_t thread = blockIdx.x * kTileThreads + threadIdx.x,
                threads = gridDim.x * kTileThreads;
  if (const int64_t tile = thread / kWarpSize; tile < p.lattice.cloud.tiling.tiles) {
    int* const vertices = p.lattice.vertices.contiguous_item<int>(item) + tile * features.entries();
    const int segments = count_segments(p.lattice, item, tile);
    JAXOPS_NO_UNROLL
    for (int i = threadIdx.x % kWarpSize; i < segments; i += kAtOnce * kWarpSize) {
      int codes[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j)
        codes[j] = i + j * kWarpSize < segments ? vertices[i + j * kWarpSize] : kMasked;
      unsigned found[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j)
        found[j] = codes[j] >= 0 && size > 0 ? numbering.ranked_owner(codes[j]) : 0;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) found[j] = numbering.vertex_of(found[j]);
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (codes[j] >= 0) vertices[i + j * kWarpSize] = found[j];
      }
    }
  }
  const int axes = features.dims.corners();
  JAXOPS_NO_UNROLL
  for (int64_t task = thread; task < int64_t{size} * axes; task += threads)
    numbering.link(task / axes, task % axes, p.lattice.is_one_way(size));
}

}  // namespace

void number_vertices(const Device& device, const BuildParams& p) {
  const Cloud& cloud = p.lattice.cloud;
  dispatch_cloud(cloud, [&](auto real, auto dims) {
    using Real = decltype(real);
    using D = decltype(dims);
    const Elevation<Real> elevation;
    launch(device, clear_kernel, striding_grid(ceil_div(p.max_slots, kClearThreads), cloud.items),
           kClearThreads, 0, p);
    // Inserts wait for memory, so few tiles get more threads each.
    const bool are_few =
        cloud.items * cloud.tiling.tiles < 16 * device_attribute(cudaDevAttrMultiProcessorCount);
    launch(device, insert_kernel<Real, D>, item_grid(cloud.tiling.tiles, cloud.items),
           are_few ? kMostInsertThreads : kLeastInsertThreads, 0, p, elevation);
    const int64_t links = ceil_div(int64_t{p.lattice.capacity} * dims.corners(), kTileThreads);
    const int64_t blocks = std::max<int64_t>(ceil_div(cloud.tiling.tiles, kTileThreads / kWarpSize),
                                             2 * striding_grid(links, cloud.items).x);
    launch(device, rank_kernel, item_grid(blocks, cloud.items), kTileThreads, 0, p);
    launch(device, scan_kernel, item_grid(1, cloud.items), kScanThreads, 0, p);
    launch(device, link_kernel<Real, D>, item_grid(blocks, cloud.items), kTileThreads, 0, p,
           elevation);
  });
}

}  // namespace jaxops::filtering

// The splat on CUDA: table[vertex] += weight * value, over all entries. It is parallel over tiles
// and packs.
//
// The entries are sorted, so this is a segmented sum. A thread adds up eight consecutive entries. A
// segmented scan over the warp completes the segments that span several threads. Each segment's sum
// then takes one atomic.
#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {
namespace {

constexpr int kWarpEntries = kWarpSize * kChunk, kBlockEntries = kTileThreads * kChunk;

// A segmented scan over a warp. Each lane brings the `sum` of its entries after its last segment
// end, and `has_end` says whether it has any end. Afterwards `sum` is what the earlier lanes hold
// of the first segment that this lane touches.
template <typename Real, int kWidth>
__device__ __forceinline__ void carry_in(Vector<Real, kWidth>& sum, bool has_end, unsigned lane) {
  const unsigned cuts = __ballot_sync(kFullWarpMask, has_end) | 1;
  const int reach = __clz(cuts << (kWarpSize - 1 - lane));  // back to the last lane with an end
#pragma unroll
  for (int c = 0; c < kWidth; ++c) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const Real earlier = __shfl_up_sync(kFullWarpMask, sum.at[c], step);
      if (step <= reach) sum.at[c] += earlier;
    }
    sum.at[c] = __shfl_up_sync(kFullWarpMask, sum.at[c], 1);
  }
}

template <typename Real, typename D, int kWidth>
__global__ void __launch_bounds__(kTileThreads)
    splat_kernel(const __grid_constant__ FilterParams p, const FastDivmod packs,
                 const __grid_constant__ Elevation<Real> elevation,
                 const __grid_constant__ Batched values, const __grid_constant__ Batched tables) {
  using Work = TileWork<D>;
  using Row = Vector<Real, kWidth>;
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Work work(p, packs, item);
  const Features<Real, D> features(p.lattice.cloud, elevation, item);
  const Planes<Real, kWidth> planes(p, values, item);
  Row* const sums = dynamic_shared<Row>() + threadIdx.x / kWarpSize * kWarpEntries;
  Row* const rows = dynamic_shared<Row>() + kBlockEntries;
  Real* const weights = reinterpret_cast<Real*>(rows + Work::kPoints);

  // The prologue: put the tile's values and barycentric weights in shared memory.
  typename Features<Real, D>::Values unscaled[Work::kPointsPerThread];
  Row own[Work::kPointsPerThread];
#pragma unroll
  for (int iter = 0; iter < Work::kPointsPerThread; ++iter) {
    const Point point = work.point(iter);
    unscaled[iter] = features.unscaled(work.tile, point);
    own[iter] = planes.load(point, work.group);
  }
  auto next = work.load_chunk(0);
  for (int round = 1; round < 3; ++round) {
    if (work.has_chunk(round)) prefetch(work.order + round * kTileThreads);
  }
#pragma unroll
  for (int iter = 0; iter < Work::kPointsPerThread; ++iter) {
    typename Simplex<Real, D>::Corners corners;
    features.simplex(unscaled[iter]).weigh(corners);
#pragma unroll
    for (int k = 0; k < features.dims.corners(); ++k)
      weights[k * Work::kPoints + Work::place(iter)] = corners[k];
    rows[Work::place(iter)] = own[iter];
  }
  __syncthreads();
  if (work.size <= 0) return;

  // The main loop. In each round a warp takes kWarpEntries sorted entries, a chunk for each lane.
  Row* const table = opaque(p.own_pack<Row>(tables, item, work.group));
  const unsigned lane = threadIdx.x % kWarpSize, warp = warp_index();
  JAXOPS_NO_UNROLL
  for (int round = 0, left = work.entries() / kChunk - warp * kWarpSize; left > 0;
       ++round, left -= kTileThreads) {
    SortedChunk chunk(next, work.entries());
    next = work.load_chunk(round + 1);
    // The warp's last entry ends its part of a segment.
    const unsigned last_lane = D::kIsKnown ? kWarpSize - 1 : min(left, kWarpSize) - 1;
    if (lane == last_lane) chunk.flags[kChunk / 2 - 1] |= kEndsSegment << 16;
    const unsigned first_segment = __shfl_sync(kFullWarpMask, chunk.segment, 0);
    const auto vertex_of = [&](unsigned i) {
      return __ldg(work.vertices + min(first_segment + i, work.entries() - 1));
    };
    const unsigned count =
        min(__shfl_sync(kFullWarpMask, chunk.segment + chunk.segments_ended(), last_lane) -
                first_segment,
            unsigned{kWarpEntries});
    const int first_vertex = lane < count ? vertex_of(lane) : 0;

    // Sum the chunk, and list the sums of the segments that end in it.
    Row* const head = sums + min(chunk.segment - first_segment, lane * kChunk);
    Row *end = head, sum = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      multiply_add(sum, weights[chunk.entry(i)], rows[chunk.entry(i) % Work::kPoints]);
      if (chunk.ends(i)) *end++ = sum, sum = {};
    }
    carry_in(sum, end != head, lane);
    if (end != head && lane > 0) multiply_add(*head, 1, sum);
    __syncwarp();

    // Add each listed sum to its vertex.
    JAXOPS_NO_UNROLL
    for (unsigned i = lane; i < count; i += kWarpSize) {
      const unsigned vertex = i == lane ? first_vertex : vertex_of(i);
      atomic_add_vector(table[vertex].at, Row{sums[i]}, vertex < work.size);
    }
    __syncwarp();
  }
}

}  // namespace

void splat(const Device& device, const FilterParams& p, const Batched& values,
           const Batched& table) {
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    using D = decltype(dims);
    launch_on_tiles(device, splat_kernel<Real, D, decltype(width)::value>, p, p.packs,
                    ((kBlockEntries + kTilePoints<D>)*p.width + p.lattice.entries) * sizeof(Real),
                    Elevation<Real>(), values, table);
  });
}

}  // namespace jaxops::filtering

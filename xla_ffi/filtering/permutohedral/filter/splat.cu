// The splat on CUDA. A thread adds up eight sorted entries, a warp joins the segments that span its
// threads and lists their sums in shared memory, and each sum takes one atomic.
#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {
namespace {

constexpr int kWarpEntries = kWarpSize * kChunk, kBlockEntries = kTileThreads * kChunk;

template <typename Real, typename D, int kWidth>
__global__ void __launch_bounds__(kTileThreads)
    splat_kernel(const __grid_constant__ Filtering p, const Divisor packs,
                 const __grid_constant__ Stretches<Real> stretches,
                 const __grid_constant__ Batched values, const __grid_constant__ Batched tables) {
  using Work = TileWork<D>;
  using Row = Pack<Real, kWidth>;
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Work work(p, packs, item);
  const Features<Real, D> features(p.lattice.cloud, stretches, item);
  const Planes<Real, kWidth> planes(p, values, item);
  Row* const sums = dynamic_shared<Row>() + threadIdx.x / kWarpSize * kWarpEntries;
  Row* const rows = dynamic_shared<Row>() + kBlockEntries;
  Real* const weights = reinterpret_cast<Real*>(rows + Work::kPoints);

  typename Features<Real, D>::Values unscaled[Work::kPointsPerThread];
  Row own[Work::kPointsPerThread];
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn) {
    const Point point = work.point(turn);
    unscaled[turn] = features.unscaled(work.tile, point);
    own[turn] = planes.load(point, work.group);
  }
  auto next = work.load_chunk(0);
  for (int round = 1; round < 3; ++round) {
    if (work.has_chunk(round)) prefetch(work.order + round * kTileThreads);
  }
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn) {
    typename Simplex<Real, D>::Corners corners;
    features.simplex(unscaled[turn]).weigh(corners);
#pragma unroll
    for (int k = 0; k < features.dims.corners(); ++k)
      weights[k * Work::kPoints + Work::place(turn)] = corners[k];
    rows[Work::place(turn)] = own[turn];
  }
  __syncthreads();
  if (work.size <= 0) return;

  Row* const table = opaque(p.own_pack<Row>(tables, item, work.group));
  const unsigned lane = threadIdx.x % kWarpSize, warp = warp_index();
  JAXOPS_ROLLED
  for (int round = 0, left = work.entries() / kChunk - warp * kWarpSize; left > 0;
       ++round, left -= kTileThreads) {
    auto chunk = work.unpack(next);
    next = work.load_chunk(round + 1);
    // The warp's last entry ends its part of a segment.
    const unsigned last_lane = D::kIsKnown ? kWarpSize - 1 : min(left, kWarpSize) - 1;
    if (lane == last_lane) chunk.flags[kChunk / 2 - 1] |= kEndsSegment << 16;
    const unsigned first_segment = __shfl_sync(kWholeWarp, chunk.segment, 0);
    const auto vertex_of = [&](unsigned i) {
      return __ldg(work.vertices + min(first_segment + i, work.entries() - 1));
    };
    const unsigned count = min(
        __shfl_sync(kWholeWarp, chunk.segment + chunk.segments_ended(), last_lane) - first_segment,
        unsigned{kWarpEntries});
    const int first_vertex = lane < count ? vertex_of(lane) : 0;

    Row* const head = sums + min(chunk.segment - first_segment, lane * kChunk);
    Row *end = head, sum = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      add_product(sum, weights[chunk.entry(i)], rows[chunk.entry(i) % Work::kPoints]);
      if (chunk.ends(i)) *end++ = sum, sum = {};
    }
    // The first segment to end here gets what earlier lanes have of it.
    const unsigned cuts = __ballot_sync(kWholeWarp, end != head) | 1;
    const int reach = __clz(cuts << (kWarpSize - 1 - lane));  // back to the last lane with an end
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const Real earlier = __shfl_up_sync(kWholeWarp, sum.at[c], step);
        if (step <= reach) sum.at[c] += earlier;
      }
      sum.at[c] = __shfl_up_sync(kWholeWarp, sum.at[c], 1);
    }
    if (end != head && lane > 0) add_product(*head, 1, sum);
    __syncwarp();
    JAXOPS_ROLLED
    for (unsigned i = lane; i < count; i += kWarpSize) {
      const unsigned vertex = i == lane ? first_vertex : vertex_of(i);
      atomic_add_pack(table[vertex].at, Row{sums[i]}, vertex < work.size);
    }
    __syncwarp();
  }
}

}  // namespace

void splat(const Device& device, const Filtering& p, const Batched& values, const Batched& table) {
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    using D = decltype(dims);
    launch_on_tiles(device, splat_kernel<Real, D, decltype(width)::value>, p, p.packs,
                    ((kBlockEntries + kTilePoints<D>)*p.width + p.lattice.entries) * sizeof(Real),
                    Stretches<Real>(), values, table);
  });
}

}  // namespace jaxops::filtering

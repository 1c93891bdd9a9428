// The slice on CUDA, and its backward pass. A block undoes its tile's sort in shared memory, and
// then a thread takes a point at a time.
#include "lattice/tile.cuh"

namespace jaxops::lattice {
namespace {

template <typename Real, typename D, int kWidth>
__global__ void __launch_bounds__(kTileThreads)
    slice_kernel(const __grid_constant__ Filtering p, const Divisor packs,
                 const __grid_constant__ Stretches<Real> stretches) {
  using Work = TileWork<D>;
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Work work(p, packs, item);
  const Features<Real, D> features(p.lattice.cloud, stretches, item);
  Point points[Work::kPointsPerThread];
  typename Features<Real, D>::Values unscaled[Work::kPointsPerThread];
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn)
    unscaled[turn] = features.unscaled(work.tile, points[turn] = work.point(turn));
  int* const vertices = dynamic_shared<int>();
  work.unsort(vertices);

  const Slicer<Real, D, kWidth> slicer(p, features, item, work.pack);
  Channels<Real, kWidth> results[Work::kPointsPerThread];
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn)
    results[turn] = slicer.slice(points[turn], unscaled[turn], vertices + Work::place(turn));
  const Planes<Real, kWidth> out(p, p.out, item, work.pack);
#pragma unroll
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn) out.store(points[turn], results[turn]);
}

template <typename Real, typename D, int kWidth>
__global__ void __launch_bounds__(kTileThreads)
    slice_backward_kernel(const __grid_constant__ Filtering p, const Divisor packs,
                          const __grid_constant__ Stretches<Real> stretches,
                          const __grid_constant__ Batched d_tables) {
  using Work = TileWork<D>;
  using Values = typename Features<Real, D>::Values;
  const Cloud& cloud = p.lattice.cloud;
  const int64_t item = grid_item();
  if (item >= cloud.items) return;
  const Work work(p, packs, item);
  const Features<Real, D> features(cloud, stretches, item);
  const int dims = features.dims.count();
  const Planes<Real, kWidth> d_out(p, p.d_out, item, work.pack),
      d_values(p, p.d_values, item, work.pack);
  const bool with_features = p.d_colour || p.d_scales;
  Point point = work.point(0);
  Values unscaled = features.unscaled(work.tile, point), d_scales = {};
  auto cotangent = d_out.load(point);
  int* const vertices = dynamic_shared<int>();
  work.unsort(vertices);

  const Slicer<Real, D, kWidth> slicer(p, features, item, work.pack);
  const Rows<Channels<Real, kWidth>> d_table(p, d_tables, item, work.pack, work.size);
  JAXOPS_ROLLED
  for (int turn = 0; turn < Work::kPointsPerThread; ++turn) {
    const Point next = work.point(min(turn + 1, Work::kPointsPerThread - 1));
    const Values next_unscaled = features.unscaled(work.tile, next);
    const auto next_cotangent = d_out.load(next);
    Values d_features;
    d_values.store(point, slicer.push_back(point, unscaled, vertices + Work::place(turn), d_table,
                                           cotangent, with_features, stretches, d_features));
#pragma unroll
    for (int j = 0; j < dims; ++j) d_scales.at[j] += chained(d_features.at[j], unscaled.at[j]);
    if (p.d_colour && point.is_real) {
      Real* const own = p.d_colour.own_item<Real>(item) + int64_t{point.index} * cloud.colours;
#pragma unroll
      for (int j = 0; j < dims; ++j) {
        if (!cloud.is_colour(j)) continue;
        const Real part = chained(d_features.at[j], features.scale(j));
        if (p.packs == 1)
          own[j - cloud.first_colour] = part;
        else
          atomicAdd(own + (j - cloud.first_colour), part);
      }
    }
    point = next, unscaled = next_unscaled, cotangent = next_cotangent;
  }

  if (!p.d_scales) return;
  __shared__ Real of_warp[kTileThreads / kWarpSize][D::kMost];
#pragma unroll
  for (int j = 0; j < dims; ++j) {
    const Real sum = team_sum(d_scales.at[j], kWarpSize);
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize][j] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= dims) return;
  Real sum = 0;
  for (const auto& warp : of_warp) sum += warp[threadIdx.x];
  atomicAdd(p.d_scales.own_item<Real>(item) + threadIdx.x, sum);
}

}  // namespace

void slice(const Device& device, const Filtering& p) {
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    launch_on_tiles(device, slice_kernel<Real, decltype(dims), decltype(width)::value>, p,
                    p.lattice.entries * sizeof(int), Stretches<Real>());
  });
}

void slice_backward(const Device& device, const Filtering& p, const Batched& d_table, Call&) {
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    launch_on_tiles(device, slice_backward_kernel<Real, decltype(dims), decltype(width)::value>, p,
                    p.lattice.entries * sizeof(int), Stretches<Real>(), d_table);
  });
}

}  // namespace jaxops::lattice

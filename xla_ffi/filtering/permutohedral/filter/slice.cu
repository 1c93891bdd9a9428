// The slice on CUDA, and its backward pass. They are parallel over tiles and groups of packs. A
// block first undoes its tile's sort in shared memory, which gives every entry its vertex, and then
// a thread gathers for one point at a time.
#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {
namespace {

__device__ PackRange packs_of(const FilterParams& p, FastDivmod groups, int group) {
  const int each = groups.divide(p.packs + groups.value() - 1);
  return {group * each, min((group + 1) * each, p.packs)};
}

// Packs share a point's weights, so they are spread over blocks only to fill the device.
template <typename Kernel, typename... Arguments>
void launch_slice(const Device& device, Kernel kernel, const FilterParams& p,
                  const Arguments&... arguments) {
  const size_t shared_bytes = p.lattice.entries * sizeof(int);
  const int64_t tiles = p.lattice.cloud.items * p.lattice.cloud.tiling.tiles;
  const int64_t spare_blocks =
      p.packs > 1 ? resident_blocks(kernel, kTileThreads, shared_bytes) / tiles : 1;
  const int64_t each = ceil_div(p.packs, std::max<int64_t>(spare_blocks, 1));
  launch_on_tiles(device, kernel, p, ceil_div(p.packs, each), shared_bytes, arguments...);
}

template <typename Real, typename D, int kWidth>
__global__ void __launch_bounds__(kTileThreads)
    slice_kernel(const __grid_constant__ FilterParams p, const FastDivmod groups,
                 const __grid_constant__ Elevation<Real> elevation) {
  using Work = TileWork<D>;
  const int64_t item = grid_item();
  if (item >= p.lattice.cloud.items) return;
  const Work work(p, groups, item);
  const Features<Real, D> features(p.lattice.cloud, elevation, item);
  // The loads of the features are in flight while the block undoes the sort.
  Point points[Work::kPointsPerThread];
  typename Features<Real, D>::Values unscaled[Work::kPointsPerThread];
#pragma unroll
  for (int iter = 0; iter < Work::kPointsPerThread; ++iter)
    unscaled[iter] = features.unscaled(work.tile, points[iter] = work.point(iter));
  int* const vertices = dynamic_shared<int>();
  work.unsort(vertices);

  const Slicer<Real, D, kWidth> slicer(p, features, item, packs_of(p, groups, work.group));
#pragma unroll
  for (int iter = 0; iter < Work::kPointsPerThread; ++iter)
    slicer.slice(points[iter], unscaled[iter], vertices + Work::place(iter));
}

// Slices d_table for the values' gradient, and both tables for that of the features, which goes on
// to the colours and the scales.
template <typename Real, typename D, int kWidth>
__global__ void __launch_bounds__(kTileThreads, D::kIsKnown&& kWidth == 4 ? 4 : 0)
    slice_backward_kernel(const __grid_constant__ FilterParams p, const FastDivmod groups,
                          const __grid_constant__ Elevation<Real> elevation) {
  using Work = TileWork<D>;
  using Values = typename Features<Real, D>::Values;
  const Cloud& cloud = p.lattice.cloud;
  const int64_t item = grid_item();
  if (item >= cloud.items) return;
  const Work work(p, groups, item);
  const Features<Real, D> features(cloud, elevation, item);
  const int dims = features.dims.count();
  const Slicer<Real, D, kWidth> slicer(p, features, item, packs_of(p, groups, work.group));
  Point point = work.point(0);
  Values unscaled = features.unscaled(work.tile, point), d_scales = {};
  slicer.prefetch_values(point);
  int* const vertices = dynamic_shared<int>();
  work.unsort(vertices);

  // The main loop, which prefetches each point while it works on the one before.
  JAXOPS_NO_UNROLL
  for (int iter = 0; iter < Work::kPointsPerThread; ++iter) {
    const Point next = work.point(min(iter + 1, Work::kPointsPerThread - 1));
    const Values next_unscaled = features.unscaled(work.tile, next);
    slicer.prefetch_values(next);
    const Values d_features =
        slicer.backward(point, unscaled, vertices + Work::place(iter), elevation);
#pragma unroll
    for (int j = 0; j < dims; ++j)
      d_scales.at[j] += chained(d_features.at[j], features.centred(unscaled, j));
    if (p.d_colour && point.is_real) {
      Real* const own =
          p.d_colour.contiguous_item<Real>(item) + int64_t{point.index} * cloud.colours;
#pragma unroll
      for (int j = 0; j < dims; ++j) {
        if (!cloud.is_colour(j)) continue;
        const Real part = chained(d_features.at[j], features.scale(j));
        if (groups.value() == 1 && !p.adds_to_colours)
          own[j - cloud.first_colour] = part;
        else
          atomicAdd(own + (j - cloud.first_colour), part);
      }
    }
    point = next, unscaled = next_unscaled;
  }

  // The epilogue: d scale_j is the sum over points of d feature_j times the unscaled feature.
  if (!p.d_scales) return;
  const Real sum = block_sums<kTileThreads>(d_scales, dims);
  if (threadIdx.x < dims) atomicAdd(p.d_scales.contiguous_item<Real>(item) + threadIdx.x, sum);
}

}  // namespace

void slice(const Device& device, const FilterParams& p) {
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    launch_slice(device, slice_kernel<Real, decltype(dims), decltype(width)::value>, p,
                 Elevation<Real>());
  });
}

void slice_backward(const Device& device, const FilterParams& p) {
  dispatch_filter(p, [&](auto real, auto dims, auto width) {
    using Real = decltype(real);
    launch_slice(device, slice_backward_kernel<Real, decltype(dims), decltype(width)::value>, p,
                 Elevation<Real>());
  });
}

}  // namespace jaxops::filtering

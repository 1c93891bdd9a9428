// The search in more than three dimensions on CUDA, which measures every pair.
//
// It is tiled like a GEMM. A block takes 32 queries, and streams tiles of 128 points through shared
// memory, 16 coordinates at a time. A thread sums the distances of four queries to four points in
// registers. Each warp then offers those to the lists of its four queries.
#include "points/neighbors/warp_list.cuh"

namespace jaxops::points {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kOwn = 4;  // queries of a warp, and points of a lane
constexpr int kTileQueries = kWarps * kOwn, kTilePoints = kWarpSize * kOwn, kTileDims = 16;

// A row for each coordinate. The spare vector spreads the stores of one point over the banks.
template <typename Real, int kRows>
using Tile = Vector<Real, kOwn>[kTileDims][kRows / kOwn + 1];

// A thread's part of the tiles of the rows from `first_row` on, on its way from global to shared
// memory. Nothing in `load` waits for a value, so all its loads are in flight together.
template <typename Real, int kRows>
class TilePart {
 public:
  __device__ __forceinline__ TilePart(const Cloud& cloud, int64_t item, int64_t first_row)
      : dims_(cloud.dims), first_(opaque(cloud.row<Real>(item, first_row + row(0)))) {
    const uint8_t* const mask = cloud.mask.item<const uint8_t>(item);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int64_t index = first_row + row(i);
      unmasked_ |= (index < cloud.count && (!mask || mask[index])) << i;
    }
  }

  // Coordinates beyond the last are 0.
  __device__ __forceinline__ void load(int first_dim) {
    const int dim = first_dim + threadIdx.x % kTileDims;
    const unsigned exists = dim < dims_ ? unmasked_ : 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const Real* const address = first_ + dim + uint64_t{unsigned(dims_)} * unsigned(i * kStep);
      values_[i] = dim < dims_ ? kNaN<Real> : 0;
      load_if(values_[i], address, exists & 1 << i);
    }
  }

  __device__ __forceinline__ void store(Tile<Real, kRows>& tile) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      tile[threadIdx.x % kTileDims][row(i) / kOwn].at[row(i) % kOwn] = finite_or_nan(values_[i]);
  }

 private:
  static constexpr int kStep = kThreads / kTileDims, kValues = kRows / kStep;
  __device__ static unsigned row(int i) { return i * kStep + threadIdx.x / kTileDims; }

  const int dims_;
  const Real* const first_;
  unsigned unmasked_ = 0;  // a bit for each value
  Real values_[kValues];
};

// The main loop, over the coordinates. sums[i].at[j] becomes the distance of this warp's query i to
// this lane's point j. Each step's loads are in flight during the step before.
template <typename Real>
__device__ __forceinline__ void measure_tile(int dims, TilePart<Real, kTileQueries> next_queries,
                                             TilePart<Real, kTilePoints> next_points,
                                             Vector<Real, kOwn> (&sums)[kOwn]) {
  __shared__ Tile<Real, kTileQueries> queries;
  __shared__ Tile<Real, kTilePoints> points;
  next_queries.load(0), next_points.load(0);
  for (int first_dim = 0; first_dim < dims; first_dim += kTileDims) {
    __syncthreads();
    next_queries.store(queries), next_points.store(points);
    __syncthreads();
    next_queries.load(first_dim + kTileDims), next_points.load(first_dim + kTileDims);
#pragma unroll
    for (int dim = 0; dim < kTileDims; ++dim) {
      const Vector<Real, kOwn> query = queries[dim][threadIdx.x / kWarpSize];
      const Vector<Real, kOwn> point = points[dim][threadIdx.x % kWarpSize];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
#pragma unroll
        for (int j = 0; j < kOwn; ++j) {
          const Real difference = query.at[i] - point.at[j];
          sums[i].at[j] = fma(difference, difference, sums[i].at[j]);
        }
      }
    }
  }
}

// Offers a lane's points. They rotate through the first place, so that the loop need not be
// unrolled.
template <typename Real, int kRows>
__device__ __forceinline__ void offer_points(WarpList<Real, kRows>& list,
                                             Vector<Real, kOwn> distances, uint32_t first_index) {
  JAXOPS_NO_UNROLL
  for (int j = 0; j < kOwn; ++j) {
    list.offer({distances.at[0], first_index + j});
#pragma unroll
    for (int later = 1; later < kOwn; ++later) distances.at[later - 1] = distances.at[later];
  }
}

template <typename Real, int kRows, bool kByIndex>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 2 : 1)
    brute_force_kernel(const __grid_constant__ SearchParams p) {
  const int64_t item = grid_item(), first_query = int64_t{blockIdx.x} * kTileQueries;
  if (item >= p.items) return;
  const int64_t own_query = first_query + warp_index() * kOwn;
  WarpList<Real, kRows> lists[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) lists[i].selection = Selection<Real>(p, own_query + i, kByIndex);
  const TilePart<Real, kTileQueries> queries(p.queries, item, first_query);

  for_each_pass<kRows>(p.k, [&](int first) {
    bool can_find[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      can_find[i] = first == 0 || lists[i].selection.is_full();
      lists[i].start_pass(p.k, first);
    }
    const int64_t end = first < p.points.count ? p.points.count : 0;
    for (int64_t first_point = 0; first_point < end; first_point += kTilePoints) {
      Vector<Real, kOwn> sums[kOwn] = {};
      measure_tile<Real>(p.queries.dims, queries, {p.points, item, first_point}, sums);
      const uint32_t own_point = first_point + threadIdx.x % kWarpSize * kOwn;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (can_find[i]) offer_points(lists[i], sums[i], own_point);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (own_query + i < p.queries.count) lists[i].store({p, item}, own_query + i, first);
    }
  });
}

}  // namespace

void search_by_brute_force(const Device& device, const SearchParams& p) {
  dispatch_list(p, [&](auto real, auto rows, auto by_index) {
    launch(device,
           brute_force_kernel<decltype(real), decltype(rows)::value, decltype(by_index)::value>,
           item_grid(ceil_div(p.queries.count, kTileQueries), p.items), kThreads, 0, p);
  });
}

}  // namespace jaxops::points

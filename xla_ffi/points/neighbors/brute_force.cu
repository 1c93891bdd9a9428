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

// A thread's part of a tile, on its way from global to shared memory.
template <typename Real, int kRows>
struct TilePart {
  static constexpr int kStep = kThreads / kTileDims;
  Real values[kRows / kStep];

  // Some coordinates of the rows from `first_row` on. Those beyond the last are 0.
  __device__ __forceinline__ void load(const ItemCloud<Real>& cloud, int dims, uint32_t first_row,
                                       int first_dim) {
    const int dim = first_dim + threadIdx.x % kTileDims;
#pragma unroll
    for (int i = 0; i < kRows / kStep; ++i)
      values[i] = dim < dims ? cloud.coordinate_or_nan(first_row + row(i), dim) : 0;
  }

  __device__ __forceinline__ void store(Tile<Real, kRows>& tile) const {
#pragma unroll
    for (int i = 0; i < kRows / kStep; ++i)
      tile[threadIdx.x % kTileDims][row(i) / kOwn].at[row(i) % kOwn] = values[i];
  }

  __device__ static unsigned row(int i) { return i * kStep + threadIdx.x / kTileDims; }
};

// The main loop, over the coordinates. sums[i].at[j] becomes the distance of this warp's query i to
// this lane's point j. Each step's loads are in flight during the step before.
template <typename Real>
__device__ __forceinline__ void measure_tile(const ItemCloud<Real>& query_cloud,
                                             const ItemCloud<Real>& point_cloud, int dims,
                                             uint32_t first_query, uint32_t first_point,
                                             Vector<Real, kOwn> (&sums)[kOwn]) {
  __shared__ Tile<Real, kTileQueries> queries;
  __shared__ Tile<Real, kTilePoints> points;
  TilePart<Real, kTileQueries> next_queries;
  TilePart<Real, kTilePoints> next_points;
  const auto load = [&](int first_dim) {
    next_queries.load(query_cloud, dims, first_query, first_dim);
    next_points.load(point_cloud, dims, first_point, first_dim);
  };
  load(0);
  for (int first_dim = 0; first_dim < dims; first_dim += kTileDims) {
    __syncthreads();
    next_queries.store(queries), next_points.store(points);
    __syncthreads();
    if (first_dim + kTileDims < dims) load(first_dim + kTileDims);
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
  const ItemCloud<Real> queries(p.queries, item), points(p.points, item);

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
      measure_tile(queries, points, p.queries.dims, first_query, first_point, sums);
      const uint32_t own_point = first_point + threadIdx.x % kWarpSize * kOwn;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (can_find[i]) offer_points(lists[i], sums[i], own_point);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (own_query + i < p.queries.count) lists[i].store(p, item, own_query + i, first);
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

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

// Copies some coordinates of the rows from `first_row` on. Those beyond the last are 0.
template <typename Real, int kRows>
__device__ __forceinline__ void load_tile(const Cloud& cloud, int64_t item, int64_t first_row,
                                          int first_dim, Tile<Real, kRows>& tile) {
  const int dim = threadIdx.x % kTileDims;
#pragma unroll
  for (int step = 0; step < kRows; step += kThreads / kTileDims) {
    const int row = step + threadIdx.x / kTileDims;
    tile[dim][row / kOwn].at[row % kOwn] =
        first_dim + dim < cloud.dims
            ? cloud.coordinate_or_nan<Real>(item, first_row + row, first_dim + dim)
            : 0;
  }
}

// The main loop, over the coordinates. sums[i].at[j] becomes the distance of this warp's query i to
// this lane's point j.
template <typename Real>
__device__ __forceinline__ void measure_tile(const SearchParams& p, int64_t item,
                                             int64_t first_query, int64_t first_point,
                                             Vector<Real, kOwn> (&sums)[kOwn]) {
  __shared__ Tile<Real, kTileQueries> queries;
  __shared__ Tile<Real, kTilePoints> points;
  for (int first_dim = 0; first_dim < p.queries.dims; first_dim += kTileDims) {
    __syncthreads();
    load_tile<Real, kTileQueries>(p.queries, item, first_query, first_dim, queries);
    load_tile<Real, kTilePoints>(p.points, item, first_point, first_dim, points);
    __syncthreads();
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

template <typename Real, int kRows>
__global__ void __launch_bounds__(kThreads)
    brute_force_kernel(const __grid_constant__ SearchParams p) {
  const int64_t item = grid_item(), first_query = int64_t{blockIdx.x} * kTileQueries;
  if (item >= p.items) return;
  const int64_t own_query = first_query + warp_index() * kOwn;
  WarpList<Real, kRows> lists[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) lists[i].selection = Selection<Real>(p, own_query + i);

  for (int64_t first = 0; first < p.k; first += kListSize) {
    bool can_find[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      can_find[i] = first == 0 || lists[i].selection.is_full();
      lists[i].start_pass(p.k, first);
    }
    const int64_t end = first < p.points.count ? p.points.count : 0;
    for (int64_t first_point = 0; first_point < end; first_point += kTilePoints) {
      Vector<Real, kOwn> sums[kOwn] = {};
      measure_tile(p, item, first_query, first_point, sums);
      const uint32_t own_point = first_point + threadIdx.x % kWarpSize * kOwn;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
#pragma unroll
        for (int j = 0; j < kOwn; ++j) {
          if (can_find[i])
            lists[i].offer(Candidate<Real>::unless_nan(sums[i].at[j], own_point + j));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (own_query + i < p.queries.count) lists[i].store(p, item, own_query + i, first);
    }
  }
}

}  // namespace

void search_by_brute_force(const Device& device, const SearchParams& p) {
  dispatch_list(p, [&](auto real, auto rows) {
    launch(device, brute_force_kernel<decltype(real), decltype(rows)::value>,
           item_grid(ceil_div(p.queries.count, kTileQueries), p.items), kThreads, 0, p);
  });
}

}  // namespace jaxops::points

// The gradients of the neighbours' distances, on either back end. params.h has the formula.
//
// A point may be the neighbour of every query, as when a predicted cloud has collapsed, so its
// gradient is summed in float64.
#include "core/parallel/for_each.h"
#include "points/neighbors/params.h"

namespace jaxops::points {
namespace {

// A task takes one coordinate of one query through its k slots.
template <typename Real>
struct QueryGradient {
  GradientParams p;
  double* point_sums;  // null unless d_points is needed

  JAXOPS_HD void operator()(int64_t item, int64_t query, int c) const {
    const int* const indices = p.indices.item<const int>(item) + query * p.k;
    const Real* const distances = p.distances.item<const Real>(item) + query * p.k;
    const Real* const cotangents = p.cotangent.item<const Real>(item) + query * p.k;
    const Real own = p.queries.row<Real>(item, query)[c];
    const int64_t first_row = item / p.items_per_sum * p.points.count;
    double total = 0;
    for (int slot = 0; slot < p.k; ++slot) {
      const int index = indices[slot];
      if (!in_range(index, p.points.count) || !is_finite(distances[slot])) continue;
      const Real term = 2 * cotangents[slot] * (own - p.points.row<Real>(item, index)[c]);
      total += term;
      if (!point_sums) continue;
      double* const sum = point_sums + (first_row + index) * p.points.dims + c;
#ifdef __CUDA_ARCH__
      atomicAdd(sum, -double{term});
#else
      *sum -= term;
#endif
    }
    if (p.d_queries) p.d_queries.contiguous_item<Real>(item)[query * p.queries.dims + c] = total;
  }

  JAXOPS_HD void operator()(int64_t item, int64_t number) const {
    (*this)(item, number / p.queries.dims, number % p.queries.dims);
  }
};

template <typename Real>
struct RoundSum {
  const double* sums;
  Real* result;

  JAXOPS_HD void operator()(int64_t, int64_t index) const { result[index] = sums[index]; }
};

template <typename Real>
void gradients(const Device& device, Call& call, const GradientParams& p) {
  const int64_t sums = p.items / p.items_per_sum;
  const int64_t numbers = p.d_points ? product({sums, p.points.count, p.points.dims}) : 0;
  double* const point_sums = numbers ? call.scratch<double>("point_sums", numbers) : nullptr;
  device.zero(point_sums, numbers * sizeof(double));
  const QueryGradient<Real> task{p, point_sums};
#ifdef __CUDACC__
  for_each(device, p.items, product({p.queries.count, p.queries.dims}), task);
#else
  // One task makes all the additions to one d_points, so that their order is fixed.
  device.parallel_for(sums, [&](int64_t sum) {
    for (int64_t item = sum * p.items_per_sum; item < (sum + 1) * p.items_per_sum; ++item) {
      for (int query = 0; query < p.queries.count; ++query) {
        for (int c = 0; c < p.queries.dims; ++c) task(item, query, c);
      }
    }
  });
#endif
  for_each(device, 1, numbers, RoundSum<Real>{point_sums, p.d_points.contiguous_item<Real>(0)});
}

}  // namespace

void distance_gradients(const Device& device, Call& call, const GradientParams& p) {
  dispatch_real(p.dtype, [&](auto real) { gradients<decltype(real)>(device, call, p); });
}

}  // namespace jaxops::points

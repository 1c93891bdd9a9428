// The search for origins on CUDA. A block takes one feature of one item.
#include <cub/block/block_reduce.cuh>

#include "core/cuda/launch.cuh"
#include "filtering/permutohedral/build/origins.h"

namespace jaxops::filtering {
namespace {

constexpr int kThreads = 512;

template <typename Real>
__global__ void __launch_bounds__(kThreads) origins_kernel(const __grid_constant__ OriginSearch p) {
  using Reduce = cub::BlockReduce<Range<Real>, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int feature = blockIdx.x;
  const Real scale = p.scales.item<const Real>(item)[feature];

  // One live point near 0 settles it, so a sample nearly always does. Its places are irregular, or
  // all could fall on an image's masked border.
  Range<Real> range;
  const int step = ceil_div(p.points, kThreads);
  const int64_t sample = int64_t{threadIdx.x} * step + threadIdx.x * 0x9e3779b1u % step;
  if (is_colour(p, feature) && sample < p.points) range.add(p, item, feature, sample);
  const bool is_zero = !is_colour(p, feature) || (!range.is_empty() && range.origin(scale) == 0);

  Real origin = 0;
  if (!__syncthreads_or(is_zero)) {
#pragma unroll 4
    for (int64_t point = threadIdx.x; point < p.points; point += kThreads)
      range.add(p, item, feature, point);
    const auto join = [](Range<Real> a, const Range<Real>& b) { return a.join(b), a; };
    origin = Reduce(storage).Reduce(range, join).origin(scale);
  }
  if (threadIdx.x == 0) p.origins.contiguous_item<Real>(item)[feature] = origin;
}

}  // namespace

void find_origins(const Device& device, const OriginSearch& p) {
  const auto kernel =
      p.scales.dtype == DType::kFloat64 ? origins_kernel<double> : origins_kernel<float>;
  launch(device, kernel, item_grid(p.dims, p.items), kThreads, 0, p);
}

}  // namespace jaxops::filtering

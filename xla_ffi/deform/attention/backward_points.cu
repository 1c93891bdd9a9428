// The gradients of the locations and weights on CUDA. scheduler.cuh says what a block and a thread
// take. For each point, a group sums the four dot products s_k of params.h, and the lane that
// located the point turns them into its gradients.
#include "deform/attention/scheduler.cuh"

namespace jaxops::deform {
namespace {

// Sums each of four numbers over a group of lanes. Lane i gets sum i % 4. In the first two steps a
// lane keeps half of its numbers and trades the others, so 8 lanes need 4 shuffles in place of 12.
template <typename Real>
__device__ __forceinline__ Real sum_by_corner(const Vector<Real, kCellCorners>& dots, int lanes) {
  const auto keep_one = [](Real even, Real odd, int step) {
    const bool is_odd = threadIdx.x & step;
    return (is_odd ? odd : even) + __shfl_xor_sync(kFullWarpMask, is_odd ? even : odd, step);
  };
  Real sum = keep_one(keep_one(dots.at[0], dots.at[1], 1), keep_one(dots.at[2], dots.at[3], 1), 2);
#pragma unroll
  for (int step = kCellCorners; step < kWarpSize; step *= 2) {
    if (step < lanes) sum += __shfl_xor_sync(kFullWarpMask, sum, step);
  }
  return sum;
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kAttentionThreads, sizeof(T) < sizeof(double) ? 6 : 1)
    point_gradients_kernel(const __grid_constant__ AttentionParams p, const RowSchedule schedule) {
  using Real = Accumulator<T>;
  using Channels = ChannelVector<T, kWidth>;
  __shared__ Vector<int, kCellCorners> pixels[kAttentionThreads];
  __shared__ Vector<Real, kCellCorners> dots[kAttentionThreads];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const OwnRow own(p, schedule);
  const AttentionPoints<Real> points(p, item);
  const T* const head = p.value.item<const T>(item) + own.head * p.channels;
  const T* const dy_row = p.y.item<const T>(item) + own.row * p.channels;

  for (int first = 0; first < p.points; first += own.lanes) {
    const bool has_point = own.is_real && first + own.lane < p.points;
    AttentionPoint<Real> point;
    if (has_point) point = points.locate(own.row, first + own.lane);
    pixels[own.slot(own.lane)] = point.cell.pixels, dots[own.slot(own.lane)] = {};
    __syncwarp();
    for (int first_channel = 0; first_channel < p.channels; first_channel += own.lanes * kWidth) {
      // Lanes beyond the last channel repeat it, with a cotangent of 0.
      const int wanted = first_channel + own.lane * kWidth;
      const int channel = min(wanted, p.channels - kWidth);
      const Channels value{opaque(head + channel), unsigned(p.stride())};
      const auto dy =
          Channels{dy_row + channel, 0}.load(own.is_real && wanted < p.channels ? 0 : kAbsentPixel);
      for (int i = 0; i < min(own.lanes, p.points - first); i += kMinLanes) {
        Vector<Real, kCellCorners> partial[kMinLanes];
#pragma unroll
        for (int j = 0; j < kMinLanes; ++j) partial[j] = value.dots(pixels[own.slot(i + j)], dy);
#pragma unroll
        for (int j = 0; j < kMinLanes; ++j) {
          const Real sum = sum_by_corner(partial[j], own.lanes);
          if (own.lane < kCellCorners) dots[own.slot(i + j)].at[own.lane] += sum;
        }
      }
    }
    __syncwarp();
    if (has_point)
      points.store_gradients(own.row, first + own.lane, point, dots[own.slot(own.lane)]);
  }
}

}  // namespace

void point_gradients(const Device& device, const AttentionParams& p) {
  const bool is_aligned = p.value.aligned(kVectorBytes) && p.y.aligned(kVectorBytes);
  dispatch_channel_vector(p.value.dtype, p.channels, is_aligned, [&](auto element, auto width) {
    const RowSchedule schedule(p, width);
    launch(device, point_gradients_kernel<decltype(element), width>, schedule.grid(p),
           kAttentionThreads, 0, p, schedule);
  });
}

}  // namespace jaxops::deform

// The result of deformable attention on CUDA. scheduler.cuh says what a block and a thread take.
#include "deform/attention/scheduler.cuh"

namespace jaxops::deform {
namespace {

template <typename T, int kWidth>
__global__ void __launch_bounds__(kAttentionThreads, sizeof(T) < sizeof(double) ? 8 : 1)
    attend_kernel(const __grid_constant__ AttentionParams p, const RowSchedule schedule) {
  using Real = Accumulator<T>;
  using Channels = ChannelVector<T, kWidth>;
  __shared__ Vector<int, kCellCorners> pixels[kAttentionThreads];
  __shared__ Vector<Real, kCellCorners> weights[kAttentionThreads];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const OwnRow own(p, schedule);
  const AttentionPoints<Real> points(p, item);

  // Only a head that is wider than a warp takes several turns of this loop.
  for (int first_channel = 0; first_channel < p.channels; first_channel += own.lanes * kWidth) {
    // Lanes beyond the last channel repeat it, since they must still locate their points.
    const int wanted = first_channel + own.lane * kWidth,
              channel = min(wanted, p.channels - kWidth);
    const Channels value{opaque(p.value.item<const T>(item) + (own.head * p.channels + channel)),
                         unsigned(p.stride())};
    typename Channels::Values sum = {};
    for (int first = 0; first < p.points; first += own.lanes) {
      BilinearTerms<Real> terms;
      if (own.is_real && first + own.lane < p.points)
        terms = points.locate(own.row, first + own.lane).terms();
      __syncwarp();
      pixels[own.slot(own.lane)] = terms.pixels, weights[own.slot(own.lane)] = terms.weights;
      __syncwarp();
      // An invalid point has no pixels and NaN weights, so it makes every channel NaN.
      for (int i = 0; i < min(own.lanes, p.points - first); i += kMinLanes) {
#pragma unroll
        for (int j = 0; j < kMinLanes; ++j)
          value.gather({pixels[own.slot(i + j)], weights[own.slot(i + j)]}, sum);
      }
    }
    if (own.is_real && wanted < p.channels)
      Channels::store(p.y.contiguous_item<T>(item) + own.row * p.channels + channel, sum);
  }
}

}  // namespace

void attend(const Device& device, const AttentionParams& p) {
  const bool is_aligned = p.value.aligned(kVectorBytes) && p.y.aligned(kVectorBytes);
  dispatch_channel_vector(p.value.dtype, p.channels, is_aligned, [&](auto element, auto width) {
    const RowSchedule schedule(p, width);
    launch(device, attend_kernel<decltype(element), width>, schedule.grid(p), kAttentionThreads, 0,
           p, schedule);
  });
}

}  // namespace jaxops::deform

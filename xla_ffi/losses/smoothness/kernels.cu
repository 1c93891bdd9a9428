// The smoothness loss on CUDA: a thread takes a pixel, and reads its neighbours through L1.
#include "core/parallel/two_stage_sum.h"
#include "losses/smoothness/math.h"

namespace jaxops::losses {
namespace {

constexpr int kPixelsPerThread = 4;  // forward, at least

// kChannels is 0 for any number. Edge n of a pixel leads right, down, left or up; at the border it
// leads to the pixel itself, and counts for nothing.
template <typename T, int kChannels, int kEdges>
struct Neighbours {
  using Real = Accumulator<T>;
  const T* own;
  int channels, offset[kEdges];
  Real disparity, cost[kEdges], by_disparity = 0;

  __device__ Neighbours(const Smoothness& p, const Shares<Real>& shares, Divisor width,
                        int64_t item, int pixel)
      : channels(kChannels ? kChannels : p.channels) {
    own = p.image.item<const T>(item) + int64_t{pixel} * channels;
    const Real* const disparities = p.disparity.item<const Real>(item) + pixel;
    int row = pixel;
    const int column = width.take(row);
    const int offsets[] = {column + 1 < p.width, row + 1 < p.height ? p.width : 0, -(column > 0),
                           row > 0 ? -p.width : 0};
    Real contrast[kEdges] = {}, other[kEdges];
    disparity = __ldg(disparities);
#pragma unroll
    for (int n = 0; n < kEdges; ++n) other[n] = __ldg(disparities + (offset[n] = offsets[n]));
    for (int c = 0; c < channels; ++c) {
#pragma unroll
      for (int n = 0; n < kEdges; ++n) contrast[n] += std::abs(difference(n, c));
    }
#pragma unroll
    for (int n = 0; n < kEdges; ++n) {
      const Edge<Real> edge(disparity - other[n], contrast[n] * shares.channel,
                            n % 2 ? shares.down : shares.across);
      cost[n] = offset[n] ? edge.cost() : 0;
      by_disparity += offset[n] ? edge.by_disparity() : 0;
    }
  }

  __device__ Real difference(int n, int c) const {
    return load_pack<1>(own + c).at[0] -
           load_pack<1>(own + int64_t{offset[n]} * channels + c).at[0];
  }
};

template <typename T, int kChannels>
__global__ void __launch_bounds__(kSumThreads)
    smoothness_kernel(const __grid_constant__ Smoothness p, const Shares<Accumulator<T>> shares,
                      const Divisor width, const Sums<Accumulator<T>, kSummaries> sums) {
  if (grid_item() >= p.items) return;
  Terms<Accumulator<T>, kSummaries> terms = {};
#pragma unroll 2
  for (unsigned pixel = blockIdx.x * kSumThreads + threadIdx.x; pixel < p.pixels();
       pixel += gridDim.x * kSumThreads) {
    const Neighbours<T, kChannels, 2> near(p, shares, width, grid_item(), pixel);
    terms.at[kRoughness] += near.cost[0] + near.cost[1];
    terms.at[kMean] += shares.pixel * near.disparity;
  }
  sums.add_block(grid_item(), terms);
}

template <typename T, int kChannels>
__global__ void __launch_bounds__(kSumThreads)
    smoothness_backward_kernel(const __grid_constant__ Smoothness p,
                               const Shares<Accumulator<T>> shares, const Divisor width) {
  using Real = Accumulator<T>;
  const int64_t item = grid_item();
  const unsigned pixel = blockIdx.x * kSumThreads + threadIdx.x;
  if (item >= p.items || pixel >= p.pixels()) return;
  const Real* const cotangent = p.d_summary.item<const Real>(item);
  const Real by_roughness = cotangent[kRoughness], by_mean = cotangent[kMean];
  const Neighbours<T, kChannels, 4> near(p, shares, width, item, pixel);
  if (p.d_disparity)
    p.d_disparity.own_item<Real>(item)[pixel] =
        by_roughness * near.by_disparity + by_mean * shares.pixel;
  for (int c = 0; p.d_image && c < near.channels; ++c) {
    Real sum = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n)
      sum -= near.offset[n] ? near.cost[n] * sign(near.difference(n, c)) : 0;
    p.d_image.own_item<T>(item)[int64_t{pixel} * near.channels + c] =
        narrow<T>(by_roughness * shares.channel * sum);
  }
}

}  // namespace

void smoothness_loss(const Device& device, const Smoothness& p, Call& call) {
  dispatch_float(p.image.dtype, [&](auto element) {
    using T = decltype(element);
    const Sums<Accumulator<T>, kSummaries> sums(
        call, p.summary, p.items, p.pixels(), ceil_div(p.pixels(), kPixelsPerThread * kSumThreads));
    launch(device, p.channels == 3 ? smoothness_kernel<T, 3> : smoothness_kernel<T, 0>,
           item_grid(sums.parts(), p.items), kSumThreads, 0, p, Shares<Accumulator<T>>(p),
           Divisor(p.width), sums);
    sums.finish(device);
  });
}

void smoothness_loss_backward(const Device& device, const Smoothness& p) {
  dispatch_float(p.image.dtype, [&](auto element) {
    using T = decltype(element);
    launch(device,
           p.channels == 3 ? smoothness_backward_kernel<T, 3> : smoothness_backward_kernel<T, 0>,
           item_grid(ceil_div(p.pixels(), kSumThreads), p.items), kSumThreads, 0, p,
           Shares<Accumulator<T>>(p), Divisor(p.width));
  });
}

}  // namespace jaxops::losses

// The smoothness loss on CUDA. A thread takes a pixel, and reads its neighbours through L1.
#include "core/parallel/two_stage_sum.h"
#include "losses/smoothness/math.h"

namespace jaxops::losses {
namespace {

constexpr int kPixelsPerThread = 4;  // at least, in the forward pass, to amortise its reduction

// The first kEdges edges of a pixel, in the order right, down, left and up. At the border an edge
// leads to the pixel itself, and counts for nothing. kChannels is 3 for RGB, or 0 for any number.
template <typename T, int kChannels, int kEdges>
struct Neighbours {
  using Real = Accumulator<T>;
  const T* own;
  int channels, offset[kEdges];
  Real disparity, cost[kEdges], by_disparity = 0;

  __device__ Neighbours(const SmoothnessParams& p, const MeanFactors<Real>& factors,
                        FastDivmod width, int64_t item, int pixel)
      : channels(kChannels ? kChannels : p.channels) {
    own = p.image.item<const T>(item) + int64_t{pixel} * channels;
    const Real* const disparities = p.disparity.item<const Real>(item) + pixel;
    int row = pixel;
    const int column = width.divmod(row);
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
      const Edge<Real> edge(disparity - other[n], contrast[n] * factors.channel,
                            n % 2 ? factors.down : factors.across);
      cost[n] = offset[n] ? edge.cost() : 0;
      by_disparity += offset[n] ? edge.by_disparity() : 0;
    }
  }

  __device__ Real difference(int n, int c) const {
    return load_vector<1>(own + c).at[0] -
           load_vector<1>(own + int64_t{offset[n]} * channels + c).at[0];
  }
};

// The first stage of the two sums. A thread counts the right and the lower edge of each of its
// pixels.
template <typename T, int kChannels>
__global__ void __launch_bounds__(kSumThreads)
    smoothness_kernel(const __grid_constant__ SmoothnessParams p,
                      const MeanFactors<Accumulator<T>> factors, const FastDivmod width,
                      const TwoStageSum<Accumulator<T>, kSummaries> sums) {
  if (grid_item() >= p.items) return;
  Array<Accumulator<T>, kSummaries> terms = {};
#pragma unroll 2
  for (unsigned pixel = blockIdx.x * kSumThreads + threadIdx.x; pixel < p.pixels();
       pixel += gridDim.x * kSumThreads) {
    const Neighbours<T, kChannels, 2> neighbours(p, factors, width, grid_item(), pixel);
    terms.at[kRoughness] += neighbours.cost[0] + neighbours.cost[1];
    terms.at[kMean] += factors.pixel * neighbours.disparity;
  }
  sums.add_block(grid_item(), terms);
}

// A thread gathers the gradients of one pixel from its four edges, so there are no atomics.
template <typename T, int kChannels>
__global__ void __launch_bounds__(kSumThreads)
    smoothness_backward_kernel(const __grid_constant__ SmoothnessParams p,
                               const MeanFactors<Accumulator<T>> factors, const FastDivmod width) {
  using Real = Accumulator<T>;
  const int64_t item = grid_item();
  const unsigned pixel = blockIdx.x * kSumThreads + threadIdx.x;
  if (item >= p.items || pixel >= p.pixels()) return;
  const Real* const cotangent = p.d_summary.item<const Real>(item);
  const Real by_roughness = cotangent[kRoughness], by_mean = cotangent[kMean];
  const Neighbours<T, kChannels, 4> neighbours(p, factors, width, item, pixel);
  if (p.d_disparity)
    p.d_disparity.contiguous_item<Real>(item)[pixel] =
        by_roughness * neighbours.by_disparity + by_mean * factors.pixel;
  for (int c = 0; p.d_image && c < neighbours.channels; ++c) {
    Real sum = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n)
      sum -= neighbours.offset[n] ? neighbours.cost[n] * sign(neighbours.difference(n, c)) : 0;
    p.d_image.contiguous_item<T>(item)[int64_t{pixel} * neighbours.channels + c] =
        narrow<T>(by_roughness * factors.channel * sum);
  }
}

}  // namespace

void smoothness_loss(const Device& device, const SmoothnessParams& p, Call& call) {
  dispatch_float(p.image.dtype, [&](auto element) {
    using T = decltype(element);
    const TwoStageSum<Accumulator<T>, kSummaries> sums(
        call, p.summary, p.items, p.pixels(), ceil_div(p.pixels(), kPixelsPerThread * kSumThreads));
    launch(device, p.channels == 3 ? smoothness_kernel<T, 3> : smoothness_kernel<T, 0>,
           item_grid(sums.parts(), p.items), kSumThreads, 0, p, MeanFactors<Accumulator<T>>(p),
           FastDivmod(p.width), sums);
    sums.finish(device);
  });
}

void smoothness_loss_backward(const Device& device, const SmoothnessParams& p) {
  dispatch_float(p.image.dtype, [&](auto element) {
    using T = decltype(element);
    launch(device,
           p.channels == 3 ? smoothness_backward_kernel<T, 3> : smoothness_backward_kernel<T, 0>,
           item_grid(ceil_div(p.pixels(), kSumThreads), p.items), kSumThreads, 0, p,
           MeanFactors<Accumulator<T>>(p), FastDivmod(p.width));
  });
}

}  // namespace jaxops::losses

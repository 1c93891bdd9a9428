// The gradients of the sampler's coordinates and camera on the CPU, parallel over points.
#include "sampling/grid_sample/loops_cpu.h"

namespace jaxops::sampling {
namespace {

template <typename T, int kTaps, typename Points>
CameraTerms<double> gather(const SampleParams& p, const Points& points, int64_t item, int begin,
                           int end) {
  using Real = Accumulator<T>;
  const auto image = image_of<Points>(p);
  const T* const x = p.x.item<const T>(item);
  const T* const cotangents = p.dy.item<const T>(item);
  CameraTerms<double> terms = {};
  for (int point = begin; point < end; ++point) {
    const auto located = points.locate(points.load(point), point);
    const T* const dy = cotangents + int64_t{point} * p.channels;
    Loops<T, kTaps>::at(image, located, [&](const auto& stencil) {
      Real dots[StencilOf<Points, kTaps>::kSize] = {};
      bool has_cotangent = false;
      Loops<T, kTaps>::channels(0, p.channels, [&](int first, auto width) {
        Real cotangent[kLanes];
        for (int c = 0; c < int{width}; ++c) cotangent[c] = widen(dy[first + c]);
        for (int c = 0; c < int{width} && !has_cotangent; ++c) has_cotangent = cotangent[c] != 0;
        Loops<T, kTaps>::taps(stencil, [&](int tap) {
          const T* const pixel = x + stencil.offset(tap) + first;
          Real dot = 0;
#pragma omp simd reduction(+ : dot)
          for (int c = 0; c < int{width}; ++c) dot += cotangent[c] * widen(pixel[c]);
          dots[tap] += dot;
        });
      });
      const auto own = points.backward(located, stencil.gradient(dots, has_cotangent), point);
      if constexpr (Points::kHasCamera) terms += own;
    });
  }
  return terms;
}

}  // namespace

void sample_backward(const Device& device, const SampleParams& p, Call& call) {
  if (p.d_x) scatter_to_image(device, p);
  if (!p.d_coordinates && !p.d_camera) return;
  dispatch_sampler<false>(p, [&](auto element, const auto& points, auto taps) {
    using T = decltype(element);
    const auto body = [&](int64_t item, int begin, int end) {
      return gather<T, decltype(taps)::value>(p, points.for_item(p, item), item, begin, end);
    };
    if (!p.d_camera) return for_each_range(device, p.items, p.points, kPointsPerTask, body);
    const TwoStageSum<Accumulator<T>, kCameraNumbers> sums(call, p.d_camera, p.items, p.points,
                                                           p.points / kPointsPerTask);
    sums.sum_ranges(device, p.points, body);
  });
}

}  // namespace jaxops::sampling

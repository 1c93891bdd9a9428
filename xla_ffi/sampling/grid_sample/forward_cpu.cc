// The forward pass of sampling on the CPU, parallel over points.
#include <cstring>

#include "sampling/grid_sample/loops_cpu.h"

namespace jaxops::sampling {
namespace {

template <typename Points>
void copy_nearest(const SampleParams& p, const Points& points, int64_t item, int begin, int end) {
  const auto image = image_of<Points>(p);
  const int width = byte_width(p.x.dtype);
  const int64_t bytes = int64_t{p.channels} * width;
  const char* const x = p.x.item<const char>(item);
  for (int point = begin; point < end; ++point) {
    const auto located = points.locate(points.load(point), point);
    points.store_validity(located, point);
    const StencilOf<Points, 1> stencil(image, located.position, !located.is_absent);
    char* const y = p.y.contiguous_item<char>(item) + point * bytes;
    if (stencil.has(0)) {
      std::memcpy(y, x + stencil.offset(0) * width, bytes);
    } else {
      const uint64_t fill = stencil.is_nan() ? p.nan_bits() : 0;
      for (int64_t i = 0; i < bytes; i += width) std::memcpy(y + i, &fill, width);
    }
  }
}

template <typename T, int kTaps, typename Points>
void interpolate_range(const SampleParams& p, const Points& points, int64_t item, int begin,
                       int end) {
  using Real = Accumulator<T>;
  const auto image = image_of<Points>(p);
  const T* const x = p.x.item<const T>(item);
  for (int point = begin; point < end; ++point) {
    const auto located = points.locate(points.load(point), point);
    points.store_validity(located, point);
    T* const y = p.y.contiguous_item<T>(item) + int64_t{point} * p.channels;
    Loops<T, kTaps>::at(image, located, [&](auto stencil) {
      stencil.drop_weightless_taps();
      Loops<T, kTaps>::channels(0, p.channels, [&](int first, auto width) {
        Real sum[kLanes];
        std::fill_n(sum, int{width}, stencil.start());
        Loops<T, kTaps>::taps(stencil, [&](int tap) {
          const T* const pixel = x + stencil.offset(tap) + first;
#pragma omp simd
          for (int c = 0; c < int{width}; ++c) sum[c] += stencil.weight(tap) * widen(pixel[c]);
        });
#pragma omp simd
        for (int c = 0; c < int{width}; ++c) y[first + c] = narrow<T>(sum[c]);
      });
    });
  }
}

}  // namespace

void sample(const Device& device, const SampleParams& p) {
  if (p.mode == Mode::kNearest) {
    return dispatch_any_points(p, [&](const auto& points) {
      for_each_range(device, p.items, p.points, kPointsPerTask,
                     [&](int64_t item, int begin, int end) {
                       copy_nearest(p, points.for_item(p, item), item, begin, end);
                     });
    });
  }
  dispatch_sampler<false>(p, [&](auto element, const auto& points, auto taps) {
    for_each_range(device, p.items, p.points, kPointsPerTask,
                   [&](int64_t item, int begin, int end) {
                     interpolate_range<decltype(element), decltype(taps)::value>(
                         p, points.for_item(p, item), item, begin, end);
                   });
  });
}

}  // namespace jaxops::sampling

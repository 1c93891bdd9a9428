// The image's gradient on the CPU. One task for each item and slice of channels adds it up, in a
// fixed order.
#include "sampling/grid_sample/loops_cpu.h"

namespace jaxops::sampling {
namespace {

template <typename T, int kTaps, typename Points>
void scatter(const SampleParams& p, const Points& points, int64_t item, int begin, int end) {
  using Real = Accumulator<T>;
  const auto image = image_of<Points>(p);
  const T* const cotangents = p.dy.item<const T>(item);
  Real* const d_x = p.d_x.contiguous_item<Real>(item);
  for (int point = 0; point < p.points; ++point) {
    const auto located = points.locate(points.load(point), point);
    const T* const dy = cotangents + int64_t{point} * p.channels;
    Loops<T, kTaps>::at(image, located, [&](const auto& stencil) {
      Loops<T, kTaps>::channels(begin, end, [&](int first, auto width) {
        Loops<T, kTaps>::taps(stencil, [&](int tap) {
          Real* const pixel = d_x + stencil.offset(tap) + first;
#pragma omp simd
          for (int c = 0; c < int{width}; ++c)
            pixel[c] += stencil.weight(tap) * widen(dy[first + c]);
        });
      });
    });
  }
}

}  // namespace

void scatter_to_image(const Device& device, const SampleParams& p) {
  // Whole cache lines, and no more slices than there are idle threads.
  constexpr int kLine = 16;
  const int64_t slice = kLine * ceil_div(p.channels, kLine * ceil_div(device.threads(), p.items));
  dispatch_sampler<true>(p, [&](auto element, const auto& points, auto taps) {
    for_each_range(device, p.items, p.channels, slice, [&](int64_t item, int begin, int end) {
      scatter<decltype(element), decltype(taps)::value>(p, points.for_item(p, item), item, begin,
                                                        end);
    });
  });
}

}  // namespace jaxops::sampling

// The backward pass of sampling, with the pixels that very many points read summed again in
// float64.
#include "core/parallel/float64_resum.h"
#include "sampling/grid_sample/points.h"

namespace jaxops::sampling {

// d_x[pixel of a tap, c] += the tap's weight * dy[point, c].
template <typename Points, int kTaps>
struct SampleScatter {
  using PixelStencil = Stencil<float, Points::kAxes, kTaps, uint64_t>;

  SampleParams p;
  Points points;
  Image<float, Points::kAxes, uint64_t> image;  // of one channel, so that offsets count pixels

  template <typename Add>
  JAXOPS_HD void operator()(int64_t item, int64_t point, int begin, int end, const Add& add) const {
    const Points own = points.for_item(p, item);
    const auto located = own.locate(own.load(point), point);
    const AnyFloats dy = p.dy.floats(item);
    with_stencil<kTaps, false>(image, located, /*is_real=*/true, [&](const auto& stencil) {
      JAXOPS_NO_UNROLL
      for (int tap = 0; tap < PixelStencil::kSize; ++tap) {
        if (!stencil.has(tap)) continue;
        add(stencil.offset(tap), begin, end,
            [&](int c) { return stencil.weight(tap) * dy.load<float>(point * p.channels + c); });
      }
    });
  }
};

template <int kTaps, typename Points>
void backward_on(const Device& device, const SampleParams& p, const Points& points, Call& call) {
  using Scatter = SampleScatter<Points, kTaps>;
  SampleParams one_channel = p;
  one_channel.channels = 1;
  const Scatter scatter{p, points, one_channel.image<float, Points::kAxes, uint64_t>()};
  const Float64Resum resum(call,
                           {p.d_x, p.pixels(), p.channels, p.points, Scatter::PixelStencil::kSize});
  resum.find_contended_pixels(device, scatter, /*adds_to_out=*/false);
  sample_backward(device, p, call);
  resum.resum_contended_pixels(device, scatter);
}

void sample_backward_with_resum(const Device& device, const SampleParams& p, Call& call) {
  dispatch_points<float, true>(p, [&](const auto& points, auto taps) {
    backward_on<decltype(taps)::value>(device, p, points, call);
  });
}

}  // namespace jaxops::sampling

// The samplers' backward pass with accurate sums for the pixels that very many points read.
#include "core/parallel/float64_resum.h"
#include "sampling/grid_sample/points.h"

namespace jaxops::sampling {

// d_x[pixel of a tap, c] += the tap's weight * dy[point, c].
template <typename Points, int kTaps>
struct SampleTerms {
  using PixelStencil = Stencil<float, Points::kAxes, kTaps, uint64_t>;

  Sampling p;
  Points points;
  Image<float, Points::kAxes, uint64_t> image;  // of one channel, so that offsets count pixels

  template <typename Add>
  JAXOPS_HD void operator()(int64_t item, int64_t point, int begin, int end, const Add& add) const {
    const Points own = points.on(p, item);
    const auto place = own.place(own.load(point), point);
    const PixelStencil stencil(image, place.position, !place.lost);
    const AnyFloats dy = p.dy.floats(item);
    JAXOPS_ROLLED
    for (int tap = 0; tap < PixelStencil::kSize; ++tap) {
      if (!stencil.has(tap)) continue;
      add(stencil.offset(tap), begin, end,
          [&](int c) { return stencil.weight(tap) * dy.load<float>(point * p.channels + c); });
    }
  }
};

template <int kTaps, typename Points>
void backward_on(const Device& device, const Sampling& p, const Points& points, Call& call) {
  using Terms = SampleTerms<Points, kTaps>;
  Sampling one_channel = p;
  one_channel.channels = 1;
  const Terms terms{p, points, one_channel.image<float, Points::kAxes, uint64_t>()};
  const LongSums sums(call, {p.d_x, p.pixels(), p.channels, p.points, Terms::PixelStencil::kSize});
  sums.take_census(device, terms, /*adds_to_out=*/false);
  sample_backward(device, p, call);
  sums.replace_hot_pixels(device, terms);
}

void sample_backward_with_long_sums(const Device& device, const Sampling& p, Call& call) {
  dispatch_points<float>(p, [&](const auto& points) {
    if (p.mode == Mode::kNearest) return backward_on<1>(device, p, points, call);
    if constexpr (std::decay_t<decltype(points)>::kAxes == 2) {
      if (p.mode == Mode::kBicubic) return backward_on<4>(device, p, points, call);
    }
    backward_on<2>(device, p, points, call);
  });
}

}  // namespace jaxops::sampling

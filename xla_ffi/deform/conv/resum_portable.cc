// The gradient of x, with the pixels that very many taps read summed again in float64.
#include "core/parallel/float64_resum.h"
#include "deform/conv/any_axes.h"

namespace jaxops::deform {

// A point is one tap of one output pixel, and for each corner of its cell
// d_x[corner, c] += the corner's weight * mask * the tap's weight in channel c * its cotangent.
template <typename Params>
struct TapScatter {
  Params p;
  Batched d_out;

  template <typename Add>
  JAXOPS_HD void operator()(int64_t item, int64_t point, int begin, int end, const Add& add) const {
    const int index = point % p.taps;
    const int64_t pixel = point / p.taps;
    const auto place = Sampler<Params>::place(p, p.first_pixel(item) + pixel);
    const int64_t start = pixel * p.out_pixel_stride() + p.out_tap_offset(index);
    for (int from = begin, to; from < end; from = to) {
      to = std::min(end, (from / p.run + 1) * p.run);
      const Sampler<Params> sampler(p, item, from);
      const auto tap = for_backward(sampler.template locate<float>(place, index));
      const auto shares = sampler.weights(tap);
      JAXOPS_NO_UNROLL
      for (int k = 0; k < Sampler<Params>::kCorners; ++k) {
        if (!(tap.image.inside >> k & 1)) continue;
        add(sampler.corner(tap.image, k), from, to, [&](int c) {
          const float cotangent = d_out.floats(item).load<float>(start + p.out_channel_offset(c));
          return shares.at[k] * (cotangent * weight(item, tap, index, c));
        });
      }
    }
  }

 private:
  template <typename AnyTap>
  JAXOPS_HD float weight(int64_t item, [[maybe_unused]] const AnyTap& tap, int index,
                         int channel) const {
    const auto at = [&](int64_t cell) {
      return p.kernel.floats(item).template load<float>(cell * p.channels + channel);
    };
    if constexpr (Params::kAxes == 2) {
      if (p.weighting == Weighting::kScope) {
        const Corners<float> shares = corner_weights(tap.scope.down, tap.scope.right, 1.0f);
        float sum = 0;
        JAXOPS_NO_UNROLL
        for (int k = 0; k < 4; ++k) {
          if (tap.scope.inside >> k & 1)
            sum += shares.at[k] * at(corner_index(tap.scope, k, p.cols.scope));
        }
        return sum;
      }
    }
    return p.weighting == Weighting::kFixed ? at(index) : 1;
  }
};

template <typename Params>
void input_gradient_with_resum(const Device& device, const Params& p, const ConvGradients& g,
                               Call& call) {
  const TapScatter<Params> scatter{p, g.d_out};
  const int64_t corners = int64_t{Sampler<Params>::kCorners} * (p.channels / p.run);
  const Float64Resum resum(call, {g.d_x, product(p.shape_of(&Axis::size, 1)), p.channels,
                                  product({p.pixels, p.taps}), corners});
  resum.find_contended_pixels(device, scatter, /*adds_to_out=*/!g.d_x_is_zero);
  input_gradient(device, p, g);
  resum.resum_contended_pixels(device, scatter);
}

template void input_gradient_with_resum(const Device&, const ConvParams&, const ConvGradients&,
                                        Call&);
template void input_gradient_with_resum(const Device&, const VolumeParams&, const ConvGradients&,
                                        Call&);

}  // namespace jaxops::deform

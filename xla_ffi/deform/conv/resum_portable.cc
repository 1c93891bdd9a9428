// The gradient of x, with the pixels that very many taps read summed again in float64.
#include "core/parallel/float64_resum.h"
#include "deform/conv/math.h"

namespace jaxops::deform {

// A point is one tap of one output pixel, and for each corner of its cell
// d_x[corner, c] += the corner's weight * mask * the tap's weight in channel c * its cotangent.
struct TapScatter {
  ConvParams p;
  Batched d_out;

  template <typename Add>
  JAXOPS_HD void operator()(int64_t item, int64_t point, int begin, int end, const Add& add) const {
    const int index = point % p.taps;
    const int64_t pixel = point / p.taps, place = p.first_pixel(item) + pixel;
    const int64_t start = pixel * p.out_pixel_stride() + (p.weighting == Weighting::kIm2col) *
                                                             int64_t{index} *
                                                             p.column_width.value();
    for (int from = begin, to; from < end; from = to) {
      to = std::min(end, (from / p.run + 1) * p.run);
      const Tap<float> tap =
          for_backward(TapLocator(p, item, from)
                           .locate<float>(place / p.cols.out_size, place % p.cols.out_size, index,
                                          bool{p.offsets}, bool{p.kernel_offsets}));
      each_corner(tap.image, tap.mask, p.cols.size, [&](int64_t corner, float share) {
        add(corner, from, to, [&](int c) {
          const float cotangent = d_out.floats(item).load<float>(start + p.out_channel_offset(c));
          return share * (cotangent * weight(item, tap, index, c));
        });
      });
    }
  }

 private:
  // Calls body(corner, its weight) for those in a plane of this width.
  template <typename Body>
  static JAXOPS_HD void each_corner(const Cell<float>& cell, float scale, int width,
                                    const Body& body) {
    const Corners<float> shares = corner_weights(cell.down, cell.right, scale);
    JAXOPS_NO_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (cell.inside >> k & 1)
        body(int64_t{cell.row + k / 2} * width + cell.col + k % 2, shares.at[k]);
    }
  }

  JAXOPS_HD float weight(int64_t item, const Tap<float>& tap, int index, int channel) const {
    const auto at = [&](int64_t cell) {
      return p.kernel.floats(item).load<float>(cell * p.channels + channel);
    };
    if (p.weighting != Weighting::kScope) return p.weighting == Weighting::kFixed ? at(index) : 1;
    float sum = 0;
    each_corner(tap.scope, 1, p.cols.scope,
                [&](int64_t cell, float share) { sum += share * at(cell); });
    return sum;
  }
};

void input_gradient_with_resum(const Device& device, const ConvParams& p, const ConvGradients& g,
                               Call& call) {
  const TapScatter scatter{p, g.d_out};
  const Float64Resum resum(call, {g.d_x, int64_t{p.rows.size} * p.cols.size, p.channels,
                                  product({p.pixels, p.taps}), int64_t{4} * (p.channels / p.run)});
  resum.find_contended_pixels(device, scatter, /*adds_to_out=*/!g.d_x_is_zero);
  input_gradient(device, p, g);
  resum.resum_contended_pixels(device, scatter);
}

}  // namespace jaxops::deform

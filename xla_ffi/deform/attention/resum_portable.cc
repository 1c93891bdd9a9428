// The gradient of `value`, with the pixels that very many points read summed again in float64.
#include "core/parallel/float64_resum.h"
#include "deform/attention/math.h"

namespace jaxops::deform {

// To the resum, each head of a pixel is a pixel of its own, and the points of all rows are one
// list.
struct AttentionScatter {
  AttentionParams p;

  template <typename Add>
  JAXOPS_HD void operator()(int64_t item, int64_t point, int begin, int end, const Add& add) const {
    const int64_t row = point / p.points;
    const auto terms = AttentionPoints<float>(p, item).locate(row, point % p.points).terms();
    const AnyFloats dy = p.y.floats(item);
    JAXOPS_NO_UNROLL
    for (int k = 0; k < kCellCorners; ++k) {
      if (terms.pixels.at[k] == kAbsentPixel) continue;
      add(int64_t{terms.pixels.at[k]} * p.heads + row % p.heads, begin, end,
          [&](int c) { return terms.weights.at[k] * dy.load<float>(row * p.channels + c); });
    }
  }
};

void scatter_value_gradient_with_resum(const Device& device, const AttentionParams& p, Call& call) {
  const Float64Resum resum(call, {p.d_value, int64_t{p.pixels} * p.heads, p.channels,
                                  p.rows() * p.points, kCellCorners, merged_terms(p)});
  if (int64_t{p.queries} * p.points <= resum.harmless_terms())
    return scatter_value_gradient(device, p);
  resum.find_contended_pixels(device, AttentionScatter{p}, /*adds_to_out=*/false);
  scatter_value_gradient(device, p);
  resum.resum_contended_pixels(device, AttentionScatter{p});
}

}  // namespace jaxops::deform

// The gradients of RoIAlign's features, with the pixels that very many samples read summed again in
// float64. Small boxes make those, such as the many equal ones that pad a list of proposals.
#include "core/parallel/float64_resum.h"
#include "sampling/roi_align/math.h"

namespace jaxops::sampling {

// With a fixed sampling ratio, a point of the resum is one sample. With an adaptive one it is a
// bin, of which only the first sample is counted. The others are at least half a pixel away from
// it, so they add few terms to its pixels.
JAXOPS_HD int points_per_bin(const RoiParams& p) {
  return std::max(p.sampling_ratio * p.sampling_ratio, 1);
}

// d_features[corner, c] += the corner's weight * dy[bin, c] / (the samples of a bin), on one level.
struct RoiScatter {
  enum Purpose { kCounting, kSumming };  // the resum's first step, or its second
  RoiParams p;
  int level;
  Purpose purpose;

  template <typename Add>
  JAXOPS_HD void operator()(int64_t item, int64_t point, int begin, int end, const Add& add) const {
    const int64_t bin_of_item = point / points_per_bin(p);
    const int index = bin_of_item / p.bins(), bin = bin_of_item % p.bins();
    if (p.level_of_roi(item, index) != level) return;
    const Roi<float> roi(p, item, index);
    const int64_t samples = int64_t{roi.samples_x()} * roi.samples_y();  // none, if it is masked
    const int64_t first = point % points_per_bin(p);
    const bool takes_whole_bin = p.sampling_ratio == 0 && purpose == kSumming;
    const int64_t last = takes_whole_bin ? samples - 1 : std::min(first, samples - 1);
    const AnyFloats dy = p.y.floats(item);
    for (int64_t sample = first; sample <= last; ++sample) {
      const auto terms = roi.terms(bin, sample);
      JAXOPS_NO_UNROLL
      for (int k = 0; k < kCellCorners; ++k) {
        if (terms.pixels.at[k] == kAbsentPixel) continue;
        add(terms.pixels.at[k], begin, end, [&](int c) {
          return terms.weights.at[k] * dy.load<float>(bin_of_item * p.channels + c);
        });
      }
    }
  }
};

void scatter_feature_gradients_with_resum(const Device& device, const RoiParams& p, Call& call) {
  const int64_t points = product({p.rois, p.bins(), points_per_bin(p)});
  std::vector<std::pair<int, Float64Resum>> levels;
  for (int l = 0; l < p.levels; ++l) {
    const PyramidLevel& level = p.pyramid[l];
    if (!level.d_features) continue;
    const Float64Resum resum(call, {level.d_features, level.height * level.width, p.channels,
                                    points, kCellCorners, merged_terms(p)});
    if (points > resum.harmless_terms()) levels.emplace_back(l, resum);
  }
  for (const auto& [l, resum] : levels)
    resum.find_contended_pixels(device, RoiScatter{p, l, RoiScatter::kCounting},
                                /*adds_to_out=*/false);
  scatter_feature_gradients(device, p);
  for (const auto& [l, resum] : levels)
    resum.resum_contended_pixels(device, RoiScatter{p, l, RoiScatter::kSumming});
}

}  // namespace jaxops::sampling

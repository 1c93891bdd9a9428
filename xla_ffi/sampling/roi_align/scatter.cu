// The gradients of RoIAlign's features on CUDA. A block scatters a run of the bins of one RoI.
#include "core/cuda/binned_scatter.cuh"
#include "sampling/roi_align/math.h"

namespace jaxops::sampling {
namespace {

template <typename T, bool kIsBinned>
__global__ void __launch_bounds__(kScatterThreads, kIsBinned ? 4 : 1)
    feature_gradient_kernel(const __grid_constant__ RoiParams p, const FastDivmod tiles) {
  using Real = Accumulator<T>;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  int index = blockIdx.x;
  const int first_bin = tiles.divmod(index) * kScatterTileRows;
  const Roi<Real> roi(p, item, index);
  const Batched& d_features = roi.level().d_features;
  if (!d_features) return;
  const ScatterTile<T> tile{p.crop<const T>(item, index) + first_bin * p.channels,
                            d_features.contiguous_item<Real>(item),
                            unsigned(p.channels),
                            min(kScatterTileRows, p.bins() - first_bin),
                            p.channels,
                            int64_t{roi.samples_x()} * roi.samples_y()};
  scatter_tile<kIsBinned>(
      tile, [&](int row, int64_t sample) { return roi.terms(first_bin + row, sample); });
}

bool is_binned(const RoiParams& p) {
  int pixels = 0;
  for (const PyramidLevel& level : p.pyramid) pixels = std::max(pixels, level.height * level.width);
  return suits_binned_scatter(p.y.dtype, p.channels, pixels, p.is_aligned_to(sizeof(uint4)));
}

}  // namespace

// A group of lanes adds up its share of a round's terms. With one sample in each bin, that is an
// eighth as many as a tile has bins, and in a small box they lie on one or two pixels.
int merged_terms(const RoiParams& p) {
  return is_binned(p) ? std::clamp(p.bins(), 8, kScatterTileRows) / 8 : 1;
}

void scatter_feature_gradients(const Device& device, const RoiParams& p) {
  const int64_t tiles = ceil_div(p.bins(), kScatterTileRows);
  dispatch_scatter(p.y.dtype, is_binned(p), [&](auto element, auto binned) {
    launch(device, feature_gradient_kernel<decltype(element), binned>,
           item_grid(p.rois * tiles, p.items), kScatterThreads, 0, p, FastDivmod(tiles));
  });
}

}  // namespace jaxops::sampling

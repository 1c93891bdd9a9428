// RoIAlign: the checked arguments, and what each back end provides.
//
// A region of interest (RoI) is a box on one level of a feature pyramid. It is cut into bins, and a
// bin is the mean of a grid of bilinear samples. With the box's centre c, angle θ and sides (w, h),
// all in feature pixels, and nx x ny samples in the whole box, sample (a, b) lies at
//   c + R(θ) (u, v),   u = w α,  α = (b + 1/2) / nx - 1/2,   v = h β,  β = (a + 1/2) / ny - 1/2.
// Let g be the gradient of a sample's position, and (gu, gv) = R(-θ) g. Summed over the samples,
//   d c = g,    d w = α gu,    d h = β gv,    d θ = u gv - v gu.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::sampling {

constexpr int kMaxLevels = 8;  // of one call; also in sampling/roi_align.py

struct PyramidLevel {
  Batched features;    // (height, width, channels)
  Batched d_features;  // zeroed, in the accumulator's dtype. It may be absent.
  int height, width;
  double scale;  // from the boxes' coordinates to this level's pixels
};

struct RoiParams {
  int64_t items;
  int rois, channels, bins_y, bins_x, levels;
  int sampling_ratio;  // or 0, to adapt to each box
  bool aligned, rotated;
  PyramidLevel pyramid[kMaxLevels];
  Batched boxes;           // (rois, 4 or 5), in the accumulator's dtype
  Batched level_of, mask;  // int32 and bool (rois). Each may be absent.
  Batched y;               // (rois, bins_y, bins_x, channels), or backward its cotangent
  Batched d_boxes;         // or absent

  JAXOPS_HD int bins() const { return bins_y * bins_x; }
  JAXOPS_HD int box_numbers() const { return rotated ? 5 : 4; }

  // As the caller gave it, so it may not exist.
  JAXOPS_HD int level_of_roi(int64_t item, int roi) const {
    return level_of ? level_of.item<const int>(item)[roi] : 0;
  }

  template <typename T>
  JAXOPS_HD T* crop(int64_t item, int roi) const {
    return y.item<T>(item) + int64_t{roi} * bins() * channels;
  }

  bool is_aligned_to(int bytes) const {
    return y.aligned(bytes) && std::all_of(pyramid, pyramid + levels, [&](const auto& level) {
             return level.features.aligned(bytes) && level.d_features.aligned(bytes);
           });
  }
};

// None of these is called without RoIs.
void crop_rois(const Device& device, const RoiParams& p);
void scatter_feature_gradients(const Device& device, const RoiParams& p);
void scatter_feature_gradients_with_resum(const Device& device, const RoiParams& p, Call& call);
void box_gradients(const Device& device, const RoiParams& p);

// How many terms of a contended pixel the scatter adds up before it adds them to the pixel.
int merged_terms(const RoiParams& p);

}  // namespace jaxops::sampling

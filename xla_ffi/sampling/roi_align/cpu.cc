// RoIAlign on the CPU. The crops and the boxes' gradients are parallel over RoIs. The features'
// gradients are parallel over slices of the channels, so that their sums have a fixed order.
#include "core/cpu/bilinear_rows.h"
#include "core/parallel/for_each.h"
#include "sampling/roi_align/math.h"

namespace jaxops::sampling {
namespace {

// Calls body(roi, its level's features, item, index) for every RoI.
template <typename T, typename Body>
void for_each_roi(const Device& device, const RoiParams& p, const Body& body) {
  for_each_range(device, p.items, p.rois, 1, [&](int64_t item, int index, int) {
    const Roi<Accumulator<T>> roi(p, item, index);
    const T* const features = roi.level().features.template item<const T>(item);
    body(roi, ChannelSlice<const T>{features, p.channels, p.channels}, item, index);
  });
}

// Sums a bin row by row, as `Roi::add_samples` does, for channels whose number is not a constant.
// The first row goes straight to `sum`, which saves much of the extra work in the usual small bins.
template <typename Real, typename T>
void gather_bin(const Roi<Real>& roi, int i, int j, const ChannelSlice<const T>& slice, Real* sum) {
  for (int a = 0; a < roi.samples_y(); ++a) {
    Real row[kSliceChannels];
    const bool is_first = a == 0;
    if (!is_first) std::fill_n(row, slice.channels, 0);
    roi.for_each_in_row(i, j, a, [&](const auto& sample) {
      slice.gather(sample.cell.terms(roi.sample_weight()), is_first ? sum : row);
    });
    if (is_first) continue;
    for (int c = 0; c < slice.channels; ++c) sum[c] += row[c];
  }
}

}  // namespace

void crop_rois(const Device& device, const RoiParams& p) {
  dispatch_float(p.y.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Accumulator<T>;
    for_each_roi<T>(device, p, [&](const auto& roi, const auto& features, int64_t item, int index) {
      for (int bin = 0; bin < p.bins(); ++bin) {
        T* const y = p.crop<T>(item, index) + bin * p.channels;
        write_sum_of_samples(features, y, [&](const auto& slice, Real* sum) {
          if (roi.is_invalid()) std::fill_n(sum, slice.channels, kNaN<Real>);
          gather_bin(roi, bin / p.bins_x, bin % p.bins_x, slice, sum);
        });
      }
    });
  });
}

void box_gradients(const Device& device, const RoiParams& p) {
  dispatch_float(p.y.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Accumulator<T>;
    for_each_roi<T>(device, p, [&](const auto& roi, const auto& features, int64_t item, int index) {
      typename Roi<Real>::Sums sums = {};
      const T* const dy = p.crop<const T>(item, index);
      for (int bin = 0; bin < p.bins(); ++bin) {
        roi.add_samples(bin / p.bins_x, bin % p.bins_x, sums, [&](const auto& sample, auto& row) {
          roi.add_gradient(sample, features.dots(sample.cell, dy + bin * p.channels), row);
        });
      }
      if (roi.is_invalid())
        sums.at[5] = std::any_of(dy, dy + p.bins() * p.channels, [](T c) { return widen(c) != 0; });
      roi.store_gradient(sums,
                         p.d_boxes.contiguous_item<Real>(item) + int64_t{index} * p.box_numbers());
    });
  });
}

int merged_terms(const RoiParams&) { return 1; }

void scatter_feature_gradients(const Device& device, const RoiParams& p) {
  // Every slice locates all samples again, so there are only as many as keep the threads busy. Each
  // is whole cache lines.
  const int64_t slice_channels =
      round_up(ceil_div(p.channels, ceil_div(device.threads(), p.items)), 16);
  dispatch_float(p.y.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Accumulator<T>;
    for_each_range(
        device, p.items, p.channels, slice_channels, [&](int64_t item, int begin, int end) {
          for (int index = 0; index < p.rois; ++index) {
            const Roi<Real> roi(p, item, index);
            const Batched& d_features = roi.level().d_features;
            if (!d_features) continue;
            const ChannelSlice<Real> slice{d_features.contiguous_item<Real>(item) + begin,
                                           p.channels, end - begin};
            for (int bin = 0; bin < p.bins(); ++bin) {
              const T* const dy = p.crop<const T>(item, index) + bin * p.channels + begin;
              for (int a = 0; a < roi.samples_y(); ++a) {
                roi.for_each_in_row(bin / p.bins_x, bin % p.bins_x, a, [&](const auto& sample) {
                  slice.scatter(sample.cell.terms(roi.sample_weight()), dy);
                });
              }
            }
          }
        });
  });
}

}  // namespace jaxops::sampling

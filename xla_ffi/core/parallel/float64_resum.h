// Keeps a float32 scatter-add accurate at *contended* pixels: those on which very many terms land.
//
// A float32 sum of n like terms drifts by about n / 10^8 of itself, since each addition rounds the
// same way. That is 1% if a 1080p grid is clamped to one pixel. Wider atomics would slow every call
// for the sake of the few that have such a pixel. So the scatter stays as it is, with three steps
// around it:
//   1. Before it, one point in kSampleStride is sampled, and its terms are counted for each pixel.
//   2. After it, if that found any contended pixels, their terms alone are summed again, in
//      float64.
//   3. Those sums replace the scatter's.
//
// A `Target` functor describes the terms. scatter(item, point, begin, end, add) calls add(pixel,
// from, to, term) for each pixel to whose channels [from, to), within [begin, end), the point adds
// term(channel).
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/atomic.h"
#include "core/parallel/for_each.h"

namespace jaxops {

// jaxops/_src/core/reductions.py sizes its scratch memory.
class Float64Resum {
 public:
  // A pixel is likely to be found from 128 * 32 = 4,096 terms on, where a sum has drifted by 10^-4
  // at worst, and all but certain to be found from twice as many.
  static constexpr int kSampleStride = 128, kContendedCount = 32;

  struct Target {
    Batched out;  // float32 (pixels, channels)
    int64_t pixels;
    int channels;
    int64_t points;
    int64_t pixels_per_point;  // at most
    // A scatter that first adds up so many terms of a pixel drifts that much later, so the samples
    // lie that much further apart.
    int merged_terms = 1;
  };

  Float64Resum(Call& call, const Target& target)
      : target_(target),
        items_(call.items()),
        samples_(ceil_div(target.points, stride())),
        max_rows_(std::min({product({samples_, target.pixels_per_point}) / kContendedCount + 1,
                            target.pixels, int64_t{INT32_MAX}})),
        counts_(call.scratch<int>("term_counts", product({items_, target.pixels + 1}))),
        row_of_pixel_(call.scratch<int>("row_of_pixel", product({items_, target.pixels}))),
        pixel_of_row_(call.scratch<int64_t>("pixel_of_row", product({items_, max_rows_}))),
        sums_(call.scratch<double>("float64_sums", product({items_, max_rows_, target.channels}))) {
  }

  // So many terms on one pixel need no second sum.
  int harmless_terms() const { return stride() * kContendedCount; }

  // Comes before the scatter. With `adds_to_out`, the sums start from what `out` holds now.
  template <typename Scatter>
  void find_contended_pixels(const Device& device, const Scatter& scatter, bool adds_to_out) const {
    device.zero(counts_, items_ * (target_.pixels + 1) * sizeof(int));
    for_each(device, items_, samples_, CountTerms<Scatter>{*this, scatter, adds_to_out});
  }

  // Comes after the scatter.
  template <typename Scatter>
  void resum_contended_pixels(const Device& device, const Scatter& scatter) const {
    const int64_t slices = ceil_div(target_.channels, kSliceChannels);
#ifdef __CUDACC__
    // Few threads, so that they end quickly in the usual case that nothing is contended.
    const int64_t busy = 512 * device_attribute(cudaDevAttrMultiProcessorCount);
    const int64_t parts = std::min(ceil_div(busy, items_ * slices), samples_);
    for_each(device, items_, slices * parts, Resum<Scatter>{*this, scatter, slices, parts});
#else
    // One task for all the points, so that the order of the sums is fixed.
    for_each_range(device, items_, slices, 1, [&](int64_t item, int64_t slice, int64_t) {
      Resum<Scatter>{*this, scatter, slices, 1}(item, slice);
    });
#endif
    for_each(device, items_, std::min<int64_t>(max_rows_ * target_.channels, kMaxWriters),
             WriteBack<Scatter>{*this});
  }

  template <typename Scatter>
  struct CountTerms;
  template <typename Scatter>
  struct Resum;
  template <typename Scatter>
  struct WriteBack;

 private:
  static constexpr int kSliceChannels = kIsCuda ? 1 : 32, kMaxWriters = 4096;

  JAXOPS_HD int stride() const { return kSampleStride * target_.merged_terms; }

  // An item's counts are followed by its number of contended pixels, each of which has a row of
  // sums.
  JAXOPS_HD int* counts(int64_t item) const { return counts_ + item * (target_.pixels + 1); }
  JAXOPS_HD int* rows(int64_t item) const { return counts(item) + target_.pixels; }
  JAXOPS_HD int& row_of(int64_t item, int64_t pixel) const {
    return row_of_pixel_[item * target_.pixels + pixel];
  }
  JAXOPS_HD double* sums(int64_t item, int64_t row) const {
    return sums_ + (item * max_rows_ + row) * target_.channels;
  }
  JAXOPS_HD float* out(int64_t item, int64_t pixel) const {
    return target_.out.contiguous_item<float>(item) + pixel * target_.channels;
  }

  Target target_;
  int64_t items_, samples_, max_rows_;
  int *counts_, *row_of_pixel_;
  int64_t* pixel_of_row_;
  double* sums_;
};

// Step 1. A task takes one of a stride of adjacent points, chosen by a hash, since a fixed stride
// could alias with a regular grid. The task whose term makes a pixel contended gives it a row of
// sums.
template <typename Scatter>
struct Float64Resum::CountTerms {
  Float64Resum s;
  Scatter scatter;
  bool adds_to_out;

  JAXOPS_HD void operator()(int64_t item, int64_t sample) const {
    const uint32_t mixed = uint32_t(sample) * 0x9e3779b1u;
    const int64_t point =
        sample * s.stride() + ((mixed ^ mixed >> 15) * 0x85ebca6bu >> 16) % s.stride();
    if (point >= s.target_.points) return;
    scatter(item, point, 0, s.target_.channels, [&](int64_t pixel, int, int, const auto&) {
      int* const count = s.counts(item) + pixel;
      if (atomic_load(count) >= kContendedCount || atomic_add(count, 1) != kContendedCount - 1)
        return;
      const int row = s.row_of(item, pixel) = atomic_add(s.rows(item), 1);
      s.pixel_of_row_[item * s.max_rows_ + row] = pixel;
      for (int c = 0; c < s.target_.channels; ++c)
        s.sums(item, row)[c] = adds_to_out ? s.out(item, pixel)[c] : 0;
    });
  }
};

// Step 2. A task takes a slice of the channels, for one of `parts` ranges of the points.
template <typename Scatter>
struct Float64Resum::Resum {
  Float64Resum s;
  Scatter scatter;
  int64_t slices, parts;

  JAXOPS_HD void operator()(int64_t item, int64_t task) const {
    if (*s.rows(item) == 0) return;
    const int begin = task % slices * kSliceChannels;
    const int end = std::min(begin + kSliceChannels, int{s.target_.channels});
    const int64_t range_length = ceil_div(s.target_.points, parts),
                  first = task / slices * range_length;
#ifdef __CUDA_ARCH__
    // Adjacent points mostly share their contended pixels, so a small direct-mapped cache saves
    // most atomics.
    constexpr int kCached = 8;
    double *addresses[kCached] = {}, cached[kCached] = {};
    const auto add = [&](int row, int channel, float term) {
      const int way = row % kCached;
      if (double* const address = s.sums(item, row) + channel; addresses[way] != address) {
        if (addresses[way]) atomicAdd(addresses[way], cached[way]);
        addresses[way] = address, cached[way] = 0;
      }
      cached[way] += term;
    };
#else
    const auto add = [&](int row, int channel, float term) { s.sums(item, row)[channel] += term; };
#endif
    for (int64_t point = first; point < first + range_length && point < s.target_.points; ++point) {
      scatter(item, point, begin, end, [&](int64_t pixel, int from, int to, const auto& term) {
        if (s.counts(item)[pixel] < kContendedCount) return;
        for (int c = from; c < to; ++c) add(s.row_of(item, pixel), c, term(c));
      });
    }
#ifdef __CUDA_ARCH__
    for (int way = 0; way < kCached; ++way) {
      if (addresses[way]) atomicAdd(addresses[way], cached[way]);
    }
#endif
  }
};

// Step 3. Tasks stride over the rows of sums that are in use.
template <typename>
struct Float64Resum::WriteBack {
  Float64Resum s;

  JAXOPS_HD void operator()(int64_t item, int64_t task) const {
    const int channels = s.target_.channels;
    for (int64_t i = task; i < int64_t{*s.rows(item)} * channels; i += kMaxWriters)
      s.out(item, s.pixel_of_row_[item * s.max_rows_ + i / channels])[i % channels] =
          s.sums(item, 0)[i];
  }
};

}  // namespace jaxops

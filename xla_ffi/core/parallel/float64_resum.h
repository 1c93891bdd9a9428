// Keeps the sums of a scatter accurate where very many terms land on one pixel.
//
// A float32 sum of n like terms drifts by about n / 10^8 of itself, since each addition rounds the
// same way: by 1% if a 1080p grid is clamped to one pixel. Wider atomics would slow every call for
// the sake of the few that have such a *hot* pixel. So the scatter stays as it is, and around it:
//   1. a census counts the terms of each pixel, for one point in kSampled;
//   2. if that finds any hot pixels, their terms alone are summed again, in float64;
//   3. those sums replace the scatter's.
//
// `Terms` describes the scatter. terms(item, point, begin, end, add) calls add(pixel, from, to,
// term) for each pixel to whose channels [from, to), within [begin, end), the point adds
// term(channel).
#pragma once

#include "core/ffi/call.h"
#include "core/parallel/atomic.h"
#include "core/parallel/for_each.h"

namespace jaxops {

// The size of its scratch memory is also worked out in jaxops/_core/sums.py.
class LongSums {
 public:
  // A pixel is likely to be hot from 4,096 terms on, where a sum has drifted by 10^-4 at worst, and
  // all but certain to be from twice as many.
  static constexpr int kSampled = 128, kHotCount = 32;

  struct Scatter {
    Batched out;  // float32 (pixels, channels)
    int64_t pixels;
    int channels;
    int64_t points;
    int64_t pixels_per_point;  // at most
  };

  LongSums(Call& call, const Scatter& scatter)
      : scatter_(scatter),
        items_(call.items()),
        samples_(ceil_div(scatter.points, kSampled)),
        most_rows_(std::min({product({samples_, scatter.pixels_per_point}) / kHotCount + 1,
                             scatter.pixels, int64_t{INT32_MAX}})),
        counts_(call.scratch<int>(product({items_, scatter.pixels + 1}))),
        row_of_pixel_(call.scratch<int>(product({items_, scatter.pixels}))),
        pixel_of_row_(call.scratch<int64_t>(product({items_, most_rows_}))),
        sums_(call.scratch<double>(product({items_, most_rows_, scatter.channels}))) {}

  // Comes before the scatter. With `adds_to_out`, the sums start from what `out` holds now.
  template <typename Terms>
  void take_census(const Device& device, const Terms& terms, bool adds_to_out) const {
    device.zero(counts_, items_ * (scatter_.pixels + 1) * sizeof(int));
    for_each(device, items_, samples_, Census<Terms>{*this, terms, adds_to_out});
  }

  // Comes after the scatter.
  template <typename Terms>
  void replace_hot_pixels(const Device& device, const Terms& terms) const {
    const int64_t slices = ceil_div(scatter_.channels, kSliceChannels);
#ifdef __CUDACC__
    // Few threads, so that they end quickly in the usual case that nothing is hot.
    const int64_t busy = 512 * device_attribute(cudaDevAttrMultiProcessorCount);
    const int64_t parts = std::min(ceil_div(busy, items_ * slices), samples_);
    for_each(device, items_, slices * parts, Resum<Terms>{*this, terms, slices, parts});
#else
    // One task for all the points, so that the order of the sums is fixed.
    for_each_stretch(device, items_, slices, 1, [&](int64_t item, int64_t slice, int64_t) {
      Resum<Terms>{*this, terms, slices, 1}(item, slice);
    });
#endif
    for_each(device, items_, std::min<int64_t>(most_rows_ * scatter_.channels, kMostWriters),
             Write<Terms>{*this});
  }

  template <typename Terms>
  struct Census;
  template <typename Terms>
  struct Resum;
  template <typename Terms>
  struct Write;

 private:
  static constexpr int kSliceChannels = kIsCuda ? 1 : 32, kMostWriters = 4096;

  // An item's counts are followed by its number of hot pixels, each of which has a row of sums.
  JAXOPS_HD int* counts(int64_t item) const { return counts_ + item * (scatter_.pixels + 1); }
  JAXOPS_HD int* rows(int64_t item) const { return counts(item) + scatter_.pixels; }
  JAXOPS_HD int& row_of(int64_t item, int64_t pixel) const {
    return row_of_pixel_[item * scatter_.pixels + pixel];
  }
  JAXOPS_HD double* sums(int64_t item, int64_t row) const {
    return sums_ + (item * most_rows_ + row) * scatter_.channels;
  }
  JAXOPS_HD float* out(int64_t item, int64_t pixel) const {
    return scatter_.out.own_item<float>(item) + pixel * scatter_.channels;
  }

  Scatter scatter_;
  int64_t items_, samples_, most_rows_;
  int *counts_, *row_of_pixel_;
  int64_t* pixel_of_row_;
  double* sums_;
};

// A task takes one of kSampled adjacent points. Which one varies, or a regular grid could hide.
template <typename Terms>
struct LongSums::Census {
  LongSums s;
  Terms terms;
  bool adds_to_out;

  JAXOPS_HD void operator()(int64_t item, int64_t sample) const {
    const uint32_t mixed = uint32_t(sample) * 0x9e3779b1u;
    const int64_t point =
        sample * kSampled + ((mixed ^ mixed >> 15) * 0x85ebca6bu >> 16) % kSampled;
    if (point >= s.scatter_.points) return;
    terms(item, point, 0, s.scatter_.channels, [&](int64_t pixel, int, int, const auto&) {
      int* const count = s.counts(item) + pixel;
      if (atomic_load(count) >= kHotCount || atomic_add(count, 1) != kHotCount - 1) return;
      const int row = s.row_of(item, pixel) = atomic_add(s.rows(item), 1);
      s.pixel_of_row_[item * s.most_rows_ + row] = pixel;
      for (int c = 0; c < s.scatter_.channels; ++c)
        s.sums(item, row)[c] = adds_to_out ? s.out(item, pixel)[c] : 0;
    });
  }
};

// A task takes a slice of the channels, for one of `parts` stretches of the points.
template <typename Terms>
struct LongSums::Resum {
  LongSums s;
  Terms terms;
  int64_t slices, parts;

  JAXOPS_HD void operator()(int64_t item, int64_t task) const {
    if (*s.rows(item) == 0) return;
    const int begin = task % slices * kSliceChannels;
    const int end = std::min(begin + kSliceChannels, int{s.scatter_.channels});
    const int64_t stretch = ceil_div(s.scatter_.points, parts), first = task / slices * stretch;
#ifdef __CUDA_ARCH__
    // Adjacent points mostly share their hot pixels, so a small cache saves most atomics.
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
    for (int64_t point = first; point < first + stretch && point < s.scatter_.points; ++point) {
      terms(item, point, begin, end, [&](int64_t pixel, int from, int to, const auto& term) {
        if (s.counts(item)[pixel] < kHotCount) return;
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

// Tasks stride over the sums that there are.
template <typename>
struct LongSums::Write {
  LongSums s;

  JAXOPS_HD void operator()(int64_t item, int64_t task) const {
    const int channels = s.scatter_.channels;
    for (int64_t i = task; i < int64_t{*s.rows(item)} * channels; i += kMostWriters)
      s.out(item, s.pixel_of_row_[item * s.most_rows_ + i / channels])[i % channels] =
          s.sums(item, 0)[i];
  }
};

}  // namespace jaxops

// The deformable ops on the CPU, for images and volumes alike. They are vectorised over channels,
// and their results do not depend on the number of threads.
#include <algorithm>

#include "core/cpu/simd.h"
#include "deform/conv/channel_slice_cpu.h"

namespace jaxops::deform {
namespace {

constexpr int64_t kWorkPerTask = 1 << 17;  // taps times channels: enough to outweigh scheduling

// Calls visit(slice, pixel, place) for the pixels [begin, end) of an item, which count from the
// call's first, and for every slice of channels. Pixels go in short ranges, so that all slices find
// their part of x in the cache.
template <typename T, typename Params, typename Visit>
void for_each_pixel(const Params& p, int64_t item, int64_t begin, int64_t end, Visit&& visit) {
  constexpr int64_t kRangeLength = 128;
  const int64_t first = p.first_pixel(item);
  for (; begin < end; begin += kRangeLength) {
    for (int channel = 0; channel < p.channels;) {
      const int width = std::min(kMaxSlice, p.run - channel % p.run);
      const ChannelSlice<T, Params> slice(p, item, channel, width);
      auto place = Sampler<Params>::place(p, first + begin);
      for (int64_t pixel = begin; pixel < std::min(begin + kRangeLength, end); ++pixel) {
        visit(slice, pixel, place);
        if (++place.col == p.cols.out_size) place = Sampler<Params>::place(p, first + pixel + 1);
      }
      channel += width;
    }
  }
}

// Calls visit(item, begin, end) for each item that the pixels [begin, end) of the batch touch.
template <typename Visit>
void for_each_item(const ConvParams& p, int64_t begin, int64_t end, Visit&& visit) {
  for (int64_t item = begin / p.pixels; item * p.pixels < end; ++item) {
    const int64_t base = item * p.pixels;
    visit(item, std::max<int64_t>(begin - base, 0), std::min(end - base, p.pixels));
  }
}

int64_t pixels_per_task(const ConvParams& p) {
  return ceil_div(kWorkPerTask, int64_t{p.taps} * p.channels);
}

// Runs visit(item, begin, end) in parallel over all pixels of the batch.
template <typename Visit>
void parallel_pixels(const Device& device, const ConvParams& p, const Visit& visit) {
  const int64_t total = p.items * p.pixels, step = pixels_per_task(p);
  device.parallel_for(ceil_div(total, step), [&](int64_t task) {
    for_each_item(p, task * step, std::min((task + 1) * step, total), visit);
  });
}

template <typename T, typename Params>
void forward_pixels(const Params& p, T* out, int64_t item, int64_t begin, int64_t end) {
  using Real = Accumulator<T>;
  for_each_pixel<T>(p, item, begin, end, [&](const auto& slice, int64_t pixel, const auto& place) {
    Real sum[kMaxSlice], term[kMaxSlice];
    std::fill_n(sum, slice.width, Real{0});
    for (int t = 0; t < p.taps; ++t) {
      const auto tap = slice.locate(place, t);
      slice.sample(tap, term);
      if (p.weighting == Weighting::kIm2col) {
        slice.store(term, out, pixel, t);
        continue;
      }
      slice.weigh(tap, t, term);
      for (int c = 0; c < slice.width; ++c) sum[c] += term[c];
    }
    if (p.weighting != Weighting::kIm2col) slice.store(sum, out, pixel, 0);
  });
}

// All gradients but d_x, for the pixels [begin, end) of an item. `kernel_sum` is null unless
// d_kernel is needed.
template <typename T, typename Params>
void gather_pixels(const Params& p, const ConvGradients& g, double* kernel_sum, int64_t item,
                   int64_t begin, int64_t end) {
  using Real = Accumulator<T>;
  constexpr int kAxes = Params::kAxes;
  const auto cleared = [&](const Batched& result, int64_t per_tap) {
    Real* data = result.item<Real>(item);
    if (data) std::fill(data + begin * per_tap * p.taps, data + end * per_tap * p.taps, Real{0});
    return data;
  };
  Real* d_offsets = cleared(g.d_offsets, int64_t{p.offset_groups} * kAxes);
  Real* d_mask = cleared(g.d_mask, p.offset_groups);
  Real* d_kernel_offsets = cleared(g.d_kernel_offsets, p.scope_groups * 2);
  const T* d_out = g.d_out.item<const T>(item);
  T* columns = g.clean_columns.item<T>(item);

  for_each_pixel<T>(p, item, begin, end, [&](const auto& slice, int64_t pixel, const auto& place) {
    Real cotangent[kMaxSlice], sample[kMaxSlice];
    for (int t = 0; t < p.taps; ++t) {
      const auto tap = for_backward(slice.locate(place, t));
      slice.cotangent(d_out, pixel, t, cotangent);
      const bool has_cotangent =
          !tap.is_invalid ||
          std::any_of(cotangent, cotangent + slice.width, [](Real value) { return value != 0; });
      if (columns || kernel_sum || d_kernel_offsets) {
        slice.sample(tap, sample);
        if (columns) slice.store(sample, columns, pixel, t);
        for (int c = 0; c < slice.width; ++c) sample[c] *= cotangent[c];
      }
      if (kernel_sum) slice.scatter_to_kernel(tap, t, sample, kernel_sum);
      if constexpr (kAxes == 2) {
        if (d_kernel_offsets) {
          const Interpolated<Real> d =
              scope_gradient(tap, slice.scope_dots(tap, sample), has_cotangent);
          Real* const pair = d_kernel_offsets + 2 * slice.sampler.taps.scope_index(pixel, t);
          pair[0] += d.row_slope, pair[1] += d.col_slope;
        }
      }
      if (d_offsets || d_mask) {
        slice.weigh(tap, t, cotangent);
        const auto d = slice.sampler.gradient(tap, slice.image_dots(tap, cotangent), has_cotangent);
        const int64_t index = slice.sampler.taps.offset_index(pixel, t);
        if (d_mask) d_mask[index] += d.at[kAxes];
        for (int a = 0; d_offsets && a < kAxes; ++a) d_offsets[kAxes * index + a] += d.at[a];
      }
    }
  });
}

// Visits every tap of the item, but adds only to a *band* of its d_x: the rows of an image, or the
// planes of a volume, in [top, bottom). Half of a cell's corners lie in each of two of those.
template <typename T, typename Params>
void scatter_band(const Params& p, const ConvGradients& g, int64_t item, int top, int bottom) {
  using Real = Accumulator<T>;
  constexpr unsigned kHalf = Sampler<Params>::kCorners / 2, kFirstHalf = (1 << kHalf) - 1;
  const T* d_out = g.d_out.item<const T>(item);
  Real* d_x = g.d_x.item<Real>(item);
  const auto in_band = [&](int place) { return top <= place && place < bottom ? kFirstHalf : 0; };
  for_each_pixel<T>(p, item, 0, p.pixels, [&](const auto& slice, int64_t pixel, const auto& place) {
    Real cotangent[kMaxSlice];
    for (int t = 0; t < p.taps; ++t) {
      const auto tap = for_backward(slice.locate(place, t));
      const int start = slice.sampler.outer_start(tap.image);
      const unsigned corners = tap.image.inside & (in_band(start) | in_band(start + 1) << kHalf);
      if (!corners) continue;
      slice.cotangent(d_out, pixel, t, cotangent);
      slice.weigh(tap, t, cotangent);
      slice.scatter_to_image(tap, corners, cotangent, d_x);
    }
  });
}

template <typename T, typename Params>
void gather(const Device& device, const Params& p, const ConvGradients& g, Call& call) {
  const auto visit = [&](double* kernel_sum) {
    return [&p, &g, kernel_sum](int64_t item, int64_t begin, int64_t end) {
      with_widest_simd([&] { gather_pixels<T>(p, g, kernel_sum, item, begin, end); });
    };
  };
  if (!g.d_kernel) return parallel_pixels(device, p, visit(nullptr));

  // Each kernel's pixels are cut into parts with a sum of their own, added up in a fixed order.
  const int64_t size = p.kernel_size();
  const int64_t items = p.items / g.kernel_items, pixels = items * p.pixels;
  const int64_t parts = std::min(g.sums_per_kernel(), ceil_div(pixels, pixels_per_task(p)));
  const int64_t step = ceil_div(pixels, parts);
  double* sums = call.scratch<double>("kernel_sums", g.kernel_items * parts * size);
  device.parallel_for(g.kernel_items * parts, [&](int64_t task) {
    const int64_t base = task / parts * pixels, begin = std::min(task % parts * step, pixels);
    std::fill_n(sums + task * size, size, 0.0);
    for_each_item(p, base + begin, base + std::min(begin + step, pixels),
                  visit(sums + task * size));
  });
  device.parallel_for(g.kernel_items, [&](int64_t kernel) {
    double* total = sums + kernel * parts * size;
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < size; ++i) total[i] += total[part * size + i];
    }
    std::copy_n(total, size, g.d_kernel.item<Accumulator<T>>(kernel * items));
  });
}

template <typename Params>
void run_forward(const Device& device, const Params& p, const Batched& out) {
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_pixels(device, p, [&](int64_t item, int64_t begin, int64_t end) {
      with_widest_simd([&] { forward_pixels(p, out.item<T>(item), item, begin, end); });
    });
  });
}

// A task owns a band of one item's d_x, so no two tasks write to the same place.
template <typename Params>
void scatter(const Device& device, const Params& p, const ConvGradients& g) {
  const int64_t side = Sampler<Params>::outer_axis(p).size;
  const int64_t bands =
      std::min({ceil_div(device.threads(), p.items), side, ceil_div(p.pixels, pixels_per_task(p))});
  dispatch_float(p.x.dtype, [&](auto element) {
    device.parallel_for(p.items * bands, [&](int64_t task) {
      const int64_t band = task % bands;
      const int top = band * side / bands, bottom = (band + 1) * side / bands;
      with_widest_simd([&] { scatter_band<decltype(element)>(p, g, task / bands, top, bottom); });
    });
  });
}

}  // namespace

void forward(const Device& device, const ConvParams& p, const Batched& out) {
  run_forward(device, p, out);
}

void forward(const Device& device, const VolumeParams& p, const Batched& out) {
  run_forward(device, p, out);
}

void other_gradients(const Device& device, const ConvParams& p, const ConvGradients& g,
                     Call& call) {
  dispatch_float(p.x.dtype, [&](auto element) { gather<decltype(element)>(device, p, g, call); });
}

void other_gradients(const Device& device, const VolumeParams& p, const ConvGradients& g,
                     Call& call) {
  dispatch_float(p.x.dtype, [&](auto element) { gather<decltype(element)>(device, p, g, call); });
}

void input_gradient(const Device& device, const ConvParams& p, const ConvGradients& g) {
  scatter(device, p, g);
}

void input_gradient(const Device& device, const VolumeParams& p, const ConvGradients& g) {
  scatter(device, p, g);
}

}  // namespace jaxops::deform

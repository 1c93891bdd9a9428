// The deformable ops on the CPU, vectorised over channels. The results do not depend on the number
// of threads.
#include <algorithm>

#include "core/cpu/simd.h"
#include "deform/conv/math.h"

namespace jaxops::deform {
namespace {

constexpr int kMaxSlice = 256;             // channels in flight, in arrays on the stack
constexpr int64_t kWorkPerTask = 1 << 17;  // taps times channels: enough to outweigh scheduling

// One item's arrays, restricted to `width` channels from `channel` on, all within one run.
template <typename T>
class ChannelSlice {
 public:
  using Real = Accumulator<T>;

  ChannelSlice(const ConvParams& p, int64_t item, int channel, int width)
      : taps(p, item, channel),
        channel(channel),
        width(width),
        p_(p),
        x_(p.x.item<const T>(item) + channel),
        kernel_(p.kernel ? p.kernel.item<const T>(item) + channel : nullptr) {}

  Tap<Real> locate(int row, int col, int tap) const {
    return taps.locate<Real>(row, col, tap, bool{p_.offsets}, bool{p_.kernel_offsets});
  }

  int64_t corner_offset(const Cell<Real>& cell, int k, int plane_width) const {
    return (int64_t{cell.row + k / 2} * plane_width + cell.col + k % 2) * p_.channels;
  }

  void sample(const Tap<Real>& tap, Real* out) const {
    interpolate_channels(x_, p_.cols.size, tap.image, tap.mask, out);
  }

  // Multiplies `values` by the tap's weights.
  void weigh(const Tap<Real>& tap, int index, Real* values) const {
    if (p_.weighting == Weighting::kFixed) {
      const T* weights = kernel_ + int64_t{index} * p_.channels;
      for (int c = 0; c < width; ++c) values[c] *= widen(weights[c]);
    } else if (p_.weighting == Weighting::kScope) {
      Real weights[kMaxSlice];
      interpolate_channels(kernel_, p_.cols.scope, tap.scope, 1, weights);
      for (int c = 0; c < width; ++c) values[c] *= weights[c];
    }
  }

  // Reads the cotangent of a tap's term; `pixel` counts from the call's first.
  void cotangent(const T* d_out, int64_t pixel, int tap, Real* out) const {
    const T* source = d_out + out_offset(pixel, tap);
    for (int c = 0; c < width; ++c) out[c] = widen(source[c]);
  }

  void store(const Real* values, T* out, int64_t pixel, int tap) const {
    T* target = out + out_offset(pixel, tap);
    for (int c = 0; c < width; ++c) target[c] = narrow<T>(values[c]);
  }

  Corners<Real> image_dots(const Tap<Real>& tap, const Real* values) const {
    return dots(x_, p_.cols.size, tap.image, values);
  }
  Corners<Real> scope_dots(const Tap<Real>& tap, const Real* values) const {
    return dots(kernel_, p_.cols.scope, tap.scope, values);
  }

  // The transpose of `interpolate_channels`, for the corners in the bit mask `corners`.
  template <typename Sum>
  void scatter(const Cell<Real>& cell, unsigned corners, Real scale, const Real* values, Sum* plane,
               int plane_width) const {
    const Corners<Real> weights = corner_weights(cell.down, cell.right, scale);
    for (int k = 0; k < 4; ++k) {
      if (!(corners >> k & 1)) continue;
      Sum* __restrict target = plane + corner_offset(cell, k, plane_width) + channel;
      for (int c = 0; c < width; ++c) target[c] += weights.at[k] * values[c];
    }
  }

  const TapLocator taps;
  const int channel, width;

 private:
  static constexpr T kZeros[kMaxSlice] = {};

  int64_t out_offset(int64_t pixel, int tap) const {
    const int64_t along =
        p_.weighting == Weighting::kIm2col ? int64_t{tap} * p_.column_width.value() : 0;
    return pixel * p_.out_pixel_stride() + out_channel_ + along;
  }

  const T* corner(const T* plane, int plane_width, const Cell<Real>& cell, int k) const {
    return cell.inside >> k & 1 ? plane + corner_offset(cell, k, plane_width) : kZeros;
  }

  void interpolate_channels(const T* plane, int plane_width, const Cell<Real>& cell, Real scale,
                            Real* __restrict out) const {
    const Corners<Real> w = corner_weights(cell.down, cell.right, scale);
    const T* v[4];
    for (int k = 0; k < 4; ++k) v[k] = corner(plane, plane_width, cell, k);
    for (int c = 0; c < width; ++c) {
      out[c] = w.at[0] * widen(v[0][c]) + w.at[1] * widen(v[1][c]) + w.at[2] * widen(v[2][c]) +
               w.at[3] * widen(v[3][c]);
    }
  }

  Corners<Real> dots(const T* plane, int plane_width, const Cell<Real>& cell,
                     const Real* values) const {
    const T* v[4];
    for (int k = 0; k < 4; ++k) v[k] = corner(plane, plane_width, cell, k);
    Real a = 0, b = 0, d = 0, e = 0;
#pragma omp simd reduction(+ : a, b, d, e)
    for (int c = 0; c < width; ++c) {
      a += values[c] * widen(v[0][c]);
      b += values[c] * widen(v[1][c]);
      d += values[c] * widen(v[2][c]);
      e += values[c] * widen(v[3][c]);
    }
    return {{a, b, d, e}};
  }

  const ConvParams& p_;
  const T *x_, *kernel_;
  const int64_t out_channel_ = p_.out_channel_offset(channel);
};

struct Pixel {
  int64_t index;  // from the call's first
  int row, col;
};

// Calls visit(slice, pixel) for the pixels [begin, end) of an item and every slice of channels.
// Pixels go in short ranges, so that all slices find their part of x in the cache.
template <typename T, typename Visit>
void for_each_pixel(const ConvParams& p, int64_t item, int64_t begin, int64_t end, Visit&& visit) {
  constexpr int64_t kRangeLength = 128;
  const int64_t first = p.first_pixel(item);
  for (; begin < end; begin += kRangeLength) {
    for (int channel = 0; channel < p.channels;) {
      const ChannelSlice<T> slice(p, item, channel, std::min(kMaxSlice, p.run - channel % p.run));
      Pixel pixel{begin, static_cast<int>((first + begin) / p.cols.out_size),
                  static_cast<int>((first + begin) % p.cols.out_size)};
      for (; pixel.index < std::min(begin + kRangeLength, end); ++pixel.index) {
        visit(slice, pixel);
        if (++pixel.col == p.cols.out_size) pixel = {pixel.index, pixel.row + 1, 0};
      }
      channel += slice.width;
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

template <typename T>
void forward_pixels(const ConvParams& p, T* out, int64_t item, int64_t begin, int64_t end) {
  using Real = Accumulator<T>;
  for_each_pixel<T>(p, item, begin, end, [&](const ChannelSlice<T>& slice, const Pixel& pixel) {
    Real sum[kMaxSlice], term[kMaxSlice];
    std::fill_n(sum, slice.width, Real{0});
    for (int t = 0; t < p.taps; ++t) {
      const Tap<Real> tap = slice.locate(pixel.row, pixel.col, t);
      slice.sample(tap, term);
      if (p.weighting == Weighting::kIm2col) {
        slice.store(term, out, pixel.index, t);
        continue;
      }
      slice.weigh(tap, t, term);
      for (int c = 0; c < slice.width; ++c) sum[c] += term[c];
    }
    if (p.weighting != Weighting::kIm2col) slice.store(sum, out, pixel.index, 0);
  });
}

template <typename Real>
void add_slopes(const Interpolated<Real>& gradient, Real* pair) {
  pair[0] += gradient.row_slope;
  pair[1] += gradient.col_slope;
}

// All gradients but d_x, for the pixels [begin, end) of an item. `kernel_sum` is null unless
// d_kernel is needed.
template <typename T>
void gather_pixels(const ConvParams& p, const ConvGradients& g, double* kernel_sum, int64_t item,
                   int64_t begin, int64_t end) {
  using Real = Accumulator<T>;
  const auto cleared = [&](const Batched& result, int64_t per_tap) {
    Real* data = result.item<Real>(item);
    if (data) std::fill(data + begin * per_tap * p.taps, data + end * per_tap * p.taps, Real{0});
    return data;
  };
  Real* d_offsets = cleared(g.d_offsets, p.offset_groups * 2);
  Real* d_mask = cleared(g.d_mask, p.offset_groups);
  Real* d_kernel_offsets = cleared(g.d_kernel_offsets, p.scope_groups * 2);
  const T* d_out = g.d_out.item<const T>(item);
  T* columns = g.clean_columns.item<T>(item);

  for_each_pixel<T>(p, item, begin, end, [&](const ChannelSlice<T>& slice, const Pixel& pixel) {
    Real cotangent[kMaxSlice], sample[kMaxSlice];
    for (int t = 0; t < p.taps; ++t) {
      const Tap<Real> tap = for_backward(slice.locate(pixel.row, pixel.col, t));
      slice.cotangent(d_out, pixel.index, t, cotangent);
      const bool has_cotangent =
          !tap.is_invalid ||
          std::any_of(cotangent, cotangent + slice.width, [](Real value) { return value != 0; });
      if (columns || kernel_sum || d_kernel_offsets) {
        slice.sample(tap, sample);
        if (columns) slice.store(sample, columns, pixel.index, t);
        for (int c = 0; c < slice.width; ++c) sample[c] *= cotangent[c];
      }
      if (kernel_sum) {
        const Cell<Real> cell = p.kernel_offsets ? tap.scope : pixel_cell<Real>(0, t, 1, p.taps);
        slice.scatter(cell, cell.inside, 1, sample, kernel_sum, p.cols.scope);
      }
      if (d_kernel_offsets) {
        const Interpolated<Real> d =
            scope_gradient(tap, slice.scope_dots(tap, sample), has_cotangent);
        add_slopes(d, d_kernel_offsets + 2 * slice.taps.scope_index(pixel.index, t));
      }
      if (d_offsets || d_mask) {
        slice.weigh(tap, t, cotangent);
        const Interpolated<Real> d =
            image_gradient(tap, slice.image_dots(tap, cotangent), has_cotangent);
        const int64_t index = slice.taps.offset_index(pixel.index, t);
        if (d_mask) d_mask[index] += d.value;
        if (d_offsets) add_slopes(d, d_offsets + 2 * index);
      }
    }
  });
}

// Visits every tap of the item, but adds only to the rows [top, bottom) of its d_x.
template <typename T>
void scatter_band(const ConvParams& p, const ConvGradients& g, int64_t item, int top, int bottom) {
  using Real = Accumulator<T>;
  const T* d_out = g.d_out.item<const T>(item);
  Real* d_x = g.d_x.item<Real>(item);
  for_each_pixel<T>(p, item, 0, p.pixels, [&](const ChannelSlice<T>& slice, const Pixel& pixel) {
    Real cotangent[kMaxSlice];
    for (int t = 0; t < p.taps; ++t) {
      const Tap<Real> tap = for_backward(slice.locate(pixel.row, pixel.col, t));
      const unsigned corners =
          tap.image.inside & ((top <= tap.image.row && tap.image.row < bottom ? 3 : 0) |
                              (top - 1 <= tap.image.row && tap.image.row < bottom - 1 ? 12 : 0));
      if (!corners) continue;
      slice.cotangent(d_out, pixel.index, t, cotangent);
      slice.weigh(tap, t, cotangent);
      slice.scatter(tap.image, corners, tap.mask, cotangent, d_x, p.cols.size);
    }
  });
}

template <typename T>
void gather(const Device& device, const ConvParams& p, const ConvGradients& g, Call& call) {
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

}  // namespace

void forward(const Device& device, const ConvParams& p, const Batched& out) {
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_pixels(device, p, [&](int64_t item, int64_t begin, int64_t end) {
      with_widest_simd([&] { forward_pixels(p, out.item<T>(item), item, begin, end); });
    });
  });
}

void other_gradients(const Device& device, const ConvParams& p, const ConvGradients& g,
                     Call& call) {
  dispatch_float(p.x.dtype, [&](auto element) { gather<decltype(element)>(device, p, g, call); });
}

// A task owns a band of rows of one item's d_x, so no two tasks write to the same place.
void input_gradient(const Device& device, const ConvParams& p, const ConvGradients& g) {
  const int64_t bands = std::min({ceil_div(device.threads(), p.items), int64_t{p.rows.size},
                                  ceil_div(p.pixels, pixels_per_task(p))});
  dispatch_float(p.x.dtype, [&](auto element) {
    device.parallel_for(p.items * bands, [&](int64_t task) {
      const int64_t band = task % bands;
      const int top = band * p.rows.size / bands, bottom = (band + 1) * p.rows.size / bands;
      with_widest_simd([&] { scatter_band<decltype(element)>(p, g, task / bands, top, bottom); });
    });
  });
}

}  // namespace jaxops::deform

// The photometric loss on the CPU. A task walks down a tile, one channel at a time, with the last
// rows' sums in arrays over its columns, which vectorise.
#include "core/parallel/for_each.h"
#include "losses/photometric/math.h"

namespace jaxops::losses {
namespace {

constexpr int kSpan = 64;  // columns of a tile, with its halo
constexpr int kRows = 48;

// One channel of one row of a tile. The sums are valid from the second column to the last but one.
// A masked pixel is read as 0.
template <typename Real>
struct Line {
  Real s[kSpan + 2], d[kSpan + 2], counts[kSpan + 2];  // column i is at i + 1
  Real sum_s[kSpan], spread_s[kSpan], sum_d[kSpan], spread_d[kSpan], across_count[kSpan];

  Moments<Real> across_s(int i) const { return {sum_s[i], spread_s[i]}; }
  Moments<Real> across_d(int i) const { return {sum_d[i], spread_d[i]}; }
};

template <typename T, int kHalo, bool kMasked>
class Tile {
 public:
  using Real = Accumulator<T>;
  static constexpr int kInner = kSpan - 2 * kHalo;

  static int64_t across(const PhotometricParams& p) { return ceil_div(p.width, kInner); }
  static int64_t count(const PhotometricParams& p) { return across(p) * ceil_div(p.height, kRows); }

  Tile(const PhotometricParams& p, int64_t item, int64_t index)
      : left(index % across(p) * kInner - kHalo),
        end(std::min(kSpan - kHalo, p.width - left)),
        top(index / across(p) * kRows),
        bottom(std::min(top + kRows, p.height)),
        p_(p),
        x_(p.x.item<const T>(item)),
        y_(p.y.item<const T>(item)),
        mask_(p.mask.item<const uint8_t>(item)) {
    for (int i = 0; i < kSpan; ++i) offsets_[i] = int64_t{mirrored(left + i, p.width)} * p.channels;
  }

  const Line<Real>& line(int row) const { return lines_[(row + 3) % 3]; }

  void load(int row, int channel) {
    Line<Real>& line = lines_[(row + 3) % 3];
    const int64_t start = int64_t{mirrored(row, p_.height)} * p_.width * p_.channels + channel;
    for (int i = 0; i < kSpan; ++i) {
      const Real x = widen(x_[start + offsets_[i]]), y = widen(y_[start + offsets_[i]]);
      line.s[i + 1] = x + y, line.d[i + 1] = x - y;
    }
    for (int i = 0; kMasked && i < kSpan; ++i) {
      const bool counts =
          mask_[int64_t{mirrored(row, p_.height)} * p_.width + mirrored(left + i, p_.width)];
      line.counts[i + 1] = counts;
      line.s[i + 1] = counts ? line.s[i + 1] : 0, line.d[i + 1] = counts ? line.d[i + 1] : 0;
    }
    for (int i = 0; i < kSpan; ++i) {
      const Window<Real, kMasked> window(line.counts[i], line.counts[i + 1], line.counts[i + 2]);
      const auto s = window.across(line.s[i], line.s[i + 1], line.s[i + 2]);
      const auto d = window.across(line.d[i], line.d[i + 1], line.d[i + 2]);
      if (kMasked) line.across_count[i] = line.counts[i] + line.counts[i + 1] + line.counts[i + 2];
      line.sum_s[i] = s.sum, line.spread_s[i] = s.spread;
      line.sum_d[i] = d.sum, line.spread_d[i] = d.spread;
    }
  }

  // `value` for a pixel that counts, and else 0.
  static Real if_counts(const Line<Real>& line, int i, Real value) {
    return !kMasked || line.counts[i + 1] != 0 ? value : 0;
  }

  // Calls body(i, s, d, gain) for the windows of the middle one of the last three rows.
  template <typename Body>
  void windows(int row, const Body& body) const {
    const Line<Real>&a = line(row - 1), &b = line(row), &c = line(row + 1);
#pragma omp simd
    for (int i = 0; i < kSpan; ++i) window(a, b, c, i, body);
  }

  const int left, end;  // the first column, and the end of the inner ones counted from there
  const int top, bottom;

 private:
  template <typename Body>
  static void window(const Line<Real>& a, const Line<Real>& b, const Line<Real>& c, int i,
                     const Body& body) {
    const Window<Real, kMasked> window(a.across_count[i], b.across_count[i], c.across_count[i]);
    body(i, window.down(a.across_s(i), b.across_s(i), c.across_s(i)),
         window.down(a.across_d(i), b.across_d(i), c.across_d(i)), window.gain());
  }

  const PhotometricParams& p_;
  const T *const x_, *const y_;
  const uint8_t* const mask_;
  int64_t offsets_[kSpan];
  Line<Real> lines_[3] = {};
};

template <typename T, bool kMasked>
void tile_loss(const PhotometricParams& p, int64_t item, int64_t index) {
  using Real = Accumulator<T>;
  const Dissimilarity<Real> measure(p);
  Tile<T, 1, kMasked> tile(p, item, index);
  Real loss[kRows][kSpan] = {};
  for (int channel = 0; channel < p.channels; ++channel) {
    tile.load(tile.top - 1, channel);
    tile.load(tile.top, channel);
    for (int row = tile.top; row < tile.bottom; ++row) {
      tile.load(row + 1, channel);
      const Line<Real>& centres = tile.line(row);
      tile.windows(row, [&, sums = loss[row - tile.top]](int i, auto s, auto d, Real) {
        sums[i] += tile.if_counts(centres, i, measure.loss(s, d, centres.d[i + 1]));
      });
    }
  }
  for (int row = tile.top; row < tile.bottom; ++row) {
    Real* const out = p.loss.contiguous_item<Real>(item) + int64_t{row} * p.width;
    std::copy_n(loss[row - tile.top] + 1, tile.end - 1, out + (tile.left + 1));
  }
}

template <typename Real>
struct CoefficientLine {
  Real s_0[kSpan], s_1[kSpan], d_0[kSpan], d_1[kSpan];

  Coefficients<Real> at(int i) const { return {s_0[i], s_1[i], d_0[i], d_1[i]}; }
  void set(int i, const Coefficients<Real>& k) {
    s_0[i] = k.s_0, s_1[i] = k.s_1, d_0[i] = k.d_0, d_1[i] = k.d_1;
  }
};

template <typename T, bool kMasked>
void tile_gradient(const PhotometricParams& p, int64_t item, int64_t index) {
  using Real = Accumulator<T>;
  const Dissimilarity<Real> measure(p);
  Tile<T, 2, kMasked> tile(p, item, index);
  Real cotangents[kRows + 2][kSpan] = {};  // from the row above the tile on
  for (int row = std::max(tile.top - 1, 0); row < std::min(tile.bottom + 1, p.height); ++row) {
    const Real* const d_loss = p.d_loss.item<const Real>(item) + int64_t{row} * p.width;
    for (int i = std::max(-tile.left, 0); i < std::min(kSpan, p.width - tile.left); ++i) {
      cotangents[row - tile.top + 1][i] = d_loss[tile.left + i];
    }
  }
  CoefficientLine<Real> lines[3], down;
  Real d_x[kSpan], d_y[kSpan];
  for (int channel = 0; channel < p.channels; ++channel) {
    tile.load(tile.top - 2, channel);
    tile.load(tile.top - 1, channel);
    // Each step works out the windows of `row`, which complete the gradient of the row above.
    for (int row = tile.top - 1; row <= tile.bottom; ++row) {
      const int step = row - tile.top + 1, done = row - 1;
      tile.load(row + 1, channel);
      CoefficientLine<Real>& newest = lines[step % 3];
      const Line<Real>& centres = tile.line(row);
      tile.windows(row, [&](int i, auto s, auto d, Real gain) {
        newest.set(
            i, measure.coefficients(s, d, tile.if_counts(centres, i, gain * cotangents[step][i])));
      });
      if (done < tile.top) continue;
      const CoefficientLine<Real>&oldest = lines[(step - 2) % 3], &middle = lines[(step - 1) % 3];
      for (int i = 0; i < kSpan; ++i) {
        down.set(i, middle.at(i)
                        .plus(copies_in_previous(done), oldest.at(i))
                        .plus(copies_in_next(done, p.height), newest.at(i)));
      }
      const Line<Real>& pixels = tile.line(done);
      for (int i = 1; i < kSpan - 1; ++i) {
        const int column = tile.left + i;
        const auto all = down.at(i)
                             .plus(copies_in_previous(column), down.at(i - 1))
                             .plus(copies_in_next(column, p.width), down.at(i + 1));
        const auto gradient =
            measure.gradient(all, pixels.s[i + 1], pixels.d[i + 1], cotangents[step - 1][i]);
        d_x[i] = tile.if_counts(pixels, i, gradient.x),
        d_y[i] = tile.if_counts(pixels, i, gradient.y);
      }
      const auto store = [&](const Batched& gradient, const Real* values) {
        T* const out =
            gradient.contiguous_item<T>(item) + int64_t{done} * p.width * p.channels + channel;
        for (int i = 2; i < tile.end; ++i)
          out[int64_t{tile.left + i} * p.channels] = narrow<T>(values[i]);
      };
      store(p.d_x, d_x);
      if (p.d_y) store(p.d_y, d_y);
    }
  }
}

}  // namespace

void photometric_loss(const Device& device, const PhotometricParams& p) {
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_range(
        device, p.items, Tile<T, 1, false>::count(p), 1, [&](int64_t item, int64_t tile, int64_t) {
          p.mask ? tile_loss<T, true>(p, item, tile) : tile_loss<T, false>(p, item, tile);
        });
  });
}

void photometric_loss_backward(const Device& device, const PhotometricParams& p) {
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_range(
        device, p.items, Tile<T, 2, false>::count(p), 1, [&](int64_t item, int64_t tile, int64_t) {
          p.mask ? tile_gradient<T, true>(p, item, tile) : tile_gradient<T, false>(p, item, tile);
        });
  });
}

}  // namespace jaxops::losses

// The exact bilateral filter on the CPU. A task takes runs of pixels along a row, and applies one
// tap at a time to a whole run, which vectorises.
#include "core/math/fast_math.h"
#include "core/parallel/two_stage_sum.h"
#include "filtering/bilateral/params.h"

namespace jaxops::filtering {
namespace {

constexpr int kRun = 128, kPixelsPerTask = 512;

template <typename Real>
struct Run {
  const BilateralParams& p;
  const Real *x, *guide, *scales, *hole_distances;
  int pixel, at[3], count;
  bool inner;  // all its pixels, or none

  const Real* plane(const Real* planes, int index) const {
    return planes + int64_t{index} * p.pixels + pixel;
  }

  // Calls on_tap(t, offset, begin, end, h) for each tap: pixel i of [begin, end) has it at i +
  // offset, with the weight h[i]. After each row of the window, calls on_row().
  template <typename OnTap, typename OnRow>
  void walk(const OnTap& on_tap, const OnRow& on_row) const {
    const int left = p.first_tap(2, at[2], inner), right = p.end_tap(2, at[2] + count - 1, inner);
    for (int z = p.first_tap(0, at[0], inner); z < p.end_tap(0, at[0], inner); ++z) {
      for (int y = p.first_tap(1, at[1], inner); y < p.end_tap(1, at[1], inner); ++y) {
        const int last = std::min(p.radius[2], right - 1 - at[2]);
        for (int t_x = std::max(-p.radius[2], left - (at[2] + count - 1)); t_x <= last; ++t_x) {
          const int t[3] = {z - at[0], y - at[1], t_x},
                    offset = (t[0] * p.extent[1] + t[1]) * p.extent[2] + t_x;
          const int begin = std::max(left - at[2] - t_x, 0),
                    end = std::min(right - at[2] - t_x, count);
          Real base = 0, h[kRun];
          for (int a = 0; a < 3; ++a) base += t[a] * scales[a] * (t[a] * scales[a]);
          if (hole_distances) {
            const Real* const own = plane(hole_distances, 0);
            for (int i = begin; i < end; ++i) h[i] = base + own[i] + own[i + offset];
          } else {
            std::fill(h + begin, h + std::max(begin, end), base);
          }
          for (int f = 0; f < p.colours; ++f) {
            const Real *const own = plane(guide, f), scale = scales[3 + f];
            for (int i = begin; i < end; ++i) {
              const Real difference = (own[i + offset] - own[i]) * scale;
              h[i] += difference * difference;
            }
          }
          for (int i = begin; i < end; ++i) h[i] = exp_nonpositive(Real{-0.5} * h[i]);
          on_tap(t, offset, begin, end, h);
        }
        on_row();
      }
    }
  }
};

template <typename Real, typename Body>
void for_each_run(const BilateralParams& p, int64_t item, int begin, int end, const Body& body) {
  const Real* const x = p.x.item<const Real>(item);
  Run<Real> run{p,
                x,
                p.guide ? p.guide.item<const Real>(item) : x,
                p.scales.item<const Real>(item),
                p.hole_distances_of<Real>(item),
                begin,
                {},
                0,
                false};
  for (; run.pixel < end; run.pixel += run.count) {
    for (int a = 2, rest = run.pixel; a >= 0; rest /= p.extent[a--]) run.at[a] = rest % p.extent[a];
    const int column = run.at[2];
    const int border = column < p.margin[2]
                           ? p.margin[2]
                           : p.extent[2] - (p.is_inner(2, column) ? p.margin[2] : 0);
    run.count = std::min({kRun, end - run.pixel, border - column});
    run.inner = p.is_inner(0, run.at[0]) && p.is_inner(1, run.at[1]) && p.is_inner(2, column);
    body(run);
  }
}

// Sums for each pixel of a run, added up by rows of the window first, which keeps large ones
// accurate.
template <typename Real, int kPlanes>
struct RowSums {
  Real row[kPlanes][kRun] = {}, total[kPlanes][kRun] = {};

  void end_row(int plane) {
    for (int i = 0; i < kRun; ++i) total[plane][i] += row[plane][i], row[plane][i] = 0;
  }
};

template <typename Real>
void forward_run(const Run<Real>& run, int first, Real* out) {
  const BilateralParams& p = run.p;
  const int held = std::min(kGroup, p.channels - first);
  RowSums<Real, kGroup + 1> sums;
  if (run.inner) {
    run.walk(
        [&](const int*, int offset, int begin, int end, const Real* h) {
          for (int c = 0; c < held; ++c) {
            const Real* const own = run.plane(run.x, first + c);
            for (int i = begin; i < end; ++i) sums.row[c][i] += h[i] * own[i + offset];
          }
          for (int i = begin; i < end; ++i) sums.row[held][i] += h[i];
        },
        [&] {
          for (int c = 0; c <= held; ++c) sums.end_row(c);
        });
  }
  for (int c = 0; c < held + (first == 0); ++c) {
    std::copy_n(sums.total[c], run.count,
                out + int64_t{c < held ? first + c : p.channels} * p.pixels + run.pixel);
  }
}

template <typename Real>
void backward_run(const Run<Real>& run, int64_t item, int first,
                  Array<double, kScaleSums>& moments) {
  const BilateralParams& p = run.p;
  const Real* const cotangents = p.sums.item<const Real>(item);
  const int channels = std::min(kGroup, p.channels - first),
            colours = std::min(kGroup, p.colours - first);
  RowSums<Real, kGroup> values, pulls;
  run.walk(
      [&](const int* t, int offset, int begin, int end, const Real* h) {
        Real e[kRun], plain = 0;  // h times its own gradient
        const Real* const by_weight = run.plane(cotangents, p.channels);
        for (int i = begin; i < end; ++i) e[i] = by_weight[i] + by_weight[i + offset];
        for (int c = 0; c < p.channels; ++c) {
          const Real *const own = run.plane(run.x, c), *const by_value = run.plane(cotangents, c);
          for (int i = begin; i < end; ++i)
            e[i] += by_value[i] * own[i + offset] + own[i] * by_value[i + offset];
        }
#pragma omp simd reduction(+ : plain)
        for (int i = begin; i < end; ++i) plain += e[i] *= h[i];
        for (int a = 0; a < 3; ++a) moments.at[a] += double(t[a]) * t[a] * plain;
        for (int c = 0; c < channels; ++c) {
          const Real* const by_value = run.plane(cotangents, first + c);
          for (int i = begin; i < end; ++i) values.row[c][i] += h[i] * by_value[i + offset];
        }
        for (int f = 0; f < colours; ++f) {
          const Real* const own = run.plane(run.guide, first + f);
          Real squares = 0;
#pragma omp simd reduction(+ : squares)
          for (int i = begin; i < end; ++i) {
            const Real difference = own[i + offset] - own[i], pull = e[i] * difference;
            pulls.row[f][i] += pull;
            squares += pull * difference;
          }
          moments.at[3 + f] += squares;
        }
      },
      [&] {
        for (int c = 0; c < std::max(channels, colours); ++c) values.end_row(c), pulls.end_row(c);
      });
  for (int c = 0; c < std::max(channels, colours); ++c) {
    for (int i = 0; i < run.count; ++i)
      store_gradients(p, item, first + c, run.pixel + i, run.scales, values.total[c][i],
                      pulls.total[c][i]);
  }
}

template <typename Body>
void dispatch_real(const BilateralParams& p, Body&& body) {
  p.x.dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

}  // namespace

void bilateral_sums(const Device& device, const BilateralParams& p) {
  const int groups = ceil_div(p.channels, kGroup);
  dispatch_real(p, [&](auto real) {
    using Real = decltype(real);
    for_each_range(
        device, p.items * groups, p.pixels, kPixelsPerTask, [&](int64_t group, int begin, int end) {
          for_each_run<Real>(p, group / groups, begin, end, [&](const Run<Real>& run) {
            forward_run(run, group % groups * kGroup, p.sums.contiguous_item<Real>(group / groups));
          });
        });
  });
}

void bilateral_sums_backward(const Device& device, const BilateralParams& p, Call& call) {
  const int groups = p.groups();
  dispatch_real(p, [&](auto real) {
    using Real = decltype(real);
    const TwoStageSum<Real, kScaleSums> sums(call, p.moments, p.items * groups, p.pixels,
                                             p.pixels / kPixelsPerTask);
    sums.sum_ranges(device, p.pixels, [&](int64_t group, int begin, int end) {
      Array<double, kScaleSums> moments = {};
      for_each_run<Real>(p, group / groups, begin, end, [&](const Run<Real>& run) {
        backward_run(run, group / groups, group % groups * kGroup, moments);
      });
      return moments;
    });
  });
}

}  // namespace jaxops::filtering

// The smoothness loss on the CPU: parallel over ranges of pixels, and vectorised along a row.
#include "core/parallel/two_stage_sum.h"
#include "losses/smoothness/math.h"

namespace jaxops::losses {
namespace {

constexpr int kPixelsPerTask = 8192, kRun = 256;

// A run of pixels in one row of an item.
template <typename T>
struct Run {
  using Real = Accumulator<T>;
  const SmoothnessParams& p;
  const Real* disparity;
  const T* image;
  int pixel, row, column, count;

  // Calls body(i, edge) for the pixels of the run that have a neighbour in this direction.
  template <typename Body>
  void edges(int down, int across, const MeanFactors<Real>& factors, const Body& body) const {
    if (row + down < 0 || row + down >= p.height) return;
    const int begin = column + across < 0, end = std::min(count, p.width - column - across);
    const int offset = down * p.width + across;
    Real contrast[kRun];
    const auto add_up = [&](auto channels) {
      for (int i = begin; i < end; ++i) {
        const T *const own = image + int64_t{i} * channels, *const other =
                                                                own + int64_t{offset} * channels;
        Real sum = 0;
        for (int c = 0; c < channels; ++c) sum += std::abs(widen(own[c]) - widen(other[c]));
        contrast[i] = sum * factors.channel;
      }
    };
    p.channels == 3 ? add_up(std::integral_constant<int, 3>{}) : add_up(p.channels);
    const Real factor = down ? factors.down : factors.across;
    for (int i = begin; i < end; ++i)
      body(i, Edge<Real>(disparity[i] - disparity[i + offset], contrast[i], factor));
  }
};

template <typename T, typename Body>
void for_each_run(const SmoothnessParams& p, int64_t item, int begin, int end, const Body& body) {
  while (begin < end) {
    const int column = begin % p.width, count = std::min({kRun, end - begin, p.width - column});
    body(Run<T>{p, p.disparity.item<const Accumulator<T>>(item) + begin,
                p.image.item<const T>(item) + int64_t{begin} * p.channels, begin, begin / p.width,
                column, count});
    begin += count;
  }
}

template <typename T>
Array<double, kSummaries> forward_range(const SmoothnessParams& p, int64_t item, int begin,
                                        int end) {
  using Real = Accumulator<T>;
  const MeanFactors<Real> factors(p);
  Array<double, kSummaries> terms = {};
  for_each_run<T>(p, item, begin, end, [&](const Run<T>& run) {
    Real costs[kRun] = {}, roughness = 0, mean = 0;
    for (int down : {0, 1})
      run.edges(down, 1 - down, factors, [&](int i, Edge<Real> edge) { costs[i] += edge.cost(); });
#pragma omp simd reduction(+ : roughness, mean)
    for (int i = 0; i < run.count; ++i)
      roughness += costs[i], mean += factors.pixel * run.disparity[i];
    terms += Array<Real, kSummaries>{{roughness, mean}};
  });
  return terms;
}

template <typename T>
void backward_range(const SmoothnessParams& p, int64_t item, int begin, int end) {
  using Real = Accumulator<T>;
  constexpr int kDirections[4][2] = {{0, 1}, {1, 0}, {0, -1}, {-1, 0}};
  const MeanFactors<Real> factors(p);
  const Real* const cotangent = p.d_summary.item<const Real>(item);
  const Real by_roughness = cotangent[kRoughness], by_mean = cotangent[kMean] * factors.pixel;
  for_each_run<T>(p, item, begin, end, [&](const Run<T>& run) {
    Real slopes[kRun] = {}, costs[4][kRun] = {};
    for (int n = 0; n < 4; ++n) {
      run.edges(kDirections[n][0], kDirections[n][1], factors, [&](int i, Edge<Real> edge) {
        slopes[i] += edge.by_disparity();
        costs[n][i] = edge.cost();
      });
    }
    if (p.d_disparity) {
      Real* const out = p.d_disparity.contiguous_item<Real>(item) + run.pixel;
      for (int i = 0; i < run.count; ++i) out[i] = by_roughness * slopes[i] + by_mean;
    }
    if (!p.d_image) return;
    T* const out = p.d_image.contiguous_item<T>(item) + int64_t{run.pixel} * p.channels;
    for (int64_t i = 0, place = 0; i < run.count; ++i) {
      for (int c = 0; c < p.channels; ++c, ++place) {
        Real sum = 0;
        for (int n = 0; n < 4; ++n) {
          if (costs[n][i] == 0) continue;  // as it is where there is no neighbour
          const int64_t offset =
              int64_t{kDirections[n][0] * p.width + kDirections[n][1]} * p.channels;
          sum -= costs[n][i] * sign(widen(run.image[place]) - widen(run.image[place + offset]));
        }
        out[place] = narrow<T>(by_roughness * factors.channel * sum);
      }
    }
  });
}

}  // namespace

void smoothness_loss(const Device& device, const SmoothnessParams& p, Call& call) {
  dispatch_float(p.image.dtype, [&](auto element) {
    using T = decltype(element);
    const TwoStageSum<Accumulator<T>, kSummaries> sums(call, p.summary, p.items, p.pixels(),
                                                       p.pixels() / kPixelsPerTask);
    sums.sum_ranges(device, p.pixels(), [&](int64_t item, int begin, int end) {
      return forward_range<T>(p, item, begin, end);
    });
  });
}

void smoothness_loss_backward(const Device& device, const SmoothnessParams& p) {
  dispatch_float(p.image.dtype, [&](auto element) {
    for_each_range(device, p.items, p.pixels(), kPixelsPerTask,
                   [&](int64_t item, int begin, int end) {
                     backward_range<decltype(element)>(p, item, begin, end);
                   });
  });
}

}  // namespace jaxops::losses

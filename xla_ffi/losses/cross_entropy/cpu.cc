// Cross-entropy on the CPU: parallel over rows, and vectorised over classes.
#include "core/parallel/two_stage_sum.h"
#include "losses/cross_entropy/math.h"

namespace jaxops::losses {
namespace {

constexpr int kLanes = 8;  // the floats of an AVX2 register
constexpr int64_t kLogitsPerTask = 1 << 15;

// A row's softmax statistics, which the constructor computes.
template <typename T>
class Row {
 public:
  using Real = Accumulator<T>;

  Row(const T* logits, int classes, const Real* weights, bool smoothed)
      : logits_(logits), classes_(classes), weights_(weights) {
    max_logit_ = widen(logits[0]);
    Real lanes[kLanes];
    std::fill_n(lanes, kLanes, max_logit_);
    visit([&](int lane, int c, bool) { lanes[lane] = std::max(lanes[lane], widen(logits[c])); });
    for (Real lane : lanes) max_logit_ = std::max(max_logit_, lane);
    sums.exponentials = sum([&](int c) { return exp_nonpositive(shifted(c)); });
    if (!smoothed) return;
    for (int c = 0; c < classes; ++c) {
      sums.weights += weight(c);
      sums.weighted_logits += weighted(weight(c), shifted(c));
    }
  }

  Real shifted(int c) const { return widen(logits_[c]) - max_logit_; }
  Real weight(int c) const { return weights_ ? weights_[c] : 1; }

  // Calls body(lane, class, is_new) in whole vectors: the last one overlaps the one before.
  template <typename Body>
  void visit(const Body& body) const {
    if (classes_ < kLanes) {
      for (int c = 0; c < classes_; ++c) body(c, c, true);
      return;
    }
    for (int next = 0; next < classes_; next += kLanes) {
      const int first = std::min(next, classes_ - kLanes);
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) body(lane, first + lane, first + lane >= next);
    }
  }

  RowSums<Real> sums;

 private:
  template <typename Term>
  Real sum(const Term& term) const {
    Real lanes[kLanes] = {}, total = 0;
    visit([&](int lane, int c, bool is_new) {
      const Real value = term(c);
      lanes[lane] += is_new ? value : 0;
    });
    for (Real lane : lanes) total += lane;
    return total;
  }

  const T* logits_;
  int classes_;
  const Real* weights_;
  Real max_logit_;
};

template <typename T>
Array<double, kTotals> losses(const CrossEntropyParams& p, int64_t group, int64_t begin,
                              int64_t end) {
  using Real = Accumulator<T>;
  const T* const logits = p.group<const T>(p.logits, group);
  const Real* const weights = p.group<const Real>(p.weights, group);
  const Smoothing<Real> smoothing(p);
  const AnyInts labels = p.labels.ints(group * p.items_per_group);
  Array<double, kTotals> totals = {};
  for (int64_t i = begin; i < end; ++i) {
    const Target<Real> target(p, weights, labels.load(i), smoothing);
    Real loss = target.fill_value();
    if (target.counts) {
      const Row<T> row(logits + i * p.classes, p.classes, weights, target.soft != 0);
      loss = row.sums.loss(target, row.shifted(target.label));
    }
    totals += totals_of(target, loss);
    if (!p.reduced) p.group<Real>(p.out, group)[i] = loss;
  }
  return totals;
}

template <typename T>
void gradients(const CrossEntropyParams& p, int64_t group, int64_t begin, int64_t end) {
  using Real = Accumulator<T>;
  const T* const logits = p.group<const T>(p.logits, group);
  const Real* const weights = p.group<const Real>(p.weights, group);
  const Smoothing<Real> smoothing(p);
  const AnyInts labels = p.labels.ints(group * p.items_per_group);
  for (int64_t i = begin; i < end; ++i) {
    const Target<Real> target(p, weights, labels.load(i), smoothing);
    RowGradient<Real> row_gradient(p, p.group<const Real>(p.d_out, group), i, target);
    T* const out = p.group<T>(p.out, group) + i * p.classes;
    if (!row_gradient.live) {
      std::fill_n(out, p.classes, narrow<T>(row_gradient.fill_value));
      continue;
    }
    const Row<T> row(logits + i * p.classes, p.classes, weights, target.soft != 0);
    row_gradient.normalise(row.sums);
    if (target.soft == 0) {
      row.visit([&](int, int c, bool) { out[c] = narrow<T>(row_gradient.at(c, row.shifted(c))); });
    } else {
      row.visit([&](int, int c, bool) {
        out[c] = narrow<T>(row_gradient.at(c, row.shifted(c), row.weight(c)));
      });
    }
  }
}

int64_t rows_per_task(const CrossEntropyParams& p) { return ceil_div(kLogitsPerTask, p.classes); }

}  // namespace

void cross_entropy(const Device& device, const CrossEntropyParams& p, Call& call) {
  dispatch_float(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    const auto body = [&](int64_t group, int64_t begin, int64_t end) {
      return losses<T>(p, group, begin, end);
    };
    if (!p.reduced) return for_each_range(device, p.groups, p.rows, rows_per_task(p), body);
    const TwoStageSum<Accumulator<T>, kTotals> totals(call, p.out, p.groups, p.rows,
                                                      p.rows / rows_per_task(p));
    totals.sum_ranges(device, p.rows, body);
  });
}

void cross_entropy_backward(const Device& device, const CrossEntropyParams& p) {
  dispatch_float(p.logits.dtype, [&](auto element) {
    for_each_range(device, p.groups, p.rows, rows_per_task(p),
                   [&](int64_t group, int64_t begin, int64_t end) {
                     gradients<decltype(element)>(p, group, begin, end);
                   });
  });
}

}  // namespace jaxops::losses

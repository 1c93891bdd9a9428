// The mathematics of one row of softmax cross-entropy, for both back ends.
//
// With the logits z less their maximum, class weights w, label smoothing s and C classes, class c
// has the target
//   t_c = (1 - s) w_c [c = label] + (s / C) w_c,
// and with T the sum of the targets,
//   loss = T log(sum of exp(z_c)) - sum of t_c z_c,     d loss / d z_c = T softmax(z)_c - t_c.
#pragma once

#include "core/math/fast_math.h"
#include "core/vector.h"
#include "losses/cross_entropy/params.h"

namespace jaxops::losses {

// The shares 1 - s and s / C of the targets.
template <typename Real>
struct Smoothing {
  Real kept, spread;

  explicit Smoothing(const CrossEntropyParams& p)
      : kept(1 - p.smoothing), spread(p.smoothing / p.classes) {}
};

// A row's targets: t_c = hard [c = label] + soft w_c. A row is *invalid* if its label is neither a
// class nor the ignored value, and the caller asked for NaN there.
template <typename Real>
struct Target {
  int label;  // safe to index with, even if the row does not count
  bool counts, invalid;
  Real weight, hard, soft;

  JAXOPS_HD Target(const CrossEntropyParams& p, const Real* weights, int64_t given,
                   Smoothing<Real> smoothing) {
    const bool ignored = p.has_ignored && given == p.ignored;
    counts = !ignored && static_cast<uint64_t>(given) < static_cast<uint64_t>(p.classes);
    invalid = !counts && !ignored && p.invalid_is_nan;
    label = counts ? given : 0;
    weight = weights ? weights[label] : 1;
    hard = smoothing.kept * weight;
    soft = smoothing.spread;
  }

  // The value of every result of a row that does not count.
  JAXOPS_HD Real fill_value() const { return invalid ? kNaN<Real> : 0; }
};

// A term of the loss. One with no target is dropped, since the logit may be -inf.
template <typename Real>
JAXOPS_HD Real weighted(Real target, Real shifted_logit) {
  return target == 0 ? 0 : target * shifted_logit;
}

// Sums over the classes of a row whose greatest logit has been subtracted.
template <typename Real>
struct RowSums {
  Real exponentials = 0;
  Real weights = 0, weighted_logits = 0;  // needed with smoothing only

  JAXOPS_HD Real mass(const Target<Real>& t) const { return t.hard + t.soft * weights; }

  JAXOPS_HD Real loss(const Target<Real>& t, Real shifted_at_label) const {
    return mass(t) * std::log(exponentials) - weighted(t.hard, shifted_at_label) -
           t.soft * weighted_logits;
  }
};

template <typename Real>
JAXOPS_HD Array<Real, kTotals> totals_of(const Target<Real>& t, Real loss) {
  return {{t.counts ? loss : 0, t.counts ? t.weight : 0, t.fill_value()}};
}

// The gradient of a row's logits: the loss's cotangent times (T softmax(z)_c - t_c).
template <typename Real>
class RowGradient {
 public:
  JAXOPS_HD RowGradient(const CrossEntropyParams& p, const Real* d_out, int64_t row,
                        const Target<Real>& target)
      : target_(target) {
    const bool masked = d_out[p.reduced ? int64_t{kInvalid} : row] == 0;
    scale_ = d_out[p.reduced ? int64_t{kLoss} : row];
    live = target.counts && !masked;
    fill_value = masked ? 0 : target.fill_value();
  }

  // Must come before `at`.
  JAXOPS_HD void normalise(const RowSums<Real>& sums) {
    gain_ = sums.mass(target_) * fast_reciprocal(sums.exponentials);
  }

  // Without smoothing, and with.
  JAXOPS_HD Real at(int c, Real shifted_logit) const {
    return scale_ * (gain_ * exp_nonpositive(shifted_logit) - hard(c));
  }
  JAXOPS_HD Real at(int c, Real shifted_logit, Real weight) const {
    return scale_ * (gain_ * exp_nonpositive(shifted_logit) - (hard(c) + target_.soft * weight));
  }

  bool live;        // whether the row counts and has a cotangent
  Real fill_value;  // the gradient of every class, unless the row is live

 private:
  JAXOPS_HD Real hard(int c) const { return c == target_.label ? target_.hard : 0; }

  Target<Real> target_;
  Real scale_, gain_ = 0;
};

}  // namespace jaxops::losses

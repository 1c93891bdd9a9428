// Softmax cross-entropy: its checked arguments, and the mathematics of one row.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "core/math/fast_math.h"
#include "core/terms.h"

namespace jaxops::losses {

// A reduced loss is three sums: of the valid rows' losses, of their weights, and of what invalid
// rows add, which is NaN or 0. The last one's cotangent is that of the final loss, unscaled.
enum Total { kLoss, kDivisor, kInvalid, kTotals };

// The op's own batch is contiguous, so all its rows form one *group*; vmap makes several.
struct CrossEntropy {
  int64_t groups, items_per_group, rows;
  int classes;
  Batched logits, labels, weights;  // weights may be absent
  bool reduced, has_ignored, invalid_is_nan;
  int64_t ignored;
  double smoothing;
  Batched out;    // the losses or totals; backward, the gradient
  Batched d_out;  // backward only

  template <typename T>
  JAXOPS_HD T* group(const Batched& buffer, int64_t index) const {
    return buffer.item<T>(index * items_per_group);
  }
};

template <typename Real>
struct Smoothing {
  Real kept, spread;

  explicit Smoothing(const CrossEntropy& p)
      : kept(1 - p.smoothing), spread(p.smoothing / p.classes) {}
};

// What a row's label asks for: class c has the target `hard [c = label] + soft w_c`.
template <typename Real>
struct Target {
  int label;  // safe to index with, even if the row does not count
  bool counts, invalid;
  Real weight, hard, soft;

  JAXOPS_HD Target(const CrossEntropy& p, const Real* weights, int64_t given,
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
  JAXOPS_HD Real blank() const { return invalid ? kNaN<Real> : 0; }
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
JAXOPS_HD Terms<Real, kTotals> totals_of(const Target<Real>& t, Real loss) {
  return {{t.counts ? loss : 0, t.counts ? t.weight : 0, t.blank()}};
}

// The gradient of a row: its cotangent times (softmax * the targets' sum - targets).
template <typename Real>
class RowGradient {
 public:
  JAXOPS_HD RowGradient(const CrossEntropy& p, const Real* d_out, int64_t row,
                        const Target<Real>& target)
      : target_(target) {
    const bool masked = d_out[p.reduced ? int64_t{kInvalid} : row] == 0;
    scale_ = d_out[p.reduced ? int64_t{kLoss} : row];
    live = target.counts && !masked;
    blank = masked ? 0 : target.blank();
  }

  JAXOPS_HD void normalise(const RowSums<Real>& sums) {
    gain_ = sums.mass(target_) * reciprocal(sums.exponentials);
  }

  // Without smoothing, and with.
  JAXOPS_HD Real at(int c, Real shifted_logit) const {
    return scale_ * (gain_ * decay(shifted_logit) - hard(c));
  }
  JAXOPS_HD Real at(int c, Real shifted_logit, Real weight) const {
    return scale_ * (gain_ * decay(shifted_logit) - (hard(c) + target_.soft * weight));
  }

  bool live;
  Real blank;  // for every class, unless the row is live

 private:
  JAXOPS_HD Real hard(int c) const { return c == target_.label ? target_.hard : 0; }

  Target<Real> target_;
  Real scale_, gain_ = 0;
};

// Neither is called without rows.
void cross_entropy(const Device& device, const CrossEntropy& p, Call& call);
void cross_entropy_backward(const Device& device, const CrossEntropy& p);

}  // namespace jaxops::losses

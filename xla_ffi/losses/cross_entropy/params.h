// The checked arguments of cross_entropy, and what each back end provides for it.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::losses {

// A reduced loss is returned as three sums, which the caller combines: the losses of the rows that
// count, their weights, and a marker that is NaN if any row is invalid and otherwise 0. The
// marker's cotangent is that of the final loss, unscaled, so the backward pass can tell whether
// that was masked.
enum Total { kLoss, kDivisor, kInvalid, kTotals };

// A row is the logits of one pixel or token. The op's own batch is contiguous, so all its rows form
// one *group*, which is reduced together. `vmap` makes several groups.
struct CrossEntropyParams {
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

// Neither is called without rows.
void cross_entropy(const Device& device, const CrossEntropyParams& p, Call& call);
void cross_entropy_backward(const Device& device, const CrossEntropyParams& p);

}  // namespace jaxops::losses

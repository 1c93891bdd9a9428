// A segmented reduction over rows: each row of y is the sum, mean, maximum or first of some rows of
// x.
//
// This one call pools, merges repeated sites, interpolates and gathers. The gradients of all these
// are sums over the reversed relation, so it computes those too: a mean's with weights, and a
// maximum's with `chosen`.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::sparse {

enum class Reducer { kSum, kMean, kMax, kFirst };

struct ReduceParams {
  Reducer reducer;
  int sources, outputs, channels;
  int entries;  // of `rows`
  int width;    // without `segments`, each output has this many entries
  Batched x;
  Batched rows;      // of x; an entry outside them is absent
  Batched segments;  // the output of each entry, ascending
  Batched weights;   // of each entry, in a sum
  Batched chosen;    // for a sum: an element of x counts only for the output that this names
  Batched y;
  Batched
      residuals;  // for the backward pass: a mean's count, or the row that each element came from

  JAXOPS_HD bool picks() const { return reducer >= Reducer::kMax; }
};

void reduce_rows(const Device& device, Call& call, const ReduceParams& p);

}  // namespace jaxops::sparse

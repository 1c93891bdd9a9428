// Each output row is the sum, mean, maximum or first of some rows of x. This one call pools, merges
// repeated sites, interpolates and gathers, and it gives the gradients of all these too.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::sparse {

enum class Reducer { kSum, kMean, kMax, kFirst };

struct Reduction {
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
  Batched notes;  // a mean's number of terms, or the row that each element of y came from

  JAXOPS_HD bool picks() const { return reducer >= Reducer::kMax; }
};

void reduce_rows(const Device& device, Call& call, const Reduction& p);

}  // namespace jaxops::sparse

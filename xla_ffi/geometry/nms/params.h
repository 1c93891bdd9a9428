// The checked arguments of non-maximum suppression, and what each back end provides.
//
// The caller sorts the shapes by score. A *rank* is a position in that order. A candidate is kept
// unless a kept one of lower rank and the same label overlaps it by more than the threshold.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "geometry/outline.h"

namespace jaxops::geometry {

struct NmsParams {
  int64_t items;
  Shapes shapes;   // a masked shape neither suppresses nor is suppressed
  Batched order;   // int32 (count): the shape of each rank; any value out of range is skipped
  Batched labels;  // int32 (count, label_words), or absent
  int label_words;
  Batched thresholds;       // a scalar in the shapes' working dtype, or absent
  double common_threshold;  // for all items, if that is absent
  int max_kept;
  bool has_grid;                    // whether there is scratch memory for the grid of kept.h
  Batched indices, kept, overflow;  // int32 (max_kept), int32, bool

  // The broad phase drops pairs with an overlap of 0, so a negative threshold must act as 0 does. A
  // NaN stays, and suppresses nothing.
  template <typename Real>
  JAXOPS_HD Real threshold(int64_t item) const {
    const Real given = thresholds ? *thresholds.item<const Real>(item) : Real(common_threshold);
    return given < 0 ? 0 : given;
  }

  // The shape of this rank, or -1.
  JAXOPS_HD int candidate(int64_t item, int rank) const {
    const int index = order.item<const int32_t>(item)[rank];
    return index >= 0 && index < shapes.count ? index : -1;
  }
  JAXOPS_HD uint64_t label(int64_t item, int index) const {
    if (!labels) return 0;
    const uint32_t* words = labels.item<const uint32_t>(item) + int64_t{index} * label_words;
    return words[0] | uint64_t{words[label_words - 1]} << 32;
  }
};

// Not called without items.
void suppress(const Device& device, const NmsParams& p, Call& call);

}  // namespace jaxops::geometry

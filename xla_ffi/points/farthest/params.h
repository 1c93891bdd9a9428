// Farthest point sampling: the checked arguments, and what each back end provides.
//
// Each point keeps `nearest`, its distance to the nearest pick so far. A step lowers those by the
// latest pick, and then picks the point whose `nearest` is largest, or of equals the first.
//
// Late in the sampling, a pick is the nearest one for only a few points around it. So a large cloud
// in up to three dimensions comes with its tree, whose leaves are grouped into *buckets*. A step
// skips each bucket whose box is no nearer to the pick than its farthest point is to earlier ones.
#pragma once

#include "points/tree/tree.h"

namespace jaxops::points {

struct FarthestParams {
  int64_t items;
  DType dtype;
  Cloud cloud;
  Tree tree;      // may be absent
  Batched start;  // int32 scalar, or absent
  int samples;
  Batched picks;  // int32 (samples)

  // Of one item's `nearest`, which follows the leaves if there is a tree.
  JAXOPS_HD int64_t slots() const {
    return tree.leaves > 0 ? int64_t{tree.leaves} * kFanOut : cloud.count;
  }
};

// `nearest` is scratch memory, for all items. It is not called without samples.
void sample_farthest(const Device& device, const FarthestParams& p, void* nearest);

}  // namespace jaxops::points

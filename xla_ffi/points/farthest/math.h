// The parts of a step of farthest point sampling that both back ends share.
#pragma once

#include "points/farthest/params.h"

namespace jaxops::points {

constexpr int kMaxBuckets = 1024;  // of a CPU thread or a GPU block, which has one for each thread

// The `nearest` of a point that is not live, or has been picked.
template <typename Real>
constexpr Real kRetired = -1;

// The best point to pick, of those that it has been shown.
template <typename Real>
struct Farthest {
  Real nearest;
  uint32_t index;

  static JAXOPS_HD Farthest none() { return {kRetired<Real>, kNoPoint}; }

  JAXOPS_HD void consider(const Farthest& other) {
    const bool wins_tie = other.nearest == nearest && other.index < index && nearest >= 0;
    if (other.nearest > nearest || wins_tie) *this = other;
  }
};

// A point's `nearest` after a pick at this distance from it.
template <typename Real>
JAXOPS_HD Real lowered(Real nearest, Real distance, bool is_pick) {
  return is_pick ? kRetired<Real> : distance < nearest ? distance : nearest;
}

// The distance between two rows of a cloud. With a kDims of 0, there are `dims` coordinates.
template <int kDims, typename Real>
JAXOPS_HD Real row_distance(const Real* a, const Real* b, int dims) {
  Real sum = 0;
  for (int c = 0; c < (kDims ? kDims : dims); ++c) sum = add_square(sum, a[c] - b[c]);
  return sum;
}

// The caller's start if that is a live point, and otherwise `first_live`.
template <typename Real>
JAXOPS_HD uint32_t first_pick(const FarthestParams& p, int64_t item, uint32_t first_live) {
  const int start = p.start ? *p.start.item<const int>(item) : -1;
  return start >= 0 && p.cloud.is_live<Real>(item, start) ? start : first_live;
}

// The leaves of bucket number `bucket`, where each has so many.
struct LeafRange {
  int begin, end;

  JAXOPS_HD LeafRange(const Tree& tree, int bucket, int leaves) {
    begin = std::min(bucket * leaves, tree.leaves);
    end = std::min(begin + leaves, tree.leaves);
  }
};

template <typename Real>
struct Bucket {
  Box<Real> box;
  Farthest<Real> farthest;

  // Before the first pick.
  static JAXOPS_HD Bucket of(const ItemTree<const Real>& tree, const LeafRange& leaves) {
    Box<Real> box = Box<Real>::empty();
    for (int leaf = leaves.begin; leaf < leaves.end; ++leaf)
      box.include(tree.box(leaf / kFanOut, leaf % kFanOut));
    return {box,
            {box.lowest_index == kNoPoint ? kRetired<Real> : kInfinity<Real>, box.lowest_index}};
  }

  // The pick's own bucket always changes, even if all its points are at distance 0.
  JAXOPS_HD bool can_change(const Point<Real>& point, uint32_t pick) const {
    return (box.distance_to(point) < farthest.nearest) | (farthest.index == pick);
  }
};

}  // namespace jaxops::points

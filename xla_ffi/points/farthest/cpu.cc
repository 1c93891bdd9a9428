// Farthest point sampling on the CPU. A task takes one cloud, since its steps depend on each other.
#include "core/parallel/for_each.h"
#include "points/farthest/math.h"

namespace jaxops::points {
namespace {

// The farthest of `count` points. Two reductions vectorise, where one over pairs would not. They
// work on bits, which as signed integers are ordered as the distances are.
template <typename Real, typename IndexOf>
Farthest<Real> farthest_of(const Real* nearest, int64_t count, const IndexOf& index_of) {
  using Signed = std::make_signed_t<Bits<Real>>;
  Signed largest = -1;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, bit_cast<Signed>(nearest[i]));
  if (largest < 0) return Farthest<Real>::none();
  uint32_t index = kNoPoint;
  for (int64_t i = 0; i < count; ++i)
    index = std::min(index, index_of(i) | -uint32_t{bit_cast<Signed>(nearest[i]) != largest});
  return {bit_cast<Real>(largest), index};
}

// The loop over the steps. update(pick) lowers `nearest`, and farthest() gives the next pick.
template <typename Real, typename Update, typename Next>
void take_steps(const FarthestParams& p, int64_t item, const Update& update, const Next& farthest) {
  uint32_t* const picks = p.picks.contiguous_item<uint32_t>(item);
  uint32_t pick = first_pick<Real>(p, item, farthest().index);
  int step = 0;
  for (; step < p.samples && in_range(pick, p.cloud.count); ++step) {
    picks[step] = pick;
    update(pick);
    pick = farthest().index;
  }
  std::fill(picks + step, picks + p.samples, kNoPoint);
}

template <typename Real, int kDims>
void sample_all_points(const FarthestParams& p, int64_t item, Real* __restrict nearest) {
  const int64_t count = p.cloud.count, dims = kDims ? kDims : p.cloud.dims;
  const Real* const rows = p.cloud.row<Real>(item, 0);
  for (int64_t i = 0; i < count; ++i)
    nearest[i] = p.cloud.is_live<Real>(item, i) ? kInfinity<Real> : kRetired<Real>;
  const auto update = [&](uint32_t pick) {
    const Real* const picked = rows + pick * dims;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i)
      nearest[i] = lowered(nearest[i], row_distance<kDims>(rows + i * dims, picked, dims), false);
    nearest[pick] = kRetired<Real>;
  };
  take_steps<Real>(p, item, update, [&] {
    return farthest_of(nearest, count, [](int64_t i) { return uint32_t(i); });
  });
}

// The buckets, with each field in an array of its own, so that SIMD loops test them.
template <typename Real>
struct Buckets {
  Real low[kSpaceDims][kMaxBuckets], high[kSpaceDims][kMaxBuckets], nearest[kMaxBuckets];
  uint32_t index[kMaxBuckets];

  Bucket<Real> get(int b) const {
    return {{{{low[0][b], low[1][b], low[2][b]}}, {{high[0][b], high[1][b], high[2][b]}}, 0},
            {nearest[b], index[b]}};
  }
  void set_box(int b, const Box<Real>& box) {
    for (int a = 0; a < kSpaceDims; ++a) low[a][b] = box.low.at[a], high[a][b] = box.high.at[a];
  }
  void set_farthest(int b, const Farthest<Real>& farthest) {
    nearest[b] = farthest.nearest, index[b] = farthest.index;
  }
};

template <typename Real>
void sample_buckets(const FarthestParams& p, int64_t item, Real* __restrict nearest) {
  const auto tree = p.tree.of<const Real>(item);
  const uint32_t* const indices = p.tree.leaf_indices.item<const uint32_t>(item);
  for (int64_t i = 0; i < p.slots(); ++i)
    nearest[i] = indices[i] != kNoPoint ? kInfinity<Real> : kRetired<Real>;
  Buckets<Real> buckets;
  const int bucket_leaves = ceil_div(p.tree.leaves, kMaxBuckets);
  const int count = ceil_div(p.tree.leaves, bucket_leaves);
  for (int b = 0; b < count; ++b) {
    const Bucket<Real> bucket = Bucket<Real>::of(tree, LeafRange(p.tree, b, bucket_leaves));
    buckets.set_box(b, bucket.box);
    buckets.set_farthest(b, bucket.farthest);
  }

  const auto update_bucket = [&](int b, const Point<Real>& point, uint32_t pick) {
    const LeafRange leaves(p.tree, b, bucket_leaves);
    for (int leaf = leaves.begin; leaf < leaves.end; ++leaf) {
      Real* const own = nearest + int64_t{leaf} * kFanOut;
      for (int i = 0; i < kFanOut; ++i) {
        own[i] = lowered(own[i], distance(point, tree.point(leaf, i)),
                         tree.leaf_indices[leaf][i] == pick);
      }
    }
    const int64_t first = int64_t{leaves.begin} * kFanOut;
    buckets.set_farthest(b, farthest_of(nearest + first, int64_t{leaves.end} * kFanOut - first,
                                        [&](int64_t i) { return indices[first + i]; }));
  };
  const auto update = [&](uint32_t pick) {
    const Point<Real> point = p.cloud.point<Real>(item, pick);
    uint8_t can_change[kMaxBuckets];
    for (int b = 0; b < count; ++b) can_change[b] = buckets.get(b).can_change(point, pick);
    for (int b = 0; b < count; ++b) {
      if (can_change[b]) update_bucket(b, point, pick);
    }
  };
  take_steps<Real>(p, item, update, [&] {
    return farthest_of(buckets.nearest, count, [&](int64_t b) { return buckets.index[b]; });
  });
}

}  // namespace

void sample_farthest(const Device& device, const FarthestParams& p, void* nearest) {
  dispatch_real(p.dtype, [&](auto real) {
    using Real = decltype(real);
    for_each(device, p.items, 1, [&](int64_t item, int64_t) {
      Real* const own = static_cast<Real*>(nearest) + item * p.slots();
      if (p.tree) return sample_buckets(p, item, own);
      if (p.cloud.dims == kSpaceDims) return sample_all_points<Real, kSpaceDims>(p, item, own);
      sample_all_points<Real, 0>(p, item, own);
    });
  });
}

}  // namespace jaxops::points

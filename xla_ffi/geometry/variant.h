// The compile-time variants of the geometry kernels, and the choice among them.
#pragma once

#include "geometry/hull/math.h"

namespace jaxops::geometry {

// The outline of a 3-D box is that of its footprint. After its four corners comes one more entry,
// which is the box's (z, |height|).
constexpr int kHeightEntry = 4, kBox3dEntries = 5;

// How many entries an outline with so many corners has, in an array of this capacity.
template <int capacity>
JAXOPS_HD int outline_entries(int corners) {
  return capacity == kBox3dEntries && corners > 0 ? kBox3dEntries : corners;
}

// A dtype, the size of a thread's arrays, and how many adjacent GPU lanes take each shape. Those
// share out its hulls and the search for its rectangle, and all repeat the rest.
template <typename Real_, int capacity, int lanes = 1>
struct Variant {
  using Real = Real_;
  static constexpr int kCapacity = capacity, kLanes = lanes;
  static constexpr bool kHasHeight = capacity == kBox3dEntries;  // which only 3-D boxes use

  JAXOPS_HD static int lane() {
#ifdef __CUDA_ARCH__
    return threadIdx.x % lanes;
#else
    return 0;
#endif
  }

  // Whether this is the lane that stores a shape's results.
  JAXOPS_HD static bool is_leader() { return lane() == 0; }

  // Each lane brings a value and an index. Returns the index with the least value, or of several
  // such the lowest.
  JAXOPS_HD static int least_of_lanes([[maybe_unused]] Real value, int index) {
#ifdef __CUDA_ARCH__
    for (int step = 1; step < lanes; step *= 2) {
      const Real other = __shfl_xor_sync(own_lanes<lanes>(), value, step);
      const int other_index = __shfl_xor_sync(own_lanes<lanes>(), index, step);
      if (other < value || (other == value && other_index < index))
        value = other, index = other_index;
    }
#endif
    return index;
  }
};

// Boxes, quadrilaterals and the nine-point sets of RepPoints get small arrays, which need far less
// local memory.
constexpr int kFewPoints = 12;

// Calls `body` with the variant of one lane for shapes of up to `points` points.
template <typename Body>
void dispatch_variant(DType dtype, int points, Body&& body) {
  if (dtype == DType::kFloat64) return body(Variant<double, kMaxPoints>{});
  if (points <= kFewPoints) return body(Variant<float, kFewPoints>{});
  body(Variant<float, kMaxPoints>{});
}

}  // namespace jaxops::geometry

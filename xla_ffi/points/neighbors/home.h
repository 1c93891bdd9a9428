// A query's *home* is the leaf that it would join, if it were sorted with the points.
//
// A search offers that leaf's points first. They are nearly always close, so the search starts with
// a tight bound. Without it, it would start in any of the several large boxes that hold the query.
#pragma once

#include "points/neighbors/params.h"
#include "points/tree/morton.h"

namespace jaxops::points {

constexpr int kNoHome = -1;

// Whether a leaf's first point comes before a query in Z-order.
template <typename Real>
JAXOPS_HD bool starts_before(const ItemTree<const Real>& tree, int leaf,
                             const PointBits<Real>& query) {
  return comes_before<Real>(bit_cast<PointBits<Real>>(tree.point(leaf, 0)), query, false);
}

// Of several leaves of equal points it takes the first, whose indices are the lowest. Nearby points
// are no help to a search by index.
template <typename Real>
JAXOPS_HD int home_leaf(const SearchParams& p, const ItemTree<const Real>& tree,
                        const Point<Real>& query) {
  if (p.by_index) return kNoHome;
  const PointBits<Real> own = bits_of(query);
  int low = 0;
  for (int high = p.tree.leaves - 1; low < high;) {
    const int middle = high - (high - low) / 2;
    starts_before(tree, middle, own) ? low = middle : high = middle - 1;
  }
  return low;
}

}  // namespace jaxops::points

// A tree of bounding boxes over a cloud of up to three dimensions.
//
// The live points are sorted along a Z-order curve (morton.h), and cut into *leaves* of 32. A
// *node* holds the boxes of 32 children, which at level 0 are leaves, and above that nodes. Child i
// of node n is number 32 n + i of the level below, so the tree has no pointers: its shape follows
// from the number of points alone, and no data can lead a traversal out of it.
//
// Each box also has the lowest index among its points. That lets a search skip points that tie.
#pragma once

#include "core/ffi/device.h"
#include "points/cloud.h"

namespace jaxops::points {

constexpr int kFanOut = 32;    // a warp tests all the children of a node at once
constexpr int kMaxLevels = 6;  // enough for 2^31 points

template <typename Real>
struct Box {
  Point<Real> low, high;
  uint32_t lowest_index;

  static JAXOPS_HD Box empty() {
    return {filled<Point<Real>>(kInfinity<Real>), filled<Point<Real>>(-kInfinity<Real>), kNoPoint};
  }

  JAXOPS_HD void include(const Box& other) {
    const bool is_empty = other.lowest_index == kNoPoint;
    JAXOPS_UNROLL
    for (int a = 0; a < kSpaceDims; ++a) {
      low.at[a] = !is_empty & (other.low.at[a] < low.at[a]) ? other.low.at[a] : low.at[a];
      high.at[a] = !is_empty & (other.high.at[a] > high.at[a]) ? other.high.at[a] : high.at[a];
    }
    lowest_index = std::min(lowest_index, other.lowest_index);
  }

  // It takes the same steps as `distance`, and each of them is monotonic. So even after rounding it
  // is no more than the distance to any point in the box.
  JAXOPS_HD Real distance_to(const Point<Real>& point) const {
    const auto gap = [&](int a) {
      const Real below = low.at[a] - point.at[a], above = point.at[a] - high.at[a];
#ifdef __CUDA_ARCH__
      return fmax(fmax(below, above), Real{0});
#else
      const Real outside = below > above ? below : above;
      return outside > 0 ? outside : 0;
#endif
    };
    return squared_length(gap(0), gap(1), gap(2));
  }
};

// One item's tree. Leaves and nodes keep each coordinate in a row of 32, so that a warp or a SIMD
// loop reads it at once. A slot with no point has the index kNoPoint.
template <typename Real, typename Index = const uint32_t>
struct ItemTree {
  using Value = std::remove_const_t<Real>;
  Real (*leaf_points)[kSpaceDims][kFanOut];
  Index (*leaf_indices)[kFanOut];
  Real (*boxes)[2 * kSpaceDims][kFanOut];  // the low corner, and then the high one
  Index (*box_indices)[kFanOut];

  JAXOPS_HD Point<Value> point(int leaf, int slot) const {
    const auto& rows = leaf_points[leaf];
    return {{rows[0][slot], rows[1][slot], rows[2][slot]}};
  }

  // The tree in which each slot 0 is this one's `slot`. It spares a lane some address arithmetic.
  JAXOPS_HD ItemTree from_slot(int slot) const {
    const auto moved = [&](auto* rows) {
      using Element = std::remove_all_extents_t<std::remove_pointer_t<decltype(rows)>>;
      Element* const own = opaque(reinterpret_cast<Element*>(rows) + slot);
#ifdef __CUDA_ARCH__
      __builtin_assume(__isGlobal(own));
#endif
      return reinterpret_cast<decltype(rows)>(own);
    };
    return {moved(leaf_points), moved(leaf_indices), moved(boxes), moved(box_indices)};
  }

  // `node` counts through all levels.
  JAXOPS_HD Box<Value> box(int node, int slot) const {
    const auto& rows = boxes[node];
    return {{{rows[0][slot], rows[1][slot], rows[2][slot]}},
            {{rows[3][slot], rows[4][slot], rows[5][slot]}},
            box_indices[node][slot]};
  }
};

// The trees of a call. jaxops/_src/points/tree.py has the same sizes.
struct Tree {
  int leaves = 0;  // 0 if the call has no tree
  int levels = 0;
  int first_node[kMaxLevels + 1] = {};  // of each level, and then the end of the last
  int children[kMaxLevels] = {};        // how many all the nodes of each level have
  Batched leaf_points, leaf_indices, boxes, box_indices;

  explicit operator bool() const { return leaves > 0; }

  static int leaves_for(int points) { return points / kFanOut + 1; }
  // The levels shrink by 32, and each is rounded up.
  int stored_nodes() const { return leaves / (kFanOut - 1) + kMaxLevels; }

  // With a `Real` that is not const, it can be written.
  template <typename Real>
  JAXOPS_HD auto of(int64_t item) const {
    using Index = std::conditional_t<std::is_const_v<Real>, const uint32_t, uint32_t>;
    return ItemTree<Real, Index>{
        leaf_points.item<Real[kSpaceDims][kFanOut]>(item), leaf_indices.item<Index[kFanOut]>(item),
        boxes.item<Real[2 * kSpaceDims][kFanOut]>(item), box_indices.item<Index[kFanOut]>(item)};
  }
};

// Checks the four buffers of a tree, among a call's operands or its results.
Tree read_tree(const Call& call, Buffer::Role role, DType dtype);

void build_tree(const Device& device, Call& call, const Cloud& cloud, const Tree& tree);

}  // namespace jaxops::points

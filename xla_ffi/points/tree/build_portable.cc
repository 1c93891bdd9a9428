// Builds the tree of tree.h on either back end: it sorts the points, deals them out to the leaves,
// and then bounds one level after another.
#include "core/parallel/for_each.h"
#include "points/tree/morton.h"
#include "points/tree/tree.h"

namespace jaxops::points {
namespace {

// A task takes one point.
template <typename Real>
struct MakeRecord {
  Cloud cloud;
  SortRecord<Real>* records;
  int index_bits;

  JAXOPS_HD void operator()(int64_t item, int64_t index) const {
    Point<Real> point = filled<Point<Real>>(kInfinity<Real>);
    if (cloud.is_live<Real>(item, index)) point = cloud.point<Real>(item, index);
    SortRecord<Real> record{{}, uint32_t(item << index_bits | index)};
    // Adding 0 turns -0 into +0, or the two would lie at opposite ends of the curve.
    JAXOPS_UNROLL
    for (int a = 0; a < kSpaceDims; ++a)
      record.bits.at[a] = bit_cast<Bits<Real>>(point.at[a] + Real{0});
    records[item * cloud.count + index] = record;
  }
};

// A task takes one slot of a leaf.
template <typename Real>
struct FillLeaf {
  Tree tree;
  SortedPoints<Real> sorted;

  JAXOPS_HD void operator()(int64_t item, int64_t place) const {
    Point<Real> point = filled<Point<Real>>(kInfinity<Real>);
    uint32_t index = kNoPoint;
    if (place < sorted.count) {
      point = sorted.point(item, place);
      if (is_finite(point.at[0])) index = sorted.index(item, place);
    }
    const auto own = tree.of<Real>(item);
    const int leaf = place / kFanOut, slot = place % kFanOut;
    JAXOPS_UNROLL
    for (int a = 0; a < kSpaceDims; ++a) own.leaf_points[leaf][a][slot] = point.at[a];
    own.leaf_indices[leaf][slot] = index;
  }
};

// A task takes one slot of a node of this level, and bounds the child in it. The top level also
// fills the spare nodes after it, with empty boxes.
template <typename Real>
struct BoundChild {
  Tree tree;
  int level;

  JAXOPS_HD void operator()(int64_t item, int64_t child) const {
    const auto own = tree.of<Real>(item);
    Box<Real> box = Box<Real>::empty();
    for (int i = 0; i < kFanOut && child < tree.children(level); ++i) {
      if (level > 0) {
        box.include(own.box(tree.first_node[level - 1] + child, i));
      } else {
        box.include({own.point(child, i), own.point(child, i), own.leaf_indices[child][i]});
      }
    }
    const int node = tree.first_node[level] + child / kFanOut, slot = child % kFanOut;
    JAXOPS_UNROLL
    for (int a = 0; a < kSpaceDims; ++a) {
      own.boxes[node][a][slot] = box.low.at[a];
      own.boxes[node][kSpaceDims + a][slot] = box.high.at[a];
    }
    own.box_indices[node][slot] = box.lowest_index;
  }
};

template <typename Real>
void build(const Device& device, Call& call, const Cloud& cloud, const Tree& tree) {
  const int64_t items = call.items();
  for_each(device, items, int64_t{tree.leaves} * kFanOut,
           FillLeaf<Real>{tree, SortedPoints<Real>::of(device, call, cloud)});
  for (int level = 0; level < tree.levels; ++level) {
    const int end = level + 1 < tree.levels ? tree.first_node[level + 1] : tree.stored_nodes();
    for_each(device, items, int64_t{end - tree.first_node[level]} * kFanOut,
             BoundChild<Real>{tree, level});
  }
}

}  // namespace

template <typename Real>
SortedPoints<Real> SortedPoints<Real>::of(const Device& device, Call& call, const Cloud& cloud) {
  const int64_t items = call.items();
  const int index_bits = ceil_log2(cloud.count);
  require(items <= int64_t{1} << (32 - index_bits), "a batch of ", items, " clouds of ",
          cloud.count, " points is too large for one call: keep it under 2^31 points in all");
  auto* const records = call.scratch<SortRecord<Real>>("records", items * cloud.count);
  for_each(device, items, cloud.count, MakeRecord<Real>{cloud, records, index_bits});
  if (cloud.count > 1) sort_points(device, call, records, cloud.count, {index_bits});
  return {records, cloud.count, index_bits};
}

template struct SortedPoints<float>;
template struct SortedPoints<double>;

void build_tree(const Device& device, Call& call, const Cloud& cloud, const Tree& tree) {
  dispatch_real(tree.boxes.dtype,
                [&](auto real) { build<decltype(real)>(device, call, cloud, tree); });
}

}  // namespace jaxops::points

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

  JAXOPS_HD void operator()(int64_t item, int64_t index) const {
    SortRecord<Real> record = SortRecord<Real>::not_live(index);
    if (cloud.is_live<Real>(item, index)) record.bits = bits_of(cloud.point<Real>(item, index));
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
    // Unrolled, so that a GPU has many of the loads in flight.
    if (child < tree.children[level] && level > 0) {
      JAXOPS_UNROLL_ON_GPU
      for (int i = 0; i < kFanOut; ++i) box.include(own.box(tree.first_node[level - 1] + child, i));
    } else if (child < tree.children[level]) {
      JAXOPS_UNROLL_ON_GPU
      for (int i = 0; i < kFanOut; ++i)
        box.include({own.point(child, i), own.point(child, i), own.leaf_indices[child][i]});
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
  auto* const records = call.scratch<SortRecord<Real>>("records", items * cloud.count);
  for_each(device, items, cloud.count, MakeRecord<Real>{cloud, records});
  if (cloud.count > 1) sort_points(device, call, records, cloud.count);
  return {records, cloud.count};
}

template struct SortedPoints<float>;
template struct SortedPoints<double>;

void build_tree(const Device& device, Call& call, const Cloud& cloud, const Tree& tree) {
  dispatch_real(tree.boxes.dtype,
                [&](auto real) { build<decltype(real)>(device, call, cloud, tree); });
}

}  // namespace jaxops::points

// The FFI target that builds a cloud's tree, and the checks of a tree for the targets that use one.
#include "core/ffi/handler.h"

#include "points/tree/tree.h"

namespace jaxops::points {

Tree read_tree(const Call& call, Buffer::Role role, DType dtype) {
  const auto buffer = [&](const char* name) {
    return role == Buffer::kResult ? call.result(name) : call.operand(name);
  };
  Tree tree;
  tree.leaves = bounded("the number of leaves", buffer("leaf_indices").item_shape(2)[0], 1,
                        Tree::leaves_for(INT32_MAX));
  for (int nodes = tree.leaves; tree.levels == 0 || nodes > 1; ++tree.levels) {
    tree.children[tree.levels] = nodes;
    nodes = ceil_div(nodes, kFanOut);
    tree.first_node[tree.levels + 1] = tree.first_node[tree.levels] + nodes;
  }
  const int leaves = tree.leaves, nodes = tree.stored_nodes();
  tree.leaf_points = buffer("leaf_points").view(dtype, {leaves, kSpaceDims, kFanOut});
  tree.leaf_indices = buffer("leaf_indices").view(DType::kInt32, {leaves, kFanOut});
  tree.boxes = buffer("boxes").view(dtype, {nodes, 2 * kSpaceDims, kFanOut});
  tree.box_indices = buffer("box_indices").view(DType::kInt32, {nodes, kFanOut});
  return tree;
}

namespace {

void point_tree(const Device& device, Call& call) {
  call.declare({"points", "mask"}, {"leaf_points", "leaf_indices", "boxes", "box_indices"});
  const DType dtype = accumulator(call.operand("points").float_dtype());
  const Cloud cloud = read_cloud(call.operand("points"), call.operand("mask"), dtype);
  const Tree tree = read_tree(call, Buffer::kResult, dtype);
  require(cloud.dims <= kSpaceDims, "a tree has up to three dimensions, got ", cloud.dims);
  require(tree.leaves == Tree::leaves_for(cloud.count), "the tree does not fit the cloud");
  if (call.items() > 0) build_tree(device, call, cloud, tree);
}

JAXOPS_TARGET("jaxops_point_tree_v1", point_tree);

}  // namespace
}  // namespace jaxops::points

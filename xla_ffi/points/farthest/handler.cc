// The FFI target of farthest_point_sample.
#include "core/ffi/handler.h"

#include "points/farthest/params.h"

namespace jaxops::points {
namespace {

void farthest_points(const Device& device, Call& call) {
  call.declare({"points", "mask", "start", "leaf_points", "leaf_indices", "boxes", "box_indices"},
               {"picks"});
  FarthestParams p{};
  p.items = call.items();
  p.dtype = accumulator(call.operand("points").float_dtype());
  p.cloud = read_cloud(call.operand("points"), call.operand("mask"), p.dtype);
  if (call.operand("leaf_points")) {
    require(p.cloud.dims <= kSpaceDims, "a tree has up to three dimensions, got ", p.cloud.dims);
    p.tree = read_tree(call, Buffer::kOperand, p.dtype);
  }
  p.start = call.operand("start").optional_view(DType::kInt32, {});
  p.samples = bounded("the number of samples", call.result("picks").item_shape(1)[0], 0, INT32_MAX);
  p.picks = call.result("picks").view(DType::kInt32, {p.samples});
  if (!p.picks) return;
  const int64_t bytes = product({p.items, p.slots(), byte_width(p.dtype)});
  sample_farthest(device, p, call.scratch<char>("nearest", bytes));
}

JAXOPS_TARGET("jaxops_farthest_points_v1", farthest_points);

}  // namespace
}  // namespace jaxops::points

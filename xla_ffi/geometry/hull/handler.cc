// The FFI targets of convex_hull and points_in_polygons.
#include "core/ffi/handler.h"

#include "geometry/arguments.h"
#include "geometry/hull/params.h"

namespace jaxops::geometry {
namespace {

void hull(const Device& device, Call& call) {
  call.declare({"points"}, {"indices", "count"});
  const Shapes point_sets = read_one_shape(call.operand("points"), ShapeKind::kPointSets);
  const Batched indices = call.result("indices").view(DType::kInt32, {point_sets.points});
  const Batched count = call.result("count").view(DType::kInt32, {});
  if (call.items() > 0) find_hulls(device, call.items(), point_sets, indices, count);
}

// The points come as sets of one.
void contains(const Device& device, Call& call) {
  call.declare({"points", "polygons", "mask"}, {"inside"});
  const ShapeLayout layout{ShapeKind::kPointSets, read_layout(call).per_item};
  const DType dtype = call.operand("points").float_dtype();
  PairParams p{};
  p.items = call.items();
  p.a = read_shapes(call.operand("points"), layout, dtype);
  p.b = read_masked_shapes(call.operand("polygons"), call.operand("mask"), layout, dtype);
  require(p.a.points == 1, "each query must be one point, got ", p.a.points);
  const Batched inside = call.result("inside").view(DType::kBool, p.result_shape(layout));
  if (inside) find_containment(device, p, inside);
}

JAXOPS_TARGET("jaxops_convex_hull_v1", hull);
JAXOPS_TARGET("jaxops_convex_contains_v1", contains);

}  // namespace
}  // namespace jaxops::geometry

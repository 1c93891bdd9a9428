// The FFI target of points_in_boxes3d.
#include "core/ffi/handler.h"

#include "geometry/arguments.h"
#include "geometry/containment/params.h"

namespace jaxops::geometry {
namespace {

void points_in_boxes(const Device& device, Call& call) {
  call.declare({"first", "second", "first_mask", "second_mask"}, {"indices"});
  const Buffer points = call.operand("first");
  require(!call.operand("first_mask"), "the points have no mask");
  BoxContainmentParams p{};
  p.items = call.items();
  p.count = bounded("the number of points", points.item_shape(2)[0], 0, kMaxShapes);
  p.points = points.view(points.float_dtype(), {p.count, 3});
  p.boxes = read_masked_shapes(call.operand("second"), call.operand("second_mask"),
                               {ShapeKind::kBoxes3d, ShapesPerItem::kSeveral}, points.dtype());
  p.indices = call.result("indices").view(DType::kInt32, {p.count});
  if (p.items > 0 && p.count > 0) find_holding_boxes(device, p, call);
}

JAXOPS_TARGET("jaxops_points_in_boxes3d_v1", points_in_boxes);

}  // namespace
}  // namespace jaxops::geometry

// The FFI targets of min_area_rect and of the corners of rotated boxes.
#include "core/ffi/handler.h"

#include "geometry/arguments.h"
#include "geometry/boxes/params.h"

namespace jaxops::geometry {
namespace {

Form read_form(const Call& call) { return Form(call.attribute("form", 0, int(Form::kCorners))); }

Shape rectangle_shape(Form form) {
  return form == Form::kCorners ? Shape{4, 2} : Shape{kBoxNumbers};
}

void rectangle_fwd(const Device& device, Call& call) {
  call.declare({"points"}, {"rectangles"});
  const Buffer points = call.operand("points");
  const Shapes point_sets = read_one_shape(points, ShapeKind::kPointSets);
  const Form form = read_form(call);
  const Batched out = call.result("rectangles").view(points.dtype(), rectangle_shape(form));
  if (call.items() > 0) fit_rectangles(device, call.items(), point_sets, form, out);
}

void rectangle_bwd(const Device& device, Call& call) {
  call.declare({"points", "cotangent"}, {"d_points"});
  const Buffer points = call.operand("points");
  const Shapes point_sets = read_one_shape(points, ShapeKind::kPointSets);
  const Form form = read_form(call);
  const Batched d_out = call.operand("cotangent").view(points.dtype(), rectangle_shape(form));
  const Batched d_points =
      call.result("d_points").view(accumulator(points.dtype()), {point_sets.points, 2});
  if (call.items() > 0)
    fit_rectangles_backward(device, call.items(), point_sets, form, d_out, d_points);
}

void corners_fwd(const Device& device, Call& call) {
  call.declare({"boxes"}, {"corners"});
  const Buffer boxes = call.operand("boxes");
  const Shapes shapes = read_one_shape(boxes, ShapeKind::kBoxes);
  const Batched out = call.result("corners").view(boxes.dtype(), {4, 2});
  if (call.items() > 0) box_corners(device, call.items(), shapes, out);
}

void corners_bwd(const Device& device, Call& call) {
  call.declare({"boxes", "cotangent"}, {"d_boxes"});
  const Buffer boxes = call.operand("boxes");
  const Shapes shapes = read_one_shape(boxes, ShapeKind::kBoxes);
  const Batched d_out = call.operand("cotangent").view(boxes.dtype(), {4, 2});
  const Batched d_boxes = call.result("d_boxes").view(accumulator(boxes.dtype()), {kBoxNumbers});
  if (call.items() > 0) box_corners_backward(device, call.items(), shapes, d_out, d_boxes);
}

JAXOPS_TARGET("jaxops_convex_rectangle_fwd_v1", rectangle_fwd);
JAXOPS_TARGET("jaxops_convex_rectangle_bwd_v1", rectangle_bwd);
JAXOPS_TARGET("jaxops_convex_corners_fwd_v1", corners_fwd);
JAXOPS_TARGET("jaxops_convex_corners_bwd_v1", corners_bwd);

}  // namespace
}  // namespace jaxops::geometry

// The FFI targets of the convex ops: each checks its call, then hands it to the back end.
//
// The item of a lone shape is (P, 2), or (5) for a box; several have one more axis before that.
#include "core/ffi/handler.h"

#include "geometry/overlap/params.h"

namespace jaxops::geometry {
namespace {

constexpr int64_t kMaxShapes = (1 << 30) - 1;

struct Layout {
  bool boxes, several;

  Shape lead(int64_t count) const { return several ? Shape{count} : Shape{}; }
  Shape item(const Shapes& shapes) const {
    Shape shape = lead(shapes.count);
    if (boxes) shape.push_back(kBoxNumbers);
    if (!boxes) shape.insert(shape.end(), {shapes.points, 2});
    return shape;
  }
};

Layout read_layout(const Call& call) {
  return {call.attribute("boxes", 0, 1) != 0, call.attribute("pairwise", 0, 1) != 0};
}

Shapes read_shapes(const Buffer& data, Layout layout, DType dtype) {
  const Shape shape = data.item_shape(layout.several + (layout.boxes ? 1 : 2));
  const int64_t count = layout.several ? shape[0] : 1;
  const int64_t points = layout.boxes ? 4 : shape[layout.several];
  require(count <= kMaxShapes, "an item may have at most ", kMaxShapes, " shapes, got ", count);
  require(1 <= points && points <= kMaxPoints, "a set must have from 1 to ", kMaxPoints,
          " points, got ", points);
  Shapes shapes{{}, {}, static_cast<int>(count), static_cast<int>(points), layout.boxes};
  shapes.data = data.view(dtype, layout.item(shapes));
  return shapes;
}

Shapes read_shapes(const Buffer& data, const Buffer& mask, Layout layout, DType dtype) {
  Shapes shapes = read_shapes(data, layout, dtype);
  shapes.mask = mask.optional_view(DType::kBool, layout.lead(shapes.count));
  return shapes;
}

DType dtype_of(const Call& call) { return call.operand(0, "the first operand").float_dtype(); }

Singles read_singles(const Call& call, bool boxes) {
  const Buffer data = call.operand(0, boxes ? "boxes" : "points");
  return {call.items(), read_shapes(data, {boxes, false}, dtype_of(call))};
}

Batched gradient_view(const Call& call, int slot, const Shapes& shapes, Layout layout) {
  return call.result(slot, "a gradient")
      .optional_view(accumulator(dtype_of(call)), layout.item(shapes));
}

Shape pair_shape(const Pairs& p, Layout layout) {
  return layout.several ? Shape{p.a.count, p.b.count} : Shape{};
}

// points -> (indices, count)
void hull(const Device& device, Call& call) {
  call.expect_slots(1, 2);
  const Singles p = read_singles(call, false);
  const Batched indices = call.result(0, "indices").view(DType::kInt32, {p.shapes.points});
  const Batched count = call.result(1, "count").view(DType::kInt32, {});
  if (p.items > 0) hulls(device, p, indices, count);
}

Form read_form(const Call& call) { return Form(call.attribute("form", 0, int(Form::kCorners))); }
Shape rectangle_shape(Form form) {
  return form == Form::kCorners ? Shape{4, 2} : Shape{kBoxNumbers};
}

// points -> rectangles
void rectangle_fwd(const Device& device, Call& call) {
  call.expect_slots(1, 1);
  const Singles p = read_singles(call, false);
  const Form form = read_form(call);
  const Batched out = call.result(0, "rectangles").view(dtype_of(call), rectangle_shape(form));
  if (p.items > 0) rectangles(device, p, form, out);
}

// (points, cotangent) -> d_points
void rectangle_bwd(const Device& device, Call& call) {
  call.expect_slots(2, 1);
  const Singles p = read_singles(call, false);
  const Form form = read_form(call);
  const Batched d_out = call.operand(1, "cotangent").view(dtype_of(call), rectangle_shape(form));
  const Batched d_points = gradient_view(call, 0, p.shapes, {false, false});
  if (p.items > 0) rectangles_backward(device, p, form, d_out, d_points);
}

// boxes -> corners
void corners_fwd(const Device& device, Call& call) {
  call.expect_slots(1, 1);
  const Singles p = read_singles(call, true);
  const Batched out = call.result(0, "corners").view(dtype_of(call), {4, 2});
  if (p.items > 0) box_corners(device, p, out);
}

// (boxes, cotangent) -> d_boxes
void corners_bwd(const Device& device, Call& call) {
  call.expect_slots(2, 1);
  const Singles p = read_singles(call, true);
  const Batched d_out = call.operand(1, "cotangent").view(dtype_of(call), {4, 2});
  const Batched d_boxes = gradient_view(call, 0, p.shapes, {true, false});
  if (p.items > 0) box_corners_backward(device, p, d_out, d_boxes);
}

// (points as sets of one, polygons, mask?) -> inside
void contains(const Device& device, Call& call) {
  call.expect_slots(3, 1);
  const Layout layout{false, read_layout(call).several};
  Pairs p{};
  p.items = call.items();
  p.a = read_shapes(call.operand(0, "points"), layout, dtype_of(call));
  p.b = read_shapes(call.operand(1, "polygons"), call.operand(2, "mask"), layout, dtype_of(call));
  require(p.a.points == 1, "each query must be one point, got ", p.a.points);
  const Batched out = call.result(0, "inside").view(DType::kBool, pair_shape(p, layout));
  if (out) containment(device, p, out);
}

// Operands 0 to 3: first, second, mask1?, mask2?
Pairs read_pairs(const Call& call, Layout layout) {
  const Pairs p{
      call.items(),
      read_shapes(call.operand(0, "first"), call.operand(2, "mask1"), layout, dtype_of(call)),
      read_shapes(call.operand(1, "second"), call.operand(3, "mask2"), layout, dtype_of(call)),
      Measure(call.attribute("measure", 0, int(layout.boxes ? Measure::kIof : Measure::kGiouLoss))),
      call.real_attribute("masked_value")};
  return p;
}

void overlap_fwd(const Device& device, Call& call) {
  call.expect_slots(4, 1);
  const Layout layout = read_layout(call);
  const Pairs p = read_pairs(call, layout);
  const Batched out = call.result(0, "overlaps").view(dtype_of(call), pair_shape(p, layout));
  if (!out) return;
  if (layout.several) return pairwise_overlaps(device, p, out, call);
  aligned_overlaps(device, p, out);
}

// Operands 4 and 5: the cotangent, and perhaps a pairwise IoU or IoF. -> (d_first?, d_second?)
void overlap_bwd(const Device& device, Call& call) {
  call.expect_slots(6, 2);
  const Layout layout = read_layout(call);
  const Pairs p = read_pairs(call, layout);
  const Batched d_out = call.operand(4, "cotangent").view(dtype_of(call), pair_shape(p, layout));
  const Batched d_a = gradient_view(call, 0, p.a, layout),
                d_b = gradient_view(call, 1, p.b, layout);
  const Batched out =
      call.operand(5, "overlaps").optional_view(accumulator(dtype_of(call)), pair_shape(p, layout));
  if (!d_a && !d_b) return;
  if (layout.several) return pairwise_overlaps_backward(device, p, out, d_out, d_a, d_b, call);
  aligned_overlaps_backward(device, p, d_out, d_a, d_b);
}

// (shapes, order, mask?, labels?) -> (indices, count, overflow)
void nms(const Device& device, Call& call) {
  call.expect_slots(4, 3);
  Suppression p{};
  p.items = call.items();
  const Layout layout{call.attribute("boxes", 0, 1) != 0, true};
  p.shapes =
      read_shapes(call.operand(0, "shapes"), call.operand(2, "mask"), layout, dtype_of(call));
  p.order = call.operand(1, "order").view(DType::kInt32, {p.shapes.count});
  if (const Buffer labels = call.operand(3, "labels")) {
    const int64_t words = labels.item_shape(2)[1];
    require(words == 1 || words == 2, "a label must have one or two words, got ", words);
    p.label_words = words;
    p.labels = labels.view(DType::kInt32, {p.shapes.count, words});
  }
  p.threshold = call.real_attribute("threshold", 0, 1);
  const Buffer indices = call.result(0, "indices");
  const int64_t most = indices.item_shape(1)[0];
  require(most <= kMaxShapes, "at most ", kMaxShapes, " indices may be asked for, got ", most);
  p.most = most;
  p.indices = indices.view(DType::kInt32, {most});
  p.kept = call.result(1, "count").view(DType::kInt32, {});
  p.overflow = call.result(2, "overflow").view(DType::kBool, {});
  if (p.items > 0) suppress(device, p, call);
}

JAXOPS_TARGET("jaxops_convex_hull_v1", hull);
JAXOPS_TARGET("jaxops_convex_rectangle_fwd_v1", rectangle_fwd);
JAXOPS_TARGET("jaxops_convex_rectangle_bwd_v1", rectangle_bwd);
JAXOPS_TARGET("jaxops_convex_corners_fwd_v1", corners_fwd);
JAXOPS_TARGET("jaxops_convex_corners_bwd_v1", corners_bwd);
JAXOPS_TARGET("jaxops_convex_contains_v1", contains);
JAXOPS_TARGET("jaxops_convex_overlap_fwd_v1", overlap_fwd);
JAXOPS_TARGET("jaxops_convex_overlap_bwd_v1", overlap_bwd);
JAXOPS_TARGET("jaxops_convex_nms_v1", nms);

}  // namespace
}  // namespace jaxops::geometry

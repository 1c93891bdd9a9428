// Reads the geometry ops' shapes from the buffers of a call, and checks them.
#pragma once

#include "core/ffi/call.h"
#include "geometry/outline.h"

namespace jaxops::geometry {

constexpr int64_t kMaxShapes = (1 << 30) - 1;  // so that two operands' counts add up within an int

enum class ShapesPerItem { kOne, kSeveral };

// How an operand stores its shapes. One shape is (P, 2) points or a box's numbers, and several have
// one more axis before that.
struct ShapeLayout {
  ShapeKind kind;
  ShapesPerItem per_item;

  bool has_boxes() const { return kind != ShapeKind::kPointSets; }
  bool has_several() const { return per_item == ShapesPerItem::kSeveral; }

  Shape mask_shape(int64_t count) const { return has_several() ? Shape{count} : Shape{}; }
  Shape item_shape(const Shapes& shapes) const {
    const Shape shape = mask_shape(shapes.count);
    if (has_boxes()) return with_last(shape, shapes.numbers());
    return with_last(with_last(shape, shapes.points), 2);
  }
};

inline ShapeLayout read_layout(const Call& call) {
  return {ShapeKind(call.attribute("boxes", 0, int(ShapeKind::kBoxes3d))),
          ShapesPerItem(call.attribute("pairwise", 0, 1))};
}

inline Shapes read_shapes(const Buffer& data, ShapeLayout layout, DType dtype) {
  const Shape shape = data.item_shape(layout.has_several() + (layout.has_boxes() ? 1 : 2));
  const int64_t count = layout.has_several() ? shape[0] : 1;
  const int64_t points = layout.kind == ShapeKind::kBoxes          ? 4
                         : layout.kind == ShapeKind::kBoxes3d      ? kBox3dEntries
                         : layout.kind == ShapeKind::kUprightBoxes ? 2
                                                                   : shape[layout.has_several()];
  require(count <= kMaxShapes, "an item may have at most ", kMaxShapes, " shapes, got ", count);
  require(1 <= points && points <= kMaxPoints, "a set must have from 1 to ", kMaxPoints,
          " points, got ", points);
  Shapes shapes{{}, {}, static_cast<int>(count), static_cast<int>(points), layout.kind};
  shapes.data = data.view(dtype, layout.item_shape(shapes));
  return shapes;
}

inline Shapes read_masked_shapes(const Buffer& data, const Buffer& mask, ShapeLayout layout,
                                 DType dtype) {
  Shapes shapes = read_shapes(data, layout, dtype);
  shapes.mask = mask.optional_view(DType::kBool, layout.mask_shape(shapes.count));
  return shapes;
}

// For the ops that take one shape in each item.
inline Shapes read_one_shape(const Buffer& data, ShapeKind kind) {
  return read_shapes(data, {kind, ShapesPerItem::kOne}, data.float_dtype());
}

}  // namespace jaxops::geometry

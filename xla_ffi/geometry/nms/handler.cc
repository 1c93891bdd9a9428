// The FFI targets of NMS, for every kind of shape.
#include "core/ffi/handler.h"

#include "geometry/arguments.h"
#include "geometry/nms/params.h"

namespace jaxops::geometry {
namespace {

// Version 1 has its threshold in an attribute, and no scratch memory for a grid.
template <int kVersion>
void nms(const Device& device, Call& call) {
  call.declare({"shapes", "order", "mask", "labels", "threshold"},
               {"indices", "count", "overflow"});
  const Buffer shapes = call.operand("shapes"), indices = call.result("indices");
  const ShapeLayout layout{ShapeKind(call.attribute("boxes", 0, int(ShapeKind::kUprightBoxes))),
                           ShapesPerItem::kSeveral};
  NmsParams p{};
  p.items = call.items();
  p.has_grid = kVersion > 1;
  p.shapes = read_masked_shapes(shapes, call.operand("mask"), layout, shapes.float_dtype());
  p.order = call.operand("order").view(DType::kInt32, {p.shapes.count});
  if (const Buffer labels = call.operand("labels")) {
    const int64_t words = labels.item_shape(2)[1];
    require(words == 1 || words == 2, "a label must have one or two words, got ", words);
    p.label_words = words;
    p.labels = labels.view(DType::kInt32, {p.shapes.count, words});
  }
  if (kVersion == 1) {
    p.common_threshold = call.real_attribute("threshold", 0, 1);
  } else {
    p.thresholds = call.operand("threshold").view(accumulator(shapes.dtype()), {});
  }
  p.max_kept = bounded("the number of indices", indices.item_shape(1)[0], 0, kMaxShapes);
  p.indices = indices.view(DType::kInt32, {p.max_kept});
  p.kept = call.result("count").view(DType::kInt32, {});
  p.overflow = call.result("overflow").view(DType::kBool, {});
  if (p.items > 0) suppress(device, p, call);
}

JAXOPS_TARGET("jaxops_convex_nms_v1", nms<1>);
JAXOPS_TARGET("jaxops_convex_nms_v2", nms<2>);

}  // namespace
}  // namespace jaxops::geometry

// The FFI targets of the IoU, IoF and GIoU ops, both aligned and pairwise.
#include "core/ffi/handler.h"

#include "geometry/overlap/params.h"

namespace jaxops::geometry {
namespace {

PairParams read_pairs(const Call& call, ShapeLayout layout) {
  const DType dtype = call.operand("first").float_dtype();
  return {call.items(),
          dtype,
          read_masked_shapes(call.operand("first"), call.operand("first_mask"), layout, dtype),
          read_masked_shapes(call.operand("second"), call.operand("second_mask"), layout, dtype),
          Measure(call.attribute("measure", 0, int(Measure::kGiouLoss))),
          call.real_attribute("masked_value")};
}

void overlap_fwd(const Device& device, Call& call) {
  call.declare({"first", "second", "first_mask", "second_mask"}, {"overlaps"});
  const ShapeLayout layout = read_layout(call);
  const PairParams p = read_pairs(call, layout);
  const Batched out =
      call.result("overlaps").view(call.operand("first").dtype(), p.result_shape(layout));
  if (!out) return;
  if (layout.has_several()) return pairwise_overlaps(device, p, out, call);
  aligned_overlaps(device, p, out);
}

void overlap_bwd(const Device& device, Call& call) {
  call.declare({"first", "second", "first_mask", "second_mask", "cotangent", "overlaps"},
               {"d_first", "d_second"});
  const ShapeLayout layout = read_layout(call);
  const PairParams p = read_pairs(call, layout);
  const DType dtype = call.operand("first").dtype(), wide = accumulator(dtype);
  const Batched d_out = call.operand("cotangent").view(dtype, p.result_shape(layout));
  const Batched d_a = call.result("d_first").optional_view(wide, layout.item_shape(p.a));
  const Batched d_b = call.result("d_second").optional_view(wide, layout.item_shape(p.b));
  const Batched out = call.operand("overlaps").optional_view(wide, p.result_shape(layout));
  if (!d_a && !d_b) return;
  if (layout.has_several())
    return pairwise_overlaps_backward(device, p, out, d_out, d_a, d_b, call);
  aligned_overlaps_backward(device, p, d_out, d_a, d_b);
}

JAXOPS_TARGET("jaxops_convex_overlap_fwd_v2", overlap_fwd);
JAXOPS_TARGET("jaxops_convex_overlap_bwd_v2", overlap_bwd);

// Version 1 is the case with no 3-D boxes, and no GIoU of boxes.
JAXOPS_TARGET("jaxops_convex_overlap_fwd_v1", overlap_fwd);
JAXOPS_TARGET("jaxops_convex_overlap_bwd_v1", overlap_bwd);

}  // namespace
}  // namespace jaxops::geometry

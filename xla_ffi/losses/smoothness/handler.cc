// The FFI targets of smoothness_loss.
#include "core/ffi/handler.h"

#include "core/ffi/limits.h"
#include "losses/smoothness/params.h"

namespace jaxops::losses {
namespace {

SmoothnessParams read_params(const Call& call) {
  const Buffer image = call.operand("image");
  const Shape shape = image.item_shape(3);
  SmoothnessParams p{};
  p.items = call.items();
  p.height = checked_side("the height", shape[0]);
  p.width = checked_side("the width", shape[1]);
  p.channels = checked_side("the number of channels", shape[2]);
  checked_count("pixels", without_last(shape));
  p.image = image.view(image.float_dtype(), shape);
  p.disparity = call.operand("disparity").view(accumulator(image.dtype()), without_last(shape));
  return p;
}

void smoothness_fwd(const Device& device, Call& call) {
  call.declare({"disparity", "image"}, {"summary"});
  SmoothnessParams p = read_params(call);
  p.summary = call.result("summary").view(call.operand("disparity").dtype(), {kSummaries});
  if (p.items > 0) smoothness_loss(device, p, call);
}

void smoothness_bwd(const Device& device, Call& call) {
  call.declare({"disparity", "image", "cotangent"}, {"d_disparity", "d_image"});
  SmoothnessParams p = read_params(call);
  const DType dtype = call.operand("image").dtype(), wide = accumulator(dtype);
  p.d_summary = call.operand("cotangent").view(wide, {kSummaries});
  p.d_disparity = call.result("d_disparity").optional_view(wide, {p.height, p.width});
  p.d_image = call.result("d_image").optional_view(dtype, {p.height, p.width, p.channels});
  if (p.items > 0) smoothness_loss_backward(device, p);
}

JAXOPS_TARGET("jaxops_depth_smoothness_fwd_v1", smoothness_fwd);
JAXOPS_TARGET("jaxops_depth_smoothness_bwd_v1", smoothness_bwd);

}  // namespace
}  // namespace jaxops::losses

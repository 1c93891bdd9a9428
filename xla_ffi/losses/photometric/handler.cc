// The FFI targets of photometric_loss.
#include "core/ffi/handler.h"

#include "core/ffi/limits.h"
#include "losses/photometric/params.h"

namespace jaxops::losses {
namespace {

PhotometricParams read_params(const Call& call) {
  const Buffer x = call.operand("x");
  const Shape shape = x.item_shape(3);
  PhotometricParams p{};
  p.items = call.items();
  p.height = checked_side("the height", shape[0], 2);
  p.width = checked_side("the width", shape[1], 2);
  p.channels = checked_side("the number of channels", shape[2]);
  p.ssim_weight = call.real_attribute("ssim_weight", 0, 1);
  p.data_range = call.real_attribute("data_range");
  require(p.data_range > 0, "data_range must be positive, got ", p.data_range);
  p.x = x.view(x.float_dtype(), shape);
  p.y = call.operand("y").view(x.dtype(), shape);
  p.mask = call.operand("mask").optional_view(DType::kBool, {p.height, p.width});
  return p;
}

void photometric_fwd(const Device& device, Call& call) {
  call.declare({"x", "y", "mask"}, {"loss"});
  PhotometricParams p = read_params(call);
  p.loss = call.result("loss").view(accumulator(call.operand("x").dtype()), {p.height, p.width});
  if (p.items > 0) photometric_loss(device, p);
}

void photometric_bwd(const Device& device, Call& call) {
  call.declare({"x", "y", "cotangent", "mask"}, {"d_x", "d_y"});
  PhotometricParams p = read_params(call);
  const DType dtype = call.operand("x").dtype();
  p.d_loss = call.operand("cotangent").view(accumulator(dtype), {p.height, p.width});
  p.d_x = call.result("d_x").optional_view(dtype, {p.height, p.width, p.channels});
  p.d_y = call.result("d_y").optional_view(dtype, {p.height, p.width, p.channels});
  // The loss is symmetric, so the kernels need no variant for d_y alone.
  if (!p.d_x) std::swap(p.x, p.y), std::swap(p.d_x, p.d_y);
  if (p.items > 0) photometric_loss_backward(device, p);
}

JAXOPS_TARGET("jaxops_depth_photometric_fwd_v2", photometric_fwd);
JAXOPS_TARGET("jaxops_depth_photometric_bwd_v2", photometric_bwd);

// Version 1 is the case with no mask.
JAXOPS_TARGET("jaxops_depth_photometric_fwd_v1", photometric_fwd);
JAXOPS_TARGET("jaxops_depth_photometric_bwd_v1", photometric_bwd);

}  // namespace
}  // namespace jaxops::losses

// The FFI targets of the exact bilateral filter.
#include "core/ffi/handler.h"

#include "filtering/bilateral/params.h"
#include "filtering/checks.h"

namespace jaxops::filtering {
namespace {

Shape planes(const BilateralParams& p, int64_t count) {
  return {count, p.extent[0], p.extent[1], p.extent[2]};
}

BilateralParams read_params(const Call& call) {
  constexpr const char *kRadii[] = {"radius_z", "radius_y", "radius_x"},
                       *kMargins[] = {"margin_z", "margin_y", "margin_x"};
  constexpr int kMaxSide = 1 << 30;
  const Buffer x = call.operand("x"), guide = call.operand("guide");
  const Shape shape = x.item_shape(4);
  BilateralParams p{};
  p.items = call.items();
  p.channels = positive("the number of channels", shape[0], kMaxChannels);
  p.colours =
      guide ? positive("the number of colours", guide.item_shape(4)[0], kMaxChannels) : p.channels;
  p.pixels = positive("the number of pixels", product({shape[1], shape[2], shape[3]}), INT32_MAX);
  for (int a = 0; a < 3; ++a) {
    p.extent[a] = positive("a side", shape[1 + a], kMaxSide);
    p.radius[a] = call.attribute(kRadii[a], 0, 1 << 23);
    p.margin[a] = call.attribute(kMargins[a], 0, (p.extent[a] - 1) / 2);
  }
  p.x = x.view(real_dtype(x), shape);
  p.guide = guide.optional_view(x.dtype(), planes(p, p.colours));
  p.scales = call.operand("scales").view(x.dtype(), {3 + p.colours});
  p.hole_distances = call.operand("hole_distances")
                         .optional_view(x.dtype(), {p.extent[0], p.extent[1], p.extent[2]});
  const Buffer has_holes = call.operand("has_holes");
  require(bool(has_holes) == bool(p.hole_distances), "hole_distances and has_holes go together");
  p.has_holes = has_holes.optional_view(DType::kBool, {1});
  return p;
}

void bilateral_fwd(const Device& device, Call& call) {
  call.declare({"x", "guide", "scales", "hole_distances", "has_holes"}, {"sums"});
  BilateralParams p = read_params(call);
  p.sums = call.result("sums").view(call.operand("x").dtype(), planes(p, p.channels + 1));
  if (p.items > 0) bilateral_sums(device, p);
}

void bilateral_bwd(const Device& device, Call& call) {
  call.declare({"x", "guide", "scales", "cotangent", "hole_distances", "has_holes"},
               {"moments", "d_x", "d_guide"});
  const bool guided = bool(call.operand("guide"));
  require(guided || !call.result("d_guide"), "d_guide is asked for, but there is no guide");
  BilateralParams p = read_params(call);
  const DType dtype = call.operand("x").dtype();
  p.sums = call.operand("cotangent").view(dtype, planes(p, p.channels + 1));
  p.moments = call.result("moments").view(dtype, {p.groups(), kScaleSums});
  p.d_x = call.result("d_x").view(dtype, planes(p, p.channels));
  if (guided) p.d_guide = call.result("d_guide").view(dtype, planes(p, p.colours));
  if (p.items > 0) bilateral_sums_backward(device, p, call);
}

JAXOPS_TARGET("jaxops_lattice_window_fwd_v2", bilateral_fwd);
JAXOPS_TARGET("jaxops_lattice_window_bwd_v2", bilateral_bwd);

// Version 1 is the case with no holes.
JAXOPS_TARGET("jaxops_lattice_window_fwd_v1", bilateral_fwd);
JAXOPS_TARGET("jaxops_lattice_window_bwd_v1", bilateral_bwd);

}  // namespace
}  // namespace jaxops::filtering

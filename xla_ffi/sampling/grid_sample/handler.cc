// The FFI targets of grid_sample and warp_by_depth, which share them. A call with a camera is a
// warp, and its `coordinates` are then a depth map.
#include "core/ffi/handler.h"

#include "core/ffi/limits.h"
#include "sampling/grid_sample/params.h"

namespace jaxops::sampling {
namespace {

// The shape that the points form, which is that of the result without its channels.
Shape points_shape(const Call& call) {
  const Buffer coordinates = call.operand("coordinates");
  return call.operand("camera") ? coordinates.item_shape(2)
                                : without_last(coordinates.item_shape());
}

DType working_dtype(const Call& call) { return accumulator(call.operand("coordinates").dtype()); }

SampleParams read_params(const Call& call) {
  const Buffer x = call.operand("x"), camera = call.operand("camera");
  const Shape image = x.item_shape(), points = points_shape(call);
  SampleParams p{};
  p.items = call.items();
  p.axes = image.size() - 1;
  require(p.axes == 2 || (p.axes == 3 && !camera), "x has the wrong rank");
  p.mode = Mode(call.attribute("mode", 0, int(Mode::kBicubic)));
  p.padding = Padding(call.attribute("padding", 0, int(Padding::kReflection)));
  p.align_corners = call.attribute("align_corners", 0, 1);
  p.normalized = call.attribute("normalized", 0, 1);
  p.channels = checked_side("the number of channels", image.back());
  for (int a = 0; a < 3; ++a)
    p.size[a] = a < p.axes ? checked_side("a side", image[p.axes - 1 - a]) : 1;
  require(x.dtype() != DType::kOther, "x has ", x.dtype());
  p.x = x.view(x.dtype(), image);

  p.coordinates = call.operand("coordinates")
                      .view(working_dtype(call), camera ? points : with_last(points, p.axes));
  p.camera = camera.optional_view(working_dtype(call), {3, 4});
  if (const Buffer velocity = call.operand("velocity")) {
    require(!camera && p.mode != Mode::kNearest && x.dtype() == working_dtype(call),
            "a velocity needs a grid, a mode that interpolates, and x in the grid's dtype");
    p.velocity = velocity.view(x.dtype(), with_last(points, p.axes));
  }
  p.points = checked_count("points", points);
  std::fill_n(p.extent, 3, 1);
  for (size_t a = 0; a < points.size() && p.points > 0; ++a)
    p.extent[std::min<size_t>(a, 2)] *= points[points.size() - 1 - a];
  return p;
}

// Nearest sampling copies x of any dtype. Everything else does arithmetic on it.
void require_interpolable(const Call& call) {
  const Buffer x = call.operand("x");
  require(accumulator(x.float_dtype()) == working_dtype(call), "x is ", x.dtype(),
          ", but its coordinates are ", working_dtype(call));
}

void sample_fwd(const Device& device, Call& call) {
  call.declare({"x", "coordinates", "camera", "velocity"}, {"y", "valid"});
  SampleParams p = read_params(call);
  if (p.mode != Mode::kNearest) require_interpolable(call);
  const Shape points = points_shape(call);
  require(bool(call.result("valid")) == bool(call.operand("camera")),
          "valid and camera go together");
  p.y = call.result("y").view(call.operand("x").dtype(), with_last(points, p.channels));
  p.valid = call.result("valid").optional_view(DType::kBool, points);
  if (p.y) sample(device, p);
}

// Version 1 has no scratch memory for summing contended pixels again.
template <int kVersion>
void sample_bwd(const Device& device, Call& call) {
  call.declare({"x", "coordinates", "camera", "cotangent", "velocity"},
               {"d_x", "d_coordinates", "d_camera"});
  SampleParams p = read_params(call);
  require_interpolable(call);
  const Buffer x = call.operand("x"), d_x = call.result("d_x"),
               d_coordinates = call.result("d_coordinates"), d_camera = call.result("d_camera");
  require(p.mode != Mode::kNearest || (!d_coordinates && !d_camera),
          "nearest sampling has no gradient but d_x");
  require(!d_camera || call.operand("camera"), "d_camera is asked for, but there is no camera");
  const DType working = working_dtype(call);
  p.dy = call.operand("cotangent").view(x.dtype(), with_last(points_shape(call), p.channels));
  p.d_x = d_x.optional_view(working, x.item_shape());
  p.d_coordinates = d_coordinates.optional_view(working, call.operand("coordinates").item_shape());
  p.d_camera = d_camera.optional_view(working, {3, 4});
  device.zero(p.d_x.data, d_x.bytes());
  if (p.items == 0 || p.points == 0) return device.zero(p.d_camera.data, d_camera.bytes());
  if (kVersion == 1 || !call.attribute("resum", 0, 1)) return sample_backward(device, p, call);
  require(p.d_x.dtype == DType::kFloat32, "only a float32 d_x can be summed again in float64");
  sample_backward_with_resum(device, p, call);
}

JAXOPS_TARGET("jaxops_depth_sample_fwd_v2", sample_fwd);
JAXOPS_TARGET("jaxops_depth_sample_bwd_v2", sample_bwd<2>);

// Version 1 is the case with no velocity and no tricubic mode.
JAXOPS_TARGET("jaxops_depth_sample_fwd_v1", sample_fwd);
JAXOPS_TARGET("jaxops_depth_sample_bwd_v1", sample_bwd<1>);

}  // namespace
}  // namespace jaxops::sampling

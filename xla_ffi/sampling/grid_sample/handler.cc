// The FFI targets of the depth ops: each checks its call, then hands it to the back end.
#include "core/ffi/handler.h"

#include "losses/cross_entropy/math.h"
#include "losses/photometric/math.h"
#include "losses/smoothness/math.h"
#include "sampling/grid_sample/params.h"

namespace jaxops::sampling {
namespace {

constexpr int64_t kMaxSide = kFarAway - 1;

int side(const char* name, int64_t size, int64_t least = 1) {
  return bounded(name, size, least, kMaxSide);
}

int count(const char* name, const Shape& shape) {
  require(product(shape) <= INT32_MAX, "an image may have at most ", INT32_MAX, " ", name, ", got ",
          product(shape));
  return product(shape);
}

Shape without_last(Shape shape) { return shape.pop_back(), shape; }
Shape with_last(Shape shape, int64_t size) { return shape.push_back(size), shape; }

// Operands 0 to 2: logits, labels, weights?
CrossEntropy read_entropy(const Call& call) {
  const Buffer logits = call.operand(0, "logits"), labels = call.operand(1, "labels"),
               weights = call.operand(2, "weights");
  const Shape shape = logits.item_shape();
  CrossEntropy p{};
  p.items_per_group = call.own_items();
  p.groups = call.items() / std::max<int64_t>(p.items_per_group, 1);
  p.rows = product(with_last(without_last(shape), p.items_per_group));
  p.classes = side("the number of classes", shape.back());
  p.logits = logits.view(logits.float_dtype(), shape);
  require(is_integer(labels.dtype()), "labels must be integers, got ", labels.dtype());
  p.labels = labels.view(labels.dtype(), without_last(shape));
  p.weights = weights.optional_view(accumulator(logits.dtype()), {p.classes});
  require(logits.own_items() == p.items_per_group && labels.own_items() == p.items_per_group,
          "logits and labels must have the whole batch");
  require(!weights || weights.own_items() == 1, "the batch must share its weights");
  p.reduced = call.attribute("reduced", 0, 1);
  p.has_ignored = call.attribute("has_ignored", 0, 1);
  p.ignored = call.attribute("ignored", INT64_MIN, INT64_MAX);
  p.invalid_is_nan = call.attribute("invalid_is_nan", 0, 1);
  p.smoothing = call.real_attribute("smoothing", 0, 1);
  return p;
}

// The losses, the totals, or their cotangent.
Batched loss_view(const Call& call, const CrossEntropy& p, const Buffer& buffer) {
  const Buffer logits = call.operand(0, "logits");
  require(buffer.own_items() == (p.reduced ? 1 : p.items_per_group), "a loss must have ",
          p.reduced ? "one item" : "the whole batch");
  return buffer.optional_sum(accumulator(logits.dtype()),
                             p.reduced ? Shape{kTotals} : without_last(logits.item_shape()));
}

void cross_entropy_fwd(const Device& device, Call& call) {
  call.expect_slots(3, 1);
  CrossEntropy p = read_entropy(call);
  const Buffer loss = call.result(0, "loss");
  p.out = loss_view(call, p, loss);
  if (!p.labels || !p.out) return device.zero(p.out.data, loss.bytes());
  cross_entropy(device, p, call);
}

// Operand 3: the cotangent. -> d_logits
void cross_entropy_bwd(const Device& device, Call& call) {
  call.expect_slots(4, 1);
  CrossEntropy p = read_entropy(call);
  const Buffer logits = call.operand(0, "logits");
  p.d_out = loss_view(call, p, call.operand(3, "cotangent"));
  p.out = call.result(0, "d_logits").view(logits.dtype(), logits.item_shape());
  if (p.out) cross_entropy_backward(device, p);
}

// Operands 0 to 2: x, the grid or the depth, and the camera if it is the depth.
class SamplingCall {
 public:
  explicit SamplingCall(const Call& call)
      : call_(call),
        x_(call.operand(0, "x")),
        coordinates_(call.operand(1, "coordinates")),
        image_(x_.item_shape()),
        working_(accumulator(coordinates_.dtype())) {
    const Buffer camera = call.operand(2, "camera");
    p.items = call.items();
    p.axes = image_.size() - 1;
    require(p.axes == 2 || (p.axes == 3 && !camera), "x has the wrong rank");
    p.mode = Mode(call.attribute("mode", 0, int(p.axes == 2 ? Mode::kBicubic : Mode::kNearest)));
    p.padding = Padding(call.attribute("padding", 0, int(Padding::kReflection)));
    p.align_corners = call.attribute("align_corners", 0, 1);
    p.normalized = call.attribute("normalized", 0, 1);
    p.channels = side("the number of channels", image_.back());
    for (int a = 0; a < 3; ++a) p.size[a] = a < p.axes ? side("a side", image_[p.axes - 1 - a]) : 1;
    require(x_.dtype() != DType::kOther, "x has ", x_.dtype());
    p.x = x_.view(x_.dtype(), image_);

    box_ = camera ? coordinates_.item_shape(2) : without_last(coordinates_.item_shape());
    stored_ = camera ? box_ : with_last(box_, p.axes);
    p.coordinates = coordinates_.view(working_, stored_);
    p.camera = camera.optional_view(working_, {3, 4});
    p.points = count("points", box_);
    std::fill_n(p.extent, 3, 1);
    for (size_t a = 0; a < box_.size() && p.points > 0; ++a)
      p.extent[std::min<size_t>(a, 2)] *= box_[box_.size() - 1 - a];
  }

  // -> (y, valid if there is a camera)
  void forward(const Device& device) {
    const bool warp = bool(call_.operand(2, "camera"));
    call_.expect_slots(3, 1 + warp);
    if (p.mode != Mode::kNearest) expect_blendable();
    p.y = call_.result(0, "y").view(x_.dtype(), with_last(box_, p.channels));
    if (warp) p.valid = call_.result(1, "valid").view(DType::kBool, box_);
    if (p.y) sample(device, p);
  }

  // Operand 3: the cotangent. -> (d_x?, d_coordinates?, d_camera?)
  void backward(const Device& device, Call& call, bool has_long_sums) {
    call.expect_slots(4, p.mode == Mode::kNearest ? 1 : call.operand(2, "camera") ? 3 : 2);
    expect_blendable();
    const Buffer d_x = call.result(0, "d_x"), d_camera = call.result(2, "d_camera");
    p.dy = call.operand(3, "cotangent").view(x_.dtype(), with_last(box_, p.channels));
    p.d_x = d_x.optional_view(working_, image_);
    p.d_coordinates = call.result(1, "d_coordinates").optional_view(working_, stored_);
    p.d_camera = d_camera.optional_view(working_, {3, 4});
    device.zero(p.d_x.data, d_x.bytes());
    if (p.items == 0 || p.points == 0) return device.zero(p.d_camera.data, d_camera.bytes());
    if (!has_long_sums) return sample_backward(device, p, call);
    require(p.d_x.dtype == DType::kFloat32, "only a float32 d_x has long sums");
    sample_backward_with_long_sums(device, p, call);
  }

 private:
  void expect_blendable() const {
    require(accumulator(x_.float_dtype()) == working_, "x is ", x_.dtype(),
            ", but its coordinates are ", working_);
  }

  const Call& call_;
  const Buffer x_, coordinates_;
  const Shape image_;
  const DType working_;
  Shape box_, stored_;
  Sampling p{};
};

void sample_fwd(const Device& device, Call& call) { SamplingCall(call).forward(device); }

// Version 1 has no scratch memory for long sums.
template <int kVersion>
void sample_bwd(const Device& device, Call& call) {
  SamplingCall(call).backward(device, call, kVersion > 1 && call.attribute("long_sums", 0, 1));
}

// Operands 0 and 1: x, y. The mask comes last, and may be absent, as it is in version 1.
Photometric read_photometric(const Call& call, int mask_slot) {
  const Buffer x = call.operand(0, "x");
  const Shape shape = x.item_shape(3);
  Photometric p{};
  p.items = call.items();
  p.height = side("the height", shape[0], 2);
  p.width = side("the width", shape[1], 2);
  p.channels = side("the number of channels", shape[2]);
  p.ssim_weight = call.real_attribute("ssim_weight", 0, 1);
  p.data_range = call.real_attribute("data_range");
  require(p.data_range > 0, "data_range must be positive, got ", p.data_range);
  p.x = x.view(x.float_dtype(), shape);
  p.y = call.operand(1, "y").view(x.dtype(), shape);
  p.mask = call.operand(mask_slot, "mask").optional_view(DType::kBool, {p.height, p.width});
  return p;
}

void photometric_fwd(const Device& device, Call& call) {
  call.expect_slots(3, 1);
  Photometric p = read_photometric(call, 2);
  p.loss =
      call.result(0, "loss").view(accumulator(call.operand(0, "x").dtype()), {p.height, p.width});
  if (p.items > 0) photometric_loss(device, p);
}

// Operand 2: the cotangent. -> (d_x?, d_y?)
void photometric_bwd(const Device& device, Call& call) {
  call.expect_slots(4, 2);
  Photometric p = read_photometric(call, 3);
  const DType dtype = call.operand(0, "x").dtype();
  p.d_loss = call.operand(2, "cotangent").view(accumulator(dtype), {p.height, p.width});
  p.d_x = call.result(0, "d_x").optional_view(dtype, {p.height, p.width, p.channels});
  p.d_y = call.result(1, "d_y").optional_view(dtype, {p.height, p.width, p.channels});
  if (!p.d_x) std::swap(p.x, p.y), std::swap(p.d_x, p.d_y);  // the loss is symmetric
  if (p.items > 0) photometric_loss_backward(device, p);
}

// Operands 0 and 1: disparity, image
Smoothness read_smoothness(const Call& call) {
  const Buffer image = call.operand(1, "image");
  const Shape shape = image.item_shape(3);
  Smoothness p{};
  p.items = call.items();
  p.height = side("the height", shape[0]);
  p.width = side("the width", shape[1]);
  p.channels = side("the number of channels", shape[2]);
  count("pixels", without_last(shape));
  p.image = image.view(image.float_dtype(), shape);
  p.disparity = call.operand(0, "disparity").view(accumulator(image.dtype()), without_last(shape));
  return p;
}

void smoothness_fwd(const Device& device, Call& call) {
  call.expect_slots(2, 1);
  Smoothness p = read_smoothness(call);
  p.summary = call.result(0, "summary").view(call.operand(0, "disparity").dtype(), {kSummaries});
  if (p.items > 0) smoothness_loss(device, p, call);
}

// Operand 2: the cotangent. -> (d_disparity?, d_image?)
void smoothness_bwd(const Device& device, Call& call) {
  call.expect_slots(3, 2);
  Smoothness p = read_smoothness(call);
  const DType dtype = call.operand(1, "image").dtype(), working = accumulator(dtype);
  p.d_summary = call.operand(2, "cotangent").view(working, {kSummaries});
  p.d_disparity = call.result(0, "d_disparity").optional_view(working, {p.height, p.width});
  p.d_image = call.result(1, "d_image").optional_view(dtype, {p.height, p.width, p.channels});
  if (p.items > 0) smoothness_loss_backward(device, p);
}

JAXOPS_TARGET("jaxops_depth_cross_entropy_fwd_v1", cross_entropy_fwd);
JAXOPS_TARGET("jaxops_depth_cross_entropy_bwd_v1", cross_entropy_bwd);
JAXOPS_TARGET("jaxops_depth_sample_fwd_v1", sample_fwd);
JAXOPS_TARGET("jaxops_depth_sample_bwd_v1", sample_bwd<1>);
JAXOPS_TARGET("jaxops_depth_sample_bwd_v2", sample_bwd<2>);
JAXOPS_TARGET("jaxops_depth_photometric_fwd_v1", photometric_fwd);
JAXOPS_TARGET("jaxops_depth_photometric_bwd_v1", photometric_bwd);
JAXOPS_TARGET("jaxops_depth_photometric_fwd_v2", photometric_fwd);
JAXOPS_TARGET("jaxops_depth_photometric_bwd_v2", photometric_bwd);
JAXOPS_TARGET("jaxops_depth_smoothness_fwd_v1", smoothness_fwd);
JAXOPS_TARGET("jaxops_depth_smoothness_bwd_v1", smoothness_bwd);

}  // namespace
}  // namespace jaxops::sampling

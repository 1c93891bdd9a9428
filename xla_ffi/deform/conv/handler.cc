// The FFI targets of the deformable ops: each checks its call, then hands it to the back end.
#include "core/ffi/handler.h"

#include <numeric>
#include <optional>
#include <string>

#include "core/math/bilinear.h"
#include "deform/conv/params.h"

namespace jaxops::deform {
namespace {

constexpr int64_t kMaxSize = kFarAway - 1;

Axis read_axis(const Call& call, const std::string& suffix, int64_t size) {
  const auto read = [&](const char* name, int64_t least) {
    return call.attribute((name + suffix).c_str(), least, kMaxSize);
  };
  const int64_t taps = read("taps", 1), stride = read("stride", 1), dilation = read("dilation", 1);
  const int64_t low = read("low", 0), padded = size + low + read("high", 0);
  require(size > 0 && padded <= kMaxSize, "x must have sides from 1 to ", kMaxSize,
          " with their padding, got ", size, " padded to ", padded);
  const int64_t slack = padded - dilation * (taps - 1) - 1;
  Axis axis;
  axis.size = size;
  axis.out_size = slack < 0 ? 0 : slack / stride + 1;
  axis.taps = axis.scope = taps;
  axis.stride = stride;
  axis.dilation = dilation;
  axis.padding = low;
  return axis;
}

int read_groups(const Call& call, const char* name, int channels) {
  const int groups = call.attribute(name, 1, channels);
  require(channels % groups == 0, name, " must divide the ", channels, " channels, got ", groups);
  return groups;
}

// The dtype of all buffers that are present, or kOther if they differ.
DType shared_dtype(std::initializer_list<Batched> buffers) {
  std::optional<DType> dtype;
  for (const Batched& buffer : buffers) {
    if (buffer) dtype = dtype.value_or(buffer.dtype) == buffer.dtype ? buffer.dtype : DType::kOther;
  }
  return dtype.value_or(DType::kFloat32);
}

// Operands 0 to 2 of every target: x, offsets, mask.
Problem read_sampling(const Call& call) {
  const Buffer x = call.operand(0, "x");
  const Shape image = x.item_shape(3);
  require(image[2] > 0 && image[2] <= kMaxSize, "x must have from 1 to ", kMaxSize,
          " channels, got ", image[2]);
  Problem p{};
  p.items = call.items();
  p.rows = read_axis(call, "_y", image[0]);
  p.cols = read_axis(call, "_x", image[1]);
  const int64_t taps = int64_t{p.rows.taps} * p.cols.taps;
  require(taps <= kMaxSize, "the window must have at most ", kMaxSize, " taps, got ", taps);
  p.taps = taps;
  p.tap_row = Divisor(p.cols.taps);
  p.channels = image[2];
  p.offset_groups = read_groups(call, "offset_groups", p.channels);
  p.scope_groups = 1;
  p.run = p.channels / p.offset_groups;
  p.offset_width = Divisor(p.run);
  p.scope_width = p.column_width = Divisor(p.channels);
  p.pixels = int64_t{p.rows.out_size} * p.cols.out_size;
  p.x = x.view(x.float_dtype(), image);
  p.offsets = call.operand(1, "offsets")
                  .optional_floats({p.rows.out_size, p.cols.out_size, p.offset_groups * taps * 2});
  p.mask = call.operand(2, "mask").optional_floats(
      {p.rows.out_size, p.cols.out_size, p.offset_groups * taps});
  p.side_dtype = shared_dtype({p.offsets, p.mask});
  return p;
}

// Operands 3 and 4: kernel_offsets, kernel.
Problem read_depthwise(const Call& call) {
  Problem p = read_sampling(call);
  const Buffer kernel_offsets = call.operand(3, "kernel_offsets");
  const Buffer kernel = call.operand(4, "kernel");
  p.weighting = kernel_offsets ? Weighting::kScope : kernel ? Weighting::kFixed : Weighting::kUnit;
  if (p.weighting == Weighting::kUnit) {
    require(bool{call.operand(1, "offsets")}, "offsets are missing");
    return p;
  }
  if (p.weighting == Weighting::kScope) {
    const Shape scope = kernel.item_shape(3);
    require(scope[0] > 0 && scope[1] > 0 && scope[0] <= kMaxSize && scope[1] <= kMaxSize,
            "the scope's sides must be from 1 to ", kMaxSize);
    p.rows.scope = scope[0];
    p.cols.scope = scope[1];
    p.scope_groups = read_groups(call, "scope_groups", p.channels);
    p.scope_width = Divisor(p.channels / p.scope_groups);
    p.run = std::gcd(p.run, p.scope_width.value());
    p.kernel_offsets = kernel_offsets.optional_floats(
        {p.rows.out_size, p.cols.out_size, int64_t{p.scope_groups} * p.taps * 2});
    p.side_dtype = shared_dtype({p.offsets, p.mask, p.kernel_offsets});
  }
  p.kernel = kernel.view(call.operand(0, "x").dtype(), {p.rows.scope, p.cols.scope, p.channels});
  return p;
}

void set_feature_groups(Problem& p, int64_t groups) {
  require(groups > 0 && p.channels % groups == 0, "the ", groups,
          " feature groups must divide the ", p.channels, " channels");
  p.weighting = Weighting::kColumns;
  p.column_width = Divisor(p.channels / groups);
  p.run = std::gcd(p.run, p.column_width.value());
}

// Operand 3: start. The shape of `columns` gives the number of pixels and of feature groups.
Problem read_columns(const Call& call, const Buffer& columns) {
  Problem p = read_sampling(call);
  const Shape shape = columns.item_shape(4);
  require(shape[0] <= p.pixels, "the columns cover ", shape[0], " pixels of only ", p.pixels);
  set_feature_groups(p, shape[1]);
  p.pixels = shape[0];
  p.start = call.operand(3, "start").view(DType::kInt32, {});
  return p;
}

Shape out_shape(const Problem& p) {
  if (p.weighting != Weighting::kColumns) return {p.rows.out_size, p.cols.out_size, p.channels};
  return {p.pixels, p.column_width.divide(p.channels), p.taps, p.column_width.value()};
}

// The shape of `width` values for each tap, group and pixel of the call.
Shape per_tap_shape(const Problem& p, int64_t groups, int width) {
  if (p.weighting == Weighting::kColumns) return {p.pixels, groups * p.taps * width};
  return {p.rows.out_size, p.cols.out_size, groups * p.taps * width};
}

// The gradient in result `slot`, of the operand in the same slot.
Buffer gradient_of(const Call& call, int slot, const char* name) {
  const Buffer gradient = call.result(slot, name);
  require(!gradient || call.operand(slot, name), name, " is asked for, but its operand is absent");
  return gradient;
}

// Results 0 to 2 of all backward targets: d_x, d_offsets, d_mask.
Gradients read_gradients(const Call& call, const Problem& p, const Buffer& d_out,
                         const Shape& shape) {
  const DType dtype = call.operand(0, "x").dtype(), wide = accumulator(dtype);
  Gradients g{};
  g.d_out = d_out.view(dtype, shape);
  g.d_x = gradient_of(call, 0, "d_x").optional_view(wide, {p.rows.size, p.cols.size, p.channels});
  g.d_offsets =
      gradient_of(call, 1, "d_offsets").optional_view(wide, per_tap_shape(p, p.offset_groups, 2));
  g.d_mask =
      gradient_of(call, 2, "d_mask").optional_view(wide, per_tap_shape(p, p.offset_groups, 1));
  return g;
}

void run_forward(const Device& device, const Call& call, const Problem& p, const Buffer& out) {
  const Batched view = out.view(call.operand(0, "x").dtype(), out_shape(p));
  if (view) forward(device, p, view);
}

// Version 1 has no scratch memory for long sums.
template <int kVersion>
void run_backward(const Device& device, Call& call, const Problem& p, const Gradients& g) {
  const bool has_work = p.items > 0 && p.pixels > 0;
  if (has_work && g.has_others()) {
    other_gradients(device, p, g, call);
  } else {
    device.zero(g.d_x.data, g.stale_bytes);
  }
  if (!has_work || !g.d_x) return;
  if (kVersion == 1 || !call.attribute("long_sums", 0, 1)) return input_gradient(device, p, g);
  require(g.d_x.dtype == DType::kFloat32, "only a float32 d_x has long sums");
  input_gradient_with_long_sums(device, p, g, call);
}

// (x, offsets?, mask?, kernel_offsets?, kernel?) -> y
void depthwise_fwd(const Device& device, Call& call) {
  call.expect_slots(5, 1);
  run_forward(device, call, read_depthwise(call), call.result(0, "y"));
}

// (x, offsets?, mask?, kernel_offsets?, kernel?, dy) -> a gradient? for each of the first five
template <int kVersion>
void depthwise_bwd(const Device& device, Call& call) {
  call.expect_slots(6, 5);
  const Problem p = read_depthwise(call);
  const DType wide = accumulator(call.operand(0, "x").dtype());
  Gradients g = read_gradients(call, p, call.operand(5, "dy"), out_shape(p));
  g.d_kernel_offsets = gradient_of(call, 3, "d_kernel_offsets")
                           .optional_view(wide, per_tap_shape(p, p.scope_groups, 2));
  const Buffer d_kernel = gradient_of(call, 4, "d_kernel");
  g.d_kernel = d_kernel.optional_sum(wide, {p.rows.scope, p.cols.scope, p.channels});
  g.kernel_items = g.d_kernel ? d_kernel.bytes() / byte_width(wide) / p.kernel_size() : 0;
  g.stale_bytes = call.result(0, "d_x").bytes();
  device.zero(g.d_kernel.data, d_kernel.bytes());
  run_backward<kVersion>(device, call, p, g);
}

// (x, offsets?, mask?, start) -> columns
void columns_fwd(const Device& device, Call& call) {
  call.expect_slots(4, 1);
  const Buffer columns = call.result(0, "columns");
  run_forward(device, call, read_columns(call, columns), columns);
}

// (x, offsets?, mask?, start, d_columns, d_x so far?) -> (d_x?, d_offsets?, d_mask?, columns?)
template <int kVersion>
void columns_bwd(const Device& device, Call& call) {
  call.expect_slots(6, 4);
  const Buffer d_columns = call.operand(4, "d_columns");
  const Problem p = read_columns(call, d_columns);
  Gradients g = read_gradients(call, p, d_columns, out_shape(p));
  g.clean_columns = call.result(3, "columns").optional_view(d_columns.dtype(), out_shape(p));
  if (const Buffer d_x = call.result(0, "d_x")) {
    const Buffer so_far = call.operand(5, "d_x so far");
    const Batched earlier = so_far.view(d_x.dtype(), d_x.item_shape(3));
    require(so_far.bytes() == d_x.bytes(), "d_x so far must have the shape of d_x");
    if (earlier.data != g.d_x.data) device.copy(g.d_x.data, earlier.data, d_x.bytes());
  }
  run_backward<kVersion>(device, call, p, g);
}

// The fused calls have these many groups, of these many features. Returns the shape of y.
Shape set_features(Problem& p, int64_t groups, int64_t group_features) {
  set_feature_groups(p, groups);
  require(group_features <= kMaxSize / groups, "kernel must have at most ", kMaxSize, " features");
  return {p.rows.out_size, p.cols.out_size, groups * group_features};
}

// The CPU module lists the fused targets too, so that any build can export a program for CUDA.
constexpr char kNoFused[] = "this target runs on CUDA only; the CPU multiplies columns";

// (x, offsets?, mask?, kernel) -> y
void dense_fwd(const Device& device, Call& call) {
  call.expect_slots(4, 1);
  Problem p = read_sampling(call);
  const DType dtype = call.operand(0, "x").dtype();
  const Buffer kernel = call.operand(3, "kernel");
  const Shape shape = kernel.item_shape(4), out = set_features(p, shape[0], shape[1]);
  p.kernel = kernel.view(dtype, {shape[0], shape[1], p.taps, p.column_width.value()});
  const Batched y = call.result(0, "y").view(dtype, out);
  require(kIsCuda, kNoFused);
  if constexpr (kIsCuda) {
    if (y) fused_dense_forward(device, p, shape[1], y);
  }
}

// (x, offsets?, mask?, kernel, dy) -> a gradient? for each of the first four
void dense_bwd(const Device& device, Call& call) {
  call.expect_slots(5, 4);
  Problem p = read_sampling(call);
  const DType dtype = call.operand(0, "x").dtype();
  const Buffer kernel = call.operand(3, "kernel"), d_kernel = call.result(3, "d_kernel");
  const Shape shape = kernel.item_shape(4), out = set_features(p, shape[2], shape[3]);
  const Shape wanted{p.taps, p.column_width.value(), shape[2], shape[3]};
  p.kernel = kernel.view(dtype, wanted);
  Gradients g = read_gradients(call, p, call.operand(4, "dy"), out);
  g.d_kernel = d_kernel.optional_sum(accumulator(dtype), wanted);
  require(kIsCuda, kNoFused);
  device.zero(g.d_x.data, call.result(0, "d_x").bytes());
  device.zero(g.d_kernel.data, d_kernel.bytes());
  if constexpr (kIsCuda) {
    if (p.items == 0 || p.pixels == 0) return;
    if (g.d_x || g.d_offsets || g.d_mask) fused_dense_scatter(device, p, shape[3], g);
    if (g.d_kernel) fused_dense_kernel_gradient(device, p, shape[3], g);
  }
}

JAXOPS_TARGET("jaxops_deform_dense_bwd_v1", dense_bwd);
JAXOPS_TARGET("jaxops_deform_dense_fwd_v1", dense_fwd);
JAXOPS_TARGET("jaxops_deform_depthwise_fwd_v1", depthwise_fwd);
JAXOPS_TARGET("jaxops_deform_depthwise_bwd_v1", depthwise_bwd<1>);
JAXOPS_TARGET("jaxops_deform_depthwise_bwd_v2", depthwise_bwd<2>);
JAXOPS_TARGET("jaxops_deform_columns_fwd_v1", columns_fwd);
JAXOPS_TARGET("jaxops_deform_columns_bwd_v1", columns_bwd<1>);
JAXOPS_TARGET("jaxops_deform_columns_bwd_v2", columns_bwd<2>);

}  // namespace
}  // namespace jaxops::deform

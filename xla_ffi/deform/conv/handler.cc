// The FFI targets of the deformable ops.
//   depthwise   deformable aggregation, depthwise convolution and deformable kernels;
//   columns     im2col for a chunk of the output pixels, which the caller multiplies with cuBLAS;
//   dense       the dense convolution as one implicit GEMM.
// All but the last one's backward pass serve volumes too, under names of their own.
#include "core/ffi/handler.h"

#include <numeric>
#include <optional>
#include <string>

#include "core/math/interpolation.h"
#include "deform/conv/params.h"

namespace jaxops::deform {
namespace {

constexpr int64_t kMaxSize = kMaxCoordinate - 1;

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

// Reads the operands that every target has: x, offsets and mask.
template <typename Params>
Params read_sampling(const Call& call) {
  constexpr int kAxes = Params::kAxes;
  const Buffer x = call.operand("x");
  const Shape image = x.item_shape(kAxes + 1);
  Params p{};
  p.items = call.items();
  p.channels = bounded("the channels of x", image[kAxes], 1, kMaxSize);
  p.rows = read_axis(call, "_y", image[kAxes - 2]);
  p.cols = read_axis(call, "_x", image[kAxes - 1]);
  p.tap_row = FastDivmod(p.cols.taps);
  if constexpr (kAxes == 3) {
    p.planes = read_axis(call, "_z", image[0]);
    p.tap_plane = FastDivmod(p.rows.taps);
    require(bool{call.operand("offsets")}, "offsets are missing");
  }
  const int64_t taps = product(p.shape_of(&Axis::taps, 1));
  require(taps <= kMaxSize, "the window must have at most ", kMaxSize, " taps, got ", taps);
  p.taps = taps;
  p.offset_groups = read_groups(call, "offset_groups", p.channels);
  p.scope_groups = 1;
  p.run = p.channels / p.offset_groups;
  p.offset_width = FastDivmod(p.run);
  p.scope_width = p.column_width = FastDivmod(p.channels);
  p.pixels = product(p.shape_of(&Axis::out_size, 1));
  p.x = x.view(x.float_dtype(), image);
  p.offsets = call.operand("offsets").optional_floats(
      p.shape_of(&Axis::out_size, p.offset_groups * taps * kAxes));
  p.mask =
      call.operand("mask").optional_floats(p.shape_of(&Axis::out_size, p.offset_groups * taps));
  p.side_dtype = shared_dtype({p.offsets, p.mask});
  return p;
}

void read_scope(const Call& call, ConvParams& p) {
  const Shape scope = call.operand("kernel").item_shape(3);
  require(scope[0] > 0 && scope[1] > 0 && scope[0] <= kMaxSize && scope[1] <= kMaxSize,
          "the scope's sides must be from 1 to ", kMaxSize);
  p.rows.scope = scope[0];
  p.cols.scope = scope[1];
  p.scope_groups = read_groups(call, "scope_groups", p.channels);
  p.scope_width = FastDivmod(p.channels / p.scope_groups);
  p.run = std::gcd(p.run, p.scope_width.value());
  p.kernel_offsets =
      call.operand("kernel_offsets")
          .optional_floats(p.shape_of(&Axis::out_size, int64_t{2} * p.scope_groups * p.taps));
  p.side_dtype = shared_dtype({p.offsets, p.mask, p.kernel_offsets});
}

template <typename Params>
Params read_depthwise(const Call& call) {
  Params p = read_sampling<Params>(call);
  const Buffer kernel_offsets = call.operand("kernel_offsets");
  const Buffer kernel = call.operand("kernel");
  p.weighting = kernel_offsets ? Weighting::kScope : kernel ? Weighting::kFixed : Weighting::kUnit;
  if (p.weighting == Weighting::kUnit) {
    require(bool{call.operand("offsets")}, "offsets are missing");
    return p;
  }
  if (p.weighting == Weighting::kScope) {
    require(Params::kAxes == 2, "a volume has no kernel offsets");
    read_scope(call, p);
  }
  p.kernel = kernel.view(call.operand("x").dtype(), p.shape_of(&Axis::scope, p.channels));
  return p;
}

void set_feature_groups(ConvParams& p, int64_t groups) {
  require(groups > 0 && p.channels % groups == 0, "the ", groups,
          " feature groups must divide the ", p.channels, " channels");
  p.weighting = Weighting::kIm2col;
  p.column_width = FastDivmod(p.channels / groups);
  p.run = std::gcd(p.run, p.column_width.value());
}

// The shape of `columns` gives the number of pixels and of feature groups.
template <typename Params>
Params read_columns(const Call& call, const Buffer& columns) {
  Params p = read_sampling<Params>(call);
  const Shape shape = columns.item_shape(4);
  require(shape[0] <= p.pixels, "the columns cover ", shape[0], " pixels of only ", p.pixels);
  set_feature_groups(p, shape[1]);
  p.pixels = shape[0];
  p.start = call.operand("start").view(DType::kInt32, {});
  return p;
}

template <typename Params>
Shape out_shape(const Params& p) {
  if (p.weighting != Weighting::kIm2col) return p.shape_of(&Axis::out_size, p.channels);
  return {p.pixels, p.column_width.divide(p.channels), p.taps, p.column_width.value()};
}

// The shape of `width` values for each tap, group and pixel of the call.
template <typename Params>
Shape per_tap_shape(const Params& p, int64_t groups, int width) {
  if (p.weighting == Weighting::kIm2col) return {p.pixels, groups * p.taps * width};
  return p.shape_of(&Axis::out_size, groups * p.taps * width);
}

// The result d_NAME, which may be present only if the operand NAME is.
Buffer gradient_of(const Call& call, const std::string& name) {
  const Buffer gradient = call.result("d_" + name);
  require(!gradient || call.operand(name), "d_", name, " is asked for, but its operand is absent");
  return gradient;
}

// Reads the results that every backward target has: d_x, d_offsets and d_mask.
template <typename Params>
ConvGradients read_gradients(const Call& call, const Params& p, const Buffer& d_out,
                             const Shape& shape) {
  const DType dtype = call.operand("x").dtype(), wide = accumulator(dtype);
  ConvGradients g{};
  g.d_out = d_out.view(dtype, shape);
  g.d_x = gradient_of(call, "x").optional_view(wide, p.shape_of(&Axis::size, p.channels));
  g.d_offsets = gradient_of(call, "offsets")
                    .optional_view(wide, per_tap_shape(p, p.offset_groups, Params::kAxes));
  g.d_mask = gradient_of(call, "mask").optional_view(wide, per_tap_shape(p, p.offset_groups, 1));
  return g;
}

template <typename Params>
void run_forward(const Device& device, const Call& call, const Params& p, const Buffer& out) {
  const Batched view = out.view(call.operand("x").dtype(), out_shape(p));
  if (view) forward(device, p, view);
}

// The first version of the targets for images has no scratch memory for summing contended pixels
// again, and no attribute that asks for it.
enum class Resum { kNever, kIfAsked };

template <Resum kResum, typename Params>
void run_backward(const Device& device, Call& call, const Params& p, const ConvGradients& g) {
  const bool has_work = p.items > 0 && p.pixels > 0;
  if (has_work && g.has_others()) other_gradients(device, p, g, call);
  if (!has_work || !g.d_x) return;
  if (kResum == Resum::kNever || !call.attribute("resum", 0, 1))
    return input_gradient(device, p, g);
  require(g.d_x.dtype == DType::kFloat32, "only a float32 d_x can be summed again in float64");
  input_gradient_with_resum(device, p, g, call);
}

template <typename Params>
void depthwise_fwd(const Device& device, Call& call) {
  call.declare({"x", "offsets", "mask", "kernel_offsets", "kernel"}, {"y"});
  run_forward(device, call, read_depthwise<Params>(call), call.result("y"));
}

template <typename Params, Resum kResum = Resum::kIfAsked>
void depthwise_bwd(const Device& device, Call& call) {
  call.declare({"x", "offsets", "mask", "kernel_offsets", "kernel", "cotangent"},
               {"d_x", "d_offsets", "d_mask", "d_kernel_offsets", "d_kernel"});
  const Params p = read_depthwise<Params>(call);
  const DType wide = accumulator(call.operand("x").dtype());
  ConvGradients g = read_gradients(call, p, call.operand("cotangent"), out_shape(p));
  g.d_kernel_offsets =
      gradient_of(call, "kernel_offsets").optional_view(wide, per_tap_shape(p, p.scope_groups, 2));
  const Buffer d_kernel = gradient_of(call, "kernel");
  g.d_kernel = d_kernel.optional_sum(wide, p.shape_of(&Axis::scope, p.channels));
  g.kernel_items = g.d_kernel ? d_kernel.bytes() / byte_width(wide) / p.kernel_size() : 0;
  g.d_x_is_zero = true;
  device.zero(g.d_x.data, call.result("d_x").bytes());
  device.zero(g.d_kernel.data, d_kernel.bytes());
  run_backward<kResum>(device, call, p, g);
}

template <typename Params>
void columns_fwd(const Device& device, Call& call) {
  call.declare({"x", "offsets", "mask", "start"}, {"columns"});
  const Buffer columns = call.result("columns");
  run_forward(device, call, read_columns<Params>(call, columns), columns);
}

// Adds one chunk's part to the gradient of x. It can also return the columns, for the kernel's
// gradient.
template <typename Params, Resum kResum = Resum::kIfAsked>
void columns_bwd(const Device& device, Call& call) {
  call.declare({"x", "offsets", "mask", "start", "d_columns", "d_x_so_far"},
               {"d_x", "d_offsets", "d_mask", "columns"});
  const Buffer d_columns = call.operand("d_columns");
  const Params p = read_columns<Params>(call, d_columns);
  ConvGradients g = read_gradients(call, p, d_columns, out_shape(p));
  g.clean_columns = call.result("columns").optional_view(d_columns.dtype(), out_shape(p));
  if (const Buffer d_x = call.result("d_x")) {
    const Buffer so_far = call.operand("d_x_so_far");
    const Batched earlier = so_far.view(d_x.dtype(), d_x.item_shape());
    require(so_far.bytes() == d_x.bytes(), "d_x_so_far must have the shape of d_x");
    if (earlier.data != g.d_x.data) device.copy(g.d_x.data, earlier.data, d_x.bytes());
  }
  run_backward<kResum>(device, call, p, g);
}

// The fused calls have these many groups, of these many features. Returns the shape of y.
template <typename Params>
Shape set_features(Params& p, int64_t groups, int64_t group_features) {
  set_feature_groups(p, groups);
  require(group_features <= kMaxSize / groups, "kernel must have at most ", kMaxSize, " features");
  return p.shape_of(&Axis::out_size, groups * group_features);
}

// The CPU module lists the fused targets too, so that any build can export a program for CUDA.
constexpr char kNoFused[] = "this target runs on CUDA only; the CPU multiplies columns";

template <typename Params>
void dense_fwd(const Device& device, Call& call) {
  call.declare({"x", "offsets", "mask", "kernel"}, {"y"});
  Params p = read_sampling<Params>(call);
  const DType dtype = call.operand("x").dtype();
  const Buffer kernel = call.operand("kernel");
  const Shape shape = kernel.item_shape(4), out = set_features(p, shape[0], shape[1]);
  p.kernel = kernel.view(dtype, {shape[0], shape[1], p.taps, p.column_width.value()});
  const Batched y = call.result("y").view(dtype, out);
  require(kIsCuda, kNoFused);
  if constexpr (kIsCuda) {
    if (y) fused_dense_forward(device, p, shape[1], y);
  }
}

void dense_bwd(const Device& device, Call& call) {
  call.declare({"x", "offsets", "mask", "kernel", "cotangent"},
               {"d_x", "d_offsets", "d_mask", "d_kernel"});
  ConvParams p = read_sampling<ConvParams>(call);
  const DType dtype = call.operand("x").dtype();
  const Buffer kernel = call.operand("kernel"), d_kernel = call.result("d_kernel");
  const Shape shape = kernel.item_shape(4), out = set_features(p, shape[2], shape[3]);
  const Shape kernel_shape{p.taps, p.column_width.value(), shape[2], shape[3]};
  p.kernel = kernel.view(dtype, kernel_shape);
  ConvGradients g = read_gradients(call, p, call.operand("cotangent"), out);
  g.d_kernel = d_kernel.optional_sum(accumulator(dtype), kernel_shape);
  require(kIsCuda, kNoFused);
  device.zero(g.d_x.data, call.result("d_x").bytes());
  device.zero(g.d_kernel.data, d_kernel.bytes());
  if constexpr (kIsCuda) {
    if (p.items == 0 || p.pixels == 0) return;
    if (g.d_x || g.d_offsets || g.d_mask) fused_dense_scatter(device, p, shape[3], g);
    if (g.d_kernel) fused_dense_kernel_gradient(device, p, shape[3], g);
  }
}

JAXOPS_TARGET("jaxops_deform_dense_bwd_v1", dense_bwd);
JAXOPS_TARGET("jaxops_deform_dense_fwd_v1", dense_fwd<ConvParams>);
JAXOPS_TARGET("jaxops_deform_depthwise_fwd_v1", depthwise_fwd<ConvParams>);
JAXOPS_TARGET("jaxops_deform_depthwise_bwd_v1", (depthwise_bwd<ConvParams, Resum::kNever>));
JAXOPS_TARGET("jaxops_deform_depthwise_bwd_v2", depthwise_bwd<ConvParams>);
JAXOPS_TARGET("jaxops_deform_columns_fwd_v1", columns_fwd<ConvParams>);
JAXOPS_TARGET("jaxops_deform_columns_bwd_v1", (columns_bwd<ConvParams, Resum::kNever>));
JAXOPS_TARGET("jaxops_deform_columns_bwd_v2", columns_bwd<ConvParams>);
JAXOPS_TARGET("jaxops_deform3d_dense_fwd_v1", dense_fwd<VolumeParams>);
JAXOPS_TARGET("jaxops_deform3d_depthwise_fwd_v1", depthwise_fwd<VolumeParams>);
JAXOPS_TARGET("jaxops_deform3d_depthwise_bwd_v1", depthwise_bwd<VolumeParams>);
JAXOPS_TARGET("jaxops_deform3d_columns_fwd_v1", columns_fwd<VolumeParams>);
JAXOPS_TARGET("jaxops_deform3d_columns_bwd_v1", columns_bwd<VolumeParams>);

}  // namespace
}  // namespace jaxops::deform

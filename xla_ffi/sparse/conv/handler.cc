// The FFI targets of sparse convolution. The gradient of the features is the forward target again,
// on the reversed neighbour map.
#include "core/ffi/handler.h"

#include "sparse/conv/params.h"
#include "sparse/norm/arguments.h"

namespace jaxops::sparse {
namespace {

constexpr int kMaxSplits = 1 << 20;

// `x` is summed against weights to give arrays like `y`.
GemmShape read_gemm_shape(const Call& call, const Buffer& x, const Buffer& y, int64_t taps) {
  GemmShape p{};
  p.items = call.items(), p.dtype = x.float_dtype(), p.taps = checked_taps(taps);
  p.groups = call.attribute("groups", 1, kMaxChannels);
  p.ins = checked("channels", x.item_shape(2)[1], kMaxChannels) / p.groups;
  p.outs = checked("channels", y.item_shape(2)[1], kMaxChannels) / p.groups;
  p.sources = checked("rows", x.item_shape(2)[0]);
  p.rows = checked("rows", y.item_shape(2)[0]);
  p.tensor_cores = call.attribute("tensor_cores", 0, 1);
  checked("weights for an output channel", product({p.taps, p.ins}));
  return p;
}

// With a `mean`, a batch norm with given statistics follows the convolution.
void convolution(const Device& device, Call& call) {
  call.declare({"x", "kernel", "bias", "table", "count", "order", "mean", "var", "scale",
                "norm_bias", "residual"},
               {"y"});
  const bool has_norm{call.operand("mean")};
  for (const char* name : {"var", "scale", "norm_bias", "residual"})
    require(has_norm || !call.operand(name), name, " is given, but there is no mean");
  const Buffer x = call.operand("x"), table = call.operand("table"), y = call.result("y");
  ConvParams p{};
  static_cast<GemmShape&>(p) = read_gemm_shape(call, x, y, table.item_shape(2)[1]);
  check_entries(p.rows, p.taps);
  p.flipped = call.attribute("flipped", 0, 1), p.transposed = call.attribute("transposed", 0, 1);
  p.x = x.view(p.dtype, {p.sources, p.in_channels()});
  p.kernel =
      call.operand("kernel").view(p.dtype, p.transposed ? Shape{p.taps, p.outs, p.in_channels()}
                                                        : Shape{p.taps, p.ins, p.out_channels()});
  p.bias = call.operand("bias").optional_view(p.dtype, {p.out_channels()});
  p.table = table.view(DType::kInt32, {p.rows, p.taps});
  p.count = call.operand("count").view(DType::kInt32, {});
  p.order = call.operand("order").optional_view(DType::kInt32, {p.rows});
  p.y = y.view(p.dtype, {p.rows, p.out_channels()});
  NormParams norm = has_norm ? read_norm(call, read_rows(call, y)) : NormParams{};
  if (!p.y) return;
  p.items_per_kernel = p.kernel.sharing(p.items);
  const bool is_normalised = convolve(device, call, p, norm);
  norm.y = p.y;
  if (has_norm && !is_normalised) normalise(device, call, norm);
}

// Version 1 takes only rulebooks that list every tap.
template <int kVersion>
void convolution_kernel_gradient(const Device& device, Call& call) {
  call.declare({"x", "cotangent", "pairs", "starts"}, {"d_kernel"});
  const Buffer x = call.operand("x"), dy = call.operand("cotangent"), list = call.operand("pairs");
  const Buffer d_kernel = call.result("d_kernel");
  KernelGradientParams p{};
  static_cast<GemmShape&>(p) = read_gemm_shape(call, x, dy, d_kernel.item_shape(3)[0]);
  p.reversed = call.attribute("reversed", 0, 1);
  const bool symmetric = kVersion > 1 && call.attribute("symmetric", 0, 1);
  p.listed_taps = listed_taps(p.taps, symmetric);
  p.max_pairs = checked("pairs", list.item_shape(2)[0]);
  // Each tap has one split. The spare ones are shared among the items, and each should have enough
  // pairs to outweigh storing its partial sum.
  constexpr int kMinPairsPerSplit = 128;
  const int64_t spare =
      call.attribute("spare_slots", 0, kMaxSplits) / std::max<int64_t>(p.items, 1);
  p.splits =
      p.taps + std::min<int64_t>(spare, (int64_t{p.max_pairs} << symmetric) / kMinPairsPerSplit);
  p.x = x.view(p.dtype, {p.sources, p.in_channels()});
  p.dy = dy.view(p.dtype, {p.rows, p.out_channels()});
  p.pairs = aligned_view(list, {p.max_pairs, 2});
  p.starts = call.operand("starts").view(DType::kInt32, {p.listed_taps + 1});
  p.d_kernel = d_kernel.view(p.dtype, {p.taps, p.ins, p.out_channels()});
  if (p.d_kernel) kernel_gradient(device, call, p);
}

JAXOPS_TARGET("jaxops_sparse_conv_v1", convolution);
JAXOPS_TARGET("jaxops_sparse_conv_kernel_gradient_v1", convolution_kernel_gradient<1>);
JAXOPS_TARGET("jaxops_sparse_conv_kernel_gradient_v2", convolution_kernel_gradient<2>);

}  // namespace
}  // namespace jaxops::sparse

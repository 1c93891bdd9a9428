// The FFI targets of sparse batch norm.
#include "core/ffi/handler.h"

#include "sparse/norm/arguments.h"

namespace jaxops::sparse {
namespace {

void moments(const Device& device, Call& call) {
  call.declare({"x", "count"}, {"mean", "var"});
  NormParams p = read_rows(call, call.operand("x"));
  p.mean = statistic(p, call.result("mean")), p.var = statistic(p, call.result("var"));
  if (p.mean) find_moments(device, call, p);
}

void norm_fwd(const Device& device, Call& call) {
  call.declare({"x", "count", "mean", "var", "scale", "norm_bias", "residual"}, {"y"});
  NormParams p = read_norm(call, read_rows(call, call.operand("x")));
  p.y = call.result("y").view(p.dtype, {p.rows, p.channels});
  if (p.y) normalise(device, call, p);
}

void norm_bwd(const Device& device, Call& call) {
  call.declare({"x", "count", "mean", "var", "scale", "norm_bias", "residual", "cotangent"},
               {"d_x", "d_mean", "d_var", "d_scale", "d_norm_bias", "d_residual"});
  NormParams p = read_norm(call, read_rows(call, call.operand("x")));
  const Shape matrix{p.rows, p.channels};
  p.has_own_moments = call.attribute("has_own_moments", 0, 1);
  p.y = call.operand("cotangent").view(p.dtype, matrix);
  p.d_x = call.result("d_x").optional_view(p.dtype, matrix);
  p.d_mean = statistic(p, call.result("d_mean"));
  p.d_var = statistic(p, call.result("d_var"));
  p.d_scale = parameter(p, call.result("d_scale"));
  p.d_bias = parameter(p, call.result("d_norm_bias"));
  p.d_residual = call.result("d_residual").optional_view(p.dtype, matrix);
  if (p.d_mean) normalise_backward(device, call, p);
}

JAXOPS_TARGET("jaxops_sparse_moments_v1", moments);
JAXOPS_TARGET("jaxops_sparse_norm_fwd_v1", norm_fwd);
JAXOPS_TARGET("jaxops_sparse_norm_bwd_v1", norm_bwd);

}  // namespace
}  // namespace jaxops::sparse

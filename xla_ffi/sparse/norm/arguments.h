// Reads the operands of batch norm, for its own targets and for a convolution that it is fused
// into.
#pragma once

#include "sparse/arguments.h"
#include "sparse/norm/params.h"

namespace jaxops::sparse {

// Reads the matrix to normalise, and the operand `count`.
inline NormParams read_rows(const Call& call, const Buffer& x) {
  NormParams p{};
  p.dtype = x.float_dtype();
  p.rows = checked("rows", x.item_shape(2)[0]);
  p.channels = checked("channels", x.item_shape(2)[1]);
  p.x = x.view(p.dtype, {p.rows, p.channels});
  p.count = call.operand("count").view(DType::kInt32, {});
  p.has_runs = call.shares_in_part();
  return p;
}

inline Batched statistic(const NormParams& p, const Buffer& buffer) {
  return buffer.view(accumulator(p.dtype), {p.channels});
}

// A scale or a bias has either the matrix's dtype or the accumulator's.
inline Batched parameter(const NormParams& p, const Buffer& buffer) {
  const bool is_narrow = buffer && buffer.dtype() == p.dtype;
  return buffer.optional_view(is_narrow ? p.dtype : accumulator(p.dtype), {p.channels});
}

// Adds the operands mean, var, scale, norm_bias and residual.
inline NormParams read_norm(const Call& call, NormParams p) {
  p.mean = statistic(p, call.operand("mean"));
  p.var = statistic(p, call.operand("var"));
  p.scale = parameter(p, call.operand("scale"));
  p.bias = parameter(p, call.operand("norm_bias"));
  p.residual = call.operand("residual").optional_view(p.dtype, {p.rows, p.channels});
  p.epsilon = call.real_attribute("epsilon", 0, 1e30), p.relu = call.attribute("relu", 0, 1);
  return p;
}

}  // namespace jaxops::sparse

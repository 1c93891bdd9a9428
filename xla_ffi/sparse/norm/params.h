// Batch norm over the live rows, with the residual sum and the ReLU that usually follow it:
//   y = relu((x - mean) * gain + bias + residual),   gain = scale / sqrt(var + epsilon).
//
// The backward pass, with g the cotangent before the ReLU and sums over the n live rows:
//   d_residual = g,   d_bias = sum of g,   d_scale = sum of g (x - mean) / sqrt(var + epsilon),
//   d_mean = -gain * d_bias,   d_var = -gain * d_scale / (2 sqrt(var + epsilon)),
//   d_x = gain * g,   plus (d_mean + 2 d_var (x - mean)) / n if the moments are x's own.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::sparse {

// The operands that a convolution's epilogue needs too.
struct NormOperands {
  Batched mean, var;              // or the results of `find_moments`
  Batched scale, bias, residual;  // each may be absent
  double epsilon;
  bool relu;
};

template <typename Real>
JAXOPS_HD Real before_relu(Real x, Real mean, Real gain, Real bias, Real residual) {
  return (x - mean) * gain + bias + residual;
}

struct NormParams : NormOperands {
  DType dtype;
  int rows, channels;
  bool has_runs;  // whether a buffer shares some of the batch's axes, but not all
  Batched x, count;
  Batched y;  // or backward its cotangent. It may be x itself

  bool has_own_moments;  // so that d_x includes what reaches x through them
  Batched d_mean, d_var;
  Batched d_x, d_scale, d_bias, d_residual;  // each may be absent
};

// These need some items and channels.
void find_moments(const Device& device, Call& call, const NormParams& p);
void normalise(const Device& device, Call& call, const NormParams& p);
void normalise_backward(const Device& device, Call& call, const NormParams& p);

}  // namespace jaxops::sparse

// Batch norm over the live rows, with the sum and the ReLU that usually follow it:
//   y = relu((x - mean) * scale / sqrt(var + epsilon) + bias + residual).
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::sparse {

// What is done to x.
struct NormOperands {
  Batched mean, var;              // or the results of `find_moments`
  Batched scale, bias, residual;  // each may be absent
  double epsilon;
  bool relu;
};

// `gain` is the scale over the root.
template <typename Real>
JAXOPS_HD Real before_relu(Real x, Real mean, Real gain, Real bias, Real residual) {
  return (x - mean) * gain + bias + residual;
}

struct Norm : NormOperands {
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
void find_moments(const Device& device, Call& call, const Norm& p);
void normalise(const Device& device, Call& call, const Norm& p);
void normalise_backward(const Device& device, Call& call, const Norm& p);

}  // namespace jaxops::sparse

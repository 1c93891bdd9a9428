// Batch norm over the live rows, with the sum and the ReLU that usually follow it:
//   y = relu((x - mean) * scale / sqrt(var + epsilon) + bias + residual).
#pragma once

#include "common/call.h"
#include "common/device.h"

namespace jaxops::sparse {

struct Norm {
  DType dtype;
  int rows, channels;
  bool has_runs;  // whether a buffer shares some of the batch's axes, but not all
  Batched x, count;
  Batched mean, var;              // results of `find_moments`, and else operands
  Batched scale, bias, residual;  // each may be absent
  double epsilon;
  bool relu;
  Batched y;  // or backward its cotangent

  bool has_own_moments;  // so that d_x includes what reaches x through them
  Batched d_mean, d_var;
  Batched d_x, d_scale, d_bias, d_residual;  // each may be absent
};

// These need some items and channels.
void find_moments(const Device& device, Call& call, const Norm& p);
void normalise(const Device& device, Call& call, const Norm& p);
void normalise_backward(const Device& device, Call& call, const Norm& p);

}  // namespace jaxops::sparse

// The checked arguments of grid_sample and warp_by_depth, and what each back end provides for them.
// The two differ only in where their points come from (points.h).
//
// With w_t(u) the weight of tap t for a point's position u (stencil.h),
//   y[point, c]   = sum over t of w_t(u) x[t, c],
//   d_x[t, c]    += w_t(u) dy[point, c],
//   d u           = sum over t of (grad w_t)(u) * sum over c of dy[point, c] x[t, c].
//
// Given a `velocity` v for each point of a grid, y is the sample's tangent instead. The same
// formulas hold, with dot(grad w_t, v) for w_t. So the backward pass then gives second derivatives.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "sampling/grid_sample/stencil.h"

namespace jaxops::sampling {

constexpr int kCameraNumbers = 12;  // [A | b], by rows

// Sizes are in the order (x, y, z). All arrays but x, y and dy have the *working* dtype, which is
// float32 or float64.
struct SampleParams {
  int64_t items;
  int axes, size[3], channels;
  int points, extent[3];  // the number of points, and the sides of the array that they form
  Mode mode;
  Padding padding;
  bool align_corners, normalized;
  Batched x;
  Batched coordinates;  // the grid, or the depth
  Batched camera;       // absent for a grid
  Batched velocity;     // like the grid, or absent; with it, x has the working dtype too

  Batched y, valid;                          // forward
  Batched dy, d_x, d_coordinates, d_camera;  // backward: any gradient may be absent

  template <typename Real, int kAxes, typename Index>
  Image<Real, kAxes, Index> image() const {
    Image<Real, kAxes, Index> image;
    image.padding = padding;
    for (int a = 0; a < kAxes; ++a) {
      image.axis[a] = {size[a], align_corners};
      image.stride[a] = a == 0 ? channels : image.stride[a - 1] * size[a - 1];
    }
    return image;
  }

  int64_t pixels() const { return int64_t{size[0]} * size[1] * size[2]; }

  // What nearest sampling gives for a NaN position: a NaN of x's dtype, repeated to fill eight
  // bytes.
  uint64_t nan_bits() const {
    if (x.dtype == DType::kFloat64) return bit_cast<uint64_t>(kNaN<double>);
    if (x.dtype == DType::kFloat32) return bit_cast<uint32_t>(kNaN<float>) * 0x100000001u;
    return is_float(x.dtype) ? 0x7fff7fff7fff7fffu : 0;  // a NaN in both half types
  }
};

// None is called without points. Backward, d_x has been zeroed.
void sample(const Device& device, const SampleParams& p);
void sample_backward(const Device& device, const SampleParams& p, Call& call);
// The same, with the contended pixels of a float32 d_x summed again
// (core/parallel/float64_resum.h).
void sample_backward_with_resum(const Device& device, const SampleParams& p, Call& call);

}  // namespace jaxops::sampling

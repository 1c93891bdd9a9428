// The point source of warp_by_depth, which runs on the kernels of grid_sample. See
// grid_sample/points.h for the interface.
#pragma once

#include "sampling/grid_sample/params.h"

namespace jaxops::sampling {

template <typename Real>
using CameraTerms = Array<Real, kCameraNumbers>;

// With the camera [A | b], the pixel p = (column, row, 1) at depth d is seen in the other image at
//   u = (q_x, q_y) / q_z,   where q = A p + b / d.
// Dividing through by d keeps an infinite depth, such as the sky's, finite.
template <typename Number>
class DepthMap {
 public:
  using Real = Number;
  static constexpr int kAxes = 2;
  static constexpr bool kHasCamera = true;
  using Stored = Real;
  struct Located {
    static constexpr bool kMoves = false;
    Position<Real, 2> position;
    bool is_absent;  // at or behind either camera, so that it samples nothing
    Real column, row, inverse_depth, inverse_z;
  };

  explicit DepthMap(const SampleParams& p)
      : width_(p.extent[0]), right_(p.size[0] - 0.5), bottom_(p.size[1] - 0.5) {}

  JAXOPS_HD DepthMap for_item(const SampleParams& p, int64_t item) const {
    DepthMap map = *this;
    map.depth_ = p.coordinates.item<const Real>(item);
    map.gradient_ = p.d_coordinates.contiguous_item<Real>(item);
    map.valid_ = p.valid.contiguous_item<bool>(item);
    const Real* const camera = p.camera.item<const Real>(item);
    JAXOPS_UNROLL
    for (int i = 0; i < kCameraNumbers; ++i) {
      map.camera_[i / 4][i % 4] = camera[i];
      map.nan_if_invalid_ += camera[i] * 0;
    }
    return map;
  }

  JAXOPS_HD Real load(int point) const { return depth_[point]; }

  JAXOPS_HD Located locate(Real depth, int point) const {
    constexpr Real kNear = 1e-7;
    depth += nan_if_invalid_;
    Located located;
    located.column = width_.divmod(point);
    located.row = point;
    located.inverse_depth = 1 / depth;
    Real q[3];
    JAXOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const Real* const m = camera_[i];
      q[i] = m[0] * located.column + m[1] * located.row + m[2] + m[3] * located.inverse_depth;
    }
    located.is_absent = depth <= kNear || q[2] <= kNear;
    located.inverse_z = 1 / q[2];
    located.position = {{located.is_absent ? 0 : q[0] * located.inverse_z,
                         located.is_absent ? 0 : q[1] * located.inverse_z}};
    return located;
  }

  JAXOPS_HD void store_validity(const Located& located, int point) const {
    const Real u = located.position.at[0], v = located.position.at[1], edge = -0.5;
    valid_[point] = !located.is_absent && edge <= u && u <= right_ && edge <= v && v <= bottom_;
  }

  // From the position's gradient g:
  //   d q = (g_u, g_v, -dot(g, u)) / q_z,   d [A | b] = outer(d q, (p, 1 / d)),
  //   d depth = -dot(b, d q) / d^2.
  JAXOPS_HD CameraTerms<Real> backward(const Located& located, Position<Real, 2> gradient,
                                       int point) const {
    // A zero gradient must stay zero, though the position may be infinite or NaN.
    const Real g_u = gradient.at[0], g_v = gradient.at[1];
    CameraTerms<Real> terms = {};
    Real d_depth = 0;
    if (!located.is_absent && (g_u != 0 || g_v != 0)) {
      const Real radial = (g_u == 0 ? 0 : g_u * located.position.at[0]) +
                          (g_v == 0 ? 0 : g_v * located.position.at[1]);
      const Real g_q[3] = {g_u * located.inverse_z, g_v * located.inverse_z,
                           -radial * located.inverse_z};
      const Real factors[4] = {located.column, located.row, 1, located.inverse_depth};
      JAXOPS_UNROLL
      for (int i = 0; i < kCameraNumbers; ++i) terms.at[i] = g_q[i / 4] * factors[i % 4];
      JAXOPS_UNROLL
      for (int i = 0; i < 3; ++i) d_depth -= camera_[i][3] * g_q[i];
      d_depth *= located.inverse_depth * located.inverse_depth;
    }
    if (gradient_) gradient_[point] = d_depth;
    return terms;
  }

 private:
  FastDivmod width_;
  Real right_, bottom_;
  Real camera_[3][4] = {};
  Real nan_if_invalid_ = 0;  // NaN unless the camera is finite; it is added to every depth
  const Real* depth_ = nullptr;
  Real* gradient_ = nullptr;
  bool* valid_ = nullptr;
};

}  // namespace jaxops::sampling

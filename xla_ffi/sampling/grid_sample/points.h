// Where the samplers' points come from: a grid, or a depth map seen by another camera.
//
// `on(p, item)` gives one item's points. `load` reads what is stored for a point, and `place` turns
// that into a position in pixels. `push_back` takes that position's gradient, writes the gradient
// of what was stored, and returns the terms of the camera's.
#pragma once

#include "core/parallel/two_stage_sum.h"
#include "sampling/grid_sample/params.h"

namespace jaxops::sampling {

template <typename Real>
using CameraTerms = Terms<Real, kCameraNumbers>;

template <typename Number, int axes>
class Grid {
 public:
  using Real = Number;
  static constexpr int kAxes = axes;
  static constexpr bool kHasCamera = false;
  using Stored = Position<Real, kAxes>;
  struct Place {
    Position<Real, kAxes> position;
    static constexpr bool lost = false;
  };

  explicit Grid(const Sampling& p)
      : before_(p.normalized), after_(p.normalized && !p.align_corners ? -0.5 : 0) {
    for (int a = 0; a < kAxes; ++a)
      scale_[a] = p.normalized ? 0.5 * (p.size[a] - p.align_corners) : 1;
  }

  JAXOPS_HD Grid on(const Sampling& p, int64_t item) const {
    Grid grid = *this;
    grid.stored_ = p.coordinates.item<const Stored>(item);
    grid.gradient_ = p.d_coordinates.own_item<Stored>(item);
    return grid;
  }

  JAXOPS_HD Stored load(int point) const { return stored_[point]; }

  JAXOPS_HD Place place(const Stored& stored, int) const {
    Place place;
    JAXOPS_UNROLLED
    for (int a = 0; a < kAxes; ++a)
      place.position.at[a] = (stored.at[a] + before_) * scale_[a] + after_;
    return place;
  }

  JAXOPS_HD void mark(const Place&, int) const {}

  JAXOPS_HD CameraTerms<Real> push_back(const Place&, Stored gradient, int point) const {
    JAXOPS_UNROLLED
    for (int a = 0; a < kAxes; ++a) gradient.at[a] *= scale_[a];
    gradient_[point] = gradient;
    return {};
  }

 private:
  Real before_, scale_[kAxes], after_;
  const Stored* stored_ = nullptr;
  Stored* gradient_ = nullptr;
};

// Pixel p = (column, row, 1) at depth d is seen at (q_x, q_y) / q_z, where q = A p + b / d.
template <typename Number>
class DepthMap {
 public:
  using Real = Number;
  static constexpr int kAxes = 2;
  static constexpr bool kHasCamera = true;
  using Stored = Real;
  struct Place {
    Position<Real, 2> position;
    bool lost;
    Real column, row, per_depth, per_z;
  };

  explicit DepthMap(const Sampling& p)
      : width_(p.extent[0]), right_(p.size[0] - 0.5), bottom_(p.size[1] - 0.5) {}

  JAXOPS_HD DepthMap on(const Sampling& p, int64_t item) const {
    DepthMap map = *this;
    map.depth_ = p.coordinates.item<const Real>(item);
    map.gradient_ = p.d_coordinates.own_item<Real>(item);
    map.valid_ = p.valid.own_item<bool>(item);
    const Real* const camera = p.camera.item<const Real>(item);
    JAXOPS_UNROLLED
    for (int i = 0; i < kCameraNumbers; ++i) {
      map.camera_[i / 4][i % 4] = camera[i];
      map.poison_ += camera[i] * 0;
    }
    return map;
  }

  JAXOPS_HD Real load(int point) const { return depth_[point]; }

  JAXOPS_HD Place place(Real depth, int point) const {
    constexpr Real kNear = 1e-7;
    depth += poison_;
    Place place;
    place.column = width_.take(point);
    place.row = point;
    place.per_depth = 1 / depth;
    Real q[3];
    JAXOPS_UNROLLED
    for (int i = 0; i < 3; ++i) {
      const Real* const m = camera_[i];
      q[i] = m[0] * place.column + m[1] * place.row + m[2] + m[3] * place.per_depth;
    }
    place.lost = depth <= kNear || q[2] <= kNear;
    place.per_z = 1 / q[2];
    place.position = {{place.lost ? 0 : q[0] * place.per_z, place.lost ? 0 : q[1] * place.per_z}};
    return place;
  }

  JAXOPS_HD void mark(const Place& place, int point) const {
    const Real u = place.position.at[0], v = place.position.at[1], edge = -0.5;
    valid_[point] = !place.lost && edge <= u && u <= right_ && edge <= v && v <= bottom_;
  }

  JAXOPS_HD CameraTerms<Real> push_back(const Place& place, Position<Real, 2> gradient,
                                        int point) const {
    // Zeros are kept apart, since the position may be infinite or NaN.
    const Real g_u = gradient.at[0], g_v = gradient.at[1];
    CameraTerms<Real> terms = {};
    Real d_depth = 0;
    if (!place.lost && (g_u != 0 || g_v != 0)) {
      const Real radial =
          (g_u == 0 ? 0 : g_u * place.position.at[0]) + (g_v == 0 ? 0 : g_v * place.position.at[1]);
      const Real g_q[3] = {g_u * place.per_z, g_v * place.per_z, -radial * place.per_z};
      const Real factors[4] = {place.column, place.row, 1, place.per_depth};
      JAXOPS_UNROLLED
      for (int i = 0; i < kCameraNumbers; ++i) terms.at[i] = g_q[i / 4] * factors[i % 4];
      JAXOPS_UNROLLED
      for (int i = 0; i < 3; ++i) d_depth -= camera_[i][3] * g_q[i];
      d_depth *= place.per_depth * place.per_depth;
    }
    if (gradient_) gradient_[point] = d_depth;
    return terms;
  }

 private:
  Divisor width_;
  Real right_, bottom_;
  Real camera_[3][4] = {};
  Real poison_ = 0;  // NaN unless the camera is finite
  const Real* depth_ = nullptr;
  Real* gradient_ = nullptr;
  bool* valid_ = nullptr;
};

// Calls body(points) with the call's kind of points.
template <typename Real, typename Body>
void dispatch_points(const Sampling& p, Body&& body) {
  if (p.camera) return body(DepthMap<Real>(p));
  if (p.axes == 2) return body(Grid<Real, 2>(p));
  body(Grid<Real, 3>(p));
}

// The same for nearest sampling, where the dtype of x says nothing of the working one.
template <typename Body>
void dispatch_any_points(const Sampling& p, Body&& body) {
  if (p.coordinates.dtype == DType::kFloat64) return dispatch_points<double>(p, body);
  dispatch_points<float>(p, body);
}

// Calls body(element, points, taps), with the taps per axis as an integral constant.
template <bool kWithNearest, typename Body>
void dispatch_sampler(const Sampling& p, Body&& body) {
  dispatch_float(p.x.dtype, [&](auto element) {
    dispatch_points<Accumulator<decltype(element)>>(p, [&](const auto& points) {
      if constexpr (kWithNearest) {
        if (p.mode == Mode::kNearest)
          return body(element, points, std::integral_constant<int, 1>{});
      }
      if constexpr (std::decay_t<decltype(points)>::kAxes == 2) {
        if (p.mode == Mode::kBicubic)
          return body(element, points, std::integral_constant<int, 4>{});
      }
      body(element, points, std::integral_constant<int, 2>{});
    });
  });
}

}  // namespace jaxops::sampling

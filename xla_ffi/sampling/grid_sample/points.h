// Where the sampler's points come from: a `Grid` of coordinates, a `MovingGrid` that has their
// velocities too, or a `DepthMap` seen by another camera. The kernels are templates over this
// *point source*, which provides:
//   for_item(p, item)                    the source for one batch item;
//   load(point)                          what is stored for a point;
//   locate(stored, point)                its position in pixels, and whether it has none;
//   store_validity(located, point)       writes the forward pass's `valid` flag, if there is one;
//   backward(located, d_position, point) writes the gradient of what was stored, and returns the
//                                        point's terms of the camera's gradient.
#pragma once

#include "core/parallel/two_stage_sum.h"
#include "sampling/grid_sample/params.h"
#include "sampling/warp.h"

namespace jaxops::sampling {

// Positions that are given directly. Normalised coordinates g become pixels u = (g + before) *
// scale + after, so d g = scale * d u.
template <typename Number, int axes>
class Grid {
 public:
  using Real = Number;
  static constexpr int kAxes = axes;
  static constexpr bool kHasCamera = false;
  using Stored = Position<Real, kAxes>;
  struct Located {
    Position<Real, kAxes> position;
    static constexpr bool is_absent = false, kMoves = false;
  };

  explicit Grid(const SampleParams& p)
      : before_(p.normalized), after_(p.normalized && !p.align_corners ? -0.5 : 0) {
    for (int a = 0; a < kAxes; ++a)
      scale_[a] = p.normalized ? 0.5 * (p.size[a] - p.align_corners) : 1;
  }

  JAXOPS_HD Grid for_item(const SampleParams& p, int64_t item) const {
    Grid grid = *this;
    grid.stored_ = p.coordinates.item<const Stored>(item);
    grid.gradient_ = p.d_coordinates.contiguous_item<Stored>(item);
    return grid;
  }

  JAXOPS_HD Stored load(int point) const { return stored_[point]; }

  JAXOPS_HD Located locate(const Stored& stored, int) const {
    Located located;
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a)
      located.position.at[a] = (stored.at[a] + before_) * scale_[a] + after_;
    return located;
  }

  JAXOPS_HD void store_validity(const Located&, int) const {}

  JAXOPS_HD CameraTerms<Real> backward(const Located&, Stored gradient, int point) const {
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) gradient.at[a] *= scale_[a];
    gradient_[point] = gradient;
    return {};
  }

 protected:
  Real before_, scale_[kAxes], after_;

 private:
  const Stored* stored_ = nullptr;
  Stored* gradient_ = nullptr;
};

// A grid whose points have velocities, in the units of their coordinates.
template <typename Number, int axes>
class MovingGrid : public Grid<Number, axes> {
  using Still = Grid<Number, axes>;
  using Coordinates = Position<Number, axes>;

 public:
  struct Stored {
    Coordinates coordinates, velocity;
  };
  struct Located : Still::Located {
    static constexpr bool kMoves = true;
    Coordinates velocity;
  };

  using Still::Still;

  JAXOPS_HD MovingGrid for_item(const SampleParams& p, int64_t item) const {
    MovingGrid grid = *this;
    static_cast<Still&>(grid) = Still::for_item(p, item);
    grid.velocities_ = p.velocity.item<const Coordinates>(item);
    return grid;
  }

  JAXOPS_HD Stored load(int point) const { return {Still::load(point), velocities_[point]}; }

  JAXOPS_HD Located locate(const Stored& stored, int point) const {
    Located located{Still::locate(stored.coordinates, point), stored.velocity};
    JAXOPS_UNROLL
    for (int a = 0; a < axes; ++a) located.velocity.at[a] *= this->scale_[a];
    return located;
  }

 private:
  const Coordinates* velocities_ = nullptr;
};

// Calls body(points) with the call's point source, which must not move.
template <typename Real, typename Body>
void dispatch_still_points(const SampleParams& p, Body&& body) {
  if (p.camera) return body(DepthMap<Real>(p));
  if (p.axes == 2) return body(Grid<Real, 2>(p));
  body(Grid<Real, 3>(p));
}

// The same for nearest sampling, where the dtype of x says nothing of the working one.
template <typename Body>
void dispatch_any_points(const SampleParams& p, Body&& body) {
  if (p.coordinates.dtype == DType::kFloat64) return dispatch_still_points<double>(p, body);
  dispatch_still_points<float>(p, body);
}

// Calls body(points, taps) for an image of T, with the taps per axis as an integral constant.
template <typename T, bool kWithNearest, typename Body>
void dispatch_points(const SampleParams& p, Body&& body) {
  using Real = Accumulator<T>;
  const auto with_taps = [&](const auto& points) {
    if constexpr (kWithNearest && !std::decay_t<decltype(points)>::Located::kMoves) {
      if (p.mode == Mode::kNearest) return body(points, std::integral_constant<int, 1>{});
    }
    if (p.mode == Mode::kBicubic) return body(points, std::integral_constant<int, 4>{});
    body(points, std::integral_constant<int, 2>{});
  };
  if constexpr (std::is_same_v<T, Real>) {
    if (p.velocity && p.axes == 2) return with_taps(MovingGrid<Real, 2>(p));
    if (p.velocity) return with_taps(MovingGrid<Real, 3>(p));
  }
  dispatch_still_points<Real>(p, with_taps);
}

// Calls body(element, points, taps).
template <bool kWithNearest, typename Body>
void dispatch_sampler(const SampleParams& p, Body&& body) {
  dispatch_float(p.x.dtype, [&](auto element) {
    dispatch_points<decltype(element), kWithNearest>(
        p, [&](const auto& points, auto taps) { body(element, points, taps); });
  });
}

}  // namespace jaxops::sampling

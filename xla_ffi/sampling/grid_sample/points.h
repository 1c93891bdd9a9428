// Where the sampler's points come from: a `Grid` of coordinates, or a `DepthMap` seen by another
// camera. The kernels are templates over this *point source*, which provides:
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
    static constexpr bool is_absent = false;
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

 private:
  Real before_, scale_[kAxes], after_;
  const Stored* stored_ = nullptr;
  Stored* gradient_ = nullptr;
};

// Calls body(points) with the call's point source.
template <typename Real, typename Body>
void dispatch_points(const SampleParams& p, Body&& body) {
  if (p.camera) return body(DepthMap<Real>(p));
  if (p.axes == 2) return body(Grid<Real, 2>(p));
  body(Grid<Real, 3>(p));
}

// The same for nearest sampling, where the dtype of x says nothing of the working one.
template <typename Body>
void dispatch_any_points(const SampleParams& p, Body&& body) {
  if (p.coordinates.dtype == DType::kFloat64) return dispatch_points<double>(p, body);
  dispatch_points<float>(p, body);
}

// Calls body(element, points, taps), with the taps per axis as an integral constant.
template <bool kWithNearest, typename Body>
void dispatch_sampler(const SampleParams& p, Body&& body) {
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

// From a position in an image or a volume to the pixels that it reads, which are its *taps*, under
// the modes and paddings of grid_sample. core/math/interpolation.h has their weights.
#pragma once

#include "core/dtype.h"
#include "core/math/interpolation.h"

namespace jaxops::sampling {

enum class Mode { kBilinear, kNearest, kBicubic };
enum class Padding { kZeros, kBorder, kReflection };

// A position in pixels, along x, y and perhaps z.
template <typename Real, int kAxes>
using Position = Array<Real, kAxes>;

// One axis of an image, and how coordinates outside it are padded.
template <typename Real>
struct ImageAxis {
  int size;        // under kMaxCoordinate
  Real last;       // the last pixel's coordinate, rounded down if Real cannot hold it
  Real low, span;  // reflection mirrors at `low` and `low + span`

  ImageAxis() = default;
  ImageAxis(int size, bool align_corners)
      : size(size), last(size - 1), low(align_corners ? 0 : -0.5), span(size - align_corners) {
    if (double{last} > size - 1) last = std::nextafter(last, Real{0});
  }

  // Folds u between the mirrors, and negates `padding_slope` if u is in a mirrored copy of the
  // image. Infinity becomes NaN.
  JAXOPS_HD Real reflect(Real u, Real& padding_slope) const {
    if (low <= u && u <= low + span) return u;
    if (span == 0) return u - u;
    const Real folded = std::fmod(std::abs(u - low), 2 * span);
    if ((u < low) != (folded > span)) padding_slope = -padding_slope;
    return low + (folded > span ? 2 * span - folded : folded);
  }

  // For an index at most two steps outside.
  JAXOPS_HD int pad(int index, Padding padding) const {
    if (padding == Padding::kReflection) {
      const int gap = low != 0;
      for (int turn = 0; turn < 2; ++turn) {
        if (index < 0) index = -gap - index;
        if (index >= size) index = 2 * (size - 1) + gap - index;
      }
    }
    return std::min(std::max(index, 0), size - 1);
  }
};

// The pixels that a coordinate reads along one axis: 1 for nearest, 2 for linear, 4 for cubic.
template <typename Real, int kTaps>
struct Taps {
  int index[kTaps];
  bool present[kTaps];  // only these may be read
  Real fraction;        // of the way from one pixel to the next
  Real padding_slope;   // the derivative of the padded coordinate by the given one: 1, -1 or 0
  bool is_nan;

  JAXOPS_HD void locate(Real u, const ImageAxis<Real>& axis, Padding padding) {
    padding_slope = 1;
    if (padding == Padding::kReflection) u = axis.reflect(u, padding_slope);
    is_nan = u != u;
    // The cubic pads each tap instead, and so levels out one pixel beyond the edge.
    constexpr Real kMargin = kTaps == 4;
    if (padding != Padding::kZeros) {
      if (!(-kMargin < u && u < axis.last + kMargin)) padding_slope = 0;
      u = u > -kMargin ? std::min(u, axis.last + kMargin) : -kMargin;
    }
    const Split<Real> place = split<Real>(kTaps == 1 ? std::rint(u) : u);
    JAXOPS_UNROLL
    for (int k = 0; k < kTaps; ++k) {
      index[k] = place.whole + k - (kTaps == 4);
      if (kTaps == 4 && padding != Padding::kZeros) index[k] = axis.pad(index[k], padding);
      present[k] = in_range(index[k], axis.size);
    }
    fraction = place.fraction;
  }

  // For a linear coordinate strictly between the outer pixels, which no padding moves.
  JAXOPS_HD void locate_inside(Real u) {
    const Real whole = std::floor(u);
    padding_slope = 1, is_nan = false;
    index[0] = static_cast<int>(whole), index[1] = index[0] + 1;
    present[0] = present[1] = true;
    fraction = u - whole;
  }
};

// An image, as the samplers see it. Offsets count elements, in an unsigned Index.
template <typename Real, int kAxes, typename Index>
struct Image {
  ImageAxis<Real> axis[kAxes];
  Index stride[kAxes];
  Padding padding;

  // Whether all linear taps of the position are in the image, and have some weight.
  JAXOPS_HD bool surrounds(const Position<Real, kAxes>& position) const {
    bool all = true;
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const Real u = position.at[a];
      all &= (u > 0) & (u < axis[a].last) & (u != std::floor(u));
    }
    return all;
  }
};

// All taps of a point, numbered as `Interpolator` does. kInside is the fast path for positions that
// the image surrounds: it skips the padding, which is half the work.
template <typename Real, int kAxes, int kTaps, typename Index, bool kInside = false>
class Stencil {
  using Weights = Interpolator<Real, kAxes, kTaps>;

 public:
  static constexpr int kSize = Weights::kSize;

  // A point that is not `enabled` has no taps, and its position must be finite. A point with a NaN
  // position has none either.
  JAXOPS_HD Stencil(const Image<Real, kAxes, Index>& image, const Position<Real, kAxes>& position,
                    bool enabled) {
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      if constexpr (kInside)
        along_[a].locate_inside(position.at[a]);
      else
        along_[a].locate(position.at[a], image.axis[a], image.padding);
      is_nan_ |= along_[a].is_nan;
      weights_.axes[a].t = along_[a].fraction;
      JAXOPS_UNROLL
      for (int k = 0; k < kTaps; ++k) offsets_[a][k] = Index(along_[a].index[k]) * image.stride[a];
    }
    JAXOPS_UNROLL
    for (int k = 0; k < kTaps; ++k) along_[0].present[k] &= kInside || (enabled && !is_nan_);
  }

  // With this, and with -0 in place of absent taps, an integer position returns its pixel bit for
  // bit, even beside an infinite neighbour.
  JAXOPS_HD void drop_weightless_taps() {
    if constexpr (kTaps == 2 && !kInside) {
      JAXOPS_UNROLL
      for (int a = 0; a < kAxes; ++a) along_[a].present[1] &= along_[a].fraction != 0;
    }
  }

  JAXOPS_HD bool is_nan() const { return is_nan_; }
  // What the weighted taps are added to.
  JAXOPS_HD Real start() const { return is_nan_ ? kNaN<Real> : has(0) ? -Real{0} : Real{0}; }

  JAXOPS_HD bool has(int tap) const {
    bool all = true;
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) all &= along_[a].present[Weights::digit(tap, a)];
    return all;
  }

  // The first tap's pixel along an axis. It may be far outside the image.
  JAXOPS_HD int first_index(int axis) const { return along_[axis].index[0]; }

  JAXOPS_HD Index offset(int tap) const {
    Index sum = 0;
    JAXOPS_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) sum += offsets_[a][Weights::digit(tap, a)];
    return sum;
  }

  JAXOPS_HD Real weight(int tap) const { return weights_.weight(tap); }

  // The gradient of the position, from dots[t] = sum over channels of dy * x[tap t]. It is the
  // slope of their interpolant.
  JAXOPS_HD Position<Real, kAxes> gradient(const Real (&dots)[kSize], bool has_cotangent) const {
    Position<Real, kAxes> slopes;
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) slopes.at[a] = weights_.blend(dots, Along{a});
    return has_cotangent ? through_padding(slopes) : Position<Real, kAxes>{};
  }

 protected:
  // The chain rule between the padded position and the given one. Its Jacobian is diagonal, so this
  // serves tangents and gradients alike.
  JAXOPS_HD Position<Real, kAxes> through_padding(Position<Real, kAxes> vector) const {
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const Real slope = along_[a].padding_slope;
      vector.at[a] = is_nan_ ? kNaN<Real> : slope == 0 ? 0 : slope * vector.at[a];
    }
    return vector;
  }

  Weights weights_;

 private:
  Taps<Real, kTaps> along_[kAxes];
  Index offsets_[kAxes][kTaps];
  bool is_nan_ = false;
};

// The stencil of a sample's tangent, when its position u moves with the velocity v. The weights are
//   w'_t = sum over axes b of v_b * d w_t / d u_b,
// so the gradient of the position has the interpolant's second derivatives in place of its slopes.
template <typename Real, int kAxes, typename Still>
class TangentStencil : public Still {
 public:
  JAXOPS_HD TangentStencil(const Still& still, const Position<Real, kAxes>& velocity)
      : Still(still), velocity_(this->through_padding(velocity)) {}

  // A tap with no weight still has a slope.
  JAXOPS_HD void drop_weightless_taps() {}

  JAXOPS_HD Real weight(int tap) const {
    Real sum = 0;
    JAXOPS_UNROLL
    for (int b = 0; b < kAxes; ++b) sum += this->weights_.weight(tap, velocity_.at[b], Along{b});
    return sum;
  }

  JAXOPS_HD Position<Real, kAxes> gradient(const Real (&dots)[Still::kSize],
                                           bool has_cotangent) const {
    Position<Real, kAxes> sums = {};
    JAXOPS_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      JAXOPS_UNROLL
      for (int b = 0; b < kAxes; ++b)
        sums.at[a] += velocity_.at[b] * this->weights_.blend(dots, Along{a, b});
    }
    return has_cotangent ? this->through_padding(sums) : Position<Real, kAxes>{};
  }

 private:
  Position<Real, kAxes> velocity_;
};

// Calls body(stencil), with the cheapest stencil that serves a point that its source has `located`
// (points.h). On the GPU, a whole warp calls this, unless kTriesInside is false.
template <int kTaps, bool kTriesInside = kTaps == 2, typename Real, int kAxes, typename Index,
          typename Located, typename Body>
JAXOPS_HD void with_stencil(const Image<Real, kAxes, Index>& image, const Located& located,
                            bool is_real, Body&& body) {
  const auto run = [&](auto still) {
    if constexpr (Located::kMoves) {
      body(TangentStencil<Real, kAxes, decltype(still)>(still, located.velocity));
    } else {
      body(still);
    }
  };
  const bool enabled = is_real && !located.is_absent;
  if constexpr (kTriesInside) {
    bool inside = enabled & image.surrounds(located.position);
#ifdef __CUDA_ARCH__
    inside = __all_sync(~0u, inside);
#endif
    if (inside) return run(Stencil<Real, kAxes, kTaps, Index, true>(image, located.position, true));
  }
  run(Stencil<Real, kAxes, kTaps, Index>(image, located.position, enabled));
}

}  // namespace jaxops::sampling

// The mathematics of one tap, for both back ends: where it reads, and its own gradients.
#pragma once

#include <limits>

#include "core/dtype.h"
#include "deform/conv/cell.h"
#include "deform/conv/params.h"

namespace jaxops::deform {

// A located tap: its cell in the image, its cell in the scope if there is one, and its mask.
template <typename Real>
struct Tap {
  Cell<Real> image, scope;
  Real mask;
  bool is_invalid = false;
};

// A tap with a NaN offset, kernel offset or mask is *invalid*. In the forward pass the NaN reaches
// its bilinear weights, and so its sample. In the backward pass it must add nothing to d_x or
// d_kernel, so it is given no corners. Its own gradients are NaN unless its cotangent is 0, which
// lets callers mask it out.
template <typename Real>
JAXOPS_HD Tap<Real> for_backward(const Tap<Real>& tap) {
  const Real fractions = tap.image.down + tap.image.right + tap.scope.down + tap.scope.right;
  return fractions != fractions || tap.mask != tap.mask ? Tap<Real>{{}, {}, 0, true} : tap;
}

// Reads a (dy, dx) pair of type Side, shifts it, and splits it into floor and fraction. float64 is
// split before it is rounded to Real.
template <typename Side, typename Real>
JAXOPS_HD void load_displacement(const AnyFloats& pairs, int64_t index, Real shift_y, Real shift_x,
                                 Split<Real>& dy, Split<Real>& dx) {
  if (std::is_same_v<Side, AnyFloats> && pairs.dtype == DType::kFloat64) {
    dy = split<Real>(pairs.load<double, double>(2 * index) + shift_y);
    dx = split<Real>(pairs.load<double, double>(2 * index + 1) + shift_x);
  } else {
    dy = split<Real>(pairs.load<Real, Side>(2 * index) + shift_y);
    dx = split<Real>(pairs.load<Real, Side>(2 * index + 1) + shift_x);
  }
}

// Finds the taps of one item for one run of channels.
class TapLocator {
 public:
  JAXOPS_HD TapLocator(const ConvParams& p, int64_t item, int channel)
      : p_(p),
        offsets_(p.offsets.floats(item)),
        mask_(p.mask.floats(item)),
        kernel_offsets_(p.kernel_offsets.floats(item)),
        offset_group_(p.offset_width.divide(channel)),
        scope_group_(p.scope_width.divide(channel)) {}

  // The place of a tap in the mask, and, times two, in the offsets.
  JAXOPS_HD int64_t offset_index(int64_t pixel, int tap) const {
    return (pixel * p_.offset_groups + offset_group_) * p_.taps + tap;
  }
  JAXOPS_HD int64_t scope_index(int64_t pixel, int tap) const {
    return (pixel * p_.scope_groups + scope_group_) * p_.taps + tap;
  }

  JAXOPS_HD const char* offset_address(int64_t pixel, int tap) const {
    return static_cast<const char*>(offsets_.data) +
           offset_index(pixel, tap) * (2 * byte_width(offsets_.dtype));
  }

  // `displaced` and `scoped` say whether there are offsets and kernel offsets. CUDA kernels pass
  // constants for both, and pass the type of p.side_dtype as Side, so that no branch is left.
  template <typename Real, typename Side = AnyFloats>
  JAXOPS_HD Tap<Real> locate(int out_row, int out_col, int tap, bool displaced, bool scoped) const {
    const Axis &rows = p_.rows, &cols = p_.cols;
    const int64_t pixel = int64_t{out_row} * cols.out_size + out_col;
    const int i = p_.tap_row.divide(tap), j = tap - i * cols.taps;
    const int row = rows.position(out_row, i), col = cols.position(out_col, j);
    Tap<Real> t{};
    t.mask = p_.mask ? mask_.load<Real, Side>(offset_index(pixel, tap)) : 1;
    Split<Real> dy, dx;
    if (displaced) {
      load_displacement<Side, Real>(offsets_, offset_index(pixel, tap), -0.0, -0.0, dy, dx);
      t.image = displaced_cell(row, col, dy, dx, rows.size, cols.size);
    } else {
      t.image = pixel_cell<Real>(row, col, rows.size, cols.size);
    }
    if (scoped) {
      // The window is centred in the scope: half a cell off if their sizes differ by an odd number.
      const int spare_y = rows.scope - rows.taps, spare_x = cols.scope - cols.taps;
      load_displacement<Side, Real>(kernel_offsets_, scope_index(pixel, tap),
                                    spare_y & 1 ? 0.5f : 0, spare_x & 1 ? 0.5f : 0, dy, dx);
      t.scope =
          displaced_cell(i + (spare_y >> 1), j + (spare_x >> 1), dy, dx, rows.scope, cols.scope);
    }
    // A tap that misses either array adds nothing, whatever the other one holds.
    if (scoped && !(t.image.inside && t.scope.inside)) t.image.inside = t.scope.inside = 0;
    return t;
  }

 private:
  const ConvParams& p_;
  AnyFloats offsets_, mask_, kernel_offsets_;
  int offset_group_, scope_group_;
};

// A tap's term is linear in the corners of either of its cells. So its gradients follow from
// interpolating `dots` in place of the corners, where dots[j] is the dot product, over the
// channels, of corner j with all the other factors. `has_cotangent` says whether the cotangent g is
// non-zero in any of those channels.
template <typename Real>
JAXOPS_HD Interpolated<Real> cell_gradient(const Cell<Real>& cell, const Corners<Real>& dots,
                                           Real scale, bool is_invalid, bool has_cotangent) {
  if (!cell.inside) {
    const Real all = is_invalid && has_cotangent ? kNaN<Real> : 0;
    return {all, all, all};
  }
  const Interpolated<Real> at = interpolate(cell, dots);
  return {at.value, scale * at.row_slope, scale * at.col_slope};
}

// The gradients of the mask and of (dy, dx), from dots[k] = sum(g * weight * x[corner k]).
template <typename Real>
JAXOPS_HD Interpolated<Real> image_gradient(const Tap<Real>& tap, const Corners<Real>& dots,
                                            bool has_cotangent) {
  return cell_gradient(tap.image, dots, tap.mask, tap.is_invalid, has_cotangent);
}

// The gradient of the kernel offset as slopes, from dots[k] = sum(g * sample * kernel[corner k]).
template <typename Real>
JAXOPS_HD Interpolated<Real> scope_gradient(const Tap<Real>& tap, const Corners<Real>& dots,
                                            bool has_cotangent) {
  return cell_gradient(tap.scope, dots, Real{1}, tap.is_invalid, has_cotangent);
}

}  // namespace jaxops::deform

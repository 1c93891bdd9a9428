// The mathematics of one tap in a volume, for both back ends. It mirrors ../cell.h and ../math.h,
// with eight corners in place of four.
#pragma once

#include "deform/conv/math.h"

namespace jaxops::deform {

constexpr int kVolumeCorners = 8;

// The 2x2x2 voxels around a position. Corner k is (plane + k / 4, row + k / 2 % 2, col + k % 2).
template <typename Real>
struct VolumeCell {
  int plane, row, col;
  unsigned inside;  // bit k: corner k lies in the volume. Only such corners may be read.
  Interpolator<Real, 3, 2> trilinear;
};

template <typename Real>
struct VolumeTap {
  VolumeCell<Real> image;
  Real mask;
  bool is_invalid = false;
};

// As for an image, a tap with a NaN offset or mask is given no corners.
template <typename Real>
JAXOPS_HD VolumeTap<Real> for_backward(const VolumeTap<Real>& tap) {
  const auto& axes = tap.image.trilinear.axes;
  const Real fractions = axes[0].t + axes[1].t + axes[2].t;
  return fractions != fractions || tap.mask != tap.mask ? VolumeTap<Real>{{}, 0, true} : tap;
}

template <typename Real>
JAXOPS_HD Vector<Real, kVolumeCorners> corner_weights(const Interpolator<Real, 3, 2>& trilinear,
                                                      Real scale) {
  Vector<Real, kVolumeCorners> weights;
  JAXOPS_UNROLL
  for (int k = 0; k < kVolumeCorners; ++k) weights.at[k] = trilinear.weight(k, scale);
  return weights;
}

// The number of a corner among the voxels of x.
template <typename Real>
JAXOPS_HD int64_t corner_index(const VolumeParams& p, const VolumeCell<Real>& cell, int k) {
  const int64_t row = int64_t{cell.plane + k / 4} * p.rows.size + cell.row + k / 2 % 2;
  return row * p.cols.size + cell.col + k % 2;
}

// An output voxel.
struct Voxel {
  int plane, row, col;

  static JAXOPS_HD Voxel with_index(const VolumeParams& p, int64_t index) {
    const int64_t row = index / p.cols.out_size;
    return {int(row / p.rows.out_size), int(row % p.rows.out_size), int(index % p.cols.out_size)};
  }
  JAXOPS_HD int64_t index(const VolumeParams& p) const {
    return (int64_t{plane} * p.rows.out_size + row) * p.cols.out_size + col;
  }
};

// Finds the taps of one item for one run of channels.
class VolumeTapLocator {
 public:
  JAXOPS_HD VolumeTapLocator(const VolumeParams& p, int64_t item, int channel)
      : p_(p),
        offsets_(p.offsets.floats(item)),
        mask_(p.mask.floats(item)),
        offset_group_(p.offset_width.divide(channel)) {}

  // The place of a tap in the mask, and, times three, in the offsets.
  JAXOPS_HD int64_t offset_index(int64_t voxel, int tap) const {
    return (voxel * p_.offset_groups + offset_group_) * p_.taps + tap;
  }

  template <typename Real>
  JAXOPS_HD VolumeTap<Real> locate(const Voxel& out, int tap) const {
    const int64_t index = offset_index(out.index(p_), tap);
    const Real mask = p_.mask ? mask_.load<Real>(index) : 1;
    Split<Real> dz, dy, dx;
    const auto load = [&](auto wide, auto stored) {
      const auto component = [&](int a) {
        return split<Real>(offsets_.load<decltype(wide), decltype(stored)>(3 * index + a));
      };
      dz = component(0), dy = component(1), dx = component(2);
    };
    // With no branch between them, a GPU has the three loads in flight together. float64 is split
    // before it is rounded to Real.
    if (offsets_.dtype == DType::kFloat32) {
      load(Real{}, float{});
    } else if (offsets_.dtype == DType::kFloat64) {
      load(double{}, double{});
    } else {
      load(Real{}, AnyFloats{});
    }
    const int j = p_.tap_row.divmod(tap), i = p_.tap_plane.divmod(tap);
    const Cell<Real> face =
        displaced_cell(p_.rows.position(out.row, i), p_.cols.position(out.col, j), dy, dx,
                       p_.rows.size, p_.cols.size);
    const int plane = p_.planes.position(out.plane, tap) + dz.whole;
    const unsigned inside = (in_range(plane, p_.planes.size) ? face.inside : 0) |
                            (in_range(plane + 1, p_.planes.size) ? face.inside << 4 : 0);
    return {{plane, face.row, face.col, inside, {{{dx.fraction}, {dy.fraction}, {dz.fraction}}}},
            mask};
  }

 private:
  const VolumeParams& p_;
  AnyFloats offsets_, mask_;
  int offset_group_;
};

// The gradients of (dz, dy, dx) and then of the mask, from dots[k] = sum(g * weight * x[corner k]).
// They are linear in the dots, so those of several groups of channels can be added up.
// `has_cotangent` says whether g is non-zero in any of these channels.
template <typename Real>
JAXOPS_HD Vector<Real, 4> volume_gradient(const VolumeTap<Real>& tap,
                                          Vector<Real, kVolumeCorners> dots, bool has_cotangent) {
  if (!tap.image.inside)
    return filled<Vector<Real, 4>>(tap.is_invalid && has_cotangent ? kNaN<Real> : 0);
  JAXOPS_UNROLL
  for (int k = 0; k < kVolumeCorners; ++k) dots.at[k] = tap.image.inside >> k & 1 ? dots.at[k] : 0;
  const auto slope = [&](int axis) {
    return tap.mask * tap.image.trilinear.blend(dots.at, Along{axis});
  };
  return {{slope(2), slope(1), slope(0), tap.image.trilinear.blend(dots.at)}};
}

}  // namespace jaxops::deform

// One spelling for the taps of an image and of a volume, for the code that serves both: the CPU
// back end, and the second sum of contended pixels.
#pragma once

#include "deform/conv/volume/math.h"

namespace jaxops::deform {

template <typename Params>
struct Sampler;

template <>
struct Sampler<ConvParams> {
  static constexpr int kCorners = 4;
  struct Place {  // an output pixel
    int row, col;
  };

  const ConvParams& p;
  TapLocator taps;

  JAXOPS_HD Sampler(const ConvParams& p, int64_t item, int channel)
      : p(p), taps(p, item, channel) {}

  static JAXOPS_HD Place place(const ConvParams& p, int64_t pixel) {
    return {int(pixel / p.cols.out_size), int(pixel % p.cols.out_size)};
  }
  // The axis of x that varies slowest, and where a cell starts on it.
  static const Axis& outer_axis(const ConvParams& p) { return p.rows; }
  template <typename Real>
  static int outer_start(const Cell<Real>& cell) {
    return cell.row;
  }

  template <typename Real>
  JAXOPS_HD Tap<Real> locate(const Place& out, int tap) const {
    return taps.locate<Real>(out.row, out.col, tap, bool{p.offsets}, bool{p.kernel_offsets});
  }
  template <typename Real>
  JAXOPS_HD int64_t corner(const Cell<Real>& cell, int k) const {
    return corner_index(cell, k, p.cols.size);
  }
  template <typename Real>
  static JAXOPS_HD Corners<Real> weights(const Tap<Real>& tap) {
    return corner_weights(tap.image.down, tap.image.right, tap.mask);
  }
  // Of each component of the offset, and then of the mask.
  template <typename Real>
  static Array<Real, 3> gradient(const Tap<Real>& tap, const Corners<Real>& dots,
                                 bool has_cotangent) {
    const Interpolated<Real> d = image_gradient(tap, dots, has_cotangent);
    return {{d.row_slope, d.col_slope, d.value}};
  }
};

template <>
struct Sampler<VolumeParams> {
  static constexpr int kCorners = kVolumeCorners;
  using Place = Voxel;

  const VolumeParams& p;
  VolumeTapLocator taps;

  JAXOPS_HD Sampler(const VolumeParams& p, int64_t item, int channel)
      : p(p), taps(p, item, channel) {}

  static JAXOPS_HD Place place(const VolumeParams& p, int64_t voxel) {
    return Voxel::with_index(p, voxel);
  }
  static const Axis& outer_axis(const VolumeParams& p) { return p.planes; }
  template <typename Real>
  static int outer_start(const VolumeCell<Real>& cell) {
    return cell.plane;
  }

  template <typename Real>
  JAXOPS_HD VolumeTap<Real> locate(const Place& out, int tap) const {
    return taps.locate<Real>(out, tap);
  }
  template <typename Real>
  JAXOPS_HD int64_t corner(const VolumeCell<Real>& cell, int k) const {
    return corner_index(p, cell, k);
  }
  template <typename Real>
  static JAXOPS_HD Vector<Real, kCorners> weights(const VolumeTap<Real>& tap) {
    return corner_weights(tap.image.trilinear, tap.mask);
  }
  template <typename Real>
  static Vector<Real, 4> gradient(const VolumeTap<Real>& tap, const Vector<Real, kCorners>& dots,
                                  bool has_cotangent) {
    return volume_gradient(tap, dots, has_cotangent);
  }
};

}  // namespace jaxops::deform

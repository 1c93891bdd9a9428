// Where a deformable tap reads: the 2x2 pixels around an integer position plus a float
// displacement, in a plane that is zero outside its bounds. Keeping the two apart preserves the
// displacement's precision in large images.
#pragma once

#include "core/math/interpolation.h"

namespace jaxops::deform {

// The 2x2 pixels around a position. Corner k is the pixel (row + k / 2, col + k % 2).
template <typename Real>
struct Cell {
  int row, col;
  unsigned inside;   // bit k: corner k lies in the plane. Only such corners may be read.
  Real down, right;  // the fractions
};

template <typename Real>
JAXOPS_HD Cell<Real> displaced_cell(int row, int col, Split<Real> dy, Split<Real> dx, int height,
                                    int width) {
  row += dy.whole;
  col += dx.whole;
  const unsigned rows = (in_range(row, height) ? 3 : 0) | (in_range(row + 1, height) ? 12 : 0);
  const unsigned cols = (in_range(col, width) ? 5 : 0) | (in_range(col + 1, width) ? 10 : 0);
  return {row, col, rows & cols, dy.fraction, dx.fraction};
}

// A cell that reads the pixel (row, col) alone.
template <typename Real>
JAXOPS_HD Cell<Real> pixel_cell(int row, int col, int height, int width) {
  return {row, col, in_range(row, height) && in_range(col, width) ? 1u : 0u, 0, 0};
}

// The number of a corner among the pixels of a plane of this width.
template <typename Real>
JAXOPS_HD int64_t corner_index(const Cell<Real>& cell, int k, int width) {
  return int64_t{cell.row + k / 2} * width + cell.col + k % 2;
}

// One number for each corner of a cell.
template <typename Real>
using Corners = Vector<Real, 4>;

// The bilinear weights of the corners, times `scale`.
template <typename Real>
JAXOPS_HD Corners<Real> corner_weights(Real down, Real right, Real scale) {
  const Interpolator<Real, 2, 2> bilinear{{{right}, {down}}};
  Corners<Real> weights;
  JAXOPS_UNROLL
  for (int k = 0; k < 4; ++k) weights.at[k] = bilinear.weight(k, scale);
  return weights;
}

template <typename Real>
struct Interpolated {
  Real value, row_slope, col_slope;
};

// The interpolated value and its derivatives by the position. Corners outside the plane count as 0,
// whatever `corners` holds. At an integer position, the slope is that of the cell below and to the
// right.
template <typename Real>
JAXOPS_HD Interpolated<Real> interpolate(const Cell<Real>& cell, const Corners<Real>& corners) {
  Real v[4];
  for (int k = 0; k < 4; ++k) v[k] = cell.inside >> k & 1 ? corners.at[k] : 0;
  const Interpolator<Real, 2, 2> bilinear{{{cell.right}, {cell.down}}};
  return {bilinear.blend(v), bilinear.blend(v, Along{1}), bilinear.blend(v, Along{0})};
}

}  // namespace jaxops::deform

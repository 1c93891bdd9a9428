// Bilinear interpolation in a plane that is zero outside its bounds, at an integer position plus a
// float displacement. Keeping the two apart preserves the displacement's precision in large images.
// stencil.h builds on `split` for absolute positions, other paddings and other modes.
#pragma once

#include <cmath>

#include "core/vector.h"

namespace jaxops {

// Planes and positions before displacement stay under this size, so that a displacement of this
// size is outside every plane, and every sum fits an int.
constexpr int kMaxCoordinate = 1 << 30;

// A displacement as floor and fraction. The fraction is NaN if and only if the displacement is.
template <typename Real>
struct Split {
  int whole;
  Real fraction;
};

// An infinite or huge displacement becomes -kMaxCoordinate, which is outside every plane.
template <typename Real, typename Source>
JAXOPS_HD Split<Real> split(Source displacement) {
  constexpr Source kLimit = kMaxCoordinate;
  const Source bounded = std::abs(displacement) < kLimit ? displacement : -kLimit;
  const Source whole = std::floor(bounded);
  const Source fraction = displacement != displacement ? displacement : bounded - whole;
  return {static_cast<int>(whole), static_cast<Real>(fraction)};
}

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

// One number for each corner of a cell.
template <typename Real>
using Corners = Vector<Real, 4>;

// The bilinear weights of the corners, times `scale`.
template <typename Real>
JAXOPS_HD Corners<Real> corner_weights(Real down, Real right, Real scale) {
  const Real bottom = scale * down, top = scale - bottom;
  const Real top_right = top * right, bottom_right = bottom * right;
  return {{top - top_right, top_right, bottom - bottom_right, bottom_right}};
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
  const Real top_slope = v[1] - v[0], bottom_slope = v[3] - v[2];
  const Real top = v[0] + cell.right * top_slope, bottom = v[2] + cell.right * bottom_slope;
  return {top + cell.down * (bottom - top), bottom - top,
          top_slope + cell.down * (bottom_slope - top_slope)};
}

}  // namespace jaxops

// A bilinear sample of an image whose pixels are numbered row by row.
#pragma once

#include "core/math/interpolation.h"

namespace jaxops {

constexpr int kCellCorners = 4, kAbsentPixel = -1;

// The sample is the sum over k of weights[k] * image[pixels[k]]. An absent pixel counts as 0.
template <typename Real>
struct BilinearTerms {
  Vector<int, kCellCorners> pixels = {kAbsentPixel, kAbsentPixel, kAbsentPixel, kAbsentPixel};
  Vector<Real, kCellCorners> weights = {};
};

// The 2 x 2 pixels around a position, with x changing fastest. By default all are absent.
template <typename Real>
struct BilinearCell {
  Vector<int, kCellCorners> pixels = BilinearTerms<Real>{}.pixels;
  Interpolator<Real, 2, 2> interpolator = {};

  JAXOPS_HD BilinearTerms<Real> terms(Real scale) const {
    BilinearTerms<Real> terms{pixels};
    JAXOPS_UNROLL
    for (int k = 0; k < kCellCorners; ++k) terms.weights.at[k] = interpolator.weight(k, scale);
    return terms;
  }
};

}  // namespace jaxops

// The mathematics of the edge-aware smoothness loss, for both back ends.
//
// An *edge* joins a pixel p to a neighbour q. With the disparity d and the image I of C channels,
//   cost = w |d_p - d_q|,   w = exp(-mean over c of |I_pc - I_qc|) / (the number of such edges),
// and the roughness is the sum of the costs of all horizontal and vertical edges. Its gradients are
//   d / d d_p  = sum over p's four edges of w sign(d_p - d_q),
//   d / d I_pc = -(1 / C) sum over p's four edges of cost * sign(I_pc - I_qc).
#pragma once

#include "core/math/fast_math.h"
#include "losses/smoothness/params.h"

namespace jaxops::losses {

// The reciprocal counts that turn sums into means: of the horizontal edges, the vertical edges, the
// pixels and the channels.
template <typename Real>
struct MeanFactors {
  Real across, down, pixel, channel;

  explicit MeanFactors(const SmoothnessParams& p)
      : across(1.0 / std::max(p.pixels() - p.height, 1)),
        down(1.0 / std::max(p.pixels() - p.width, 1)),
        pixel(1.0 / p.pixels()),
        channel(1.0 / p.channels) {}
};

// One edge, seen from its pixel p.
template <typename Real>
struct Edge {
  Real step;    // d_p - d_q
  Real weight;  // w

  JAXOPS_HD Edge(Real step, Real mean_contrast, Real factor)
      : step(step), weight(factor * exp_nonpositive(-mean_contrast)) {}

  JAXOPS_HD Real cost() const { return weight * std::abs(step); }
  JAXOPS_HD Real by_disparity() const { return weight * sign(step); }
};

}  // namespace jaxops::losses

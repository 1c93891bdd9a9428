// Finds the origin to subtract from colours that all lie far from 0, as map coordinates do. Without
// it they would be beyond the range of the lattice's keys.
//
// A point is *live* if it is unmasked and all its colours are finite. If, after scaling, a colour
// of all live points is beyond kFar on one side, then the value nearest 0 is its origin. Otherwise
// the origin is 0.
#pragma once

#include <cmath>

#include "core/ffi/batched.h"
#include "core/ffi/device.h"

namespace jaxops::filtering {

struct OriginSearch {
  int64_t items;
  int points, colours, dims, first_colour;  // the colours are adjacent features
  Batched colour;                           // (points, colours)
  Batched scales;                           // (dims)
  Batched mask;                             // (points), or absent
  Batched origins;                          // (dims)
};

// The range of one feature over the live points that were seen so far.
template <typename Real>
struct Range {
  static constexpr Real kFar = 1 << 19;  // half of what a lattice's keys can hold
  Real low = INFINITY, high = -INFINITY;

  JAXOPS_HD void add(const OriginSearch& p, int64_t item, int feature, int64_t point) {
    const Real* const colours = p.colour.item<const Real>(item) + point * p.colours;
    bool is_live = !p.mask || p.mask.item<const uint8_t>(item)[point];
    for (int f = 0; f < p.colours; ++f) is_live &= std::isfinite(colours[f]);
    const Real colour = colours[feature - p.first_colour];
    if (is_live) join({colour, colour});
  }

  JAXOPS_HD void join(const Range& other) {
    low = std::min(low, other.low), high = std::max(high, other.high);
  }

  JAXOPS_HD bool is_empty() const { return low > high; }

  // Once this is 0 for a range that is not empty, no further point can change it.
  JAXOPS_HD Real origin(Real scale) const {
    const Real nearest = is_empty() ? 0 : low > 0 ? low : high < 0 ? high : 0;
    return std::abs(nearest * scale) > kFar ? nearest : 0;
  }
};

JAXOPS_HD bool is_colour(const OriginSearch& p, int feature) {
  return in_range(feature - p.first_colour, p.colours);
}

void find_origins(const Device& device, const OriginSearch& p);

}  // namespace jaxops::filtering

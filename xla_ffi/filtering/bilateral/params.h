// The exact bilateral filter: its checked arguments, and what each back end provides for it.
//
// With the guide g, a pixel p and a tap q = p + t of its window have the weight
//   h = exp(-(|t * spatial scales|^2 + |(g_q - g_p) * colour scales|^2) / 2).
// The forward pass returns the sums S_p = sum of h x_q and N_p = sum of h, and the caller divides.
//
// h is symmetric in p and q, so in the backward pass each pixel gathers from its own window, in
// which it is both a centre and a tap, and there are no atomics. With
//   e = h (dot(dS_p, x_q) + dN_p + dot(dS_q, x_p) + dN_q),
// which is h times its own gradient,
//   d x_p = sum of h dS_q,     d g_p = scale^2 * sum of e (g_q - g_p),
//   d scale = -(scale / 2) * its moment, the sum over p and q of e * (the unscaled difference)^2.
//
// The `hole_distances` of p and q are added to the squared distance. They are 0, or infinite for a
// hole, which thus has the weight 0 in every pair. The caller gives a hole finite values and
// colours.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::filtering {

constexpr int kGroup = 4;               // channels that one thread or task works out
constexpr int kScaleSums = 3 + kGroup;  // for the spatial scales, and for a group's colours

// All arrays are planar, and of one dtype.
struct BilateralParams {
  int64_t items;
  int extent[3], radius[3];
  int margin[3];  // of padding, whose results nobody reads and whose cotangent is 0
  int pixels, channels, colours;
  Batched x, guide;        // the guide is absent if it is x
  Batched scales;          // (3 + colours)
  Batched hole_distances;  // (pixels), or absent for zeros
  Batched has_holes;       // bool (1): whether any of those is not 0
  Batched sums;            // (channels + 1, pixels); backward, their cotangent
  Batched d_x, d_guide;    // d_guide is absent with the guide, and then part of d_x
  // (groups, kScaleSums): the moments of the scales, as defined above.
  Batched moments;

  JAXOPS_HD int groups() const { return ceil_div(std::max(channels, colours), kGroup); }

  // Null if they are all 0, since reading them costs a quarter more.
  template <typename Real>
  JAXOPS_HD const Real* hole_distances_of(int64_t item) const {
    const bool are_needed = has_holes && *has_holes.item<const uint8_t>(item);
    return are_needed ? hole_distances.item<const Real>(item) : nullptr;
  }

  JAXOPS_HD bool is_inner(int axis, int index) const {
    return margin[axis] <= index && index < extent[axis] - margin[axis];
  }

  // The range of a pixel's taps along an axis. A pixel in the padding matters only to the `inner`
  // ones, which are those outside it.
  JAXOPS_HD int first_tap(int axis, int index, bool inner) const {
    return std::max(index - radius[axis], inner ? 0 : margin[axis]);
  }
  JAXOPS_HD int end_tap(int axis, int index, bool inner) const {
    return std::min(index + radius[axis] + 1, extent[axis] - (inner ? 0 : margin[axis]));
  }
};

// Writes one plane of d_x and of d_guide, where they have it. `as_value` is the sum of h dS_q, and
// `pull` that of e (g_q - g_p).
template <typename Real>
JAXOPS_HD void store_gradients(const BilateralParams& p, int64_t item, int plane, int pixel,
                               const Real* scales, Real as_value, Real pull) {
  const int64_t place = int64_t{plane} * p.pixels + pixel;
  const Real as_colour = plane < p.colours ? pull * scales[3 + plane] * scales[3 + plane] : 0;
  if (plane < p.channels)
    p.d_x.contiguous_item<Real>(item)[place] = as_value + (p.guide ? 0 : as_colour);
  if (plane < p.colours && p.guide) p.d_guide.contiguous_item<Real>(item)[place] = as_colour;
}

// Neither is called without pixels.
void bilateral_sums(const Device& device, const BilateralParams& p);
void bilateral_sums_backward(const Device& device, const BilateralParams& p, Call& call);

}  // namespace jaxops::filtering

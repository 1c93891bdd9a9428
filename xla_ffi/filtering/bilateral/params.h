// The exact bilateral filter: its checked arguments, and what each back end provides.
//
// With h = exp(-(|t spatial|^2 + |(g_q - g_p) colour|^2) / 2) for the pixels p and q = p + t, the
// forward pass gives the sums of h x_q and of h, and the caller divides. Backward, each pixel
// gathers from its window, in which it is both a centre and a tap, so there are no atomics.
//
// The *penalties* of p and q are added to the squared distance. They are 0, or infinite for a hole,
// which so has the weight 0 in every pair. The caller gives a hole finite values and colours.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::filtering {

constexpr int kGroup = 4;               // channels that one thread or task works out
constexpr int kScaleSums = 3 + kGroup;  // for the spatial scales, and for a group's colours

// All arrays are planar, and of one dtype.
struct Window {
  int64_t items;
  int extent[3], radius[3];
  int margin[3];  // of padding, whose results nobody reads and whose cotangent is 0
  int pixels, channels, colours;
  Batched x, guide;      // the guide is absent if it is x
  Batched scales;        // (3 + colours)
  Batched penalties;     // (pixels), or absent for zeros
  Batched has_holes;     // bool (1): whether any penalty is not 0
  Batched sums;          // (channels + 1, pixels); backward, their cotangent
  Batched d_x, d_guide;  // d_guide is absent with the guide, and then part of d_x
  // (groups, kScaleSums). A scale's gradient is -scale / 2 times its moment.
  Batched moments;

  JAXOPS_HD int groups() const { return ceil_div(std::max(channels, colours), kGroup); }

  // Null if they are all 0, since reading them costs a quarter more.
  template <typename Real>
  JAXOPS_HD const Real* penalties_of(int64_t item) const {
    const bool are_needed = has_holes && *has_holes.item<const uint8_t>(item);
    return are_needed ? penalties.item<const Real>(item) : nullptr;
  }

  JAXOPS_HD bool is_inner(int axis, int index) const {
    return margin[axis] <= index && index < extent[axis] - margin[axis];
  }

  // The taps of a pixel along an axis. One in the padding matters only to the inner ones.
  JAXOPS_HD int first_tap(int axis, int index, bool inner) const {
    return std::max(index - radius[axis], inner ? 0 : margin[axis]);
  }
  JAXOPS_HD int end_tap(int axis, int index, bool inner) const {
    return std::min(index + radius[axis] + 1, extent[axis] - (inner ? 0 : margin[axis]));
  }
};

// Writes plane `plane` of both gradients, where they have one.
template <typename Real>
JAXOPS_HD void store_gradients(const Window& p, int64_t item, int plane, int pixel,
                               const Real* scales, Real as_value, Real pull) {
  const int64_t place = int64_t{plane} * p.pixels + pixel;
  const Real as_colour = plane < p.colours ? pull * scales[3 + plane] * scales[3 + plane] : 0;
  if (plane < p.channels) p.d_x.own_item<Real>(item)[place] = as_value + (p.guide ? 0 : as_colour);
  if (plane < p.colours && p.guide) p.d_guide.own_item<Real>(item)[place] = as_colour;
}

// Neither is called without pixels.
void window_sums(const Device& device, const Window& p);
void window_sums_backward(const Device& device, const Window& p, Call& call);

}  // namespace jaxops::filtering

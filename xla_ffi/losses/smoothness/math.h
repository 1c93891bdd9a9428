// The smoothness loss: its checked arguments, and the mathematics of one pair of neighbours.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "core/math/fast_math.h"

namespace jaxops::losses {

// An image's result is its loss before normalising, and its mean disparity.
enum Summary { kRoughness, kMean, kSummaries };

struct Smoothness {
  int64_t items;
  int height, width, channels;
  Batched disparity, image;  // the disparity has the working dtype, as have all below but d_image
  Batched summary;           // forward
  Batched d_summary, d_disparity, d_image;  // backward: either gradient may be absent

  JAXOPS_HD int pixels() const { return height * width; }
};

// What each horizontal pair, vertical pair, pixel and channel counts for in its mean.
template <typename Real>
struct Shares {
  Real across, down, pixel, channel;

  explicit Shares(const Smoothness& p)
      : across(1.0 / std::max(p.pixels() - p.height, 1)),
        down(1.0 / std::max(p.pixels() - p.width, 1)),
        pixel(1.0 / p.pixels()),
        channel(1.0 / p.channels) {}
};

// Two neighbours. Slopes are with respect to the first.
template <typename Real>
struct Edge {
  Real step;    // of the disparity
  Real weight;  // its share, damped by the image's contrast

  JAXOPS_HD Edge(Real step, Real mean_contrast, Real share)
      : step(step), weight(share * decay(-mean_contrast)) {}

  JAXOPS_HD Real cost() const { return weight * std::abs(step); }
  JAXOPS_HD Real by_disparity() const { return weight * sign(step); }
};

// Neither is called without items.
void smoothness_loss(const Device& device, const Smoothness& p, Call& call);
void smoothness_loss_backward(const Device& device, const Smoothness& p);

}  // namespace jaxops::losses

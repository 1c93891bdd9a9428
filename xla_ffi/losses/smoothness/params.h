// The checked arguments of smoothness_loss, and what each back end provides for it.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::losses {

// The kernels reduce each image to two numbers: its roughness, which is the loss before
// normalisation, and its mean disparity. The caller divides the one by the other.
enum Summary { kRoughness, kMean, kSummaries };

struct SmoothnessParams {
  int64_t items;
  int height, width, channels;
  Batched disparity, image;  // all but the image and d_image have the accumulator's dtype
  Batched summary;           // forward
  Batched d_summary, d_disparity, d_image;  // backward: either gradient may be absent

  JAXOPS_HD int pixels() const { return height * width; }
};

// Neither is called without items.
void smoothness_loss(const Device& device, const SmoothnessParams& p, Call& call);
void smoothness_loss_backward(const Device& device, const SmoothnessParams& p);

}  // namespace jaxops::losses

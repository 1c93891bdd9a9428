// The checked arguments of photometric_loss, and what each back end provides for it.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::losses {

struct PhotometricParams {
  int64_t items;
  int height, width, channels;
  double ssim_weight, data_range;
  Batched x, y;              // (height, width, channels)
  Batched mask;              // bool (height, width), or absent
  Batched loss;              // forward: (height, width), in the accumulator's dtype
  Batched d_loss, d_x, d_y;  // backward: d_y may be absent
};

// Neither is called without items.
void photometric_loss(const Device& device, const PhotometricParams& p);
void photometric_loss_backward(const Device& device, const PhotometricParams& p);

}  // namespace jaxops::losses

// The pointwise step of the CRF: softmax(logits + w_0 F_0 + w_1 F_1), where F are the two filters.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::filtering {

// Fields are planar, (classes, points). The logits may be absent, or else the filters and weights.
struct Update {
  int64_t items;
  int classes, points;
  // Probabilities add up to 1, so a filter of them adds up to the mass that "row" divides by.
  bool by_mass;
  bool softmax;
  Batched logits, filtered[2];
  Batched weights;  // (2, classes)
  Batched out;      // backward, its cotangent

  int parts;
  Batched d_logits, d_filtered[2];
  Batched d_weights;  // (parts, 2, classes): zeroed, and summed by the caller
};

// Neither is called without items.
void update(const Device& device, const Update& p);
void update_backward(const Device& device, const Update& p);

}  // namespace jaxops::filtering

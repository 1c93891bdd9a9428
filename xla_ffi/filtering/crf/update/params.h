// The pointwise update of a mean-field iteration, for any number of classes:
//   out = softmax(z),   z = logits + w_0 G_0 + w_1 G_1,
// where G_l is filter F_l, or with `by_mass` F_l / m_l, and m_l is the sum of F_l over the classes.
//
// The backward pass, for each point:
//   d z = out * (d_out - dot(out, d_out)),   d logits = d z,
//   d w_l = sum over points of d z * G_l,
//   d F_l = (w_l * d z - dot(w_l * d z, G_l)) / m_l,
// where the last is just w_l * d z without `by_mass`.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::filtering {

// Fields are planar, (classes, points). The logits may be absent, or else the filters and weights.
struct UpdateParams {
  int64_t items;
  int classes, points;
  // Probabilities add up to 1, so a filter of them adds up to the mass that "row" divides by.
  bool by_mass;
  bool softmax;
  Batched logits, filtered[2];
  Batched weights;  // (2, classes)
  Batched out;      // backward, its cotangent

  int parts;  // of the points, each with its own sums for d_weights
  Batched d_logits, d_filtered[2];
  Batched d_weights;  // (parts, 2, classes): zeroed, and summed by the caller
};

// Neither is called without items.
void update(const Device& device, const UpdateParams& p);
void update_backward(const Device& device, const UpdateParams& p);

}  // namespace jaxops::filtering

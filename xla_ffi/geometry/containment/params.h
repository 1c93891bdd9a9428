// The first 3-D box that holds each point: the checked arguments, and what each back end provides.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "geometry/outline.h"

namespace jaxops::geometry {

struct BoxContainmentParams {
  int64_t items;
  int count;       // of points
  Batched points;  // (count, 3), in the boxes' dtype
  Shapes boxes;
  Batched indices;  // int32 (count)
};

// Not called without points.
void find_holding_boxes(const Device& device, const BoxContainmentParams& p, Call& call);

}  // namespace jaxops::geometry

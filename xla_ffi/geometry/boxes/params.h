// What each back end provides for conversions between point sets, rotated boxes and corners.
//
// Each item has one shape, and no function is called without items. Gradients have the
// accumulator's dtype.
#pragma once

#include "core/ffi/device.h"
#include "geometry/boxes/min_area_rectangle.h"

namespace jaxops::geometry {

void fit_rectangles(const Device& device, int64_t items, const Shapes& point_sets, Form form,
                    const Batched& out);
void fit_rectangles_backward(const Device& device, int64_t items, const Shapes& point_sets,
                             Form form, const Batched& d_out, const Batched& d_points);

void box_corners(const Device& device, int64_t items, const Shapes& boxes, const Batched& out);
void box_corners_backward(const Device& device, int64_t items, const Shapes& boxes,
                          const Batched& d_out, const Batched& d_boxes);

}  // namespace jaxops::geometry

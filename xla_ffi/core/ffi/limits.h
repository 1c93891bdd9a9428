// Limits on the sizes of images, which keep the kernels' index arithmetic within an int.
#pragma once

#include "core/ffi/call.h"
#include "core/math/interpolation.h"

namespace jaxops {

// Returns the length of an axis, and refuses the call if it is too short or too long.
inline int checked_side(const char* name, int64_t size, int64_t least = 1) {
  return bounded(name, size, least, kMaxCoordinate - 1);
}

// Returns the number of elements of a shape, and refuses the call unless that fits an int.
inline int checked_count(const char* name, const Shape& shape) {
  require(product(shape) <= INT32_MAX, "an image may have at most ", INT32_MAX, " ", name, ", got ",
          product(shape));
  return product(shape);
}

}  // namespace jaxops

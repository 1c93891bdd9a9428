// Checks that the handlers of all filters share.
#pragma once

#include "core/ffi/call.h"

namespace jaxops::filtering {

constexpr int kMaxChannels = 1 << 24;

// The attributes that give the shape of an image or a volume. An image has an extent of 1 along z.
constexpr const char* kExtents[] = {"extent_z", "extent_y", "extent_x"};

// The filters take float32 or float64. The caller converts 16-bit arrays.
inline DType real_dtype(const Buffer& buffer) {
  require(buffer.dtype() == accumulator(buffer.dtype()), "expected float32 or float64, got ",
          buffer.dtype());
  return buffer.dtype();
}

inline int positive(const char* name, int64_t size, int64_t most) {
  return bounded(name, size, 1, most);
}

}  // namespace jaxops::filtering

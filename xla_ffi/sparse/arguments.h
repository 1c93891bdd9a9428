// The limits and checks that the sparse handlers share.
#pragma once

#include <string>

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "sparse/site.h"

namespace jaxops::sparse {

// These keep every coordinate that a window can reach, and every index of a weight, within an int.
constexpr int kMaxSide = 32, kMaxTaps = kMaxSide * kMaxSide * kMaxSide;
constexpr int kMaxStep = 1024, kMaxShift = 1 << 16;  // of strides and dilations, and of paddings
constexpr int kMaxChannels = 1 << 18;
// Leaves room to round a number of rows or entries up to whole tiles.
constexpr int64_t kMaxEntries = INT32_MAX - (1 << 20);

inline int checked(const char* what, int64_t size, int64_t most = kMaxEntries) {
  require(size <= most, "there are ", size, " ", what, ", more than ", most);
  return size;
}

inline int checked_taps(int64_t taps) {
  require(taps >= 1, "there is no tap");
  return checked("taps", taps, kMaxTaps);
}

inline void check_entries(int64_t rows, int64_t taps) {
  checked("entries in a table", product({rows, taps}));
}

// The attribute NAME_x, NAME_y or NAME_z.
inline int64_t axis_attribute(const Call& call, const char* name, int axis, int64_t least,
                              int64_t most) {
  return call.attribute((name + std::string("_") + "xyz"[axis]).c_str(), least, most);
}

// For rows of ints that CUDA moves with one instruction.
inline Batched aligned_view(const Buffer& buffer, const Shape& item) {
  const Batched view = buffer.view(DType::kInt32, item);
  require(!kIsCuda || view.aligned(item.back() * sizeof(int)),
          "coords and pairs must be aligned to their rows");
  return view;
}

// The results coords, count and required.
inline NewSites read_new_sites(const Call& call) {
  const Buffer coords = call.result("coords");
  const int capacity = checked("rows", coords.item_shape(2)[0]);
  return {aligned_view(coords, {capacity, 4}), call.result("count").view(DType::kInt32, {}),
          call.result("required").view(DType::kInt32, {}), capacity};
}

}  // namespace jaxops::sparse

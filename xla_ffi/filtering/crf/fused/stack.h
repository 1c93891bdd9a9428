// How the handler finds the tables, or the states, that share one buffer.
#pragma once

#include "filtering/crf/fused/params.h"
#include "filtering/permutohedral/arguments.h"

namespace jaxops::filtering {

// In each item, `count` arrays of shape (rows, width) lie one after another. A row belongs to a
// vertex in a table, and to a voxel in the states.
class Stack {
 public:
  Stack() = default;
  Stack(const Batched& buffer, int count, int rows, int width)
      : buffer_(buffer), count_(buffer ? count : 0), array_bytes_(rows * row_bytes(width)) {}

  static Stack in_scratch(Call& call, std::string_view name, int count, int rows, int width) {
    return {scratch_items(call, name, {count, rows, row_bytes(width)}), count, rows, width};
  }

  static int64_t row_bytes(int width) { return width * int64_t{sizeof(float)}; }

  // An array that the stack does not have is absent.
  Batched operator[](int index) const {
    if (index >= count_) return {};
    Batched array = buffer_;
    array.data += index * array_bytes_;
    return array;
  }

 private:
  Batched buffer_;
  int count_ = 0;
  int64_t array_bytes_ = 0;
};

}  // namespace jaxops::filtering

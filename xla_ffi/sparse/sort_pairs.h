// A stable radix sort of keys, each with an int beside it.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::sparse {

struct Pairs {
  uint64_t* keys;
  int* values;

  Pairs(Call& call, int count)
      : keys(call.scratch<uint64_t>("keys", count)), values(call.scratch<int>("values", count)) {}
};

// No key may have over `bits` bits. It overwrites `spare`, and may swap the buffers of the two.
void sort_pairs(const Device& device, Call& call, Pairs& pairs, Pairs& spare, int count, int bits);

}  // namespace jaxops::sparse

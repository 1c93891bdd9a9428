// Reads a lattice from the buffers of a call, and checks it.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

inline DType real_dtype(const Buffer& buffer) {
  require(buffer.dtype() == accumulator(buffer.dtype()), "expected float32 or float64, got ",
          buffer.dtype());
  return buffer.dtype();
}

inline int positive(const char* name, int64_t size, int64_t most) {
  return bounded(name, size, 1, most);
}

inline Batched aligned(const Batched& buffer) {
  require(buffer.aligned(16), "a lattice's buffers must be aligned to 16 bytes");
  return buffer;
}

constexpr const char* kExtents[] = {"extent_z", "extent_y", "extent_x"};

// A lattice takes this many operands: colours?, scales, and then its five arrays.
constexpr int kLatticeSlots = 7;

// Where a call has a lattice.
struct LatticeSlots {
  int first;             // of its operands
  int origins;           // an operand that may be absent, as it is from every call of version 1
  const char* capacity;  // the attribute
};

// All but the arrays.
Lattice read_layout(const Call& call, LatticeSlots slots, bool is_sorted);

// Its arrays are the five results from 0 on, if it is being built.
void read_results(const Call& call, Lattice& lattice);

Lattice read_lattice(const Call& call, LatticeSlots slots, bool is_sorted);

// Scratch memory for each item.
Batched scratch_items(Call& call, const Shape& bytes);

}  // namespace jaxops::filtering

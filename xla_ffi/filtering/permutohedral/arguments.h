// Reads a lattice from the buffers of a call, and checks it.
#pragma once

#include <string>

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

enum class LatticeForm { kUnsorted, kSorted };

// A call names its lattice's operands colours, scales, order, starts, vertices, neighbours, counts
// and origins, and has the attribute `capacity`. If it has a second lattice, those names have a
// `prefix`.
Lattice read_lattice(const Call& call, LatticeForm form, const std::string& prefix = "");

// The same for the call that builds a lattice, whose arrays from `order` to `counts` are results.
Lattice read_new_lattice(const Call& call, LatticeForm form);

// Returns the buffer, and refuses the call unless it can be read in 16-byte vectors.
Batched aligned(const Batched& buffer);

// Takes scratch memory for each item, with as many bytes as the product of `bytes`.
Batched scratch_items(Call& call, std::string_view name, const Shape& bytes);

}  // namespace jaxops::filtering

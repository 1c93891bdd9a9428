// The checked arguments of building a lattice, and what each back end provides for it.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

constexpr int kSlotRun = 4;  // keys in a row that hash to adjacent slots: one 32-byte sector
constexpr int kBoxNumbers = 2 * kMaxKnownDims;

// The slots of a hash table for so many keys, at a load of two thirds. The number is odd, so that
// probing in steps of kSlotRun reaches every slot.
JAXOPS_HD int slots_for(int keys) {
  return std::min<int64_t>(int64_t{keys} * 3 / 2 + kSlotRun, INT32_MAX) | 1;
}

struct TableUse {
  int slots, claimed;
};

struct BuildParams {
  Lattice lattice;
  Batched mask;        // bool (points), or absent
  Batched not_finite;  // bool (points): the unmasked points with such a feature
  // Scratch memory, for all items. vertex_table.h explains it.
  int max_slots;  // of an item's hash table
  uint64_t* names;
  unsigned* owners;
  int* claimed_slots;
  TableUse* uses;
  int* boxes;  // the bounds of each tile's keys; once these are inserted, each tile's first vertex
};

// Not called without points.
void build(const Device& device, const BuildParams& p);

}  // namespace jaxops::filtering

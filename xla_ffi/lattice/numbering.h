// Gives each vertex a number, through a hash table that threads fill without locks.
//
// A slot holds a vertex's *name*: its key, if that can be packed. Any other name is part of the
// key's hash and one entry at that vertex, from which the key can be worked out again. So keys of
// any size take one compare-and-swap, and are compared exactly.
#pragma once

#include "lattice/problem.h"

namespace jaxops::lattice {

template <typename Real, typename D>
class Numbering {
 public:
  JAXOPS_HD Numbering(const Building& p, const Features<Real, D>& features, int64_t item)
      : features_(features),
        capacity_(p.lattice.capacity),
        slots_(p.slots),
        table_(p.table + item * p.slots),
        vertex_in_slot_(p.vertex_in_slot + item * p.slots),
        name_of_vertex_(p.name_of_vertex + item * capacity_),
        neighbours_(p.lattice.neighbours.own_item<int>(item)),
        counts_(p.lattice.counts.own_item<int>(item)) {}

  // The search for one key's slot. A key that packs needs no entry.
  struct Search {
    uint64_t name;
    int slot;
  };
  enum Outcome { kFound, kClaimed, kUnfinished };

  JAXOPS_HD Search search(const Key<D>& key, unsigned entry) const {
    const uint64_t name = name_of(key, entry);
    return {name, first_slot(name)};
  }

  // Tries a few slots. One that it claims must get a vertex before the next round.
  JAXOPS_HD Outcome probe(Search& search) const {
    JAXOPS_ROLLED
    for (int i = 0; i < kPatience; ++i, search.slot = next_slot(search.slot)) {
      const uint64_t found = claim(table_ + search.slot, search.name);
      if (found == 0) return kClaimed;
      if (holds(found, search.name)) return kFound;
    }
    return kUnfinished;
  }

  // Whether searches go on after so many rounds. Once the lattice overflows, any slot will do.
  JAXOPS_HD bool goes_on(int rounds) const {
    return rounds <= slots_ / kPatience && load(counts_ + kVertices) <= capacity_;
  }

  // The first of so many new numbers.
  JAXOPS_HD int take_numbers(int count) const { return add(counts_ + kVertices, count); }

  JAXOPS_HD void add_vertex(const Search& search, int vertex) const {
    vertex_in_slot_[search.slot] = vertex;
    if (vertex >= capacity_) return;
    name_of_vertex_[vertex] = search.name;
    for (int axis = 0; axis < features_.dims.corners(); ++axis)
      pair(vertex, axis)[0] = pair(vertex, axis)[1] = -1;
  }

  // All that for one key. Returns its slot.
  int insert(const Key<D>& key, unsigned entry) const {
    Search own = search(key, entry);
    Outcome outcome = probe(own);
    for (int rounds = 1; outcome == kUnfinished && goes_on(rounds); ++rounds) outcome = probe(own);
    if (outcome == kClaimed) add_vertex(own, take_numbers(1));
    return own.slot;
  }

  JAXOPS_HD void count_left_out(int points) const { add(counts_ + kLeftOut, points); }

  // Once all are inserted:
  JAXOPS_HD int vertex_in(int slot) const { return vertex_in_slot_[slot]; }

  JAXOPS_HD void link(int vertex, int axis) const {
    Key<D> key = key_of(name_of_vertex_[vertex]);
    key.advance(axis, features_.dims);
    const uint64_t name = name_of(key, 0);
    int slot = first_slot(name);
    for (int probes = 0; probes < slots_ && table_[slot] != 0; ++probes, slot = next_slot(slot)) {
      if (!holds(table_[slot], name, key)) continue;
      pair(vertex, axis)[0] = vertex_in(slot);
      pair(vertex_in(slot), axis)[1] = vertex;
      return;
    }
  }

 private:
  static constexpr int kPatience = 8;  // probes in a round

  static constexpr uint64_t kPacked = uint64_t{1} << 63;

  JAXOPS_HD uint64_t name_of(const Key<D>& key, unsigned entry) const {
    uint64_t packed = kPacked;
    bool packs = D::kIsKnown;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; D::kIsKnown && j < D::kMost; ++j) {
      packs &= Key<D>::packs(key.at[j]);
      packed |= uint64_t{unsigned(key.at[j]) + Key<D>::kBias} << j * Key<D>::kBits;
    }
    return packs ? packed : key.hash(features_.dims) >> 33 << 32 | (entry + 1);
  }

  JAXOPS_HD Key<D> key_of(uint64_t name) const {
    Key<D> key;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; D::kIsKnown && j < D::kMost; ++j)
      key.at[j] = int((name >> j * Key<D>::kBits) % (2 * Key<D>::kBias)) - Key<D>::kBias;
    return D::kIsKnown && name >= kPacked ? key : features_.key(uint32_t(name) - 1);
  }

  // A few keys in a row start in adjacent slots, which a warp reads together, and probe side by
  // side.
  JAXOPS_HD int first_slot(uint64_t name) const {
    const uint64_t bits = name < kPacked ? name >> 32 : name;
    return wrapped(((stirred(stirred(bits / kSlotRun)) >> 32) * slots_ >> 32) + bits % kSlotRun);
  }
  JAXOPS_HD int next_slot(unsigned slot) const { return wrapped(slot + kSlotRun); }
  JAXOPS_HD int wrapped(unsigned slot) const {
    return slot < unsigned(slots_) ? slot : slot - slots_;
  }
  JAXOPS_HD int* pair(int vertex, int axis) const {
    return neighbours_ + 2 * (int64_t{axis} * capacity_ + vertex);
  }

  JAXOPS_HD bool holds(uint64_t found, uint64_t name, const Key<D>& key) const {
    if (name >= kPacked) return found == name;
    return found >> 32 == name >> 32 &&
           key.equals(features_.key(uint32_t(found) - 1), features_.dims);
  }

  JAXOPS_HD bool holds(uint64_t found, uint64_t name) const {
    if (name >= kPacked || found >> 32 != name >> 32) return found == name;
    return holds(found, name, key_of(name));
  }

  // Relaxed atomics. `claim` stores into an empty slot, and returns what was there.
#ifdef __CUDA_ARCH__
  static __device__ int load(const int* counter) {
    return *static_cast<const volatile int*>(counter);
  }
  static __device__ int add(int* counter, int amount) { return atomicAdd(counter, amount); }
  static __device__ uint64_t claim(uint64_t* slot, uint64_t value) {
    return atomicCAS(reinterpret_cast<unsigned long long*>(slot), 0, value);
  }
#else
  static int load(const int* counter) { return __atomic_load_n(counter, __ATOMIC_RELAXED); }
  static int add(int* counter, int amount) {
    return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
  }
  static uint64_t claim(uint64_t* slot, uint64_t value) {
    uint64_t found = __atomic_load_n(slot, __ATOMIC_RELAXED);
    if (found == 0)
      __atomic_compare_exchange_n(slot, &found, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return found;
  }
#endif

  const Features<Real, D>& features_;
  const int capacity_, slots_;
  uint64_t* const table_;
  int* const vertex_in_slot_;
  uint64_t* const name_of_vertex_;
  int *const neighbours_, *const counts_;
};

// How many segments a tile has. If it is sorted, its last chunk tells.
JAXOPS_HD int count_segments(const Lattice& lattice, int64_t item, int tile) {
  if (!lattice.is_sorted) return lattice.starts.own_item<const uint16_t>(item)[tile];
  const int64_t end = int64_t{tile + 1} * lattice.entries;
  int count = lattice.starts.own_item<const uint16_t>(item)[end / kChunk - 1];
  for (int i = 1; i <= kChunk; ++i)
    count += lattice.order.own_item<const uint16_t>(item)[end - i] >= kEndsSegment;
  return count;
}

}  // namespace jaxops::lattice

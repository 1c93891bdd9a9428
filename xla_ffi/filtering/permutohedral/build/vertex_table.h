// Numbers the vertices through a global hash table, which threads fill without locks.
//
// A slot holds a 64-bit *name* for a vertex: its key, if that can be packed. Any other name is part
// of the key's hash and one entry at that vertex, from which the key can be recomputed. So keys of
// any size take one compare-and-swap, and are compared exactly.
//
// Which thread claims which slot is a race, and must not show in the numbers. So a vertex is
// *owned* by the first of its segments, counting through all tiles, and the vertices are numbered
// in the order of their owners. Each of these phases ends before the next begins:
//   1. Tiles find their segments, and add up how many there are. That bounds the vertices.
//   2. A table of that size is cleared, so that time follows the data and not the capacity.
//   3. Each segment finds or claims its key's slot, and bids for it with an atomic minimum.
//   4. Each tile ranks those of its segments that won, and the links are reset.
//   5. A prefix sum over the tiles gives each its first vertex.
//   6. Segments trade their slots for vertex numbers, and vertices look up their neighbours.
#pragma once

#include "core/parallel/atomic.h"
#include "filtering/permutohedral/build/params.h"

namespace jaxops::filtering {

// One item's hash table, apart from what depends on its keys.
class VertexTable {
 public:
  JAXOPS_HD VertexTable(const BuildParams& p, int64_t item)
      : lattice_(p.lattice),
        max_slots_(p.max_slots),
        names_(p.names + item * p.max_slots),
        owners_(p.owners + item * p.max_slots),
        claimed_slots_(p.claimed_slots + item * p.lattice.capacity),
        use_(p.uses + item),
        first_vertices_(p.boxes + item * p.lattice.cloud.tiling.tiles),
        links_(p.lattice.neighbours.contiguous_item<unsigned>(item)),
        counts_(p.lattice.counts.contiguous_item<int>(item)) {}

  // Phase 1. Until phase 5 the count of vertices is one of segments.
  JAXOPS_HD void add_segments(int segments) const { atomic_add(counts_ + kVertices, segments); }
  JAXOPS_HD void count_left_out(int points) const { atomic_add(counts_ + kLeftOut, points); }

  // Phase 2.
  JAXOPS_HD int slots_needed() const {
    const int slots = slots_for(counts_[kVertices]);
    return slots < max_slots_ ? slots : max_slots_;
  }
  JAXOPS_HD void clear(int slot) const {
    names_[slot] = 0, owners_[slot] = ~0u;
    if (slot == 0) *use_ = {slots_needed(), 0};
  }

  // Phase 3. Slots that were claimed are listed, in any order: this reserves places in the list.
  JAXOPS_HD int take_places(int count) const { return atomic_add(&use_->claimed, count); }
  JAXOPS_HD void list(int place, int slot) const {
    if (place < lattice_.capacity) claimed_slots_[place] = slot;
  }
  // Segments are numbered through all tiles, each of which has room for `entries`.
  JAXOPS_HD void bid(int slot, unsigned segment) const { atomic_min(owners_ + slot, segment); }

  // Phase 4. The owner's number gives way to one with its rank, which no other tile can match.
  JAXOPS_HD bool overflows() const { return use_->claimed > lattice_.capacity; }
  JAXOPS_HD int size() const { return overflows() ? 0 : use_->claimed; }
  JAXOPS_HD unsigned owner(int slot) const { return atomic_load(owners_ + slot); }
  JAXOPS_HD void set_rank(int slot, int tile, int rank) const {
    atomic_store(owners_ + slot, unsigned(tile * lattice_.entries + rank));
  }
  // How many vertices the tile owns, and after phase 5 the first of them.
  JAXOPS_HD int& of_tile(int tile) const { return first_vertices_[tile]; }
  // Either form of link says with all bits set that there is no neighbour.
  JAXOPS_HD int64_t link_words() const {
    return int64_t{size()} * (lattice_.is_one_way(size()) ? 1 : 2);
  }
  JAXOPS_HD void reset_links(int64_t word) const {
    for (int axis = 0; axis <= lattice_.cloud.dims; ++axis) links(axis)[word] = ~0u;
  }

  // Phase 5.
  JAXOPS_HD void publish_size() const {
    counts_[kVertices] = overflows() ? lattice_.capacity + 1 : size();
  }

 protected:
  JAXOPS_HD unsigned* links(int axis) const { return links_ + 2 * int64_t{axis} * lattice_.pairs; }

  const Lattice& lattice_;
  const int max_slots_;
  uint64_t* const names_;
  unsigned* const owners_;
  int* const claimed_slots_;
  TableUse* const use_;
  int* const first_vertices_;
  unsigned* const links_;
  int* const counts_;
};

// The phases that need keys: 3 and 6.
template <typename Real, typename D>
class Numbering : public VertexTable {
 public:
  JAXOPS_HD Numbering(const BuildParams& p, const Features<Real, D>& features, int64_t item)
      : VertexTable(p, item), features_(features), slots_(use_->slots) {}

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

  // Tries a few slots. One that it claims must be listed before the next round.
  JAXOPS_HD Outcome probe(Search& search) const {
    JAXOPS_NO_UNROLL
    for (int i = 0; i < kProbesPerRound; ++i, search.slot = next_slot(search.slot)) {
      const uint64_t found = atomic_store_if_zero(names_ + search.slot, search.name);
      if (found == 0) return kClaimed;
      if (holds(found, search.name)) return kFound;
    }
    return kUnfinished;
  }

  // Whether searches go on after so many rounds. Once the lattice overflows, any slot will do.
  JAXOPS_HD bool keeps_probing(int rounds) const {
    return rounds <= slots_ / kProbesPerRound && atomic_load(&use_->claimed) <= lattice_.capacity;
  }

  // All of phase 3 for one segment, which holds `entry`. Returns its slot.
  int insert(unsigned segment, unsigned entry) const {
    Search own = search(features_.key(entry), entry);
    Outcome outcome = probe(own);
    for (int rounds = 1; outcome == kUnfinished && keeps_probing(rounds); ++rounds)
      outcome = probe(own);
    if (outcome == kClaimed) list(take_places(1), own.slot);
    bid(own.slot, segment);
    return own.slot;
  }

  // Only if the lattice did not overflow.
  JAXOPS_HD int vertex_in(int slot) const { return vertex_of(ranked_owner(slot)); }
  JAXOPS_HD unsigned ranked_owner(int slot) const { return owners_[slot]; }
  JAXOPS_HD int vertex_of(unsigned ranked) const {
    const unsigned entries = features_.entries();
    return first_vertices_[ranked / entries] + ranked % entries;
  }

  // Joins the vertex at this place in the list to its next neighbour along an axis.
  JAXOPS_HD void link(int place, int axis, bool is_one_way) const {
    const int own_slot = claimed_slots_[place], vertex = vertex_in(own_slot);
    Key<D> key = key_of(names_[own_slot]);
    key.advance(axis, features_.dims);
    const uint64_t name = name_of(key, 0);
    int slot = first_slot(name);
    for (int probes = 0; probes < slots_ && names_[slot] != 0; ++probes, slot = next_slot(slot)) {
      if (!holds(names_[slot], name, key)) continue;
      const int next = vertex_in(slot);
      if (is_one_way) {
        atomic_and(links(axis) + vertex, kHasNoPrevious | next);
        atomic_and(links(axis) + next, ~kHasNoPrevious);
      } else {
        links(axis)[2 * int64_t{vertex}] = next;
        links(axis)[2 * int64_t{next} + 1] = vertex;
      }
      return;
    }
  }

 private:
  static constexpr int kProbesPerRound =
      8;  // probes in a round; between rounds, overflow is checked

  static constexpr uint64_t kPacked = uint64_t{1} << 63;

  JAXOPS_HD uint64_t name_of(const Key<D>& key, unsigned entry) const {
    uint64_t packed = kPacked;
    bool packs = D::kIsKnown;
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; D::kIsKnown && j < D::kMax; ++j) {
      packs &= Key<D>::packs(key.at[j]);
      packed |= uint64_t{unsigned(key.at[j]) + Key<D>::kBias} << j * Key<D>::kBits;
    }
    return packs ? packed : key.hash(features_.dims) >> 33 << 32 | (entry + 1);
  }

  JAXOPS_HD Key<D> key_of(uint64_t name) const {
    Key<D> key;
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; D::kIsKnown && j < D::kMax; ++j)
      key.at[j] = int((name >> j * Key<D>::kBits) % (2 * Key<D>::kBias)) - Key<D>::kBias;
    return D::kIsKnown && name >= kPacked ? key : features_.key(uint32_t(name) - 1);
  }

  // A few keys in a row start in adjacent slots, which a warp reads together, and probe side by
  // side.
  JAXOPS_HD int first_slot(uint64_t name) const {
    const uint64_t bits = name < kPacked ? name >> 32 : name;
    return wrapped(((mix_bits(mix_bits(bits / kSlotRun)) >> 32) * slots_ >> 32) + bits % kSlotRun);
  }
  JAXOPS_HD int next_slot(unsigned slot) const { return wrapped(slot + kSlotRun); }
  JAXOPS_HD int wrapped(unsigned slot) const {
    return slot < unsigned(slots_) ? slot : slot - slots_;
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

  const Features<Real, D>& features_;
  const int slots_;
};

// How many segments a tile has. If it is sorted, its last chunk tells.
JAXOPS_HD int count_segments(const Lattice& lattice, int64_t item, int tile) {
  if (!lattice.is_sorted) return lattice.starts.contiguous_item<const uint16_t>(item)[tile];
  const int64_t end = int64_t{tile + 1} * lattice.entries;
  int count = lattice.starts.contiguous_item<const uint16_t>(item)[end / kChunk - 1];
  for (int i = 1; i <= kChunk; ++i)
    count += lattice.order.contiguous_item<const uint16_t>(item)[end - i] >= kEndsSegment;
  return count;
}

}  // namespace jaxops::filtering

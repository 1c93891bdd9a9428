// Finds which entries of a tile share a vertex, through a hash table in shared memory. The first
// entry of a vertex is its *representative*.
//
// The table has room for every entry, so each vertex gets exactly one slot. Threads race for the
// slots, but each then lowers its slot's entry to its own with an atomic minimum, so the
// representatives are the same on every run.
#pragma once

#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {

constexpr int kEntryBits = 16, kTileTableBytes = 32 << 10;

// A slot holds a tag above an entry. Keys that differ by less than kReach have different tags.
template <typename D>
struct Tags {
  // With many features a tag is only a hash, so it may be short, and there are more entries.
  using Slot = std::conditional_t<D::kIsKnown, unsigned long long, unsigned>;
  static constexpr Slot kEmpty = ~Slot{0};
  static constexpr int kSlots = kTileTableBytes / sizeof(Slot), kSlotsLog2 = ceil_log2(kSlots);
  static_assert((D::kMax + 1) * kTilePoints<D> < kSlots);
  static constexpr int kBitsPerDim = D::kIsKnown ? std::min((64 - kEntryBits) / D::kMax, 24) : 0;
  static constexpr int kReach = 1 << kBitsPerDim;

  // A slot's tag is the lower part of this.
  template <typename Real>
  static __device__ uint64_t of(const Simplex<Real, D>& simplex, int corner, D dims) {
    if constexpr (!D::kIsKnown) return simplex.key(corner).hash(dims) >> kEntryBits << kEntryBits;
    return simplex.project(corner,
                           [](int j) { return uint64_t{1} << (kEntryBits + j * kBitsPerDim); });
  }
};

// The slots of a point's corners.
template <typename D>
struct CornerSlots {
  uint16_t at[D::kMax + 1];
};

// Inserts a point's corners, and returns their slots. Whole warps call this. After a barrier, the
// low bits of each such slot are the representative. confirm(corner, entry) says whether an entry
// with the corner's tag has its key too.
template <typename Real, typename D, typename Confirm>
__device__ __forceinline__ CornerSlots<D> find_slots(typename Tags<D>::Slot* slots, unsigned place,
                                                     bool is_present,
                                                     const Simplex<Real, D>& simplex, D dims,
                                                     const Confirm& confirm) {
  using Slot = typename Tags<D>::Slot;
  CornerSlots<D> found_slots;
#pragma unroll
  for (int k = 0; k < dims.corners(); ++k) {
    const uint64_t tag = Tags<D>::of(simplex, k, dims);
    const Slot own = tag | (k * kTilePoints<D> + place);
    unsigned slot = (uint32_t(tag >> 32) * 0x9e3779b1u + uint32_t(tag >> 16) * 0x85ebca6bu) >>
                    (32 - Tags<D>::kSlotsLog2);
    // Steps of 1, 2, 3 and so on reach every slot of a table whose size is a power of two.
    JAXOPS_NO_UNROLL
    for (int probes = 0; is_present && probes < Tags<D>::kSlots;
         ++probes, slot = (slot + probes) % Tags<D>::kSlots) {
      // Most entries find their vertex there already, and a load is much cheaper than a swap.
      Slot found = static_cast<volatile Slot*>(slots)[slot];
      if (found == Tags<D>::kEmpty) found = atomicCAS(slots + slot, Tags<D>::kEmpty, own);
      if (found == Tags<D>::kEmpty) break;
      if ((found ^ own) >> kEntryBits != 0 || !confirm(k, uint16_t(found))) continue;
      // The tags agree, so the low word alone decides, and its atomic is a single instruction.
      if (own < found) atomicMin(reinterpret_cast<unsigned*>(slots + slot), unsigned(own));
      break;
    }
    found_slots.at[k] = slot;
    __syncwarp();  // lanes need not meet again after a loop with a volatile load
  }
  return found_slots;
}

// The same for a tile whose keys lie so far apart that tags may collide. It inserts those of the
// thread's points that have a bit in `present`. It is not inlined, so that it costs the usual paths
// no registers.
template <typename Real, typename D>
__device__ __noinline__ void find_slots_by_key(typename Tags<D>::Slot* slots, const Cloud& cloud,
                                               const Elevation<Real>& elevation, unsigned present,
                                               CornerSlots<D>* found) {
  __builtin_assume(__isShared(slots));
  const Features<Real, D> features(cloud, elevation, grid_item());
  const Tile<D> tile(cloud, blockIdx.x);
  JAXOPS_NO_UNROLL
  for (int iter = 0; iter < TileWork<D>::kPointsPerThread; ++iter) {
    const unsigned place = TileWork<D>::place(iter);
    const auto simplex = features.ranked_simplex(features.unscaled(tile, tile.point(place)));
    found[iter] = find_slots(
        slots, place, present >> iter & 1, simplex, features.dims, [&](int corner, unsigned other) {
          return simplex.key(corner).equals(features.key(tile, other), features.dims);
        });
  }
}

}  // namespace jaxops::filtering

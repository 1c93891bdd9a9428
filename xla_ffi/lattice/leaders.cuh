// Finds which entries of a tile share a vertex, through a hash table in shared memory. The entry
// that comes first to a vertex is its *leader*.
#pragma once

#include "lattice/tile.cuh"

namespace jaxops::lattice {

template <typename D>
constexpr int kTileSlotsLog2 = D::kIsKnown && D::kMost > 4 ? 11 : 10;
template <typename D>
constexpr int kTileSlots = 1 << kTileSlotsLog2<D>;
constexpr int kTileProbes = 12;  // after which an entry leads itself
constexpr int kEntryBits = 16, kTagBits = 64 - kEntryBits;
constexpr uint64_t kEmpty = ~uint64_t{0};

// A slot holds a tag and an entry. Keys that differ by less than kReach have different tags.
template <typename D>
struct Tags {
  static constexpr int kBitsPerDim = D::kIsKnown ? std::min(kTagBits / D::kMost, 24) : 0;
  static constexpr int kReach = 1 << kBitsPerDim;

  template <typename Real>
  static __device__ uint64_t of(const Simplex<Real, D>& simplex, int corner, D dims) {
    if constexpr (!D::kIsKnown) return simplex.key(corner).hash(dims) >> kEntryBits << kEntryBits;
    return simplex.project(corner,
                           [](int j) { return uint64_t{1} << (kEntryBits + j * kBitsPerDim); });
  }
};

// Those of a point's corners.
template <typename D>
struct Leaders {
  uint16_t at[D::kMost + 1];
};

// Called by whole warps.
template <typename Real, typename D, typename Confirm>
__device__ __forceinline__ Leaders<D> find_leaders(uint64_t* slots, unsigned place, bool is_present,
                                                   const Simplex<Real, D>& simplex, D dims,
                                                   const Confirm& confirm) {
  Leaders<D> leaders;
#pragma unroll
  for (int k = 0; k < dims.corners(); ++k) {
    const unsigned entry = leaders.at[k] = k * kTilePoints<D> + place;
    const uint64_t tag = Tags<D>::of(simplex, k, dims);
    unsigned slot = (uint32_t(tag >> 32) * 0x9e3779b1u + uint32_t(tag >> 16) * 0x85ebca6bu) >>
                    (32 - kTileSlotsLog2<D>);
    JAXOPS_ROLLED
    for (int probes = 0; is_present && probes < kTileProbes;
         ++probes, slot = (slot + probes) % kTileSlots<D>) {
      // Most entries find their vertex there already, and a load is much cheaper than a swap.
      uint64_t found = static_cast<volatile uint64_t*>(slots)[slot];
      if (found == kEmpty)
        found = atomicCAS(reinterpret_cast<unsigned long long*>(slots + slot), kEmpty, tag | entry);
      if (found == kEmpty) break;
      if ((found ^ tag) >> kEntryBits != 0 || !confirm(k, uint16_t(found))) continue;
      leaders.at[k] = uint16_t(found);
      break;
    }
    __syncwarp();  // lanes need not meet again after a loop with a volatile load
  }
  return leaders;
}

// For a tile whose tags may clash: those of the thread's points whose turns have a bit in `wanted`.
// Out of line, so that it costs the usual paths no registers.
template <typename Real, typename D>
__device__ __noinline__ void find_leaders_by_key(uint64_t* slots, const Cloud& cloud,
                                                 const Stretches<Real>& stretches, unsigned wanted,
                                                 Leaders<D>* leaders) {
  __builtin_assume(__isShared(slots));
  const Features<Real, D> features(cloud, stretches, grid_item());
  const Tile<D> tile(cloud, blockIdx.x);
  JAXOPS_ROLLED
  for (int turn = 0; turn < TileWork<D>::kPointsPerThread; ++turn) {
    const unsigned place = TileWork<D>::place(turn);
    const auto simplex = features.ranked_simplex(features.unscaled(tile, tile.point(place)));
    leaders[turn] = find_leaders(
        slots, place, wanted >> turn & 1, simplex, features.dims, [&](int corner, unsigned other) {
          return simplex.key(corner).equals(features.key(tile, other), features.dims);
        });
  }
}

}  // namespace jaxops::lattice

// A sweep's stages on CUDA: a tile's vertices in shared memory.
//
// Shared memory has atomics for integers alone, so a tile is summed in fixed point, with 22 bits
// for its largest term. Each sum has several copies, since lanes that meet at one would take turns.
// A tile with more vertices than there is room for works on global memory instead.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "filtering/crf/fused/math.h"
#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {

constexpr int kRoom = 512;           // segments
constexpr float kLargestTerm = 4e6;  // under 2^22, so that the sum of a tile is an int
constexpr int kFewCopies = 4, kManyCopies = 16;

template <bool kBackward>
struct Room {
  alignas(uint4) unsigned sums[kRoom * kFewCopies];  // by field, segment and copy; 0 between tiles
  SweptRow<kBackward> rows[kRoom];
  int vertices[kRoom];
  int largest[2];  // backward, the bits of each field's largest finite term; 0 between tiles
};

// Fills the rooms of both lattices. Returns whether this thread met a voxel that is too far.
template <bool kBackward>
__device__ __forceinline__ bool fill_rooms(const Sweep& p, const ItemScene& scene, int tile,
                                           const int (&counts)[kLattices], Room<kBackward>* rooms) {
  constexpr int kAtOnce = 2;
  const int first = min(counts[0], kRoom), all = first + min(counts[1], kRoom);
  bool is_far = false;
  JAXOPS_ROLLED
  for (int base = threadIdx.x; base < all; base += kAtOnce * kTileThreads) {
    int l[kAtOnce], segments[kAtOnce], vertices[kAtOnce];
    SweptRow<kBackward> rows[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int i = min(base + j * kTileThreads, all - 1);
      l[j] = i >= first, segments[j] = i - (l[j] ? first : 0);
      vertices[j] = scene.lattices[l[j]].vertex(tile, segments[j]);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) rows[j] = scene.lattices[l[j]].row<kBackward>(p, vertices[j]);
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (base + j * kTileThreads >= all) break;
      rooms[l[j]].rows[segments[j]] = rows[j], rooms[l[j]].vertices[segments[j]] = vertices[j];
      is_far |= vertices[j] == kTooFar;
    }
  }
  return is_far;
}

constexpr int kTurns = kSweepPoints / kTileThreads;

__device__ __forceinline__ unsigned own_place(int turn) { return TileWork<Dims<1>>::place(turn); }

template <int kCorners>
__device__ __forceinline__ const uint16_t* own_order(const ItemLattice& lattice, int tile) {
  return opaque(lattice.order + (tile * kCorners * kSweepPoints + unsorted_index(own_place(0))));
}

// The segments of all of a thread's places, asked for before they are needed.
template <int kCorners>
struct HeldOrder {
  uint2 at[kCorners];

  __device__ HeldOrder(const ItemLattice& lattice, int tile) {
    const uint16_t* const order = own_order<kCorners>(lattice, tile);
#pragma unroll
    for (int k = 0; k < kCorners; ++k)
      at[k] = __ldcs(reinterpret_cast<const uint2*>(order + k * kSweepPoints));
  }
};

// A *plain* stage knows that its sums fit.
template <int kCorners, bool kBackward, bool kIsPlain>
class Stage {
 public:
  using Row = SweptRow<kBackward>;

  __device__ Stage(const Sweep& p, const ItemLattice& lattice, Room<kBackward>& room, int tile,
                   int count)
      : p_(p),
        lattice_(lattice),
        room_(room),
        tile_(tile),
        last_(count - 1),
        order_(own_order<kCorners>(lattice, tile)),
        rows_(shared_address(room.rows)),
        sum_bytes_(sizeof(unsigned) * (count * p.fields * kManyCopies <= kRoom * kFewCopies
                                           ? kManyCopies
                                           : kFewCopies)),
        own_sums_(shared_address(room.sums + (threadIdx.x & (sum_bytes_ / sizeof(unsigned) - 1)))) {
  }

  // Of one of this thread's places.
  __device__ void segments(unsigned place, unsigned* segments) const {
#pragma unroll
    for (int k = 0; k < kCorners; ++k) segments[k] = segment(place, k);
  }

  __device__ void read(const unsigned* segments, Row* rows) const {
    if (kIsPlain || last_ < kRoom) {
#pragma unroll
      for (int k = 0; k < kCorners; ++k)
        rows[k] = *static_cast<const Row*>(
            __cvta_shared_to_generic(rows_ + segments[k] * unsigned{sizeof(Row)}));
    } else {
#pragma unroll
      for (int k = 0; k < kCorners; ++k)
        rows[k] = lattice_.row<kBackward>(p_, lattice_.vertex(tile_, segments[k]));
    }
  }

  // A field that is not finite adds any number, and `spoil` must follow.
  __device__ void add(const unsigned* segments, const float* weights, const Fields& fields) const {
    add(0, segments, weights, fields.at[0]);
    if (p_.fields > 1) add(1, segments, weights, fields.at[1]);
  }

  __device__ void spoil(unsigned place) const {
    JAXOPS_ROLLED
    for (int i = 0; i < kCorners * p_.fields; ++i) {
      add_globally(i / kCorners, lattice_.vertex(tile_, segment(place, i % kCorners)), kNaN<float>);
    }
  }

  // Backward, terms have no bound. All report theirs, and after a barrier all take the scales.
  __device__ void report(const Fields& largest) const {
#pragma unroll
    for (int field = 0; field < 2; ++field)
      atomicMax(room_.largest + field, __float_as_int(largest.at[field]));
  }
  __device__ void take_scales() {
#pragma unroll
    for (int field = 0; field < 2; ++field)
      units_[field] = fmaxf(__int_as_float(room_.largest[field]) * (1 / kLargestTerm), 0x1p-126f);
  }

  // Adds the tile's sums to its vertices.
  __device__ void flush() const {
    if (kBackward && threadIdx.x < 2) room_.largest[threadIdx.x] = 0;
    if (!sums_fit()) return;
    const bool has_many = sum_bytes_ > sizeof(uint4);
    const int count = last_ + 1, shift = has_many ? 2 : 0, vectors = count * p_.fields << shift;
    static_assert(kFewCopies == 4 && kManyCopies == 16);
    JAXOPS_ROLLED
    for (int first = warp_index() * kWarpSize; first < vectors; first += kTileThreads) {
      const unsigned i = first + threadIdx.x % kWarpSize;
      uint4& stored = reinterpret_cast<uint4*>(room_.sums)[i];
      int sum = stored.x + stored.y + stored.z + stored.w;
      stored = {};
      if (has_many) sum = team_sum(sum, 4);
      const int field = i >> shift >= count;
      if (i >= vectors || (has_many && i % 4 != 0)) continue;
      add_globally(field, room_.vertices[(i >> shift) - (field ? count : 0)],
                   sum * (field ? units_[1] : units_[0]));
    }
  }

 private:
  __device__ unsigned segment(unsigned place, int corner) const {
    return min(unsigned{__ldg(order_ + place / kTileThreads + corner * kSweepPoints)}, last_);
  }

  __device__ bool sums_fit() const { return kIsPlain || (last_ + 1) * p_.fields <= kRoom; }

  __device__ void add_globally(int field, int vertex, float term) const {
    if (vertex >= 0) atomic_add_pack(lattice_.target(field, vertex), Pack<float, 1>{term});
  }

  __device__ unsigned in_units(int field, float weight, float value) const {
    // Probabilities are not negative, and the bits of a subnormal number count its units.
    if (!kBackward) return __float_as_uint(fabsf(weight) * (value * (kLargestTerm * 0x1p-149f)));
    return rounded_bits(fmaf(weight, value * reciprocal(units_[field]), kRounder));
  }

  __device__ void add(int field, const unsigned* segments, const float* weights,
                      float value) const {
    if (sums_fit()) {
      const SharedAddress own = own_sums_ + field * (last_ + 1) * sum_bytes_;
#pragma unroll
      for (int k = 0; k < kCorners; ++k) {
        asm volatile("red.shared.add.u32 [%0], %1;"
                     :
                     : "r"(own + segments[k] * sum_bytes_), "r"(in_units(field, weights[k], value))
                     : "memory");
      }
    } else {
#pragma unroll
      for (int k = 0; k < kCorners; ++k)
        add_globally(field, lattice_.vertex(tile_, segments[k]), weights[k] * value);
    }
  }

  const Sweep& p_;
  const ItemLattice& lattice_;
  Room<kBackward>& room_;
  const int tile_;
  const unsigned last_;  // segment
  const uint16_t* const order_;
  const SharedAddress rows_;
  const unsigned sum_bytes_;  // of all its copies
  const SharedAddress own_sums_;
  float units_[2] = {1 / kLargestTerm, 1 / kLargestTerm};
};

// A plain forward stage whose places' turns are known while compiling.
template <int kCorners>
class HeldStage : public Stage<kCorners, false, true> {
 public:
  __device__ HeldStage(const Sweep& p, const ItemLattice& lattice, Room<false>& room, int tile,
                       int count, const HeldOrder<kCorners>& order)
      : Stage<kCorners, false, true>(p, lattice, room, tile, count), order_(order) {
    const unsigned last = (count - 1) * 0x10001;
#pragma unroll
    for (uint2& words : order_.at) words = {__vminu2(words.x, last), __vminu2(words.y, last)};
  }

  __device__ void segments(unsigned place, unsigned* segments) const {
    const int turn = place / kTileThreads;
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      const unsigned word = turn < 2 ? order_.at[k].x : order_.at[k].y;
      segments[k] = turn % 2 ? word >> 16 : word & 0xffff;
    }
  }

 private:
  HeldOrder<kCorners> order_;
};

}  // namespace jaxops::filtering

// The tile accumulators for two classes on CUDA, which hold a tile's vertices in shared memory.
//
// Shared memory has fast atomics only for integers, so a tile is splatted in fixed point, with 22
// bits for its largest term. Each sum has several copies, since lanes that add to the same address
// are serialised. A tile with more segments than there is room for works on global memory instead.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "filtering/crf/fused/binary/math.h"
#include "filtering/permutohedral/tile.cuh"

namespace jaxops::filtering {

constexpr int kMaxStoredSegments = 512;  // segments of a tile that shared memory holds
constexpr float kLargestTerm = 4e6;  // in units; under 2^22, so that 512 terms sum within an int
constexpr int kFewCopies = 4, kManyCopies = 16;  // of each sum: as many as there is room for

// The shared memory of one lattice's tile.
template <bool kBackward>
struct TileStorage {
  alignas(uint4) unsigned sums[kMaxStoredSegments *
                               kFewCopies];  // by field, segment and copy; 0 between tiles
  VertexRow<kBackward> rows[kMaxStoredSegments];
  int vertices[kMaxStoredSegments];
  int largest[2];  // backward, the bits of each field's largest finite term; 0 between tiles
};

// Loads the vertices of a tile's segments, and their rows, in both lattices. Returns whether this
// thread met a voxel that is too far.
template <bool kBackward>
__device__ __forceinline__ bool load_rows(const StepParams& p, const ItemArrays& arrays, int tile,
                                          const int (&counts)[kLattices],
                                          TileStorage<kBackward>* storages) {
  constexpr int kAtOnce = 2;
  const int first = min(counts[0], kMaxStoredSegments),
            all = first + min(counts[1], kMaxStoredSegments);
  bool is_far = false;
  JAXOPS_NO_UNROLL
  for (int base = threadIdx.x; base < all; base += kAtOnce * kTileThreads) {
    int l[kAtOnce], segments[kAtOnce], vertices[kAtOnce];
    VertexRow<kBackward> rows[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int i = min(base + j * kTileThreads, all - 1);
      l[j] = i >= first, segments[j] = i - (l[j] ? first : 0);
      vertices[j] = arrays.lattices[l[j]].vertex(tile, segments[j]);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j)
      rows[j] = arrays.lattices[l[j]].row<kBackward>(p, vertices[j]);
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (base + j * kTileThreads >= all) break;
      storages[l[j]].rows[segments[j]] = rows[j],
      storages[l[j]].vertices[segments[j]] = vertices[j];
      is_far |= vertices[j] == kTooFar;
    }
  }
  return is_far;
}

constexpr int kPointsPerThread = kStepPoints / kTileThreads;

__device__ __forceinline__ unsigned own_place(int iter) { return TileWork<Dims<1>>::place(iter); }

template <int kCorners>
__device__ __forceinline__ const uint16_t* own_order(const ItemLattice& lattice, int tile) {
  return opaque(lattice.order + (tile * kCorners * kStepPoints + unsorted_index(own_place(0))));
}

// The segments of all of a thread's entries, loaded into registers before they are needed.
template <int kCorners>
struct PreloadedSegments {
  uint2 at[kCorners];

  __device__ PreloadedSegments(const ItemLattice& lattice, int tile) {
    const uint16_t* const order = own_order<kCorners>(lattice, tile);
#pragma unroll
    for (int k = 0; k < kCorners; ++k)
      at[k] = __ldcs(reinterpret_cast<const uint2*>(order + k * kStepPoints));
  }
};

// With kIsPlain, the tile is known to fit in shared memory, and the code for global memory is
// compiled out.
template <int kCorners, bool kBackward, bool kIsPlain>
class TileAccumulator {
 public:
  using Row = VertexRow<kBackward>;

  __device__ TileAccumulator(const StepParams& p, const ItemLattice& lattice,
                             TileStorage<kBackward>& storage, int tile, int count)
      : p_(p),
        lattice_(lattice),
        storage_(storage),
        tile_(tile),
        last_(count - 1),
        order_(own_order<kCorners>(lattice, tile)),
        rows_(shared_address(storage.rows)),
        sum_bytes_(sizeof(unsigned) *
                   (count * p.fields * kManyCopies <= kMaxStoredSegments * kFewCopies
                        ? kManyCopies
                        : kFewCopies)),
        own_sums_(
            shared_address(storage.sums + (threadIdx.x & (sum_bytes_ / sizeof(unsigned) - 1)))) {}

  // Of one of this thread's places.
  __device__ void segments(unsigned place, unsigned* segments) const {
#pragma unroll
    for (int k = 0; k < kCorners; ++k) segments[k] = segment(place, k);
  }

  __device__ void read(const unsigned* segments, Row* rows) const {
    if (kIsPlain || last_ < kMaxStoredSegments) {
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

  // Splats a voxel. Fixed point has no NaN, so a field that is not finite adds some arbitrary
  // number, and `add_nan` must follow.
  __device__ void add(const unsigned* segments, const float* weights, const Fields& fields) const {
    add(0, segments, weights, fields.at[0]);
    if (p_.fields > 1) add(1, segments, weights, fields.at[1]);
  }

  __device__ void add_nan(unsigned place) const {
    JAXOPS_NO_UNROLL
    for (int i = 0; i < kCorners * p_.fields; ++i) {
      add_globally(i / kCorners, lattice_.vertex(tile_, segment(place, i % kCorners)), kNaN<float>);
    }
  }

  // In the backward pass the terms have no known bound. So all threads report their largest, and
  // after a barrier all call `take_scales`, which sets the fixed-point unit of each field.
  __device__ void report(const Fields& largest) const {
#pragma unroll
    for (int field = 0; field < 2; ++field)
      atomicMax(storage_.largest + field, __float_as_int(largest.at[field]));
  }
  __device__ void take_scales() {
#pragma unroll
    for (int field = 0; field < 2; ++field)
      units_[field] =
          fmaxf(__int_as_float(storage_.largest[field]) * (1 / kLargestTerm), 0x1p-126f);
  }

  // Adds up the copies of each sum, adds the result to its vertex in global memory, and zeroes the
  // copies for the next tile.
  __device__ void flush() const {
    if (kBackward && threadIdx.x < 2) storage_.largest[threadIdx.x] = 0;
    if (!sums_fit()) return;
    const bool has_many = sum_bytes_ > sizeof(uint4);
    const int count = last_ + 1, shift = has_many ? 2 : 0, vectors = count * p_.fields << shift;
    static_assert(kFewCopies == 4 && kManyCopies == 16);
    JAXOPS_NO_UNROLL
    for (int first = warp_index() * kWarpSize; first < vectors; first += kTileThreads) {
      const unsigned i = first + threadIdx.x % kWarpSize;
      uint4& stored = reinterpret_cast<uint4*>(storage_.sums)[i];
      int sum = stored.x + stored.y + stored.z + stored.w;
      stored = {};
      if (has_many) sum = lane_group_sum(sum, 4);
      const int field = i >> shift >= count;
      if (i >= vectors || (has_many && i % 4 != 0)) continue;
      add_globally(field, storage_.vertices[(i >> shift) - (field ? count : 0)],
                   sum * (field ? units_[1] : units_[0]));
    }
  }

 private:
  __device__ unsigned segment(unsigned place, int corner) const {
    return min(unsigned{__ldg(order_ + place / kTileThreads + corner * kStepPoints)}, last_);
  }

  __device__ bool sums_fit() const {
    return kIsPlain || (last_ + 1) * p_.fields <= kMaxStoredSegments;
  }

  __device__ void add_globally(int field, int vertex, float term) const {
    if (vertex >= 0) atomic_add_vector(lattice_.target(field, vertex), Vector<float, 1>{term});
  }

  // Converts weight * value to fixed point without a conversion instruction, which is slow.
  //
  // Forward, the unit is 1 / kLargestTerm, and the term is not negative. Scaling it by 2^-149 as
  // well makes it a subnormal float, whose bit pattern is exactly its number of units, rounded.
  // Backward, terms have a sign, so they are rounded by adding kRoundingMagic.
  __device__ unsigned in_units(int field, float weight, float value) const {
    if (!kBackward) return __float_as_uint(fabsf(weight) * (value * (kLargestTerm * 0x1p-149f)));
    return rounded_bits(fmaf(weight, value * fast_reciprocal(units_[field]), kRoundingMagic));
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

  const StepParams& p_;
  const ItemLattice& lattice_;
  TileStorage<kBackward>& storage_;
  const int tile_;
  const unsigned last_;  // segment
  const uint16_t* const order_;
  const SharedAddress rows_;
  const unsigned sum_bytes_;  // of all its copies
  const SharedAddress own_sums_;
  float units_[2] = {1 / kLargestTerm, 1 / kLargestTerm};
};

// A plain forward accumulator for a thread whose loop over its points is unrolled, so that their
// segments can stay in registers.
template <int kCorners>
class PreloadedAccumulator : public TileAccumulator<kCorners, false, true> {
 public:
  __device__ PreloadedAccumulator(const StepParams& p, const ItemLattice& lattice,
                                  TileStorage<false>& storage, int tile, int count,
                                  const PreloadedSegments<kCorners>& order)
      : TileAccumulator<kCorners, false, true>(p, lattice, storage, tile, count), order_(order) {
    const unsigned last = (count - 1) * 0x10001;
#pragma unroll
    for (uint2& words : order_.at) words = {__vminu2(words.x, last), __vminu2(words.y, last)};
  }

  __device__ void segments(unsigned place, unsigned* segments) const {
    const int iter = place / kTileThreads;
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      const unsigned word = iter < 2 ? order_.at[k].x : order_.at[k].y;
      segments[k] = iter % 2 ? word >> 16 : word & 0xffff;
    }
  }

 private:
  PreloadedSegments<kCorners> order_;
};

}  // namespace jaxops::filtering

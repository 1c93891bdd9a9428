// The bounding box of a tile's keys. If it is small, as it is for smooth images, a key's cell in
// the box can stand for the key, and the tile needs no hash table.
#pragma once

#include "core/math/fast_math.h"
#include "filtering/permutohedral/build/params.h"
#include "filtering/permutohedral/build/tile_hash_table.cuh"

namespace jaxops::filtering {

constexpr int kMaxBoxBits = 13;  // so that a small box's cells fit in the hash table's memory

template <typename D>
struct Box {
  int low[D::kMax], high[D::kMax];
};

template <typename D>
__device__ Box<D>* box_of(const BuildParams& p, int64_t item) {
  return reinterpret_cast<Box<D>*>(p.boxes + (item * p.lattice.cloud.tiling.tiles + blockIdx.x) *
                                                 kBoxNumbers);
}

// A box whose sides are powers of two, with its cells in row-major order.
template <typename D>
struct KeyGrid {
  int low[D::kMax], shift[D::kMax + 1];
  bool is_small = D::kIsKnown, tags_suffice = D::kIsKnown;

  __device__ explicit KeyGrid(const Box<D>& box) {
    shift[0] = 0;
#pragma unroll
    for (int j = 0; D::kIsKnown && j < D::kMax; ++j) {
      const int span = box.high[j] - unsigned(low[j] = box.low[j]);  // 1 if there is no point
      shift[j + 1] = shift[j] + 32 - __clz(span);
      is_small &= Key<D>::packs(low[j]) && Key<D>::packs(box.high[j]);
      tags_suffice &= span < Tags<D>::kReach;
    }
    is_small = is_small && shift[D::kMax] <= kMaxBoxBits;
  }

  __device__ unsigned size() const { return 1 << shift[D::kMax]; }

  // The cell of a corner's key. It is computed in floats, which hold these small integers exactly,
  // and for which a GPU has more units.
  template <typename Real>
  __device__ unsigned cell(const Simplex<Real, D>& simplex, int corner) const {
    float sum = kRoundingMagic, all = 0;
#pragma unroll
    for (int j = 0; j < D::kMax; ++j) {
      const float unit = 1 << shift[j];
      sum += unit * (simplex.last(j) - low[j]), all += unit;
    }
#pragma unroll
    for (int j = 0; j <= D::kMax && corner < D::kMax; ++j)
      sum += simplex.raised(j, corner) * (j < D::kMax ? float(1 << shift[j]) : -all);
    return rounded_bits(sum);
  }

  __device__ Key<D> key(unsigned cell) const {
    Key<D> key;
#pragma unroll
    for (int j = 0; j < D::kMax; ++j)
      key.at[j] = low[j] + ((cell & ((1 << shift[j + 1]) - 1)) >> shift[j]);
    return key;
  }
};

// Turns the cells that `build` leaves in the segments into vertices, and links these.
void number_vertices(const Device& device, const BuildParams& p);

}  // namespace jaxops::filtering

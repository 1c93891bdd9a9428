// The Z-order (Morton order) of points with floating coordinates, to their last bit.
//
// A Morton code interleaves the bits of fixed-point coordinates. A code of a few words would need a
// grid, and one far outlier would then put all other points in one cell. So no code is formed. Two
// points are instead compared on the axis where their coordinates first differ, if written in fixed
// point (Connor and Kumar, 2010).
#pragma once

#include "core/ffi/device.h"
#include "core/math/bits.h"
#include "points/cloud.h"

namespace jaxops::points {

// The place of the highest fixed-point bit in which two floats differ, or -1 if none does. The sign
// is above all other bits.
template <typename Real>
JAXOPS_HD int highest_difference(Bits<Real> a, Bits<Real> b) {
  constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kSignBit = 8 * sizeof(Real) - 1;
  constexpr Bits<Real> kMagnitude = ~Bits<Real>{0} >> 1;
  const int bit = highest_bit<Bits<Real>>((a ^ b) | 1);
  // If the exponents differ, the larger number's leading bit is the first difference.
  const int exponent = std::max(a & kMagnitude, b & kMagnitude) >> kMantissaBits;
  const int place = exponent + (bit < kMantissaBits ? bit : kMantissaBits);
  return a == b ? -1 : bit == kSignBit ? INT32_MAX : place;
}

// A point to be sorted. One that is not live is given infinite coordinates, and so sorts last.
template <typename Real>
struct alignas(16) SortRecord {
  Array<Bits<Real>, kSpaceDims> bits;
  uint32_t id;  // the item, and below it the index
};

// By item, then in Z-order, then by index.
template <typename Real>
struct MortonOrder {
  int index_bits;

  JAXOPS_HD bool operator()(const SortRecord<Real>& a, const SortRecord<Real>& b) const {
    Bits<Real> first = 0, second = 0;
    int highest = -1;
    JAXOPS_UNROLL
    for (int axis = 0; axis < kSpaceDims; ++axis) {
      const int place = highest_difference<Real>(a.bits.at[axis], b.bits.at[axis]);
      const bool decides = place > highest;
      first = decides ? a.bits.at[axis] : first;
      second = decides ? b.bits.at[axis] : second;
      highest = decides ? place : highest;
    }
    if (highest < 0 || (a.id ^ b.id) >> index_bits) return a.id < b.id;
    // A negative number among the two reverses the order of their bits.
    return (first < second) != bool((first | second) >> (8 * sizeof(Real) - 1));
  }
};

// Sorts `count` records of each item: by CUB's merge sort on CUDA, and by std::sort on the CPU.
template <typename Real>
void sort_points(const Device& device, Call& call, SortRecord<Real>* records, int count,
                 MortonOrder<Real> order);

// Each item's points in Z-order, in scratch memory.
template <typename Real>
struct SortedPoints {
  const SortRecord<Real>* records;
  int count, index_bits;

  static SortedPoints of(const Device& device, Call& call, const Cloud& cloud);

  JAXOPS_HD Point<Real> point(int64_t item, int64_t place) const {
    return bit_cast<Point<Real>>(records[item * count + place].bits);
  }
  JAXOPS_HD uint32_t index(int64_t item, int64_t place) const {
    return records[item * count + place].id - (item << index_bits);
  }
};

}  // namespace jaxops::points

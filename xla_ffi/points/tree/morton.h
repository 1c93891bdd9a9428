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

constexpr int kSignPlace = INT32_MAX;  // the sign is above all other bits

// The place of the highest fixed-point bit in which two floats differ, or -1 if none does. Bit i of
// a mantissa has the place i + the biased exponent.
template <typename Real>
JAXOPS_HD int highest_difference(Bits<Real> a, Bits<Real> b) {
  constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kSignBit = 8 * sizeof(Real) - 1;
  constexpr Bits<Real> kMagnitude = ~Bits<Real>{0} >> 1;
  const int bit = highest_bit<Bits<Real>>((a ^ b) | 1);
  // If the exponents differ, the larger number's leading bit is the first difference.
  const int exponent = std::max(a & kMagnitude, b & kMagnitude) >> kMantissaBits;
  const int place = exponent + (bit < kMantissaBits ? bit : kMantissaBits);
  return a == b ? -1 : bit == kSignBit ? kSignPlace : place;
}

template <typename Real>
using PointBits = Array<Bits<Real>, kSpaceDims>;

// Adding 0 turns -0 into +0, or the two would lie at opposite ends of the curve.
template <typename Real>
JAXOPS_HD PointBits<Real> bits_of(const Point<Real>& point) {
  PointBits<Real> bits;
  JAXOPS_UNROLL
  for (int a = 0; a < kSpaceDims; ++a) bits.at[a] = bit_cast<Bits<Real>>(point.at[a] + Real{0});
  return bits;
}

// Whether `a` comes before `b` on the curve, or `if_equal` if they are at one place.
template <typename Real>
JAXOPS_HD bool comes_before(const PointBits<Real>& a, const PointBits<Real>& b, bool if_equal) {
  Bits<Real> first = 0, second = 0;
  int highest = -1;
  JAXOPS_UNROLL
  for (int axis = 0; axis < kSpaceDims; ++axis) {
    const int place = highest_difference<Real>(a.at[axis], b.at[axis]);
    const bool decides = place > highest;
    first = decides ? a.at[axis] : first;
    second = decides ? b.at[axis] : second;
    highest = decides ? place : highest;
  }
  // A negative number among the two reverses the order of their bits.
  const bool is_less = (first < second) != bool((first | second) >> (8 * sizeof(Real) - 1));
  return highest < 0 ? if_equal : is_less;
}

// A point to be sorted. One that is not live is given infinite coordinates, and so sorts last.
template <typename Real>
struct alignas(16) SortRecord {
  PointBits<Real> bits;
  Bits<Real> index;  // as wide as a coordinate, so that the record has no unwritten padding

  static JAXOPS_HD SortRecord not_live(uint32_t index) {
    return {bits_of(filled<Point<Real>>(kInfinity<Real>)), index};
  }
};

// In Z-order, and then by index.
struct MortonOrder {
  template <typename Real>
  JAXOPS_HD bool operator()(const SortRecord<Real>& a, const SortRecord<Real>& b) const {
    return comes_before<Real>(a.bits, b.bits, a.index < b.index);
  }
};

// Sorts the `count` records of each item.
template <typename Real>
void sort_points(const Device& device, Call& call, SortRecord<Real>* records, int count);

// Each item's points in Z-order, in scratch memory.
template <typename Real>
struct SortedPoints {
  const SortRecord<Real>* records;
  int count;

  static SortedPoints of(const Device& device, Call& call, const Cloud& cloud);

  JAXOPS_HD Point<Real> point(int64_t item, int64_t place) const {
    return bit_cast<Point<Real>>(records[item * count + place].bits);
  }
  JAXOPS_HD uint32_t index(int64_t item, int64_t place) const {
    return records[item * count + place].index;
  }
};

}  // namespace jaxops::points

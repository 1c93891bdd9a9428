// Sorts the points of each item on the CPU, by an in-place radix sort from the highest digit down.
//
// The digits are those of the Morton code that morton.h never forms whole. Each pass over a range
// starts at the highest bit in which its points differ, so an outlier costs only one pass.
#include <algorithm>
#include <vector>

#include "points/tree/morton.h"

namespace jaxops::points {
namespace {

// A digit has up to so many bits of each coordinate.
constexpr int kMaxAxisBits = 3, kMaxBuckets = 1 << kSpaceDims * kMaxAxisBits;
// A range this short, or one that so many passes have not resolved, is sorted by comparisons.
constexpr int kShortRange = 12, kMaxPasses = 12;

template <typename Real>
struct Range {
  SortRecord<Real>*begin, *end;

  int64_t size() const { return end - begin; }
};

// The fixed-point bits of a float from the place `lowest` up, as `highest_difference` counts
// places. They are complemented if it is negative, so that they rise with it.
template <typename Real>
unsigned bits_from(Bits<Real> number, int lowest) {
  constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1, kWidth = 8 * sizeof(Real);
  constexpr Bits<Real> kLeadingBit = Bits<Real>{1} << kMantissaBits;
  const int exponent = number << 1 >> (kMantissaBits + 1);
  const uint64_t mantissa = number % kLeadingBit | (exponent > 0 ? kLeadingBit : 0);
  // `lowest` may lie below the mantissa, so zeros are appended first, and the shift is to the
  // right.
  const int shift = std::clamp(lowest - exponent + kMaxAxisBits, 0, 63);
  return unsigned(mantissa << kMaxAxisBits >> shift) ^ -unsigned(number >> (kWidth - 1));
}

// Permutes a range into the order of digit_of(record), which is below `buckets`. It then calls
// visit(range) for each bucket of two records or more.
template <typename Real, typename DigitOf, typename Visit>
void distribute(const Range<Real>& range, int buckets, const DigitOf& digit_of,
                const Visit& visit) {
  int ends[kMaxBuckets], next[kMaxBuckets];
  std::fill_n(ends, buckets, 0);
  for (const auto* record = range.begin; record < range.end; ++record) ++ends[digit_of(*record)];
  for (int bucket = 0, total = 0; bucket < buckets; ++bucket) {
    next[bucket] = total;
    ends[bucket] = total += ends[bucket];
  }
  // Each swap puts one record in its bucket. The one that it displaces waits for the next sweep, so
  // that no swap has to wait for the one before.
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (int bucket = 0; bucket < buckets; ++bucket) {
      for (int place = next[bucket]; place < ends[bucket]; ++place, has_moved = true)
        std::swap(range.begin[place], range.begin[next[digit_of(range.begin[place])]++]);
    }
  }
  for (int bucket = 0, first = 0; bucket < buckets; first = ends[bucket++]) {
    if (ends[bucket] - first > 1)
      visit(Range<Real>{range.begin + first, range.begin + ends[bucket]});
  }
}

// One pass, on the highest digit in which the records differ: their signs, or some bits of each
// coordinate, or their indices if they are all at one place.
template <typename Real, typename Visit>
void split(const Range<Real>& range, const Visit& visit) {
  using Record = SortRecord<Real>;
  int highest = -1;
  uint32_t index_bits = 0;
  for (const Record* record = range.begin; record < range.end; ++record) {
    for (int a = 0; a < kSpaceDims; ++a) {
      highest =
          std::max(highest, highest_difference<Real>(record->bits.at[a], range.begin->bits.at[a]));
    }
    index_bits |= record->index ^ range.begin->index;
  }
  // A longer range gets a wider digit, as long as a bucket still has a few records on average.
  const int axis_bits = std::clamp((highest_bit(range.size()) - 1) / kSpaceDims, 1, kMaxAxisBits);
  const int digit_bits = kSpaceDims * axis_bits, buckets = 1 << digit_bits;

  if (highest < 0) {
    const int shift = std::max(highest_bit(index_bits) + 1 - digit_bits, 0);
    const auto of_index = [&](const Record& record) { return (record.index >> shift) % buckets; };
    return distribute(range, buckets, of_index, visit);
  }
  const auto of_coordinates = [&](const Record& record) {
    // To interleave the axes, this moves bit i to bit 3 i. The numbers are octal.
    constexpr unsigned kSpread[] = {0, 01, 010, 011, 0100, 0101, 0110, 0111};
    unsigned digit = 0;
    for (const Bits<Real> number : record.bits.at) {
      const unsigned bits = highest == kSignPlace
                                ? !std::signbit(bit_cast<Real>(number))
                                : bits_from<Real>(number, highest + 1 - axis_bits);
      digit = digit << 1 | kSpread[bits & ((1 << axis_bits) - 1)];
    }
    return digit;
  };
  distribute(range, buckets, of_coordinates, visit);
}

template <typename Real>
void sort_range(const Range<Real>& range, int pass) {
  if (range.size() <= kShortRange || pass == kMaxPasses)
    return std::sort(range.begin, range.end, MortonOrder{});
  split(range, [&](const Range<Real>& bucket) { sort_range(bucket, pass + 1); });
}

}  // namespace

// The tasks go in rounds. One whose range is too long for a fair share of the work only splits it,
// and its buckets are tasks of the next round.
template <typename Real>
void sort_points(const Device& device, Call& call, SortRecord<Real>* records, int count) {
  constexpr int64_t kLeastShare = 4096;
  const int64_t share = std::max(call.items() * count / device.threads(), kLeastShare);
  std::vector<Range<Real>> ranges;
  for (int64_t item = 0; item < call.items(); ++item)
    ranges.push_back({records + item * count, records + (item + 1) * count});
  for (int pass = 0; !ranges.empty(); ++pass) {
    std::vector<std::vector<Range<Real>>> buckets(ranges.size());
    device.parallel_for(ranges.size(), [&](int64_t task) {
      if (ranges[task].size() <= share || pass == kMaxPasses) return sort_range(ranges[task], pass);
      split(ranges[task], [&](const Range<Real>& bucket) { buckets[task].push_back(bucket); });
    });
    ranges.clear();
    for (const auto& own : buckets) ranges.insert(ranges.end(), own.begin(), own.end());
  }
}

template void sort_points(const Device&, Call&, SortRecord<float>*, int);
template void sort_points(const Device&, Call&, SortRecord<double>*, int);

}  // namespace jaxops::points

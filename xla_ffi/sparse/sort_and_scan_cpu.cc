// The prefix sum of RankedBits and the sorts of the two voxelisers, on the CPU.
#include <algorithm>
#include <numeric>

#include "sparse/ranked_bits.h"
#include "sparse/sort_pairs.h"
#include "sparse/voxelize/params.h"

namespace jaxops::sparse {

void RankedBits::rank(const Device&, Call& call) const {
  uint32_t total = 0;
  for (int64_t i = 0; i < call.items() * item_words; ++i) {
    before[i] = total;
    total += count_bits(words[i]);
  }
}

void sort_records(const Device&, Call&, Record* records, int64_t count) {
  std::sort(records, records + count);
}

// A counting sort for each digit, from the lowest on.
void sort_pairs(const Device&, Call&, Pairs& pairs, Pairs& spare, int count, int bits) {
  constexpr int kDigitBits = 10, kDigits = 1 << kDigitBits;  // the counts stay in L1
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    const auto digit = [&](int i) { return pairs.keys[i] >> shift & (kDigits - 1); };
    int places[kDigits] = {};
    for (int i = 0; i < count; ++i) ++places[digit(i)];
    std::exclusive_scan(places, places + kDigits, places, 0);
    for (int i = 0; i < count; ++i) {
      const int place = places[digit(i)]++;
      spare.keys[place] = pairs.keys[i], spare.values[place] = pairs.values[i];
    }
    std::swap(pairs, spare);
  }
}

}  // namespace jaxops::sparse

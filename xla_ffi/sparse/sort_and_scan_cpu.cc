// The prefix sum of RankedBits and the sorts of the two voxelisers, on the CPU.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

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

// A counting sort for each digit, from the lowest on. A task counts and moves one part of the
// pairs. Within a digit the parts keep their order, so the sort is stable.
void sort_pairs(const Device& device, Call&, Pairs& pairs, Pairs& spare, int count, int bits) {
  constexpr int kDigitBits = 10, kDigits = 1 << kDigitBits;  // the counts stay in L1
  constexpr int kLeastPart = 1 << 15;                        // which outweighs waking a thread
  const int64_t parts = std::clamp<int64_t>(count / kLeastPart, 1, device.threads());
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    std::vector<std::array<int, kDigits>> places(parts);
    // Calls body(index, its part's count or next place for its digit) for each pair.
    const auto for_each_pair = [&](const auto& body) {
      device.parallel_for(parts, [&](int64_t part) {
        // These are local copies, which the compiler need not reload after each store.
        const uint64_t* const keys = pairs.keys;
        int* const own = places[part].data();
        const int lowest = shift, end = (part + 1) * count / parts;
        for (int i = part * count / parts; i < end; ++i)
          body(i, own[(keys[i] >> lowest) % kDigits]);
      });
    };
    for_each_pair([](int, int& of_digit) { ++of_digit; });
    // An exclusive scan, by digit and then by part, turns the counts into first places.
    for (int digit = 0, total = 0; digit < kDigits; ++digit) {
      for (auto& own : places) total += std::exchange(own[digit], total);
    }
    for_each_pair([&](int i, int& next) {
      const int place = next++;
      spare.keys[place] = pairs.keys[i], spare.values[place] = pairs.values[i];
    });
    std::swap(pairs, spare);
  }
}

}  // namespace jaxops::sparse

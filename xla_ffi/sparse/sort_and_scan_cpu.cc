// The prefix sum of RankedBits and the sort of voxelize, on the CPU.
#include <algorithm>

#include "sparse/ranked_bits.h"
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

}  // namespace jaxops::sparse

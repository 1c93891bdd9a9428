// A bit set with rank and select, for each item: it can say how many set bits precede a place, and
// where the n-th set bit is. It numbers things in a fixed order, where an atomic counter would not.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "core/math/bits.h"

namespace jaxops::sparse {

constexpr int kWordBits = 32;

// The bits of an item are `lines` lines, each with a bit for `length` places and for their end.
struct RankedBits {
  uint32_t* words;
  uint32_t* before;  // a running count over all items, which may wrap round
  int line_words, item_words;

  // After all items' `words` come `spare` more for each, so that one fill can clear both.
  RankedBits(Call& call, int lines, int length, int spare = 0)
      : line_words(length / kWordBits + 1), item_words(lines * line_words) {
    words = call.scratch<uint32_t>("bits", product({call.items(), item_words + spare}));
    before = call.scratch<uint32_t>("bit_counts", call.items() * item_words);
  }

  // Fills `before`, once `words` is final.
  void rank(const Device& device, Call& call) const;

  JAXOPS_HD RankedBits of(int64_t item) const {
    RankedBits own = *this;
    own.words += item * item_words, own.before += item * item_words;
    return own;
  }

  // The rest is for the bits of one item.
  JAXOPS_HD uint32_t& word(int line, int index) const { return words[line * line_words + index]; }

  JAXOPS_HD int before_line(int line) const { return before_word(line * line_words); }

  JAXOPS_HD int before_place(int line, unsigned place) const {
    const int index = line * line_words + place / kWordBits;
    return before_word(index) + count_bits(words[index] & ((1u << place % kWordBits) - 1));
  }

  JAXOPS_HD int total() const {
    return before_word(item_words - 1) + count_bits(words[item_words - 1]);
  }

  // Finds the set bit that n others precede.
  JAXOPS_HD void select(int n, int& line, int& place) const {
    int low = 0;
    for (int high = item_words; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (before_word(middle) <= n ? low : high) = middle;
    }
    uint32_t rest = words[low];
    for (int skipped = before_word(low); skipped < n; ++skipped) rest &= rest - 1;
    line = low / line_words;
    place = (low - line * line_words) * kWordBits + (rest ? lowest_bit(rest) : kWordBits);
  }

 private:
  JAXOPS_HD int before_word(int index) const {
    return read_only(before + index) - read_only(before);
  }
};

}  // namespace jaxops::sparse

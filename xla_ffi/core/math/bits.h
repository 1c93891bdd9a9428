// Counts and positions of the set bits of a 32-bit or 64-bit word, on either back end.
#pragma once

#include "core/portable.h"

namespace jaxops {

JAXOPS_HD int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// For this and the next, some bit must be set.
template <typename Word>
JAXOPS_HD int highest_bit(Word word) {
#ifdef __CUDA_ARCH__
  return sizeof(Word) == 4 ? 31 - __clz(word) : 63 - __clzll(word);
#else
  return 63 - __builtin_clzll(word);
#endif
}

template <typename Word>
JAXOPS_HD int lowest_bit(Word word) {
#ifdef __CUDA_ARCH__
  return highest_bit<Word>(word & -word);
#else
  return __builtin_ctzll(word);
#endif
}

}  // namespace jaxops

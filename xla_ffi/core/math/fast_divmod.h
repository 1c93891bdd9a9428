// Division by a number that is fixed before a launch, since a GPU has no integer divider.
#pragma once

#include "core/portable.h"

namespace jaxops {

// Divides numbers in [0, 2^31) by a positive int with one multiplication and one shift, by the
// method of Granlund and Montgomery (1994).
class FastDivmod {
 public:
  FastDivmod() = default;
  explicit FastDivmod(int divisor)
      : divisor_(divisor),
        shift_(ceil_log2(divisor)),
        multiplier_((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1) {}

  JAXOPS_HD int value() const { return divisor_; }

  JAXOPS_HD int divide(int n) const {
    const uint32_t high = (uint64_t{multiplier_} * static_cast<uint32_t>(n)) >> 32;
    return (high + n) >> shift_;
  }

  // Replaces `n` with the quotient, and returns the remainder. Successive calls turn a flat index,
  // such as blockIdx.x, into its coordinates, from the fastest to the slowest.
  JAXOPS_HD int divmod(int& n) const {
    const int dividend = n;
    n = divide(n);
    return dividend - n * divisor_;
  }

 private:
  int divisor_ = 1, shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace jaxops

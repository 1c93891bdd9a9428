// A few numbers that are summed side by side. Unlike a Pack, they may lie anywhere in a buffer.
#pragma once

#include "core/portable.h"

namespace jaxops {

template <typename Real, int N>
struct Terms {
  Real at[N];

  template <typename Other>
  JAXOPS_HD void operator+=(const Terms<Other, N>& other) {
    JAXOPS_UNROLLED
    for (int i = 0; i < N; ++i) at[i] += other.at[i];
  }
};

}  // namespace jaxops

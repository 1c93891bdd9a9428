// A few adjacent numbers, aligned to be moved together, and their arithmetic.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "core/portable.h"

namespace jaxops {

template <typename T, int N>
struct alignas(std::min<size_t>(sizeof(T) * (N & -N), 16)) Pack {
  T at[N];
};

template <typename Packed, typename Real>
JAXOPS_HD Packed filled(Real value) {
  Packed pack;
  JAXOPS_UNROLLED
  for (auto& element : pack.at) element = value;
  return pack;
}

template <typename Real, int N>
JAXOPS_HD Pack<Real, N> operator*(Pack<Real, N> a, const Pack<Real, N>& b) {
  JAXOPS_UNROLLED
  for (int i = 0; i < N; ++i) a.at[i] *= b.at[i];
  return a;
}

// sum += a * b
template <typename Real, int N>
JAXOPS_HD void add_product(Pack<Real, N>& sum, const Pack<Real, N>& a, const Pack<Real, N>& b) {
  JAXOPS_UNROLLED
  for (int i = 0; i < N; ++i) sum.at[i] += a.at[i] * b.at[i];
}

template <typename Real, int N>
JAXOPS_HD void add_product(Pack<Real, N>& sum, std::common_type_t<Real> a, const Pack<Real, N>& b) {
  JAXOPS_UNROLLED
  for (int i = 0; i < N; ++i) sum.at[i] += a * b.at[i];
}

template <typename Real, int N>
JAXOPS_HD Real dot(const Pack<Real, N>& a, const Pack<Real, N>& b) {
  Real sum = a.at[0] * b.at[0];
  JAXOPS_UNROLLED
  for (int i = 1; i < N; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

template <typename Real, int N>
JAXOPS_HD bool any_nonzero(const Pack<Real, N>& values) {
  bool found = false;
  JAXOPS_UNROLLED
  for (int i = 0; i < N; ++i) found |= values.at[i] != 0;
  return found;
}

}  // namespace jaxops

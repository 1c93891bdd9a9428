// The one small array type of the native code, and its arithmetic.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "core/portable.h"

namespace jaxops {

// The widest alignment that N adjacent elements of T can keep in an array of such groups.
template <typename T, int N>
constexpr size_t kVectorAlignment = std::min<size_t>(sizeof(T) * (N & -N), 16);

// N adjacent elements. By default they are aligned, so that a GPU moves them with one instruction.
template <typename T, int N, size_t kAlignment = kVectorAlignment<T, N>>
struct alignas(kAlignment) Vector {
  T at[N];

  template <typename Other, size_t kOtherAlignment>
  JAXOPS_HD void operator+=(const Vector<Other, N, kOtherAlignment>& other) {
    JAXOPS_UNROLL
    for (int i = 0; i < N; ++i) at[i] += other.at[i];
  }
};

// A vector that is aligned only as its elements are, and so may lie anywhere in a buffer.
template <typename T, int N>
using Array = Vector<T, N, alignof(T)>;

template <typename VectorType, typename Real>
JAXOPS_HD VectorType filled(Real value) {
  VectorType vector;
  JAXOPS_UNROLL
  for (auto& element : vector.at) element = value;
  return vector;
}

template <typename Real, int N>
JAXOPS_HD Vector<Real, N> operator*(Vector<Real, N> a, const Vector<Real, N>& b) {
  JAXOPS_UNROLL
  for (int i = 0; i < N; ++i) a.at[i] *= b.at[i];
  return a;
}

// sum += a * b
template <typename Real, int N>
JAXOPS_HD void multiply_add(Vector<Real, N>& sum, const Vector<Real, N>& a,
                            const Vector<Real, N>& b) {
  JAXOPS_UNROLL
  for (int i = 0; i < N; ++i) sum.at[i] += a.at[i] * b.at[i];
}

template <typename Real, int N>
JAXOPS_HD void multiply_add(Vector<Real, N>& sum, std::common_type_t<Real> a,
                            const Vector<Real, N>& b) {
  JAXOPS_UNROLL
  for (int i = 0; i < N; ++i) sum.at[i] += a * b.at[i];
}

template <typename Real, int N>
JAXOPS_HD Real dot(const Vector<Real, N>& a, const Vector<Real, N>& b) {
  Real sum = a.at[0] * b.at[0];
  JAXOPS_UNROLL
  for (int i = 1; i < N; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

template <typename Real, int N>
JAXOPS_HD bool any_nonzero(const Vector<Real, N>& values) {
  bool found = false;
  JAXOPS_UNROLL
  for (int i = 0; i < N; ++i) found |= values.at[i] != 0;
  return found;
}

}  // namespace jaxops

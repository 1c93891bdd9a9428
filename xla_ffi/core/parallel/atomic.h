// Relaxed atomics on integers in global memory, for code that both back ends run.
#pragma once

#include "core/portable.h"

namespace jaxops {

template <typename T>
JAXOPS_HD T atomic_load(const T* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile T*>(address);
#else
  return __atomic_load_n(address, __ATOMIC_RELAXED);
#endif
}

template <typename T>
JAXOPS_HD void atomic_store(T* address, T value) {
#ifdef __CUDA_ARCH__
  *address = value;
#else
  __atomic_store_n(address, value, __ATOMIC_RELAXED);
#endif
}

// Returns what was there.
JAXOPS_HD int atomic_add(int* address, int amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(address, amount);
#else
  return __atomic_fetch_add(address, amount, __ATOMIC_RELAXED);
#endif
}

// Returns what was there.
JAXOPS_HD int atomic_exchange(int* address, int value) {
#ifdef __CUDA_ARCH__
  return atomicExch(address, value);
#else
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
#endif
}

JAXOPS_HD void atomic_and(unsigned* address, unsigned bits) {
#ifdef __CUDA_ARCH__
  atomicAnd(address, bits);
#else
  __atomic_fetch_and(address, bits, __ATOMIC_RELAXED);
#endif
}

JAXOPS_HD void atomic_or(unsigned* address, unsigned bits) {
#ifdef __CUDA_ARCH__
  atomicOr(address, bits);
#else
  __atomic_fetch_or(address, bits, __ATOMIC_RELAXED);
#endif
}

JAXOPS_HD void atomic_min(unsigned* address, unsigned value) {
#ifdef __CUDA_ARCH__
  atomicMin(address, value);
#else
  unsigned held = atomic_load(address);
  while (value < held && !__atomic_compare_exchange_n(address, &held, value, /*weak=*/true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

JAXOPS_HD void atomic_max(int* address, int value) {
#ifdef __CUDA_ARCH__
  atomicMax(address, value);
#else
  int held = atomic_load(address);
  while (value > held && !__atomic_compare_exchange_n(address, &held, value, /*weak=*/true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

// Returns what was there.
JAXOPS_HD uint64_t atomic_store_if_zero(uint64_t* address, uint64_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(reinterpret_cast<unsigned long long*>(address), 0, value);
#else
  uint64_t found = atomic_load(address);
  if (found == 0) {
    __atomic_compare_exchange_n(address, &found, value, /*weak=*/false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
  }
  return found;
#endif
}

}  // namespace jaxops

// Macros and integer helpers for portable code: code that both the CPU and the CUDA back end
// compile.
#pragma once

#include <cstdint>

// JAXOPS_HD marks a host and device function, and JAXOPS_LAMBDA a lambda for `for_each`.
#ifdef __CUDACC__
#define JAXOPS_HD __host__ __device__ __forceinline__
#define JAXOPS_OUT_OF_LINE __host__ __device__ __noinline__
#define JAXOPS_LAMBDA __host__ __device__
#else
#define JAXOPS_HD inline
#define JAXOPS_OUT_OF_LINE [[gnu::noinline]]
#define JAXOPS_LAMBDA
#endif

// Before a loop that the GPU compiler must not unroll, or must unroll if its length is known.
#ifdef __CUDA_ARCH__
#define JAXOPS_NO_UNROLL _Pragma("unroll 1")
#define JAXOPS_UNROLL_ON_GPU _Pragma("unroll")
#else
#define JAXOPS_NO_UNROLL
#define JAXOPS_UNROLL_ON_GPU
#endif

// Before a short loop of known length, which every compiler must unroll.
#ifdef __CUDACC__
#define JAXOPS_UNROLL JAXOPS_UNROLL_ON_GPU
#else
#define JAXOPS_UNROLL _Pragma("GCC unroll 64")
#endif

namespace jaxops {

JAXOPS_HD constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }

JAXOPS_HD constexpr int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

// Whether 0 <= index < size, in one comparison.
JAXOPS_HD bool in_range(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

// Hides from the GPU compiler how a pointer was computed. The compiler then keeps the pointer in
// registers, instead of repeating its address arithmetic at each use.
template <typename T>
JAXOPS_HD T* opaque(T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
#endif
  return pointer;
}

// Loads a value that no thread of this kernel writes. A GPU reads it through its read-only cache.
template <typename T>
JAXOPS_HD T read_only(const T* address) {
#ifdef __CUDA_ARCH__
  return __ldg(address);
#else
  return *address;
#endif
}

// The least k with 2^k >= n.
constexpr int ceil_log2(int64_t n) {
  int k = 0;
  while ((int64_t{1} << k) < n) ++k;
  return k;
}

}  // namespace jaxops

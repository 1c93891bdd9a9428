// Integer helpers, and the marker for code that both back ends run.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAXOPS_HD __host__ __device__ __forceinline__
#define JAXOPS_OUT_OF_LINE __host__ __device__ __noinline__
#define JAXOPS_TASK __host__ __device__  // marks a lambda for `for_each`
#else
#define JAXOPS_TASK
#define JAXOPS_HD inline
#define JAXOPS_OUT_OF_LINE [[gnu::noinline]]
#endif

// Before a loop that the GPU compiler must not unroll, or must unroll if its length is known.
#ifdef __CUDA_ARCH__
#define JAXOPS_ROLLED _Pragma("unroll 1")
#define JAXOPS_UNROLLED_IF_KNOWN _Pragma("unroll")
#else
#define JAXOPS_ROLLED
#define JAXOPS_UNROLLED_IF_KNOWN
#endif

// Before a short loop of known length, which every compiler must unroll.
#ifdef __CUDACC__
#define JAXOPS_UNROLLED JAXOPS_UNROLLED_IF_KNOWN
#else
#define JAXOPS_UNROLLED _Pragma("GCC unroll 64")
#endif

namespace jaxops {

JAXOPS_HD constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }

JAXOPS_HD constexpr int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

JAXOPS_HD bool in_range(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

// Hides how a pointer was made, so that the GPU compiler keeps it whole rather than
// adding up its parts again at each use.
template <typename T>
JAXOPS_HD T* opaque(T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
#endif
  return pointer;
}

// Reads what no thread of this call writes.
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

// Divides numbers in [0, 2^31) by a fixed positive int with a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int divisor)
      : divisor_(divisor),
        shift_(ceil_log2(divisor)),
        multiplier_((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1) {}

  JAXOPS_HD int value() const { return divisor_; }

  JAXOPS_HD int divide(int n) const {
    const uint32_t high = (uint64_t{multiplier_} * static_cast<uint32_t>(n)) >> 32;
    return (high + n) >> shift_;
  }

  // Divides `n` in place, and returns the remainder.
  JAXOPS_HD int take(int& n) const {
    const int whole = n;
    n = divide(n);
    return whole - n * divisor_;
  }

 private:
  int divisor_ = 1, shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace jaxops

// Elementary functions for inner loops, accurate to a few ulps in float32. Each is one instruction
// on the GPU. On the CPU they are free of branches and calls, so that loops vectorise. The float64
// overloads are the exact functions.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace jaxops {

#ifdef __CUDACC__
__device__ __forceinline__ double fast_exp2(double x) { return exp2(x); }
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
#endif

// Floats near 1.5 * 2^23 are one apart. So adding this to a number under 2^22 in size rounds it to
// an integer, which `rounded_bits` reads from the sum's mantissa without a conversion instruction.
constexpr float kRoundingMagic = 0x1.8p23f;
JAXOPS_HD uint32_t rounded_bits(float sum) {
  return bit_cast<uint32_t>(sum) - bit_cast<uint32_t>(float{kRoundingMagic});
}

// e^x for x <= 0 or NaN. A result under the least normal number may become 0.
JAXOPS_HD double exp_nonpositive(double x) { return std::exp(x); }
JAXOPS_HD float exp_nonpositive(float x) {
  constexpr float kLog2E = 1.44269504f;
#ifdef __CUDA_ARCH__
  return fast_exp2(x * kLog2E);
#else
  // e^x = 2^n e^r, with n = round(x / ln 2) and a Taylor series for the small remainder r. Adding
  // kBiased does the rounding, and leaves the exponent field of 2^n in the lowest bits.
  constexpr float kBiased = kRoundingMagic + 127;
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 0x1.0bfbe8p-15f;
  const float marked = x * kLog2E + kBiased, n = marked - kBiased;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
  const float series = 1 + r * (1 + r * (0.5f + r * tail));
  return x < -87 ? 0 : series * bit_cast<float>(bit_cast<uint32_t>(marked) << 23);
#endif
}

// 1 / x. Subnormal arguments and results may count as 0.
JAXOPS_HD double fast_reciprocal(double x) { return 1 / x; }
JAXOPS_HD float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1 / x;
#endif
}

// The lesser and the greater of two numbers. They return `a` if `b` is NaN. If `a` is NaN, the GPU
// returns `b` and the CPU NaN.
template <typename Real>
JAXOPS_HD Real fast_min(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return fmin(a, b);
#else
  return b < a ? b : a;
#endif
}
template <typename Real>
JAXOPS_HD Real fast_max(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return fmax(a, b);
#else
  return b > a ? b : a;
#endif
}

// Clamps x to [0, 1], and turns NaN into 0. A GPU does this within the instruction that makes x.
template <typename Real>
JAXOPS_HD Real saturate(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) return __saturatef(x);
#endif
  return fast_min(Real{1}, fast_max(Real{0}, x));
}

template <typename Real>
JAXOPS_HD Real reciprocal_sqrt(Real x) {
#ifdef __CUDA_ARCH__
  return rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

// The slope of |x|, which is 0 at 0, and NaN at NaN.
template <typename Real>
JAXOPS_HD Real sign(Real x) {
  return std::abs(x) > 0 ? std::copysign(Real{1}, x) : x;
}

}  // namespace jaxops

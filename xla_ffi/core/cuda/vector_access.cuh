// Vectorised, predicated loads, stores and atomics on global memory: one instruction for each
// Vector.
#pragma once

#include "core/dtype.h"
#include "core/vector.h"

namespace jaxops {

// The machine word that holds N elements of T as they are stored.
template <typename T, int N>
using VectorBits = std::conditional_t<
    sizeof(T) * N == 16, uint4,
    std::conditional_t<sizeof(T) * N == 8, uint2,
                       std::conditional_t<sizeof(T) * N == 4, uint32_t, uint16_t>>>;

// A predicated load through the read-only cache. If not `enabled`, it leaves `bits` alone. It is
// written in PTX because nvcc would move the address arithmetic under the condition, at twice the
// instructions.
template <typename Bits>
__device__ __forceinline__ void load_if(Bits& bits, const void* address, unsigned enabled) {
  if constexpr (sizeof(Bits) == 16) {
    asm("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
        : "l"(address), "r"(enabled));
  } else if constexpr (std::is_same_v<Bits, float>) {
    asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.f32 %0, [%1];}"
        : "+f"(bits)
        : "l"(address), "r"(enabled));
  } else if constexpr (std::is_same_v<Bits, uint2>) {
    asm("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2];}"
        : "+r"(bits.x), "+r"(bits.y)
        : "l"(address), "r"(enabled));
  } else if (enabled) {
    bits = __ldg(static_cast<const Bits*>(address));
  }
}

// The same for a load that must be issued before a barrier or a store. nvcc would sink a read-only
// load past those, and so expose its latency.
template <typename Bits>
__device__ __forceinline__ void load_early_if(Bits& bits, const void* address, unsigned enabled) {
  if constexpr (sizeof(Bits) == 16) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(address), "r"(enabled)
                 : "memory");
  } else if constexpr (std::is_same_v<Bits, uint2>) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2];}"
                 : "+r"(bits.x), "+r"(bits.y)
                 : "l"(address), "r"(enabled)
                 : "memory");
  } else if (enabled) {
    bits = *static_cast<const Bits*>(address);
  }
}

// Converts stored elements to their accumulator type. 16-bit elements are converted two at a time.
template <typename T, int N>
__device__ __forceinline__ Vector<Accumulator<T>, N> widen_bits(VectorBits<T, N> bits) {
  Vector<Accumulator<T>, N> wide;
  if constexpr (sizeof(T) == 2 && N > 1) {
    const auto pairs = bit_cast<Vector<uint32_t, N / 2>>(bits);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const uint32_t pair = pairs.at[i];
      const float2 both =
          std::is_same_v<T, Float16>
              ? __half22float2(reinterpret_cast<const __half2&>(pair))
              : float2{__uint_as_float(pair << 16), __uint_as_float(pair & ~0xffffu)};
      wide.at[2 * i] = both.x;
      wide.at[2 * i + 1] = both.y;
    }
  } else {
    const auto stored = bit_cast<Vector<T, N>>(bits);
#pragma unroll
    for (int i = 0; i < N; ++i) wide.at[i] = widen(stored.at[i]);
  }
  return wide;
}

template <int N, typename T>
__device__ __forceinline__ Vector<Accumulator<T>, N> load_vector(const T* address,
                                                                 bool enabled = true) {
  VectorBits<T, N> bits = {};
  load_if(bits, address, enabled);
  return widen_bits<T, N>(bits);
}

template <typename T, int N>
__device__ __forceinline__ VectorBits<T, N> narrow_bits(const Vector<Accumulator<T>, N>& values) {
  Vector<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored.at[i] = narrow<T>(values.at[i]);
  return bit_cast<VectorBits<T, N>>(stored);
}

template <typename T, int N>
__device__ __forceinline__ void store_vector(T* address, const Vector<Accumulator<T>, N>& values) {
  __builtin_assume(__isGlobal(address));
  *reinterpret_cast<VectorBits<T, N>*>(address) = narrow_bits<T>(values);
}

// Adds atomically to global memory if `enabled`. Hopper and later chips take two or four floats in
// one instruction.
template <typename Real, int N>
__device__ __forceinline__ void atomic_add_vector(Real* address, const Vector<Real, N>& values,
                                                  unsigned enabled = 1) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<Real, float> && N == 4) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}"
        :
        : "l"(address), "f"(values.at[0]), "f"(values.at[1]), "f"(values.at[2]), "f"(values.at[3]),
          "r"(enabled));
    return;
  } else if constexpr (std::is_same_v<Real, float> && N == 2) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p red.global.add.v2.f32 [%0], {%1, %2};}"
                 :
                 : "l"(address), "f"(values.at[0]), "f"(values.at[1]), "r"(enabled));
    return;
  }
#endif
  if (!enabled) return;
  __builtin_assume(__isGlobal(address));
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(address + i, values.at[i]);
}

// Prefetches a cache line to L2.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

}  // namespace jaxops

// Warp and block collectives. All 32 lanes of a warp must take part in each call.
//
// A *lane group* is an aligned run of adjacent lanes, a power of two in number, that work on one
// pixel or row together.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "core/cuda/launch.cuh"
#include "core/cuda/vector_access.cuh"

namespace jaxops {

// A butterfly reduction over each group of `lanes` lanes. Every lane of the group gets the result.
template <typename Real>
__device__ __forceinline__ Real lane_group_sum(Real value, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(kFullWarpMask, value, step);
  return value;
}

template <typename Real>
__device__ __forceinline__ Real lane_group_max(Real value, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    value = fmax(value, __shfl_xor_sync(kFullWarpMask, value, step));
  }
  return value;
}

// The least of a warp's values. From Ampere on, that is one instruction for each word.
__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kFullWarpMask, value);
#else
  for (int step = kWarpSize / 2; step > 0; step /= 2)
    value = min(value, __shfl_xor_sync(kFullWarpMask, value, step));
  return value;
#endif
}

__device__ __forceinline__ uint64_t warp_min(uint64_t value) {
  const uint32_t high = warp_min(uint32_t(value >> 32));
  return uint64_t{high} << 32 | warp_min(value >> 32 == high ? uint32_t(value) : UINT32_MAX);
}

// Sums an Array over a block of kThreads threads, in a fixed order. Thread i gets the sum of all
// threads' terms.at[i], for i < count. A kernel may call this only once, since its shared memory is
// not fenced for a second use.
template <int kThreads, typename Summands>
__device__ __forceinline__ auto block_sums(const Summands& terms,
                                           int count = std::extent_v<decltype(Summands::at)>) {
  __shared__ Summands of_warp[kThreads / kWarpSize];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const auto sum = lane_group_sum(terms.at[i], kWarpSize);
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize].at[i] = sum;
  }
  __syncthreads();
  std::remove_extent_t<decltype(Summands::at)> sum = 0;
  if (threadIdx.x >= count) return sum;
  for (const Summands& warp : of_warp) sum += warp.at[threadIdx.x];
  return sum;
}

// Lanes [first_lane, first_lane + lanes) store N elements each, one after another from `out` on.
// With N = 3 direct stores would be strided, so the values are transposed through shared memory,
// and each store instruction then fills whole 32-byte sectors.
template <int kThreads, typename T, int N>
__device__ __forceinline__ void store_coalesced(T* out, const Vector<Accumulator<T>, N>& values,
                                                int first_lane, int lanes) {
  __shared__ Accumulator<T> transposed[kThreads * N];
  __builtin_assume(__isGlobal(out));
#pragma unroll
  for (int i = 0; i < N; ++i) transposed[threadIdx.x * N + i] = values.at[i];
  __syncwarp();
  const int lane = threadIdx.x % kWarpSize;
  const auto* const from = transposed + (threadIdx.x - lane + first_lane) * N;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int place = i * kWarpSize + lane;
    if (place < lanes * N) out[place] = narrow<T>(from[place]);
  }
  __syncwarp();
}

constexpr int kVectorBytes = 16;

// The first address in `shared`, which is aligned, that is as far from a 16-byte boundary as
// `global` is. A copy between the two can then move whole vectors.
template <typename T>
__device__ __forceinline__ T* aligned_like(const T* global, char* shared) {
  return reinterpret_cast<T*>(shared + reinterpret_cast<uintptr_t>(global) % kVectorBytes);
}

// A warp copies `count` elements between global and shared memory, at addresses related by
// `aligned_like`: an unaligned head and tail by elements, and the rest by vectors. A copy to shared
// memory is complete after `wait_warp_copies`.
template <bool kToShared, typename T>
__device__ __forceinline__ void warp_copy(T* to, const T* from, unsigned count) {
  constexpr unsigned kPerVector = kVectorBytes / sizeof(T);
  const unsigned lane = threadIdx.x % kWarpSize,
                 skew = reinterpret_cast<uintptr_t>(from) % kVectorBytes;
  unsigned head = 0, tail = count;
  if (skew != 0 || count % kPerVector != 0) {
    head = min(count, unsigned(-skew % kVectorBytes / sizeof(T)));
    tail = count - (count - head) % kPerVector;
    if (lane < head) to[lane] = from[lane];
    if (tail + lane < count) to[tail + lane] = from[tail + lane];
  }
  JAXOPS_NO_UNROLL
  for (unsigned i = head + lane * kPerVector; i < tail; i += kWarpSize * kPerVector) {
    if constexpr (kToShared) {
      __pipeline_memcpy_async(to + i, from + i, kVectorBytes);
    } else {
      *reinterpret_cast<uint4*>(to + i) = *reinterpret_cast<const uint4*>(from + i);
    }
  }
}

__device__ __forceinline__ void wait_warp_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncwarp();
}

}  // namespace jaxops

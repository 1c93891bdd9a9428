// What the lanes of a warp do together. All 32 must take part in each call.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "core/cuda/launch.cuh"
#include "core/cuda/vector_access.cuh"

namespace jaxops {

// A team is an aligned run of `lanes` lanes, a power of two. Each of them gets the result.
template <typename Real>
__device__ __forceinline__ Real team_sum(Real value, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

template <typename Real>
__device__ __forceinline__ Real team_max(Real value, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    value = fmax(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

// A whole block calls this, once. Thread i gets the sum of all threads' terms.at[i], for i < count.
template <int kThreads, typename Terms>
__device__ __forceinline__ auto block_sums(const Terms& terms,
                                           int count = std::extent_v<decltype(Terms::at)>) {
  __shared__ Terms of_warp[kThreads / kWarpSize];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const auto sum = team_sum(terms.at[i], kWarpSize);
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize].at[i] = sum;
  }
  __syncthreads();
  std::remove_extent_t<decltype(Terms::at)> sum = 0;
  if (threadIdx.x >= count) return sum;
  for (const Terms& warp : of_warp) sum += warp.at[threadIdx.x];
  return sum;
}

// Lanes [first_lane, first_lane + lanes) store N elements each, one after another from `out` on.
// They pass through shared memory, so that each store fills whole sectors.
template <int kThreads, typename T, int N>
__device__ __forceinline__ void store_adjacent(T* out, const Pack<Accumulator<T>, N>& values,
                                               int first_lane, int lanes) {
  __shared__ Accumulator<T> passing[kThreads * N];
  __builtin_assume(__isGlobal(out));
#pragma unroll
  for (int i = 0; i < N; ++i) passing[threadIdx.x * N + i] = values.at[i];
  __syncwarp();
  const int lane = threadIdx.x % kWarpSize;
  const auto* const from = passing + (threadIdx.x - lane + first_lane) * N;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int place = i * kWarpSize + lane;
    if (place < lanes * N) out[place] = narrow<T>(from[place]);
  }
  __syncwarp();
}

constexpr int kWordBytes = 16;

// Where a copy of `global` must start in aligned shared memory, for `copy_run` to move words.
template <typename T>
__device__ __forceinline__ T* in_step_with(const T* global, char* shared) {
  return reinterpret_cast<T*>(shared + reinterpret_cast<uintptr_t>(global) % kWordBytes);
}

// Copies between global and shared memory, at addresses that are in step. A copy to shared memory
// is complete after `await_runs`.
template <bool kToShared, typename T>
__device__ __forceinline__ void copy_run(T* to, const T* from, unsigned count) {
  constexpr unsigned kPerWord = kWordBytes / sizeof(T);
  const unsigned lane = threadIdx.x % kWarpSize,
                 skew = reinterpret_cast<uintptr_t>(from) % kWordBytes;
  unsigned head = 0, tail = count;
  if (skew != 0 || count % kPerWord != 0) {
    head = min(count, unsigned(-skew % kWordBytes / sizeof(T)));
    tail = count - (count - head) % kPerWord;
    if (lane < head) to[lane] = from[lane];
    if (tail + lane < count) to[tail + lane] = from[tail + lane];
  }
  JAXOPS_ROLLED
  for (unsigned i = head + lane * kPerWord; i < tail; i += kWarpSize * kPerWord) {
    if constexpr (kToShared) {
      __pipeline_memcpy_async(to + i, from + i, kWordBytes);
    } else {
      *reinterpret_cast<uint4*>(to + i) = *reinterpret_cast<const uint4*>(from + i);
    }
  }
}

__device__ __forceinline__ void await_runs() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncwarp();
}

}  // namespace jaxops

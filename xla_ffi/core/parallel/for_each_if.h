// A parallel loop in which a quick test rules out most indices, and the others take long.
//
// On a GPU, a block first lists those of its indices that pass. Its warps then take them side by
// side, where in a plain loop most of their lanes would idle.
#pragma once

#include "core/parallel/for_each.h"

namespace jaxops {

#ifdef __CUDACC__
constexpr int kMostTestsPerThread = 4;

template <typename Test, typename Task>
__global__ void __launch_bounds__(kForEachOfItemThreads)
    for_each_if_kernel(int64_t items, int64_t count, int block_indices,
                       const __grid_constant__ Test test, const __grid_constant__ Task task) {
  __shared__ uint16_t passed[kMostTestsPerThread * kForEachOfItemThreads];
  __shared__ int total;
  const int64_t item = grid_item(), first = int64_t{blockIdx.x} * block_indices;
  if (item >= items) return;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < block_indices; i += kForEachOfItemThreads) {
    if (first + i < count && test(item, first + i)) passed[atomicAdd(&total, 1)] = i;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < total; i += kForEachOfItemThreads) task(item, first + passed[i]);
}
#endif

// Calls task(item, i) for each item and each i below `count` for which test(item, i) holds, in any
// order.
template <typename Test, typename Task>
void for_each_if(const Device& device, int64_t items, int64_t count, const Test& test,
                 const Task& task) {
#ifdef __CUDACC__
  // A thread makes several tests only if the blocks then still fill the device.
  const int64_t resident = int64_t{device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor)} *
                           device_attribute(cudaDevAttrMultiProcessorCount);
  const int block_indices =
      kForEachOfItemThreads * std::clamp<int64_t>(items * count / resident, 1, kMostTestsPerThread);
  launch(device, for_each_if_kernel<Test, Task>, item_grid(ceil_div(count, block_indices), items),
         kForEachOfItemThreads, 0, items, count, block_indices, test, task);
#else
  for_each(device, items, count, [&](int64_t item, int64_t index) {
    if (test(item, index)) task(item, index);
  });
#endif
}

}  // namespace jaxops

// Parallel loops over independent indices, for portable code. A task is a CUDA thread, or one
// iteration of a CPU thread's loop.
#pragma once

#include <algorithm>

#include "core/ffi/device.h"
#include "core/portable.h"

#ifdef __CUDACC__
#include "core/cuda/launch.cuh"
#else
#include "core/cpu/simd.h"
#endif

namespace jaxops {

#ifdef __CUDACC__
// Small blocks spread a small batch over many multiprocessors.
constexpr int kForEachThreads = 64;

template <typename Task>
__global__ void __launch_bounds__(kForEachThreads)
    for_each_kernel(int64_t count, const __grid_constant__ Task task) {
  const int64_t index = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x;
  if (index < count) task(index);
}

// Calls task(0) ... task(count - 1), in any order.
template <typename Task>
void for_each(const Device& device, int64_t count, const Task& task) {
  launch(device, for_each_kernel<Task>, item_grid(ceil_div(count, kForEachThreads), 1),
         kForEachThreads, 0, count, task);
}

constexpr int kForEachOfItemThreads = 256;

template <typename Task>
__global__ void __launch_bounds__(kForEachOfItemThreads)
    for_each_of_item_kernel(int64_t items, int64_t count, const __grid_constant__ Task task) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count && grid_item() < items) task(grid_item(), index);
}

// Calls task(item, 0) ... task(item, count - 1) for each item, in any order.
template <typename Task>
void for_each(const Device& device, int64_t items, int64_t count, const Task& task) {
  const int threads = count <= kForEachThreads ? kForEachThreads : kForEachOfItemThreads;
  launch(device, for_each_of_item_kernel<Task>, item_grid(ceil_div(count, threads), items), threads,
         0, items, count, task);
}
#else
template <typename Task>
void for_each(const Device& device, int64_t count, const Task& task) {
  // Many tasks for each thread even out indices that take different times.
  constexpr int64_t kMinRangeLength = 32, kTasksPerThread = 16;
  const int64_t range_length =
      std::max(count / (kTasksPerThread * device.threads()), kMinRangeLength);
  device.parallel_for(ceil_div(count, range_length), [&](int64_t part) {
    for (int64_t i = part * range_length; i < std::min((part + 1) * range_length, count); ++i)
      task(i);
  });
}

// Calls body(item, begin, end) on ranges that cover [0, count) in each item. The body is compiled
// for the widest SIMD instructions that the processor has.
template <typename Body>
void for_each_range(const Device& device, int64_t items, int64_t count, int64_t range_length,
                    const Body& body) {
  const int64_t parts = ceil_div(count, range_length);
  device.parallel_for(items * parts, [&](int64_t task) {
    const int64_t begin = task % parts * range_length;
    with_widest_simd([&] { body(task / parts, begin, std::min(begin + range_length, count)); });
  });
}

template <typename Task>
void for_each(const Device& device, int64_t items, int64_t count, const Task& task) {
  constexpr int64_t kRangeLength = 1024;
  for_each_range(device, items, count, kRangeLength, [&](int64_t item, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(item, i);
  });
}
#endif

}  // namespace jaxops

// Checked kernel launches, and grids that cover any number of items.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "core/ffi/device.h"
#include "core/ffi/error.h"
#include "core/portable.h"

namespace jaxops {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarpMask = 0xffffffff;

[[noreturn]] void throw_cuda_error(cudaError_t status);

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw_cuda_error(status);
}

// A property of the device that XLA made current for this call.
inline int device_attribute(cudaDeviceAttr attribute) {
  int ordinal, value;
  check_cuda(cudaGetDevice(&ordinal));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, ordinal));
  return value;
}

// The most shared memory of one block. A build that imitates an older GPU has only that GPU's.
inline int max_shared_bytes_per_block() {
#ifdef JAXOPS_IMITATED_SHARED_BYTES
  return JAXOPS_IMITATED_SHARED_BYTES;
#else
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
#endif
}

// The same for all blocks of a multiprocessor, with the driver's own kilobyte.
inline int max_shared_bytes_per_multiprocessor() { return max_shared_bytes_per_block() + 1024; }

// For `__launch_bounds__`: the `wanted` blocks on each multiprocessor, or as many as this
// architecture can hold. The limits are those of the CUDA programming guide.
__host__ __device__ constexpr int blocks_that_fit(int threads, int wanted) {
#if __CUDA_ARCH__ == 750
  constexpr int kMaxThreads = 1024, kMaxBlocks = 16;
#elif __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ / 100 == 10
  constexpr int kMaxThreads = 2048, kMaxBlocks = 32;
#else
  constexpr int kMaxThreads = 1536, kMaxBlocks = 16;
#endif
  return std::min({wanted, kMaxThreads / threads, kMaxBlocks});
}

template <typename Kernel>
cudaFuncAttributes attributes_of(Kernel kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes;
}

// Opts a kernel in to large dynamic shared memory. The limit belongs to the kernel, not to one
// launch, so this asks for all there is: then a call on another thread cannot lower it in between.
template <typename Kernel>
void allow_shared_bytes(Kernel kernel, size_t shared_bytes) {
  constexpr size_t kSafeSharedBytes = 32 << 10;  // leaves room for static shared memory
  if (shared_bytes <= kSafeSharedBytes) return;
  const cudaFuncAttributes attributes = attributes_of(kernel);
  if (attributes.maxDynamicSharedSizeBytes >= int64_t(shared_bytes)) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  max_shared_bytes_per_block() - attributes.sharedSizeBytes));
}

// How many blocks of this kernel the device runs at once.
template <typename Kernel>
int64_t resident_blocks(Kernel kernel, int threads, size_t shared_bytes = 0) {
  int blocks;
  allow_shared_bytes(kernel, shared_bytes);
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return std::max(blocks, 1) * device_attribute(cudaDevAttrMultiProcessorCount);
}

// A grid with `blocks` blocks along x for each batch item. The items are spread over y and z, each
// of which is limited to 65,535, so the grid may hold a few too many. Every kernel therefore
// compares grid_item() with its number of items.
inline dim3 item_grid(int64_t blocks, int64_t items) {
  constexpr int64_t kMaxSide = 65535;
  require(blocks <= INT32_MAX, "one item needs ", blocks, " blocks, more than a grid holds");
  require(items <= kMaxSide * kMaxSide, "a batch of ", items, " is more than a grid holds");
  const int64_t layers = std::max<int64_t>(ceil_div(items, kMaxSide), 1);
  return dim3(blocks, ceil_div(items, layers), layers);
}

// The same for a grid-stride loop over an amount of work that only the device knows. Eight blocks
// for each multiprocessor keep it busy, and more would only start and find nothing to do.
inline dim3 striding_grid(int64_t most_blocks, int64_t items) {
  const int64_t busy = 8 * device_attribute(cudaDevAttrMultiProcessorCount);
  return item_grid(std::min(most_blocks, ceil_div(busy, items)), items);
}

// The batch item of this block, in a grid from `item_grid`.
__device__ inline int64_t grid_item() { return int64_t{blockIdx.z} * gridDim.y + blockIdx.y; }

// This warp's index in its block. The shuffle proves to the compiler that all lanes agree, so that
// it can use uniform registers.
__device__ inline int warp_index() {
  return __shfl_sync(kFullWarpMask, threadIdx.x / kWarpSize, 0);
}

void check_launch(const void* kernel);

// Launches on XLA's stream; an empty grid launches nothing.
template <typename... Parameters, typename... Arguments>
void launch(const Device& device, void (*kernel)(Parameters...), dim3 grid, int threads,
            size_t shared_bytes, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  allow_shared_bytes(kernel, shared_bytes);
  kernel<<<grid, threads, shared_bytes, device.stream>>>(arguments...);
  check_launch(reinterpret_cast<const void*>(kernel));
}

template <typename T>
__device__ T* dynamic_shared() {
  extern __shared__ __align__(16) char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

}  // namespace jaxops

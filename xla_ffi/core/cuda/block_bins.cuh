// The bins of a counting sort within a block.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/vector.h"

namespace jaxops {

// It must be `__shared__`. All threads call `clear`, then `count` for each of their elements, then
// `finish_counting`, and then `take_place` for the same elements. Within a bin, their order varies.
template <int kThreads, int kBins>
class BlockBins {
 public:
  __device__ __forceinline__ void clear() {
    of_thread_[threadIdx.x] = {};
    __syncthreads();
  }

  __device__ __forceinline__ void count(int bin) { take_place(bin); }

  // Turns the counts into each bin's first place, and returns their total.
  __device__ __forceinline__ int finish_counting() {
    __syncthreads();
    int total;
    auto counts = of_thread_[threadIdx.x];
    Scan(scan_).ExclusiveSum(counts.at, counts.at, total);
    of_thread_[threadIdx.x] = counts;
    __syncthreads();
    return total;
  }

  __device__ __forceinline__ int take_place(int bin) {
    return atomicAdd(reinterpret_cast<int*>(of_thread_) + bin, 1);
  }

 private:
  static_assert(kBins % kThreads == 0);
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  Vector<int, kBins / kThreads> of_thread_[kThreads];
  typename Scan::TempStorage scan_;
};

}  // namespace jaxops

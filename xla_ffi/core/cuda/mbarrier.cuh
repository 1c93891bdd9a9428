// Barriers in shared memory (mbarrier), which Ampere and later GPUs have. One completes a *phase*
// when it has counted its arrivals, and any bytes that it was told to expect.
#pragma once

#include "core/cuda/async_copy.cuh"

namespace jaxops {

__device__ __forceinline__ void initialise_barrier(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals) : "memory");
}

// A whole warp waits until the phase of this parity is complete.
__device__ __forceinline__ void wait_for_phase(SharedAddress barrier, unsigned parity) {
  asm volatile(
      "{.reg .pred p; again:"
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
#else
      "mbarrier.test_wait.parity.shared.b64 p, [%0], %1;"
#endif
      "vote.sync.all.pred p, p, -1; @!p bra.uni again;}"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

}  // namespace jaxops

// Asynchronous copies from global to shared memory (cp.async), which tie up no registers while they
// are in flight. Turing lacks them, and copies synchronously instead.
#pragma once

#include <cstdint>

namespace jaxops {

// An address in the shared-memory window. A loop that stepped a generic pointer instead would
// convert it to this form again at each use.
using SharedAddress = uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  SharedAddress address = __cvta_generic_to_shared(pointer);
  asm("" : "+r"(address));
  return address;
}

// Starts copying 16 bytes. If not `enabled`, it writes zeros, and `source` may be any address.
__device__ __forceinline__ void async_copy_vector(SharedAddress target, const void* source,
                                                  unsigned enabled = 1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               :
               : "r"(target), "l"(source), "r"(enabled)
               : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(target)) =
      enabled ? __ldg(static_cast<const uint4*>(source)) : uint4{};
#endif
}

// Starts copying four bytes if `enabled`, and otherwise leaves the target alone. Not for Turing.
__device__ __forceinline__ void async_copy_word_if(SharedAddress target, const void* source,
                                                   unsigned enabled) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}"
               :
               : "r"(target), "l"(source), "r"(enabled)
               : "memory");
}

// Puts the copies that this thread has started since its last commit into one group.
__device__ __forceinline__ void commit_async_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `kPending` of this thread's committed groups, the latest, are still in
// flight.
template <int kPending>
__device__ __forceinline__ void wait_async_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
#endif
}

}  // namespace jaxops

// Copies to shared memory that hold no register while they fly. Turing does them at once.
#pragma once

#include <cstdint>

namespace jaxops {

// A place in shared memory. Loops that step a pointer instead convert it again at each use.
using SharedAddress = uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  SharedAddress address = __cvta_generic_to_shared(pointer);
  asm("" : "+r"(address));
  return address;
}

// Starts copying 16 bytes, or zeros if they are not `wanted`; `source` may then be anything.
__device__ __forceinline__ void copy_vector(SharedAddress target, const void* source,
                                            unsigned wanted = 1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               :
               : "r"(target), "l"(source), "r"(wanted)
               : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(target)) =
      wanted ? __ldg(static_cast<const uint4*>(source)) : uint4{};
#endif
}

// Starts copying four bytes if they are `wanted`, and else leaves the target alone. Not for Turing.
__device__ __forceinline__ void copy_word_if(SharedAddress target, const void* source,
                                             unsigned wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}"
               :
               : "r"(target), "l"(source), "r"(wanted)
               : "memory");
}

// Makes a group of the copies that this thread has started since the last.
__device__ __forceinline__ void close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest few.
template <int latest>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(latest) : "memory");
#endif
}

}  // namespace jaxops

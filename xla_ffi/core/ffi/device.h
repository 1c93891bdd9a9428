// What a handler runs on: XLA's stream in the CUDA module, XLA's thread pool in the CPU module.
#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;
namespace xla::ffi {
class ThreadPool;
}

namespace jaxops {

#ifdef JAXOPS_CUDA_MODULE
constexpr bool kIsCuda = true;
#else
constexpr bool kIsCuda = false;
#endif

// Its operations are enqueued on the stream for CUDA, and are complete when they return for the
// CPU.
struct Device {
#ifdef JAXOPS_CUDA_MODULE
  CUstream_st* stream;
#else
  xla::ffi::ThreadPool* pool;

  int64_t threads() const;
  // Runs task(0) ... task(count - 1) on the pool and the calling thread. Tasks must not throw.
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const;
#endif

  void fill(void* data, int64_t bytes, uint8_t value) const;
  void zero(void* data, int64_t bytes) const { fill(data, bytes, 0); }
  void copy(void* to, const void* from, int64_t bytes) const;
};

}  // namespace jaxops

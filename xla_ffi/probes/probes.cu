// The GPU's side of probes.h: separate allocations, and a registry of which kernels have been
// launched.
#include <cxxabi.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#include "core/cuda/launch.cuh"
#include "probes/probes.h"

namespace jaxops::probes {
namespace {

struct Kernel {
  const char* symbol;
  bool was_launched;
};

std::mutex registry_lock;

std::map<const void*, Kernel>& registry() {
  static std::map<const void*, Kernel> by_address;
  return by_address;
}

// Or the device's pool would return its memory to the system at every wait, which is slow.
void keep_pooled_memory() {
  thread_local int last_ordinal = -1;
  int ordinal;
  check_cuda(cudaGetDevice(&ordinal));
  if (std::exchange(last_ordinal, ordinal) == ordinal) return;
  uint64_t kept_bytes = uint64_t{1} << 30;
  cudaMemPool_t pool;
  check_cuda(cudaDeviceGetMemPool(&pool, ordinal));
  check_cuda(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
}

}  // namespace

void* acquire(const Device& device, int64_t bytes) {
  keep_pooled_memory();
  void* allocation;
  check_cuda(cudaMallocAsync(&allocation, bytes, device.stream));
  return allocation;
}

void release(const Device& device, void* allocation) { cudaFreeAsync(allocation, device.stream); }

std::map<std::string, bool> kernels() {
  const std::lock_guard lock(registry_lock);
  std::map<std::string, bool> by_name;
  for (const auto& [address, kernel] : registry()) {
    const std::unique_ptr<char, decltype(&std::free)> name(
        abi::__cxa_demangle(kernel.symbol, nullptr, nullptr, nullptr), &std::free);
    const bool is_cubs = std::strncmp(kernel.symbol, "_ZN3cub", 7) == 0;
    if (!is_cubs) by_name[name ? name.get() : kernel.symbol] |= kernel.was_launched;
  }
  return by_name;
}

void note_launch(const void* kernel) {
  const std::lock_guard lock(registry_lock);
  registry().at(kernel).was_launched = true;
}

// nvcc's start-up code tells the runtime of each kernel. The linker's --wrap sends it here first.
using Registration = void(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*,
                          dim3*, int*);
extern "C" Registration __real___cudaRegisterFunction;

extern "C" void __wrap___cudaRegisterFunction(void** module, const char* address, char* function,
                                              const char* symbol, int limit, uint3* thread,
                                              uint3* block, dim3* threads, dim3* grid, int* warp) {
  registry()[address] = {symbol, false};
  __real___cudaRegisterFunction(module, address, function, symbol, limit, thread, block, threads,
                                grid, warp);
}

}  // namespace jaxops::probes

// The GPU's `Device`, and the checks on CUDA's status codes.
#include <stdexcept>
#include <string>

#include "core/ffi/device.h"
#include "core/parallel/for_each.h"
#include "probes/probes.h"

namespace jaxops {

namespace {

struct FillByte {
  uint8_t* data;
  uint8_t value;
  __device__ void operator()(int64_t index) const { data[index] = value; }
};

}  // namespace

void throw_cuda_error(cudaError_t status) {
  cudaGetLastError();  // or the next launch on this thread would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

void check_launch([[maybe_unused]] const void* kernel) {
  check_cuda(cudaGetLastError());
#ifdef JAXOPS_PROBES
  probes::note_launch(kernel);
#endif
}

void Device::fill(void* data, int64_t bytes, uint8_t value) const {
  // In a CUDA graph, a memset of a few bytes stalls the stream for longer than a kernel takes.
  constexpr int64_t kFewBytes = 4096;
  if (bytes <= kFewBytes)
    return for_each(*this, bytes, FillByte{static_cast<uint8_t*>(data), value});
  check_cuda(cudaMemsetAsync(data, value, bytes, stream));
}

void Device::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
}

}  // namespace jaxops

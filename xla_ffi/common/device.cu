#include "common/device.h"
#include "common/launch.cuh"

namespace jaxops {

void Device::fill(void* data, int64_t bytes, uint8_t value) const {
  if (bytes > 0) check_cuda(cudaMemsetAsync(data, value, bytes, stream));
}

void Device::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
}

}  // namespace jaxops

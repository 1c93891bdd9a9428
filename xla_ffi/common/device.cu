#include "common/device.h"
#include "common/launch.cuh"

namespace jaxops {

void Device::zero(void* data, int64_t bytes) const {
  if (bytes > 0) check_cuda(cudaMemsetAsync(data, 0, bytes, stream));
}

void Device::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
}

}  // namespace jaxops

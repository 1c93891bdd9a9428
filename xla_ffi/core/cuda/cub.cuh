// Runs CUB's device-wide algorithms in a call's scratch memory.
#pragma once

#include <cub/util_device.cuh>
#include <cub/version.cuh>

#include "core/cuda/launch.cuh"
#include "core/ffi/call.h"

// Before 3.3.4 the merge sort can start a kernel on Hopper before the one ahead has ended
// writing its partitions, which makes it crash at random.
static_assert(CUB_VERSION >= 300304,
              "jaxops needs CUB 3.3.4 or later: pip install 'nvidia-cuda-cccl>=13.3.3.4'");

namespace jaxops {

// Calls algorithm(memory, bytes) twice, as CUB expects: with no memory to learn the size, and then
// to run.
template <typename Algorithm>
void run_in_scratch(Call& call, const Algorithm& algorithm) {
  // CUB keeps its first answer to this for good, even an error that a full GPU caused.
  int ptx_version;
  check_cuda(cub::PtxVersionUncached(ptx_version));
  size_t bytes = 0;
  check_cuda(algorithm(nullptr, bytes));
  check_cuda(algorithm(call.scratch<char>("cub", bytes), bytes));
}

}  // namespace jaxops

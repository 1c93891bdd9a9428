// Loads a call's CUDA kernels before its program starts.
//
// The driver loads a kernel, and reserves its stack, at its first launch. That can wait for the
// whole device, so in mid-program it can deadlock against an NCCL kernel that waits for another
// GPU.
#pragma once

#include <cstdint>
#include <functional>

#include "core/ffi/device.h"

namespace jaxops {

// Loads what `enqueue` would launch on the current GPU, and runs none of it.
void preload_kernels(const std::function<void(const Device&)>& enqueue);

// XLA initializes every call before every run, so the calls that were seen to on the current GPU
// are remembered. A `signature` is a hash of all that chooses a call's kernels.
bool is_preloaded(uint64_t signature);
void note_preloaded(uint64_t signature);

}  // namespace jaxops

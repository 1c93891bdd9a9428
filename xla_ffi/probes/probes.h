// What each back end adds to a build with probes. Such a build is for tests alone.
#pragma once

#include <map>
#include <string>

#include "core/ffi/device.h"

namespace jaxops::probes {

// An allocation whose bounds the back end's sanitizer knows.
void* acquire(const Device& device, int64_t bytes);
void release(const Device& device, void* allocation);

// Each of our CUDA kernels by name, and whether this process has launched it.
std::map<std::string, bool> kernels();
void note_launch(const void* kernel);

}  // namespace jaxops::probes

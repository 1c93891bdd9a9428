#include <cstdlib>
#include <new>

#include "probes/probes.h"

namespace jaxops::probes {

void* acquire(const Device&, int64_t bytes) {
  constexpr size_t kXlaAlignment = 64;
  void* allocation;
  if (posix_memalign(&allocation, kXlaAlignment, bytes)) throw std::bad_alloc();
  return allocation;
}

void release(const Device&, void* allocation) { std::free(allocation); }

std::map<std::string, bool> kernels() { return {}; }

}  // namespace jaxops::probes

// Runs a call on copies of its buffers, in a build with probes.
//
// XLA packs a program's buffers into one allocation, and a call's scratch has several parts, so a
// sanitizer would not see one of them overrun into the next. Here each has an allocation of exactly
// its size. The variable JAXOPS_PROBES, which is read on each call, may hold these words:
//   fresh    Leave results and scratch untouched, for initcheck. Otherwise they start as garbage.
//   shifted  Align operands and results to their elements, and no further.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::probes {

class Isolation {
 public:
  // Points the buffers at their copies.
  Isolation(const Device& device, std::vector<RawBuffer>& operands,
            std::vector<RawBuffer>& results);
  Isolation(const Isolation&) = delete;
  ~Isolation();

  void copy_results_back() const;

  // A part of the scratch memory, for the call that this thread runs.
  static void* scratch(int64_t bytes);

 private:
  struct Copy {
    void *original, *data;
    int64_t bytes;
  };
  struct Release {
    const Device* device;
    void operator()(void* allocation) const;
  };

  void* allocate(int64_t bytes, DType dtype, int64_t shift = 0);
  Copy redirect(RawBuffer& buffer);

  // Calls run one at a time, since ThreadSanitizer cannot see the order that XLA gives them.
  const std::lock_guard<std::mutex> lock_;
  const Device& device_;
  const bool is_fresh_, is_shifted_;
  std::vector<std::unique_ptr<void, Release>> allocations_;
  std::vector<Copy> results_;
};

}  // namespace jaxops::probes

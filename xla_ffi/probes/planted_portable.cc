// A copy with a fault of the caller's choice, which a sanitizer must catch before it is believed.
#include <cmath>

#include "core/ffi/handler.h"
#include "core/parallel/for_each.h"

namespace jaxops::probes {
namespace {

// In the order of FAULTS in tests/sanitize/planted.py.
enum Fault { kNone, kPastEnd, kBeforeStart, kPastScratch, kUnwritten, kRace, kCast, kBarrier };
constexpr int kCount = 64;

struct Planted {
  Fault fault;
  const float* x;
  float *y, *scratch;

  JAXOPS_HD void operator()(int64_t i) const {
    if (fault != kUnwritten) scratch[i + (fault == kPastScratch)] = x[i - (fault == kBeforeStart)];
    float value = scratch[i];
    if (fault == kCast) value = int(value * 1e30f);
#ifdef __CUDA_ARCH__
    __shared__ volatile float staged[kCount];
    staged[i] = value + i;
    value = staged[fault == kRace ? kCount - 1 - i : i] - i;
    __syncthreads();
    if (fault == kBarrier && i <= 16) __syncwarp(0xffff);
#else
    if (fault == kRace) y[0] = value;
#endif
    y[i + (fault == kPastEnd)] = value;
  }
};

void planted(const Device& device, Call& call) {
  call.declare({"x"}, {"y"});
  const Planted task{Fault(call.attribute("fault", kNone, kBarrier)),
                     call.operand("x").view(DType::kFloat32, {kCount}).item<const float>(0),
                     call.result("y").view(DType::kFloat32, {kCount}).item<float>(0),
                     call.scratch<float>("copy", kCount)};
  require(call.items() == 1, "expected one item");
  call.scratch<float>("neighbour", kCount);  // where XLA's layout would let an overrun land
  for_each(device, kCount, task);
}

JAXOPS_TARGET("jaxops_planted_fault", planted);

}  // namespace
}  // namespace jaxops::probes

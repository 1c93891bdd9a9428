// Linear sum assignment on the CPU. A thread takes a problem.
#include "geometry/assignment/math.h"

namespace jaxops::geometry {
namespace {

struct OneThread {
  int rank() const { return 0; }
  int size() const { return 1; }
  bool owns(int) const { return true; }
  void sync() const {}
  int sum(int own) const { return own; }
  Nearest least(const Nearest& own) const { return own; }
};

}  // namespace

void assign(const Device& device, const AssignmentParams& p) {
  dispatch_float(p.cost.dtype, [&](auto element) {
    device.parallel_for(p.items, [&](int64_t item) {
      OneThread thread;
      char* const memory = p.workspace + item * p.workspace_bytes();
      AssignmentSolver<decltype(element), OneThread>(p, item, memory, thread).solve();
    });
  });
}

}  // namespace jaxops::geometry

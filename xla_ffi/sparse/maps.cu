#include "sparse/maps.inl"

namespace jaxops::sparse {
namespace {

constexpr int kLookupThreads = 128, kMaxStagedTaps = 32;

// A block's entries are adjacent. They pass through shared memory, so that stores fill sectors.
__global__ void __launch_bounds__(kLookupThreads)
    look_up_kernel(const __grid_constant__ Lookup p, int64_t tasks, bool staged) {
  if (grid_item() >= p.items) return;
  const int64_t first = int64_t{blockIdx.x} * kLookupThreads;
  const int taps = p.window.plane_taps();
  int* const entries = p.table.own_item<int>(grid_item()) + first * taps;
  int* const stage = dynamic_shared<int>();
  if (first + threadIdx.x < tasks) {
    p.run(grid_item(), first + threadIdx.x, (staged ? stage : entries) + threadIdx.x * taps);
  }
  if (!staged || first >= p.filling_tasks()) return;
  __syncthreads();
  const int count = min(kLookupThreads, int(p.filling_tasks() - first)) * taps;
  for (int i = threadIdx.x; i < count; i += kLookupThreads) entries[i] = stage[i];
}

}  // namespace

void look_up(const Device& device, const Lookup& p) {
  const bool staged = p.window.plane_taps() <= kMaxStagedTaps;
  launch(device, look_up_kernel, item_grid(ceil_div(p.tasks(), kLookupThreads), p.items),
         kLookupThreads, staged ? kLookupThreads * p.window.plane_taps() * sizeof(int) : 0, p,
         p.tasks(), staged);
}

}  // namespace jaxops::sparse

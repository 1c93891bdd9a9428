// Building a neighbour map and its rulebook on CUDA. Both kernels transpose their results through
// shared memory, so that their stores are coalesced.
#include "core/parallel/for_each.h"
#include "sparse/maps/params.h"
#include "sparse/ranked_bits.h"

namespace jaxops::sparse {
namespace {

constexpr int kLookupThreads = 128, kMaxStagedTaps = 32;

// A thread runs one task of `Lookup`, which fills a plane of taps. A block's entries are adjacent
// in the table, so they are staged in shared memory, unless a plane is too large for that.
__global__ void __launch_bounds__(kLookupThreads)
    look_up_kernel(const __grid_constant__ Lookup p, int64_t tasks, bool staged) {
  if (grid_item() >= p.items) return;
  const int64_t first = int64_t{blockIdx.x} * kLookupThreads;
  const int taps = p.window.plane_taps();
  int* const entries = p.table.contiguous_item<int>(grid_item()) + first * taps;
  int* const stage = dynamic_shared<int>();
  if (first + threadIdx.x < tasks) {
    p.run(grid_item(), first + threadIdx.x, (staged ? stage : entries) + threadIdx.x * taps);
  }
  if (!staged || first >= p.filling_tasks()) return;
  __syncthreads();
  const int count = min(kLookupThreads, int(p.filling_tasks() - first)) * taps;
  for (int i = threadIdx.x; i < count; i += kLookupThreads) entries[i] = stage[i];
}

constexpr int kPairWarps = 4;

// A warp takes 32 rows of the map, 32 taps at a time. To read, a lane takes a tap. To write, it
// takes a row, and finds its pair's place from the prefix counts of `present`.
__global__ void __launch_bounds__(kPairWarps* kWarpSize)
    pairs_kernel(int64_t items, const __grid_constant__ NeighbourMap table, RankedBits present,
                 const __grid_constant__ Batched pairs, const __grid_constant__ Batched starts) {
  __shared__ int transposed[kPairWarps][kWarpSize][kWarpSize + 1];
  const int64_t item = grid_item();
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  const int index = blockIdx.x * kPairWarps + warp, first = index * kWordBits;
  if (item >= items || index >= present.line_words) return;
  present = present.of(item);
  const int* const entries = table.entries.item<const int>(item) + first * table.taps;
  Pair* const list = pairs.contiguous_item<Pair>(item);
  if (index == 0 && lane == 0) starts.contiguous_item<int>(item)[table.taps] = present.total();
  for (int first_tap = 0; first_tap < table.taps; first_tap += kWarpSize) {
    const int tap = min(first_tap + lane, table.taps - 1);
    const uint32_t word = present.word(tap, index);
    const int place = present.before_place(tap, first);
    if (index == 0) starts.contiguous_item<int>(item)[tap] = place;
#pragma unroll
    for (int row = 0; row < kWordBits; ++row) {
      transposed[warp][lane][row] = word >> row & 1 ? __ldg(entries + row * table.taps + tap) : -1;
    }
    __syncwarp();
    for (int t = 0; t < min(kWarpSize, table.taps - first_tap); ++t) {
      const uint32_t rows = __shfl_sync(kFullWarpMask, word, t);
      const int own = __shfl_sync(kFullWarpMask, place, t) + count_bits(rows & ((1u << lane) - 1));
      if (rows >> lane & 1) list[own] = {transposed[warp][t][lane], first + lane};
    }
    __syncwarp();
  }
}

}  // namespace

void write_pairs(const Device& device, int64_t items, const NeighbourMap& table,
                 const RankedBits& present, const Batched& pairs, const Batched& starts) {
  launch(device, pairs_kernel, item_grid(ceil_div(present.line_words, kPairWarps), items),
         kPairWarps * kWarpSize, 0, items, table, present, pairs, starts);
}

void look_up(const Device& device, const Lookup& p) {
  const bool staged = p.window.plane_taps() <= kMaxStagedTaps;
  launch(device, look_up_kernel, item_grid(ceil_div(p.tasks(), kLookupThreads), p.items),
         kLookupThreads, staged ? kLookupThreads * p.window.plane_taps() * sizeof(int) : 0, p,
         p.tasks(), staged);
}

}  // namespace jaxops::sparse

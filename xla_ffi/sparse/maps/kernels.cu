// Building a neighbour map and its rulebook on CUDA. Both kernels transpose their results through
// shared memory, so that their stores are coalesced.
#include "core/parallel/for_each.h"
#include "sparse/maps/params.h"
#include "sparse/ranked_bits.h"

namespace jaxops::sparse {
namespace {

constexpr int kLookupWarps = 4, kMaxStagedTaps = 32;
static_assert(Lookup::kRunRows == kWarpSize);

// Each half of a warp finds the first row that is not below its own `key`. Its lanes probe sixteen
// rows at once, so the search takes a quarter as many loads as a bisection.
__device__ __forceinline__ RowRange search_together(const SiteList& list, Key key) {
  constexpr int kHalf = kWarpSize / 2;
  const unsigned lane = threadIdx.x % kWarpSize;
  unsigned low = 0;
  JAXOPS_NO_UNROLL
  for (int shift = highest_bit(unsigned(list.count) | 1) / 4 * 4; shift >= 0; shift -= 4) {
    // Each lane tests the last row of its sixteenth.
    const unsigned probe = low + ((lane % kHalf + 1) << shift) - 1;
    const bool is_below = probe < list.count && list[probe].key() < key;
    const unsigned votes = __ballot_sync(kFullWarpMask, is_below) >> (lane & kHalf) & 0xffff;
    low += __popc(votes) << shift;
  }
  low = min(low, list.count);
  return {__shfl_sync(kFullWarpMask, low, 0), __shfl_sync(kFullWarpMask, low, kHalf)};
}

// A warp takes one run, and a lane one row. A run's entries are adjacent in the table, so they are
// staged in shared memory, unless the window is too large for that.
__global__ void __launch_bounds__(kLookupWarps* kWarpSize)
    look_up_kernel(const __grid_constant__ Lookup p, bool staged) {
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  const int first = (blockIdx.x * kLookupWarps + warp) * kWarpSize, row = first + lane;
  const SiteList sources = p.source.of(item), targets = p.target.of(item);
  p.check_order(sources, targets, item, row);
  if (first >= p.target.capacity) return;

  const int taps = p.window.taps(), rows = min(p.target.capacity - first, kWarpSize);
  const int live = min(max(targets.count - first, 0), kWarpSize);
  int* const table = p.table.contiguous_item<int>(item) + first * taps;
  int* const stage = staged ? dynamic_shared<int>() + warp * kWarpSize * taps : table;
  if (live > 0) {
    const bool finds_end = lane >= kWarpSize / 2;
    const Site own = targets[first + min(lane, live - 1)];
    const Site extreme = targets[first + (finds_end ? live - 1 : 0)];
    JAXOPS_NO_UNROLL
    for (int plane = 0; plane < p.window.axes[0].taps; ++plane) {
      const Site bound = finds_end ? p.end_read(extreme, plane) : p.first_read(extreme, plane);
      const RowRange range = p.target_is_tensor ? search_together(sources, bound.key())
                                                : RowRange{0, unsigned(sources.count)};
      if (lane < live)
        p.fill_plane(sources, range, own, plane,
                     stage + lane * taps + plane * p.window.plane_taps());
    }
  }
  __syncwarp();
  for (int i = lane; staged && i < live * taps; i += kWarpSize) table[i] = stage[i];
  for (int i = live * taps + lane; i < rows * taps; i += kWarpSize) table[i] = -1;
}

constexpr int kPairWarps = 4;

// A warp takes 32 rows of the map, 32 taps at a time. To read, a lane takes a tap. To write, it
// takes a row, and finds its pair's place from the prefix counts of `present`.
__global__ void __launch_bounds__(kPairWarps* kWarpSize)
    pairs_kernel(int64_t items, const __grid_constant__ NeighbourMap table, RankedBits present,
                 const __grid_constant__ Rulebook book) {
  __shared__ int transposed[kPairWarps][kWarpSize][kWarpSize + 1];
  const int64_t item = grid_item();
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  const int index = blockIdx.x * kPairWarps + warp, first = index * kWordBits;
  if (item >= items || index >= present.line_words) return;
  present = present.of(item);
  const int* const entries = table.entries.item<const int>(item) + first * table.taps;
  Pair* const list = book.pairs.contiguous_item<Pair>(item);
  int* const starts = book.starts.contiguous_item<int>(item);
  const int total = present.total();
  if (index == 0 && lane == 0) starts[book.taps] = total;
  for (int first_tap = 0; first_tap < book.taps; first_tap += kWarpSize) {
    const int tap = min(first_tap + lane, book.taps - 1);
    const uint32_t word = present.word(tap, index);
    const int place = present.before_place(tap, first);
    if (index == 0) starts[tap] = place;
#pragma unroll
    for (int row = 0; row < kWordBits; ++row) {
      transposed[warp][lane][row] = word >> row & 1 ? __ldg(entries + row * table.taps + tap) : -1;
    }
    __syncwarp();
    for (int t = 0; t < min(kWarpSize, book.taps - first_tap); ++t) {
      const uint32_t rows = __shfl_sync(kFullWarpMask, word, t);
      const int own = __shfl_sync(kFullWarpMask, place, t) + count_bits(rows & ((1u << lane) - 1));
      if (rows >> lane & 1) list[own] = {transposed[warp][t][lane], first + lane};
    }
    __syncwarp();
  }
  // The warps share out the padding.
  const int stride = present.line_words * kWarpSize;
  for (int64_t spare = int64_t{total} + first + lane; spare < book.padded_size; spare += stride)
    list[spare] = {-1, -1};
}

}  // namespace

void write_pairs(const Device& device, int64_t items, const NeighbourMap& table,
                 const RankedBits& present, const Rulebook& book) {
  launch(device, pairs_kernel, item_grid(ceil_div(present.line_words, kPairWarps), items),
         kPairWarps * kWarpSize, 0, items, table, present, book);
}

void look_up(const Device& device, const Lookup& p) {
  constexpr int kThreads = kLookupWarps * kWarpSize;
  const bool staged = p.window.taps() <= kMaxStagedTaps;
  launch(device, look_up_kernel, item_grid(ceil_div(p.runs(), kLookupWarps), p.items), kThreads,
         staged ? kThreads * p.window.taps() * sizeof(int) : 0, p, staged);
}

}  // namespace jaxops::sparse

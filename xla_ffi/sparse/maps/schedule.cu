// Orders the rows of a neighbour map by the set of taps that they have, with CUB's radix sort.
#include <cub/device/device_radix_sort.cuh>
#include <numeric>

#include "core/cuda/cub.cuh"
#include "core/cuda/launch.cuh"
#include "sparse/maps/params.h"

namespace jaxops::sparse {

struct TapOrder {
  uint8_t at[kMaxScheduledTaps];
};

// The rarest first: those furthest from the kernel's centre.
static TapOrder by_rarity(const int (&size)[3]) {
  const auto distance = [&](int tap) {
    int sum = 0;
    for (int a = 2; a >= 0; tap /= size[a--]) sum += std::abs(tap % size[a] * 2 + 1 - size[a]);
    return sum;
  };
  TapOrder taps{};
  uint8_t* const end = taps.at + size[0] * size[1] * size[2];
  std::iota(taps.at, end, 0);
  std::stable_sort(taps.at, end, [&](int a, int b) { return distance(a) > distance(b); });
  return taps;
}

constexpr int kKeyThreads = 128;

// Gives each row its key, and its number as the value to sort. Masks are ranked as Gray codes, so
// that those on either side of a carry are alike too.
//
// A warp takes 32 rows. It reads their entries as one run, and lane i keeps a bit for each of the
// i-th 32. A row's mask then lies in the words of two adjacent lanes.
__global__ void __launch_bounds__(kKeyThreads)
    keys_kernel(int64_t items, const __grid_constant__ NeighbourMap table,
                const __grid_constant__ TapOrder taps, int key_taps, uint32_t* keys, int* rows) {
  const int64_t item = grid_item();
  const int lane = threadIdx.x % kWarpSize, row = blockIdx.x * kKeyThreads + threadIdx.x;
  const int first = row - lane;
  if (item >= items || first >= table.rows) return;
  const int* const entries = table.entries.item<const int>(item) + first * table.taps;
  const int last = min(table.rows - first, kWarpSize) * table.taps - 1;
  int sources[kMaxScheduledTaps];
#pragma unroll
  for (int i = 0; i < kMaxScheduledTaps; ++i)
    sources[i] = i * kWarpSize + lane <= last ? __ldg(entries + i * kWarpSize + lane) : -1;
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < kMaxScheduledTaps; ++i) {
    const uint32_t votes = __ballot_sync(kFullWarpMask, in_range(sources[i], table.sources));
    if (lane == i) word = votes;
  }
  const int bit = lane * table.taps;
  const uint32_t mask = __funnelshift_r(__shfl_sync(kFullWarpMask, word, bit / kWarpSize),
                                        __shfl_sync(kFullWarpMask, word, bit / kWarpSize + 1), bit);
  if (row >= table.rows) return;
  uint32_t key = item, even = 1;
  for (int i = 0; i < key_taps; ++i) {
    even ^= mask >> taps.at[i] & 1;
    key = key << 1 | even;
  }
  keys[item * table.rows + row] = key;
  rows[item * table.rows + row] = row;
}

// Brings together rows that have the same taps, so that a tile of them can skip the others. Rows
// with rare taps come first, as they have the most work, and rows with no tap last.
void schedule_rows(const Device& device, Call& call, const NeighbourMap& table,
                   const int (&size)[3], const Batched& order) {
  const int64_t count = call.items() * table.rows;
  if (count == 0) return;
  // A key is the item and then the rarest taps. Nearly every tile has the others, so sorting by
  // them is not worth a fourth pass of eight bits.
  const int item_bits = ceil_log2(call.items());
  const int key_taps = std::min({table.taps, 24, 32 - item_bits});
  uint32_t* const first_keys = call.scratch<uint32_t>("keys", count);
  cub::DoubleBuffer<uint32_t> keys(first_keys, call.scratch<uint32_t>("keys", count));
  int* const spare = call.scratch<int>("rows", count);
  // With an odd number of passes, the sort ends in its second buffer, and so needs no copy.
  int* const result = order.contiguous_item<int>(0);
  const bool ends_in_second = ceil_div(key_taps + item_bits, 8) % 2 == 1;
  cub::DoubleBuffer<int> rows(ends_in_second ? spare : result, ends_in_second ? result : spare);
  launch(device, keys_kernel, item_grid(ceil_div(table.rows, kKeyThreads), call.items()),
         kKeyThreads, 0, call.items(), table, by_rarity(size), key_taps, first_keys,
         rows.Current());
  run_in_scratch(call, [&](void* memory, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, rows, count, 0,
                                           key_taps + item_bits, device.stream);
  });
  if (rows.Current() != result) device.copy(result, rows.Current(), count * sizeof(int));
}

}  // namespace jaxops::sparse

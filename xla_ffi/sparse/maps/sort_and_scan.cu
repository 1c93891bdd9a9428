// The scans and sorts, which CUB does.
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/version.cuh>
#include <numeric>

#include "core/parallel/for_each.h"
#include "sparse/maps/params.h"
#include "sparse/maps/ranked_bits.h"

// Before 3.3.4 the merge sort can start a kernel on Hopper before the one ahead has ended
// writing its partitions, which makes it crash at random.
static_assert(CUB_VERSION >= 300304,
              "jaxops needs CUB 3.3.4 or later: pip install 'nvidia-cuda-cccl>=13.3.3.4'");

namespace jaxops::sparse {

// CUB says how much memory it needs when it is given none.
template <typename Algorithm>
static void run_in_scratch(Call& call, const Algorithm& algorithm) {
  // CUB keeps its first answer to this for good, even an error that a full GPU caused.
  int ptx_version;
  check_cuda(cub::PtxVersionUncached(ptx_version));
  size_t bytes = 0;
  check_cuda(algorithm(nullptr, bytes));
  check_cuda(algorithm(call.scratch<char>(bytes), bytes));
}

struct CountBits {
  JAXOPS_HD uint32_t operator()(uint32_t word) const { return count_bits(word); }
};

void RankedBits::rank(const Device& device, Call& call) const {
  run_in_scratch(call, [&](void* memory, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(memory, bytes,
                                         thrust::make_transform_iterator(words, CountBits{}),
                                         before, call.items() * item_words, device.stream);
  });
}

void sort_records(const Device& device, Call& call, Record* records, int64_t count) {
  if (count == 0) return;
  run_in_scratch(call, [&](void* memory, size_t& bytes) {
    return cub::DeviceMergeSort::SortKeys(memory, bytes, records, count, cuda::std::less<Record>{},
                                          device.stream);
  });
}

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

// Brings together rows that have the same taps, so that a tile of them can skip the others. Masks
// are ranked as Gray codes, so that those on either side of a carry are alike too. Rows with rare
// taps come first, as they have the most work, and rows with no tap last.
void schedule_rows(const Device& device, Call& call, const Table& table, const int (&size)[3],
                   const Batched& order) {
  const int64_t count = call.items() * table.rows;
  if (count == 0) return;
  uint64_t* const key_buffers[] = {call.scratch<uint64_t>(count), call.scratch<uint64_t>(count)};
  int* const first_rows = order.own_item<int>(0);
  cub::DoubleBuffer<uint64_t> keys(key_buffers[0], key_buffers[1]);
  cub::DoubleBuffer<int> rows(first_rows, call.scratch<int>(count));
  uint64_t* const first_keys = keys.Current();
  const TapOrder taps = by_rarity(size);
  for_each(device, call.items(), table.rows, [=] JAXOPS_TASK(int64_t item, int64_t row) {
    const int* const entries = table.entries.item<const int>(item) + row * table.taps;
    uint64_t key = item;
    bool even = true;
    for (int i = 0; i < table.taps; ++i) {
      even ^= in_range(read_only(entries + taps.at[i]), table.sources);
      key = key << 1 | even;
    }
    first_keys[item * table.rows + row] = key;
    first_rows[item * table.rows + row] = row;
  });
  run_in_scratch(call, [&](void* memory, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, rows, count, 0,
                                           table.taps + ceil_log2(call.items()), device.stream);
  });
  if (rows.Current() != first_rows) device.copy(first_rows, rows.Current(), count * sizeof(int));
}

}  // namespace jaxops::sparse

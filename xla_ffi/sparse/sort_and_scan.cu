// The prefix sum of RankedBits and the sorts of the two voxelisers, on CUDA.
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "core/cuda/cub.cuh"
#include "sparse/ranked_bits.h"
#include "sparse/sort_pairs.h"
#include "sparse/voxelize/params.h"

namespace jaxops::sparse {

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

void sort_pairs(const Device& device, Call& call, Pairs& pairs, Pairs& spare, int count, int bits) {
  if (count == 0 || bits == 0) return;
  cub::DoubleBuffer<uint64_t> keys(pairs.keys, spare.keys);
  cub::DoubleBuffer<int> values(pairs.values, spare.values);
  run_in_scratch(call, [&](void* memory, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, values, count, 0, bits,
                                           device.stream);
  });
  if (keys.Current() != pairs.keys) std::swap(pairs.keys, spare.keys);
  if (values.Current() != pairs.values) std::swap(pairs.values, spare.values);
}

}  // namespace jaxops::sparse

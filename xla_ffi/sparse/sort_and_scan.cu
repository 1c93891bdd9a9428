// The prefix sum of RankedBits and the sort of voxelize, on CUDA.
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "core/cuda/cub.cuh"
#include "sparse/ranked_bits.h"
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

}  // namespace jaxops::sparse

// Sorts the points of all items at once, on CUDA.
#include <cub/device/device_merge_sort.cuh>

#include "core/cuda/cub.cuh"
#include "points/tree/morton.h"

namespace jaxops::points {

template <typename Real>
void sort_points(const Device& device, Call& call, SortRecord<Real>* records, int count,
                 MortonOrder<Real> order) {
  run_in_scratch(call, [&](void* memory, size_t& bytes) {
    return cub::DeviceMergeSort::SortKeys(memory, bytes, records, call.items() * count, order,
                                          device.stream);
  });
}

template void sort_points(const Device&, Call&, SortRecord<float>*, int, MortonOrder<float>);
template void sort_points(const Device&, Call&, SortRecord<double>*, int, MortonOrder<double>);

}  // namespace jaxops::points

// The passes over a table on CUDA. Only the device knows how many vertices there are.
#include "common/launch.cuh"
#include "lattice/slicing.h"

namespace jaxops::lattice {
namespace {

constexpr int kThreads = 256;

// Calls body(vertex, size). The grid's items are the packs of the call's.
template <typename Body>
__device__ __forceinline__ void over_vertices(const Filtering& p, Body&& body) {
  const int64_t item = grid_item() / p.packs;
  if (item >= p.lattice.cloud.items) return;
  const int size = p.lattice.size(item);
#pragma unroll 2
  for (int64_t vertex = blockIdx.x * kThreads + threadIdx.x; vertex < size;
       vertex += gridDim.x * kThreads)
    body(vertex, size);
}

template <typename Row>
__global__ void __launch_bounds__(kThreads)
    clear_kernel(const __grid_constant__ Filtering p, Row* const tables) {
  over_vertices(p,
                [&](int vertex, int) { tables[grid_item() * p.lattice.capacity + vertex] = {}; });
}

template <typename Row>
__global__ void __launch_bounds__(kThreads)
    blur_kernel(const __grid_constant__ Filtering p, int axis, const Row* __restrict__ from,
                Row* __restrict__ to) {
  const int64_t first = grid_item() * p.lattice.capacity;
  const int2* const pairs = p.lattice.neighbours.item<const int2>(grid_item() / p.packs) +
                            int64_t{axis} * p.lattice.capacity;
  over_vertices(p, [&](int vertex, int size) {
    const int2 pair = __ldg(pairs + vertex);
    to[first + vertex] = blurred(from + first, vertex, pair.x, pair.y, size);
  });
}

dim3 vertex_grid(const Filtering& p) {
  return striding_grid(ceil_div(p.lattice.capacity, kThreads), p.lattice.cloud.items * p.packs);
}

}  // namespace

void clear(const Device& device, const Filtering& p, const Batched& table) {
  dispatch_row(p, [&](auto row) {
    using Row = decltype(row);
    launch(device, clear_kernel<Row>, vertex_grid(p), kThreads, 0, p, table.own_item<Row>(0));
  });
}

void blur(const Device& device, const Filtering& p, int axis, const Batched& from,
          const Batched& to) {
  dispatch_row(p, [&](auto row) {
    using Row = decltype(row);
    launch(device, blur_kernel<Row>, vertex_grid(p), kThreads, 0, p, axis,
           from.own_item<const Row>(0), to.own_item<Row>(0));
  });
}

}  // namespace jaxops::lattice

// The passes over a table on CUDA, which clear it or blur it. They are parallel over vertices, in a
// grid-stride loop, since only the device knows how many vertices there are.
#include "core/cuda/launch.cuh"
#include "filtering/permutohedral/filter/blur.h"

namespace jaxops::filtering {
namespace {

constexpr int kThreads = 256;

// Each pack of each batch item is one item of the grid.
template <typename Row, bool kClears>
__global__ void __launch_bounds__(kThreads)
    pass_kernel(const __grid_constant__ FilterParams p, BlurAxes axes, FastDivmod row_vectors,
                const __grid_constant__ Batched from, const __grid_constant__ Batched to) {
  const int64_t item = unsigned(grid_item()) / p.packs;
  if (item >= p.lattice.cloud.items) return;
  const int size = kClears ? p.lattice.size(item) : p.vertices_to_blur(item),
            pack = grid_item() - item * p.packs;
  const Blur<Row> blur(p, axes, item, p.pack<Row>(from, item, pack), size);
  Row* const rows = p.own_pack<Row>(to, item, pack);
  JAXOPS_NO_UNROLL
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < size * p.row_vectors;
       index += gridDim.x * kThreads) {
    if constexpr (kClears) {
      rows[index] = {};
    } else {
      int vertex = index;
      const int vector = row_vectors.divmod(vertex);
      blur(vertex, vector, rows);
    }
  }
}

dim3 vertex_grid(const FilterParams& p) {
  return striding_grid(ceil_div(p.lattice.capacity * p.row_vectors, kThreads),
                       p.lattice.cloud.items * p.packs);
}

}  // namespace

void clear(const Device& device, const FilterParams& p, const Batched& table) {
  dispatch_row(p, [&](auto row) {
    using Row = decltype(row);
    launch(device, pass_kernel<Row, true>, vertex_grid(p), kThreads, 0, p, BlurAxes{}, FastDivmod(),
           table, table);
  });
}

void blur(const Device& device, const FilterParams& p, BlurAxes axes, const Batched& from,
          const Batched& to) {
  dispatch_row(p, [&](auto row) {
    using Row = decltype(row);
    launch(device, pass_kernel<Row, false>, vertex_grid(p), kThreads, 0, p, axes,
           FastDivmod(p.row_vectors), from, to);
  });
}

}  // namespace jaxops::filtering

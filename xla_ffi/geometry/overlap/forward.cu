// Pairwise overlaps on CUDA. Few pairs of bounding boxes meet, so threads first sift the pairs,
// and queue those that need work so that warps stay full. Large shapes, which meet many, tend to
// lie together in their array, so a block takes its share from all over it.
#include "core/cuda/launch.cuh"
#include "geometry/overlap/pairwise.h"

namespace jaxops::geometry {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsAtOnce = 8;         // that a thread sifts
constexpr int64_t kMaxSlab = 1 << 30;  // results in a launch

// Some whole rows of the result, counted through all items.
struct Slab {
  Divisor rows, cols;            // of an item
  int64_t first_row, first_col;  // in the two tables: its first pair's, and its first item's first
  int row_0;                     // of its first pair, within that item
  int height;
  int step;  // a thread keeps its column, and takes rows this far apart
  AnyFloatsOut out;

  // The first row of the second table that goes with this row, from first_col.
  __device__ int partners(int row) const { return rows.divide(row_0 + row) * cols.value(); }
};

template <typename V>
__global__ void __launch_bounds__(kThreads,
                                  blocks_that_fit(kThreads, sizeof(typename V::Real) == 4 ? 5 : 1))
    overlaps_kernel(const __grid_constant__ PairTables<V> tables, const Slab slab) {
  constexpr int kRoundPairs = kRowsAtOnce * kThreads;
  __shared__ int queue[2 * kRoundPairs], queued;
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();

  int own_row = blockIdx.x * kThreads + threadIdx.x;
  const int own_col = slab.cols.take(own_row), height = own_row < slab.step ? slab.height : 0;
  const auto* const row_bounds = opaque(tables.a.bounds + slab.first_row);
  const auto* const col_bounds = opaque(tables.b.bounds + slab.first_col + own_col);
  const unsigned stride = slab.step * slab.cols.value();
  JAXOPS_ROLLED
  for (int first = 0; first < slab.height;) {
    const int top = first + own_row, bottom = top + (kRowsAtOnce - 1) * slab.step;
    const unsigned own = unsigned(top) * slab.cols.value() + own_col;
    uint32_t wanted = 0;
    const auto sift = [&](int k, const auto& one, const auto& other, const AnyFloatsOut& out) {
      wanted |= uint32_t{one.meets(other)} << k;
      // Even for a pair that needs work, so that whole sectors are written.
      out.store(own + k * stride, tables.plain_value(one, other));
    };
    if (bottom < height && slab.partners(top) == slab.partners(bottom)) {
      const auto other = tables.reach(load_bounds(col_bounds + slab.partners(top)));
      const auto sift_all = [&](const AnyFloatsOut& out) {
#pragma unroll
        for (int k = 0; k < kRowsAtOnce; ++k)
          sift(k, load_bounds(row_bounds + (top + k * slab.step)), other, out);
      };
      slab.out.dtype == DType::kFloat32 ? sift_all({slab.out.data, DType::kFloat32})
                                        : sift_all(slab.out);
    } else {
      JAXOPS_ROLLED
      for (int k = 0, row = top; k < kRowsAtOnce && row < height; ++k, row += slab.step)
        sift(k, load_bounds(row_bounds + row),
             tables.reach(load_bounds(col_bounds + slab.partners(row))), slab.out);
    }
    int end = wanted ? atomicAdd(&queued, __popc(wanted)) : 0;
    for (; wanted; wanted &= wanted - 1) queue[end++] = own + (__ffs(wanted) - 1) * stride;
    first += kRowsAtOnce * slab.step;
    if (!__syncthreads_or(end > kRoundPairs || first >= slab.height)) continue;

    const int count = queued;
    JAXOPS_ROLLED
    for (int next = threadIdx.x; next < count; next += kThreads) {
      int row = queue[next];
      int col = slab.cols.take(row);
      col += slab.partners(row);
      slab.out.store(queue[next], tables.overlap(slab.first_row + row, slab.first_col + col));
    }
    if (first >= slab.height) return;
    __syncthreads();
    if (threadIdx.x == 0) queued = 0;
    __syncthreads();
  }
}

}  // namespace

void pairwise_overlaps(const Device& device, const Pairs& p, const Batched& out, Call& call) {
  dispatch_variant(out.dtype, p.points(), [&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    Slab slab{Divisor(p.a.count), Divisor(p.b.count)};
    // A pair takes long, so a second wave of blocks would too.
    const int64_t threads = resident_blocks(overlaps_kernel<V>, kThreads) * kThreads;
    const int64_t rows = p.items * p.a.count, most = std::max<int64_t>(kMaxSlab / p.b.count, 1);
    for (slab.first_row = 0; slab.first_row < rows; slab.first_row += most) {
      slab.first_col = slab.first_row / p.a.count * p.b.count;
      slab.row_0 = slab.first_row % p.a.count;
      slab.height = std::min(most, rows - slab.first_row);
      slab.step = std::clamp<int64_t>(threads / p.b.count, 1, slab.height);
      slab.out = {out.data + slab.first_row * p.b.count * byte_width(out.dtype), out.dtype};
      launch(device, overlaps_kernel<V>, ceil_div(int64_t{slab.step} * p.b.count, kThreads),
             kThreads, 0, tables, slab);
    }
  });
}

}  // namespace jaxops::geometry

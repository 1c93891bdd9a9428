// Pairwise overlaps on CUDA.
//
// Few pairs pass the broad phase, and the narrow phase takes hundreds of instructions. So a block
// first compacts the pairs that pass into a queue in shared memory, and then works through the
// queue with full warps. Large shapes, which meet many others, tend to lie together in their array,
// so a block takes its rows from all over the matrix.
#include "core/cuda/launch.cuh"
#include "geometry/overlap/pairwise.h"

namespace jaxops::geometry {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsAtOnce = 8;         // broad-phase tests whose loads a thread has in flight
constexpr int64_t kMaxSlab = 1 << 30;  // results of one launch, so that a pair's index fits an int

// The part of the result that one launch computes: some whole rows, counted through all items.
struct Slab {
  FastDivmod rows, cols;         // of an item
  int64_t first_row, first_col;  // in the two tables: its first pair's, and its first item's first
  int row_0;                     // of its first pair, within that item
  int height;
  int step;  // a thread keeps its column, and takes rows this far apart
  AnyFloatsOut out;

  // The first row of the second table that goes with this row, from first_col.
  __device__ int partners(int row) const { return rows.divide(row_0 + row) * cols.value(); }
};

// A thread's share of a slab: one column, and every `slab.step`-th row from `row` on.
template <typename Real>
struct ThreadShare {
  int row, col;
  int height;  // the slab's, or 0 for a thread beyond the last
  const Bounds<Real>*row_bounds, *col_bounds;
};

// The broad phase for kRowsAtOnce of a thread's pairs: those from row `top` on, of which the first
// is result `pair` of the slab, and each further one `stride` later. Returns a bit for each that
// needs the narrow phase.
template <typename V>
__device__ __forceinline__ uint32_t broad_phase(const PairTables<V>& tables, const Slab& slab,
                                                const ThreadShare<typename V::Real>& share, int top,
                                                unsigned pair, unsigned stride) {
  const int bottom = top + (kRowsAtOnce - 1) * slab.step;
  uint32_t hits = 0;
  const auto test = [&](int k, const auto& one, const auto& other, const AnyFloatsOut& out) {
    hits |= uint32_t{one.meets(other)} << k;
    // Even a pair that the narrow phase will overwrite is stored, so that whole sectors are
    // written.
    out.store(pair + k * stride, tables.trivial_value(one, other));
  };
  if (bottom < share.height && slab.partners(top) == slab.partners(bottom)) {
    // All rows exist and belong to one item, so they share the column's bounds.
    const auto other = tables.search_bounds(load_bounds(share.col_bounds + slab.partners(top)));
    const auto test_all = [&](const AnyFloatsOut& out) {
#pragma unroll
      for (int k = 0; k < kRowsAtOnce; ++k)
        test(k, load_bounds(share.row_bounds + (top + k * slab.step)), other, out);
    };
    slab.out.dtype == DType::kFloat32 ? test_all({slab.out.data, DType::kFloat32})
                                      : test_all(slab.out);
  } else {
    JAXOPS_NO_UNROLL
    for (int k = 0, row = top; k < kRowsAtOnce && row < share.height; ++k, row += slab.step)
      test(k, load_bounds(share.row_bounds + row),
           tables.search_bounds(load_bounds(share.col_bounds + slab.partners(row))), slab.out);
  }
  return hits;
}

// The narrow phase: the block's threads share out the `count` pairs in the queue.
template <typename V>
__device__ __forceinline__ void narrow_phase(const PairTables<V>& tables, const Slab& slab,
                                             const int* queue, int count) {
  JAXOPS_NO_UNROLL
  for (int next = threadIdx.x; next < count; next += kThreads) {
    int row = queue[next];
    int col = slab.cols.divmod(row);
    col += slab.partners(row);
    slab.out.store(queue[next], tables.overlap(slab.first_row + row, slab.first_col + col));
  }
}

// Computes a slab of the matrix of overlaps. Adjacent threads take adjacent columns. Four resident
// blocks hide the latency of the broad phase's loads. With more, the narrow phase spills registers.
template <typename V>
__global__ void __launch_bounds__(kThreads,
                                  blocks_that_fit(kThreads, sizeof(typename V::Real) == 4 ? 4 : 1))
    overlaps_kernel(const __grid_constant__ PairTables<V> tables, const Slab slab) {
  // The queue is drained once it holds more than one round's pairs, so two rounds' always fit.
  constexpr int kRoundPairs = kRowsAtOnce * kThreads;
  __shared__ int queue[2 * kRoundPairs], queued;
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();

  ThreadShare<typename V::Real> share;
  share.row = blockIdx.x * kThreads + threadIdx.x;
  share.col = slab.cols.divmod(share.row);
  share.height = share.row < slab.step ? slab.height : 0;
  share.row_bounds = opaque(tables.a.bounds + slab.first_row);
  share.col_bounds = opaque(tables.b.bounds + slab.first_col + share.col);
  const unsigned stride = slab.step * slab.cols.value();
  JAXOPS_NO_UNROLL
  for (int first = 0; first < slab.height;) {
    const int top = first + share.row;
    const unsigned pair = unsigned(top) * slab.cols.value() + share.col;
    uint32_t hits = broad_phase(tables, slab, share, top, pair, stride);
    int end = hits ? atomicAdd(&queued, __popc(hits)) : 0;
    for (; hits; hits &= hits - 1) queue[end++] = pair + (__ffs(hits) - 1) * stride;
    first += kRowsAtOnce * slab.step;
    if (!__syncthreads_or(end > kRoundPairs || first >= slab.height)) continue;

    narrow_phase(tables, slab, queue, queued);
    if (first >= slab.height) return;
    __syncthreads();
    if (threadIdx.x == 0) queued = 0;
    __syncthreads();
  }
}

}  // namespace

void pairwise_overlaps(const Device& device, const PairParams& p, const Batched& out, Call& call) {
  p.dispatch([&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    Slab slab{FastDivmod(p.a.count), FastDivmod(p.b.count)};
    // One wave of blocks: the narrow phase is slow, so a partial second wave would be a long tail.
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

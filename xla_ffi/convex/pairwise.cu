// Pairwise overlaps on CUDA. Few pairs of bounding boxes meet, so both passes first sift the pairs,
// and queue those that need work so that warps stay full. Large shapes, which meet many, tend to
// lie together in their array, so a block takes its share from all over it.
#include "common/launch.cuh"
#include "convex/table.h"

namespace jaxops::convex {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsAtOnce = 8;         // that a thread sifts
constexpr int64_t kMaxSlab = 1 << 30;  // results in a launch
constexpr int kMaxWarps = 16;          // in a block of the backward pass
constexpr int kSiftedAtOnce = 8;       // by each thread
constexpr int kPairsPerWarp = 2048;    // to sift, for about one warp's worth of work
constexpr int64_t kSumsBudget = 24 << 10;

// Through the read-only cache, so that the load need not wait for earlier stores.
template <typename Real>
__device__ Bounds<Real> load_bounds(const Bounds<Real>* bounds) {
  uint4 words[sizeof(Bounds<Real>) / sizeof(uint4)];
  for (int i = 0; i < sizeof(words) / sizeof(uint4); ++i)
    words[i] = __ldg(reinterpret_cast<const uint4*>(bounds) + i);
  return bit_cast<Bounds<Real>>(words);
}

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
__global__ void __launch_bounds__(kThreads, sizeof(typename V::Real) == 4 ? 5 : 1)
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
      wanted |= uint32_t{tables.needs_work(one, other)} << k;
      // Even for a pair that needs work, so that whole sectors are written.
      out.store(own + k * stride, tables.plain_value(one, other));
    };
    if (bottom < height && slab.partners(top) == slab.partners(bottom)) {
      const auto other = load_bounds(col_bounds + slab.partners(top));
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
        sift(k, load_bounds(row_bounds + row), load_bounds(col_bounds + slab.partners(row)),
             slab.out);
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

// The pairs that a warp has sifted out and not yet worked on.
struct Queue {
  static constexpr int kRoom = (kSiftedAtOnce + 1) * kWarpSize;
  int partner[kRoom];
  uint8_t shape[kRoom];
};

// A block sums the gradients of `shapes` shapes. Which thread takes which pair depends on the data
// alone, and so does the order of the sums.
template <typename V>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    gradient_kernel(const __grid_constant__ Side<V> side, int shapes) {
  using Real = typename V::Real;
  __shared__ int spoilt[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize, points = side.own().points;
  const int partners = side.other().count;
  Point<Real>* const sums = dynamic_shared<Point<Real>>();  // (warps, shapes, points)
  Queue& queue = reinterpret_cast<Queue*>(sums + warps * shapes * points)[warp];
  for (int i = threadIdx.x; i < warps * shapes * points; i += blockDim.x) sums[i] = {};
  if (warp == 0) spoilt[lane] = false;
  __syncthreads();
  const auto row_of = [](int shape) { return int64_t{shape} * gridDim.x + blockIdx.x; };
  const int own_shapes = shapes - (row_of(shapes - 1) >= side.rows());

  int queued = 0, shape = partners > 0 ? 0 : own_shapes, base = warp * kWarpSize;
  while (shape < own_shapes || queued > 0) {
    while (shape < own_shapes && queued < kWarpSize) {
      const Bounds<Real> own = load_bounds(side.own().bounds + row_of(shape));
      const Bounds<Real>* const others = side.partners(row_of(shape));
      unsigned wanted = 0;
#pragma unroll
      for (int k = 0; k < kSiftedAtOnce; ++k) {
        const int partner = base + k * blockDim.x + lane;
        const bool meets =
            side.tables.needs_work(own, load_bounds(others + min(partner, partners - 1)));
        wanted |= unsigned(meets & (partner < partners)) << k;
      }
      // Each lane with some left queues one.
      for (unsigned votes; (votes = __ballot_sync(kWholeWarp, wanted)); wanted &= wanted - 1) {
        const int place = queued + __popc(votes & ((1u << lane) - 1));
        queued += __popc(votes);
        if (!wanted) continue;
        queue.partner[place] = base + (__ffs(wanted) - 1) * blockDim.x + lane;
        queue.shape[place] = shape;
      }
      base += kSiftedAtOnce * blockDim.x;
      if (base < partners) continue;
      base = warp * kWarpSize;
      ++shape;
    }
    __syncwarp();
    const int taken = min(queued, kWarpSize);
    queued -= taken;
    const int mine = lane < taken ? queue.shape[queued + lane] : -1;
    typename Side<V>::Gradient part(points);
    if (mine >= 0) side.add(row_of(mine), queue.partner[queued + lane], part);
    if (part.spoilt) atomicOr(spoilt + mine, 1);

    // Pairs of one shape are adjacent in the queue; the first of them collects their sum.
    const unsigned same = __match_any_sync(kWholeWarp, mine);
    for (int i = 0; i < points; ++i) {
      Point<Real> sum = part.at[i];
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const Point<Real> next{__shfl_down_sync(kWholeWarp, sum.x, step),
                               __shfl_down_sync(kWholeWarp, sum.y, step)};
        if (same >> lane >> step & 1) sum += next;
      }
      if (mine >= 0 && lane == __ffs(same) - 1) sums[(warp * shapes + mine) * points + i] += sum;
    }
    __syncwarp();
  }
  __syncthreads();

  if (threadIdx.x >= own_shapes) return;
  typename Side<V>::Gradient total(points);
  total.spoilt = spoilt[threadIdx.x];
  for (int other = 0; other < warps; ++other) {
    for (int i = 0; i < points; ++i)
      total.at[i] += sums[(other * shapes + threadIdx.x) * points + i];
  }
  side.write(row_of(threadIdx.x), total);
}

template <typename V>
void launch_gradient(const Device& device, const Side<V>& side) {
  const int64_t partners = std::max(side.other().count, 1);
  const int warps = std::min<int64_t>(ceil_div(partners, kSiftedAtOnce * kWarpSize), kMaxWarps);
  const int64_t bytes_per_shape = warps * side.own().points * sizeof(Point<typename V::Real>);
  const int64_t most =
      std::min({warps * kPairsPerWarp / partners, kSumsBudget / bytes_per_shape,
                side.rows() / (4 * device_attribute(cudaDevAttrMultiProcessorCount))});
  const int64_t blocks = ceil_div(side.rows(), std::clamp<int64_t>(most, 1, kWarpSize));
  if (blocks == 0) return;
  const int shapes = ceil_div(side.rows(), blocks);
  launch(device, gradient_kernel<V>, item_grid(blocks, 1), warps * kWarpSize,
         shapes * bytes_per_shape + warps * sizeof(Queue), side, shapes);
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

void pairwise_overlaps_backward(const Device& device, const Pairs& p, const Batched& out,
                                const Batched& d_out, const Batched& d_a, const Batched& d_b,
                                Call& call) {
  dispatch_variant((d_a ? d_a : d_b).dtype, p.points(), [&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    launch_gradient(device, Side<V>{tables, out, d_out, d_a, false});
    launch_gradient(device, Side<V>{tables, out, d_out, d_b, true});
  });
}

}  // namespace jaxops::convex

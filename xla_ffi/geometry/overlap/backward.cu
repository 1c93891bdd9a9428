// The gradients of pairwise overlaps on CUDA. As forward, pairs are sifted and queued; here each
// warp keeps its own queue, and each shape's pairs are summed in a fixed order.
#include "core/cuda/launch.cuh"
#include "geometry/overlap/pairwise.h"

namespace jaxops::geometry {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kSiftedAtOnce = 4;       // by each thread
constexpr int kMaxShapes = 64;         // of a block
constexpr int kPairsPerBlock = 16384;  // to sift, for about one turn of work for each warp
constexpr int64_t kSumsBudget = 24 << 10;

// How one side's gradient is dealt out. A block has `shapes` shapes, and a crew of its warps shares
// the partners of each, so that one large shape does not keep the others waiting.
template <typename V>
struct Deal {
  Side<V> side;
  int blocks = 0, shapes = 0, crew_log2 = 0;

  size_t sums_bytes() const {
    return (shapes * side.own().points << crew_log2) * sizeof(Point<typename V::Real>);
  }

  explicit Deal(const Side<V>& side) : side(side) {
    const int64_t partners = std::max(side.other().count, 1);
    crew_log2 =
        std::min(ceil_log2(ceil_div(partners, kSiftedAtOnce * kWarpSize)), ceil_log2(kWarps));
    shapes = 1;
    const int64_t most =
        std::min<int64_t>({kPairsPerBlock / partners, kSumsBudget / int64_t(sums_bytes()),
                           side.rows() / (2 * device_attribute(cudaDevAttrMultiProcessorCount))});
    const int64_t wanted = ceil_div(side.rows(), std::clamp<int64_t>(most, 1, kMaxShapes));
    require(wanted < 1 << 30, "there are too many shapes for one call");
    blocks = wanted;
    shapes = blocks ? ceil_div(side.rows(), blocks) : 0;
  }
};

template <typename V>
struct Deals {
  Deal<V> at[2];
};

// Which thread takes which pair depends on the data alone, and so does the order of the sums.
template <typename V>
__global__ void __launch_bounds__(kThreads, sizeof(typename V::Real) == 4 ? 4 : 1)
    gradient_kernel(const __grid_constant__ Deals<V> deals) {
  using Real = typename V::Real;
  // The pairs that a warp has sifted out and not yet worked on.
  struct Queue {
    int partner[(kSiftedAtOnce + 1) * kWarpSize];
    uint8_t shape[(kSiftedAtOnce + 1) * kWarpSize];
  };
  struct Own {
    Bounds<Real> bounds;
    int64_t item;
    const Bounds<Real>* partners;
    int index, spoilt;
  };
  __shared__ Queue queues[kWarps];
  __shared__ Own owns[kMaxShapes];
  const bool is_later = blockIdx.x >= deals.at[0].blocks;
  const Deal<V>& deal = deals.at[is_later];
  const Side<V>& side = deal.side;
  const int block = blockIdx.x - (is_later ? deals.at[0].blocks : 0);
  const auto row_of = [&](int shape) { return int64_t{shape} * deal.blocks + block; };
  const int shapes = deal.shapes - (row_of(deal.shapes - 1) >= side.rows());
  const int lane = threadIdx.x % kWarpSize, warp = warp_index();
  const int crew = 1 << deal.crew_log2, member = warp & (crew - 1), stride = crew * kWarpSize;
  const int points = side.own().points, partners = side.other().count;
  Point<Real>* const sums = dynamic_shared<Point<Real>>();  // (crew, shapes, points)
  Queue& queue = queues[warp];
  if (const int64_t row = row_of(threadIdx.x); threadIdx.x < shapes) {
    owns[threadIdx.x] = {side.tables.reach(load_bounds(side.own().bounds + row)),
                         row / side.own().count, side.partners(row / side.own().count),
                         int(row % side.own().count), false};
  }
  for (int i = threadIdx.x; i < crew * shapes * points; i += kThreads) sums[i] = {};
  __syncthreads();

  int queued = 0, shape = partners > 0 ? warp >> deal.crew_log2 : shapes;
  int base = member * kWarpSize;
  while (shape < shapes || queued > 0) {
    while (shape < shapes && queued < kWarpSize) {
      const Bounds<Real> own = owns[shape].bounds;
      const Bounds<Real>* const others = owns[shape].partners;
      unsigned wanted = 0;
#pragma unroll
      for (int k = 0; k < kSiftedAtOnce; ++k) {
        const unsigned partner = base + k * stride + lane;
        const bool meets = own.meets(load_bounds(others + min(partner, partners - 1)));
        wanted |= unsigned(meets & (partner < partners)) << k;
      }
      // Each lane with some left queues one.
      for (unsigned votes; (votes = __ballot_sync(kWholeWarp, wanted)); wanted &= wanted - 1) {
        const int place = queued + __popc(votes & ((1u << lane) - 1));
        queued += __popc(votes);
        if (!wanted) continue;
        queue.partner[place] = base + (__ffs(wanted) - 1) * stride + lane;
        queue.shape[place] = shape;
      }
      base += kSiftedAtOnce * stride;
      if (base < partners) continue;
      base = member * kWarpSize;
      shape += kWarps >> deal.crew_log2;
    }
    __syncwarp();
    const int taken = min(queued, kWarpSize);
    if (taken == 0) break;
    queued -= taken;
    const int mine = lane < taken ? queue.shape[queued + lane] : -1;
    typename Side<V>::Gradient part(points);
    if (mine >= 0) side.add(owns[mine].item, owns[mine].index, queue.partner[queued + lane], part);
    if (part.spoilt) atomicOr(&owns[mine].spoilt, 1);

    // Pairs of one shape are adjacent in the queue; the first of them collects their sum.
    const unsigned same = __match_any_sync(kWholeWarp, mine);
    for (int i = 0; i < points; ++i) {
      Point<Real> sum = part.at[i];
      if (!__any_sync(kWholeWarp, sum.x != 0 || sum.y != 0)) continue;
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const Point<Real> next{__shfl_down_sync(kWholeWarp, sum.x, step),
                               __shfl_down_sync(kWholeWarp, sum.y, step)};
        if (same >> lane >> step & 1) sum += next;
      }
      if (mine >= 0 && lane == __ffs(same) - 1) sums[(member * shapes + mine) * points + i] += sum;
    }
    __syncwarp();
  }
  __syncthreads();
  for (int i = threadIdx.x; i < shapes * points; i += kThreads) {
    for (int other = 1; other < crew; ++other) sums[i] += sums[other * shapes * points + i];
  }
  __syncthreads();

  if (threadIdx.x >= shapes) return;
  typename Side<V>::Gradient total(0);
  total.spoilt = owns[threadIdx.x].spoilt;
  for (int i = 0; i < points; ++i) total.at[i] = sums[threadIdx.x * points + i];
  side.write(row_of(threadIdx.x), total);
}

}  // namespace

void pairwise_overlaps_backward(const Device& device, const Pairs& p, const Batched& out,
                                const Batched& d_out, const Batched& d_a, const Batched& d_b,
                                Call& call) {
  dispatch_variant((d_a ? d_a : d_b).dtype, p.points(), [&](auto variant) {
    using V = decltype(variant);
    const PairTables<V> tables(device, p, call);
    Deals<V> deals{
        {Deal<V>({tables, out, d_out, d_a, false}), Deal<V>({tables, out, d_out, d_b, true})}};
    // The blocks with the most partners to sift start first.
    if (p.a.count > p.b.count) std::swap(deals.at[0], deals.at[1]);
    launch(device, gradient_kernel<V>, deals.at[0].blocks + deals.at[1].blocks, kThreads,
           std::max(deals.at[0].sums_bytes(), deals.at[1].sums_bytes()), deals);
  });
}

}  // namespace jaxops::geometry

// NMS on CUDA, with no round trip to the host. The candidates go in *strips* of consecutive ranks,
// so that the suppression matrix stays bounded.
//
// For each strip, `compare_kernel` fills its triangular matrix of suppression bits. `select_kernel`
// then makes the greedy choice, which is sequential by nature, with one block for each item. Before
// any later strip, `search_kernel` looks its candidates up among what earlier strips kept.
#include "core/cuda/launch.cuh"
#include "geometry/nms/kept.h"

namespace jaxops::geometry {
namespace {

constexpr int kStripRanks = 8192;  // so the matrix takes 8 MiB; also in geometry/nms.py
constexpr int kCompareThreads = 128;
constexpr int kSelectThreads = 1024;
constexpr int kSelectWarps = kSelectThreads / kWarpSize;

struct Strip {
  int first, size;  // ranks
  int pitch;        // the size of the largest strip, in whole words
  // By item:
  int32_t* count;         // kept so far
  uint32_t* suppressed;   // (pitch) whether one kept from an earlier strip suppresses it
  uint32_t* suppressors;  // (pitch / 32, pitch) bit b of [w][j]: 32 w + b would suppress j

  __host__ __device__ int words() const { return ceil_div(size, kWarpSize); }
  __device__ uint32_t* suppressors_of(int64_t item) const {
    return suppressors + item * (pitch / kWarpSize) * pitch;
  }
};

// A warp takes a candidate, and marks it if one that an earlier strip kept suppresses it.
template <typename Candidates>
__global__ void __launch_bounds__(kCompareThreads)
    search_kernel(const __grid_constant__ Candidates ranked, const KeptShapes kept,
                  const Strip strip) {
  const int64_t item = grid_item();
  const int own = (blockIdx.x * kCompareThreads + threadIdx.x) / kWarpSize;
  if (item >= ranked.p.items || own >= strip.size || strip.count[item] > ranked.p.max_kept) return;
  const int lane = threadIdx.x % kWarpSize;
  const bool found = __any_sync(
      kFullWarpMask, kept.suppress(ranked, item, strip.first + own, strip.count[item], lane));
  if (lane == 0) strip.suppressed[item * strip.pitch + own] = found;
}

// Enters in the grid what this strip kept, which is at the end of the list.
template <typename Candidates>
struct EnterKept {
  Candidates ranked;
  KeptShapes kept;
  Strip strip;

  __device__ void operator()(int64_t item, int64_t from_end) const {
    const int64_t place = strip.count[item] - 1 - from_end;
    if (place >= 0 && kept.ranks(item)[place] >= strip.first)
      kept.enter(ranked, item, kept.ranks(item)[place]);
  }
};

// A block compares a tile of kCompareThreads candidates, one for each thread, with one word of 32
// that are earlier in the strip.
template <typename Candidates>
__global__ void __launch_bounds__(kCompareThreads)
    compare_kernel(const __grid_constant__ Candidates ranked, const Strip strip,
                   const FastDivmod tiles) {
  __shared__ Bounds<typename Candidates::Real> bounds[kWarpSize];
  __shared__ uint64_t labels[kWarpSize];
  const int64_t item = grid_item(), base = item * ranked.p.shapes.count + strip.first;
  if (item >= ranked.p.items) return;
  const int count = strip.first > 0 ? strip.count[item] : 0;
  int word = blockIdx.x;
  const int tile = tiles.divmod(word) * kCompareThreads, own = tile + threadIdx.x;
  const int start = word * kWarpSize;
  const int others = min(kWarpSize, min(strip.size, tile + kCompareThreads) - start);
  if (count > ranked.p.max_kept || others <= 0) return;

  // Stage the 32 others in shared memory.
  if (threadIdx.x < others) {
    bounds[threadIdx.x] = ranked.table.bounds[base + start + threadIdx.x];
    labels[threadIdx.x] = ranked.labels[base + start + threadIdx.x];
  }
  __syncthreads();
  if (own >= strip.size) return;
  const int64_t row = base + own;
  const auto own_bounds = ranked.table.bounds[row];
  const uint64_t label = ranked.labels[row];
  const int earlier = min(others, own - start);
  // The broad phase on all of them, and then the narrow phase on those that it lets through.
  uint32_t broad_hits = 0, suppressors = 0;
#pragma unroll 8
  for (int b = 0; b < earlier; ++b) {
    broad_hits |= uint32_t((labels[b] == label) & bounds[b].meets(own_bounds)) << b;
  }
  for (; broad_hits; broad_hits &= broad_hits - 1) {
    const int b = __ffs(broad_hits) - 1;
    if (ranked.suppresses(item, base + start + b, row)) suppressors |= 1u << b;
  }
  strip.suppressors_of(item)[word * strip.pitch + own] = suppressors;
}

// A block takes an item, and goes through the strip in rank order, kSelectThreads candidates at a
// time.
__global__ void __launch_bounds__(kSelectThreads)
    select_kernel(const __grid_constant__ NmsParams p, const KeptShapes kept_shapes,
                  const Strip strip) {
  __shared__ uint32_t kept_bits[kStripRanks / kWarpSize];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int32_t* const kept = kept_shapes.ranks(item);
  int count = strip.first > 0 ? strip.count[item] : 0;

  for (int start = 0; start < strip.size && count <= p.max_kept; start += kSelectThreads) {
    const int own = start + threadIdx.x, first_word = start / kWarpSize;
    const uint32_t* const suppressors = strip.suppressors_of(item) + own;
    bool alive = own < strip.size && p.candidate(item, strip.first + own) >= 0 &&
                 !(strip.first > 0 && strip.suppressed[item * strip.pitch + own]);
    // Drop the candidate if one that was kept in an earlier round suppresses it, and load its
    // suppressors within this round.
    uint32_t suppressed = 0;
    if (alive) {
#pragma unroll 16
      for (int word = 0; word < first_word; ++word)
        suppressed |= suppressors[word * strip.pitch] & kept_bits[word];
    }
    uint32_t nearby[kSelectWarps];
#pragma unroll
    for (int w = 0; w < kSelectWarps; ++w) {
      nearby[w] = alive && w <= warp ? suppressors[(first_word + w) * strip.pitch] : 0;
    }
    alive &= !suppressed;

    // The warps decide one after another, and each publishes the bits of those that it keeps.
#pragma unroll
    for (int w = 0; w < kSelectWarps; ++w) {
      if (w == warp) {
        // A fixed-point iteration. A lane depends only on lower lanes, so after round n the first n
        // are right, and usually all are after two or three.
        uint32_t bits = __ballot_sync(kFullWarpMask, alive);
#pragma unroll 1
        for (int round = 0; round < kWarpSize; ++round) {
          const uint32_t before = bits;
          bits = __ballot_sync(kFullWarpMask, alive && !(nearby[w] & before));
          if (bits == before) break;
        }
        if (bits >> lane & 1) kept[count + __popc(bits & ((1u << lane) - 1))] = strip.first + own;
        if (lane == 0) kept_bits[first_word + w] = bits;
      }
      __syncthreads();
      const uint32_t bits = kept_bits[first_word + w];
      alive &= !(nearby[w] & bits);
      count += __popc(bits);
    }
  }

  // The epilogue: the last strip turns the kept ranks into indices of shapes.
  __syncthreads();
  if (threadIdx.x == 0) strip.count[item] = count;
  if (strip.first + strip.size < p.shapes.count) return;
  for (int i = threadIdx.x; i < p.max_kept; i += kSelectThreads) {
    p.indices.contiguous_item<int32_t>(item)[i] = i < count ? p.candidate(item, kept[i]) : -1;
  }
  if (threadIdx.x > 0) return;
  *p.kept.contiguous_item<int32_t>(item) = min(count, p.max_kept);
  *p.overflow.contiguous_item<bool>(item) = count > p.max_kept;
}

}  // namespace

void suppress(const Device& device, const NmsParams& p, Call& call) {
  const int total = p.shapes.count;
  const KeptShapes kept(device, p, call, /*is_searched=*/total > kStripRanks);
  with_ranked_candidates(device, p, call, [&](const auto& ranked) {
    using Candidates = std::decay_t<decltype(ranked)>;
    Strip strip{};
    strip.pitch = ceil_div(std::min(total, kStripRanks), kWarpSize) * kWarpSize;
    strip.count = call.scratch<int32_t>("kept_count", p.items);
    strip.suppressed = call.scratch<uint32_t>("suppressed", p.items * strip.pitch);
    strip.suppressors =
        call.scratch<uint32_t>("suppressors", p.items * (strip.pitch / kWarpSize) * strip.pitch);
    do {
      strip.size = std::min(kStripRanks, total - strip.first);
      if (strip.first > 0) {
        const dim3 grid = item_grid(ceil_div(strip.size, kCompareThreads / kWarpSize), p.items);
        launch(device, search_kernel<Candidates>, grid, kCompareThreads, 0, ranked, kept, strip);
      }
      const int tiles = ceil_div(strip.size, kCompareThreads);
      launch(device, compare_kernel<Candidates>, item_grid(tiles * strip.words(), p.items),
             kCompareThreads, 0, ranked, strip, FastDivmod(std::max(tiles, 1)));
      launch(device, select_kernel, item_grid(1, p.items), kSelectThreads, 0, p, kept, strip);
      if (kept.uses_grid() && strip.first + strip.size < total)
        for_each(device, p.items, strip.size, EnterKept<Candidates>{ranked, kept, strip});
      strip.first += strip.size;
    } while (strip.first < total);
  });
}

}  // namespace jaxops::geometry

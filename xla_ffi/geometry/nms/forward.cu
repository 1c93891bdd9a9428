// NMS on CUDA, with no round trip to the host. The candidates go in *strips* of consecutive ranks,
// so that the suppression matrix stays bounded.
//
// Each strip takes two kernels. `compare_kernel` fills the strip's triangular matrix of suppression
// bits, and compares it with what earlier strips kept. `select_kernel` then makes the greedy
// choice, which is sequential by nature, with one block for each item.
#include "core/cuda/launch.cuh"
#include "geometry/nms/candidates.h"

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
  int32_t* kept;          // (shapes.count) their ranks
  uint32_t* suppressed;   // (pitch) whether one kept from an earlier strip suppresses it
  uint32_t* suppressors;  // (pitch / 32, pitch) bit b of [w][j]: 32 w + b would suppress j

  __host__ __device__ int words() const { return ceil_div(size, kWarpSize); }
  __device__ uint32_t* suppressors_of(int64_t item) const {
    return suppressors + item * (pitch / kWarpSize) * pitch;
  }
};

// A block compares a tile of kCompareThreads candidates, one for each thread, with one word of 32
// others. Those are either earlier in the strip, or were kept from earlier strips.
template <typename V>
__global__ void __launch_bounds__(kCompareThreads)
    compare_kernel(const __grid_constant__ RankedCandidates<V> ranked, const Strip strip,
                   const FastDivmod tiles) {
  __shared__ Bounds<typename V::Real> bounds[kWarpSize];
  __shared__ uint64_t labels[kWarpSize];
  __shared__ int ranks[kWarpSize];
  const int64_t item = grid_item(), base = item * ranked.table.count;
  if (item >= ranked.p.items) return;
  const int count = strip.first > 0 ? strip.count[item] : 0;
  int word = blockIdx.x;
  const int tile = tiles.divmod(word) * kCompareThreads, own = tile + threadIdx.x;
  const bool in_strip = word < strip.words();
  const int start = (in_strip ? word : word - strip.words()) * kWarpSize;
  const int others =
      min(kWarpSize, (in_strip ? min(strip.size, tile + kCompareThreads) : count) - start);
  if (count > ranked.p.max_kept || others <= 0) return;

  // Stage the 32 others in shared memory.
  if (threadIdx.x < others) {
    const int other = start + threadIdx.x;
    const int rank = in_strip ? strip.first + other : strip.kept[base + other];
    ranks[threadIdx.x] = rank;
    bounds[threadIdx.x] = ranked.table.bounds[base + rank];
    labels[threadIdx.x] = ranked.labels[base + rank];
  }
  __syncthreads();
  if (own >= strip.size) return;
  const int64_t row = base + strip.first + own;
  const auto own_bounds = ranked.table.bounds[row];
  const uint64_t label = ranked.labels[row];
  const int earlier = in_strip ? min(others, own - start) : others;
  // The broad phase on all of them, and then the narrow phase on those that it lets through.
  uint32_t broad_hits = 0, suppressors = 0;
#pragma unroll 8
  for (int b = 0; b < earlier; ++b) {
    broad_hits |= uint32_t((labels[b] == label) & bounds[b].meets(own_bounds)) << b;
  }
  for (; broad_hits; broad_hits &= broad_hits - 1) {
    const int b = __ffs(broad_hits) - 1;
    if (ranked.suppresses(item, base + ranks[b], row)) suppressors |= 1u << b;
  }
  if (in_strip) {
    strip.suppressors_of(item)[word * strip.pitch + own] = suppressors;
  } else if (suppressors) {
    atomicOr(strip.suppressed + item * strip.pitch + own, 1);
  }
}

// A block takes an item, and goes through the strip in rank order, kSelectThreads candidates at a
// time.
__global__ void __launch_bounds__(kSelectThreads)
    select_kernel(const __grid_constant__ NmsParams p, const Strip strip) {
  __shared__ uint32_t kept_bits[kStripRanks / kWarpSize];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int32_t* const kept = strip.kept + item * p.shapes.count;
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
  dispatch_variant(p.shapes.data.dtype, p.shapes.points, [&](auto variant) {
    using V = decltype(variant);
    const RankedCandidates<V> ranked(device, p, call);
    const int total = p.shapes.count;
    Strip strip{};
    strip.pitch = ceil_div(std::min(total, kStripRanks), kWarpSize) * kWarpSize;
    strip.kept = call.scratch<int32_t>("kept", p.items * total);
    strip.count = call.scratch<int32_t>("kept_count", p.items);
    strip.suppressed = call.scratch<uint32_t>("suppressed", p.items * strip.pitch);
    strip.suppressors =
        call.scratch<uint32_t>("suppressors", p.items * (strip.pitch / kWarpSize) * strip.pitch);
    do {
      strip.size = std::min(kStripRanks, total - strip.first);
      if (strip.first > 0) device.zero(strip.suppressed, p.items * strip.pitch * sizeof(uint32_t));
      const int tiles = ceil_div(strip.size, kCompareThreads);
      const int64_t words = strip.words() + ceil_div(std::min(strip.first, p.max_kept), kWarpSize);
      launch(device, compare_kernel<V>, item_grid(tiles * words, p.items), kCompareThreads, 0,
             ranked, strip, FastDivmod(std::max(tiles, 1)));
      launch(device, select_kernel, item_grid(1, p.items), kSelectThreads, 0, p, strip);
      strip.first += strip.size;
    } while (strip.first < total);
  });
}

}  // namespace jaxops::geometry

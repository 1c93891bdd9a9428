// NMS on CUDA, without the host. Candidates go in strips, so that memory stays bounded.
//
// For each strip one kernel compares its candidates with each other, into a triangle of bits, and
// with those kept from earlier strips. Then one block for each item settles the strip in order.
#include "core/cuda/launch.cuh"
#include "geometry/overlap/pairwise.h"

namespace jaxops::geometry {
namespace {

constexpr int kStrip = 8192;  // also in calls.py
constexpr int kCompareThreads = 128;
constexpr int kSettleThreads = 1024;
constexpr int kSettleWarps = kSettleThreads / kWarpSize;

struct Strip {
  int first, size;  // ranks
  int pitch;        // the size of the largest strip, in whole words
  // By item:
  int32_t* count;    // kept so far
  int32_t* kept;     // (shapes.count) their ranks
  uint32_t* beaten;  // (pitch) whether one kept from an earlier strip suppresses the candidate
  uint32_t* rivals;  // (pitch / 32, pitch) bit b of [w][j]: candidate 32 w + b would suppress j

  __host__ __device__ int words() const { return ceil_div(size, kWarpSize); }
  __device__ uint32_t* rivals_of(int64_t item) const {
    return rivals + item * (pitch / kWarpSize) * pitch;
  }
};

// A thread for each candidate of the strip and each word of 32 others.
template <typename V>
__global__ void __launch_bounds__(kCompareThreads)
    compare_kernel(const __grid_constant__ Ranked<V> ranked, const Strip strip,
                   const Divisor tiles) {
  __shared__ Bounds<typename V::Real> bounds[kWarpSize];
  __shared__ uint64_t labels[kWarpSize];
  __shared__ int ranks[kWarpSize];
  const int64_t item = grid_item(), base = item * ranked.table.count;
  if (item >= ranked.p.items) return;
  const int count = strip.first > 0 ? strip.count[item] : 0;
  int word = blockIdx.x;
  const int tile = tiles.take(word) * kCompareThreads, own = tile + threadIdx.x;
  const bool in_strip = word < strip.words();
  const int start = (in_strip ? word : word - strip.words()) * kWarpSize;
  const int others =
      min(kWarpSize, (in_strip ? min(strip.size, tile + kCompareThreads) : count) - start);
  if (count > ranked.p.most || others <= 0) return;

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
  uint32_t near = 0, rivals = 0;
#pragma unroll 8
  for (int b = 0; b < earlier; ++b) {
    near |= uint32_t((labels[b] == label) & bounds[b].meets(own_bounds)) << b;
  }
  for (; near; near &= near - 1) {
    const int b = __ffs(near) - 1;
    if (ranked.suppresses(base + ranks[b], row)) rivals |= 1u << b;
  }
  if (in_strip) {
    strip.rivals_of(item)[word * strip.pitch + own] = rivals;
  } else if (rivals) {
    atomicOr(strip.beaten + item * strip.pitch + own, 1);
  }
}

// A block for each item, and a thread for each of kSettleThreads candidates at a time.
__global__ void __launch_bounds__(kSettleThreads)
    settle_kernel(const __grid_constant__ Suppression p, const Strip strip) {
  __shared__ uint32_t kept_bits[kStrip / kWarpSize];
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int32_t* const kept = strip.kept + item * p.shapes.count;
  int count = strip.first > 0 ? strip.count[item] : 0;

  for (int start = 0; start < strip.size && count <= p.most; start += kSettleThreads) {
    const int own = start + threadIdx.x, first_word = start / kWarpSize;
    const uint32_t* const rivals = strip.rivals_of(item) + own;
    bool alive = own < strip.size && p.candidate(item, strip.first + own) >= 0 &&
                 !(strip.first > 0 && strip.beaten[item * strip.pitch + own]);
    uint32_t beaten = 0;
    if (alive) {
#pragma unroll 16
      for (int word = 0; word < first_word; ++word)
        beaten |= rivals[word * strip.pitch] & kept_bits[word];
    }
    uint32_t close[kSettleWarps];
#pragma unroll
    for (int w = 0; w < kSettleWarps; ++w) {
      close[w] = alive && w <= warp ? rivals[(first_word + w) * strip.pitch] : 0;
    }
    alive &= !beaten;

#pragma unroll
    for (int w = 0; w < kSettleWarps; ++w) {
      if (w == warp) {
        // A thread depends on lower ones alone, so round n leaves the first n right.
        uint32_t bits = __ballot_sync(kWholeWarp, alive);
#pragma unroll 1
        for (int round = 0; round < kWarpSize; ++round) {
          const uint32_t before = bits;
          bits = __ballot_sync(kWholeWarp, alive && !(close[w] & before));
          if (bits == before) break;
        }
        if (bits >> lane & 1) kept[count + __popc(bits & ((1u << lane) - 1))] = strip.first + own;
        if (lane == 0) kept_bits[first_word + w] = bits;
      }
      __syncthreads();
      const uint32_t bits = kept_bits[first_word + w];
      alive &= !(close[w] & bits);
      count += __popc(bits);
    }
  }

  __syncthreads();
  if (threadIdx.x == 0) strip.count[item] = count;
  if (strip.first + strip.size < p.shapes.count) return;
  for (int i = threadIdx.x; i < p.most; i += kSettleThreads) {
    p.indices.own_item<int32_t>(item)[i] = i < count ? p.candidate(item, kept[i]) : -1;
  }
  if (threadIdx.x > 0) return;
  *p.kept.own_item<int32_t>(item) = min(count, p.most);
  *p.overflow.own_item<bool>(item) = count > p.most;
}

}  // namespace

void suppress(const Device& device, const Suppression& p, Call& call) {
  dispatch_variant(p.shapes.data.dtype, p.shapes.points, [&](auto variant) {
    using V = decltype(variant);
    const Ranked<V> ranked(device, p, call);
    const int total = p.shapes.count;
    Strip strip{};
    strip.pitch = ceil_div(std::min(total, kStrip), kWarpSize) * kWarpSize;
    strip.kept = call.scratch<int32_t>(p.items * total);
    strip.count = call.scratch<int32_t>(p.items);
    strip.beaten = call.scratch<uint32_t>(p.items * strip.pitch);
    strip.rivals = call.scratch<uint32_t>(p.items * (strip.pitch / kWarpSize) * strip.pitch);
    do {
      strip.size = std::min(kStrip, total - strip.first);
      if (strip.first > 0) device.zero(strip.beaten, p.items * strip.pitch * sizeof(uint32_t));
      const int tiles = ceil_div(strip.size, kCompareThreads);
      const int64_t words = strip.words() + ceil_div(std::min(strip.first, p.most), kWarpSize);
      launch(device, compare_kernel<V>, item_grid(tiles * words, p.items), kCompareThreads, 0,
             ranked, strip, Divisor(std::max(tiles, 1)));
      launch(device, settle_kernel, item_grid(1, p.items), kSettleThreads, 0, p, strip);
      strip.first += strip.size;
    } while (strip.first < total);
  });
}

}  // namespace jaxops::geometry

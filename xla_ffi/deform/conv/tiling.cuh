// How the work of one item is dealt to blocks and threads.
//
// A team is up to eight adjacent threads that cover one chunk of channels of one pixel; a chunk
// never crosses the boundary of a group. A block owns a 2-D tile of output pixels, so that the
// corners its taps share stay in L1, and as many adjacent chunks as fill a cache line.
#pragma once

#include "core/cuda/launch.cuh"
#include "deform/conv/params.h"

namespace jaxops::deform {

// Kernels keep this many taps of a pixel at a time, and take larger windows in several rounds.
constexpr int kTapsPerRound = 9;
// A team that walks a tile takes this many pixels at once; they share a fixed kernel's weights.
constexpr int kTeamPixels = 2;
// Its room for their records. An odd number spreads the teams over the banks.
constexpr int kTeamRecords = kTeamPixels * kTapsPerRound + 1;
constexpr int kTileWidthLog2 = 3;
constexpr int kTileHeight = 16;
constexpr int kBlocksPerMultiprocessor = 12;  // that a grid should have, at least
constexpr int kMaxLanesLog2 = 3;
constexpr int kCacheLineBytes = 128;

struct Tiling {
  int lanes_log2;   // threads in a team
  int chunks_log2;  // chunks in a block
  int width_log2, height;
  Divisor chunks_per_run, chunk_blocks, tiles_across;
  Divisor passes;  // blocks that share a tile and its chunks, for the kernel to tell apart
  int tiles_down;

  template <typename V>
  static Tiling of_channels(const Problem& p, int least_lanes_log2, bool fill_lines) {
    Tiling t{};
    t.lanes_log2 = std::clamp(ceil_log2(p.run / V::kWidth), least_lanes_log2, kMaxLanesLog2);
    t.chunks_per_run = Divisor(ceil_div(p.run, V::kWidth << t.lanes_log2));
    const int chunks = p.channels / p.run * t.chunks_per_run.value();
    const int chunk_bytes = sizeof(typename V::T) * V::kWidth << t.lanes_log2;
    while (fill_lines && (chunks >> t.chunks_log2) % 2 == 0 &&
           1 << (t.lanes_log2 + t.chunks_log2) < kWarpSize &&
           chunk_bytes << t.chunks_log2 < kCacheLineBytes) {
      ++t.chunks_log2;
    }
    t.chunk_blocks = Divisor(chunks >> t.chunks_log2);
    return t;
  }

  // The output rows that the call's pixels can touch, wherever they start.
  static int rows_covered(const Problem& p) {
    return std::min<int64_t>(p.rows.out_size, ceil_div(p.pixels - 1, p.cols.out_size) + 1);
  }

  void set_tile(const Problem& p, int tile_width_log2, int tile_height) {
    width_log2 = tile_width_log2;
    height = tile_height;
    tiles_across = Divisor(ceil_div(p.cols.out_size, 1 << width_log2));
    tiles_down = ceil_div(rows_covered(p), height);
  }

  // For kernels whose teams each walk down one column of the tile. Tiles are as tall as they can
  // be while every multiprocessor still gets several blocks.
  void set_walk(const Problem& p, int threads, int max_height,
                int least_width_log2 = kTileWidthLog2) {
    const int blocks_wanted =
        kBlocksPerMultiprocessor * device_attribute(cudaDevAttrMultiProcessorCount);
    const int pixels_log2 = ceil_log2(threads) - lanes_log2 - chunks_log2;
    const int rows = rows_covered(p);
    const int tile_width_log2 =
        std::min({std::max(least_width_log2, pixels_log2 - ceil_log2(ceil_div(rows, kTeamPixels))),
                  ceil_log2(p.cols.out_size), pixels_log2});
    const int step = kTeamPixels << (pixels_log2 - tile_width_log2);
    for (int most = std::max(max_height, step);; most /= 2) {
      set_tile(p, tile_width_log2, ceil_div(ceil_div(rows, ceil_div(rows, most)), step) * step);
      if (most <= step || blocks() * p.items >= blocks_wanted) return;
    }
  }

  // For such a kernel whose blocks are slow to start and end: the height at which the waves of
  // `resident` blocks are over soonest.
  void fit_waves(const Problem& p, int threads, int64_t resident) {
    constexpr int kRowsLostToEnds = 6, kTallest = 256;
    const int step = this->step(threads);
    const auto time = [&](int tried) {
      set_tile(p, width_log2, tried);
      return ceil_div(blocks() * p.items, resident) *
             (std::min(tried, rows_covered(p)) + kRowsLostToEnds);
    };
    int best = step;
    for (int tried = 2 * step; tried <= kTallest; tried += step)
      best = time(tried) < time(best) ? tried : best;
    set_tile(p, width_log2, best);
  }

  // The rows that so many threads take at once.
  __host__ __device__ int step(int threads) const {
    return kTeamPixels * (threads >> (lanes_log2 + chunks_log2 + width_log2));
  }

  int64_t blocks() const {
    return int64_t{chunk_blocks.value()} * passes.value() * tiles_across.value() * tiles_down;
  }
};

// A thread's part of its block's tile.
template <typename V>
struct Place {
  int lane, team;
  int pass;
  int channel;        // a thread beyond the end of its run stands in for the chunk's first
  bool has_channels;  // false for such a thread
  int top, left;      // the tile's corner
  typename V::Index first_pixel;

  __device__ Place(const Problem& p, const Tiling& t, int64_t item) {
    lane = threadIdx.x & ((1 << t.lanes_log2) - 1);
    team = threadIdx.x >> t.lanes_log2;
    int rest = blockIdx.x;
    int chunk = (t.chunk_blocks.take(rest) << t.chunks_log2) + (team & ((1 << t.chunks_log2) - 1));
    pass = t.passes.take(rest);
    left = t.tiles_across.take(rest) << t.width_log2;
    first_pixel = V::kColumns ? p.first_pixel(item) : 0;
    top = rest * t.height + static_cast<unsigned>(first_pixel) / p.cols.out_size;
    const int chunk_start = (t.chunks_per_run.take(chunk) << t.lanes_log2) * V::kWidth;
    has_channels = chunk_start + lane * V::kWidth < p.run;
    channel = chunk * p.run + chunk_start + (has_channels ? lane * V::kWidth : 0);
  }

  // A pixel's place among the call's pixels.
  __device__ typename V::Index pixel(const Problem& p, int row, int col) const {
    return typename V::Index(row) * p.cols.out_size + col - first_pixel;
  }

  // A pixel outside the call locates the taps of a real one, so that it needs no special case.
  __device__ static int real_row(const Problem& p, int row) {
    return min(row, p.rows.out_size - 1);
  }
  __device__ static int real_col(const Problem& p, int col) {
    return min(col, p.cols.out_size - 1);
  }

  __device__ bool covers(const Problem& p, int row, int col) const {
    return row < p.rows.out_size && col < p.cols.out_size &&
           (!V::kColumns || pixel(p, row, col) < p.pixels);
  }
};

// Walks a team down its column of the tile, kTeamPixels rows at a time: visit(first row, col).
// All threads of a warp make the same calls, so `visit` may use whole-warp operations.
template <typename V, typename Visit>
__device__ __forceinline__ void walk_tile(const Problem& p, const Tiling& t, const Place<V>& place,
                                          Visit&& visit) {
  const int slot = place.team >> t.chunks_log2;
  const int step = t.step(blockDim.x);
  const int col = place.left + (slot & ((1 << t.width_log2) - 1));
  for (int down = 0; down < t.height; down += step) {
    const int row = place.top + down + kTeamPixels * (slot >> t.width_log2);
    bool covered = false;
#pragma unroll
    for (int b = 0; b < kTeamPixels; ++b) covered |= place.covers(p, row + b, col);
    if (__any_sync(kWholeWarp, covered)) visit(row, col);
  }
}

}  // namespace jaxops::deform

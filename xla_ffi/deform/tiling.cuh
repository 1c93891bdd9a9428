// How the work of one item is dealt to blocks and threads.
//
// A team is up to eight adjacent threads that cover one chunk of channels of one pixel; a chunk
// never crosses the boundary of a group. A block owns a 2-D tile of output pixels, so that the
// corners its taps share stay in L1, and as many adjacent chunks as fill a cache line.
#pragma once

#include <cstdlib>
#include "common/launch.cuh"
#include "deform/problem.h"

namespace jaxops::deform {

inline int knob(const char* name, int value) { const char* s = getenv(name); return s ? atoi(s) : value; }  // KNOB

constexpr int kMaxLanesLog2 = 3;
constexpr int kCacheLineBytes = 128;

struct Tiling {
  int lanes_log2;   // threads in a team
  int chunks_log2;  // chunks in a block
  int width_log2, height;
  int chunks_per_run;
  int chunk_blocks, tiles_across, tiles_down;
  int passes = 1;  // blocks that share a tile and its chunks, for the kernel to tell apart

  template <typename V>
  static Tiling of_channels(const Problem& p, int least_lanes_log2, bool fill_lines) {
    Tiling t{};
    t.lanes_log2 = std::clamp(ceil_log2(p.run / V::kWidth), least_lanes_log2, kMaxLanesLog2);
    t.chunks_per_run = ceil_div(p.run, V::kWidth << t.lanes_log2);
    t.chunk_blocks = p.channels / p.run * t.chunks_per_run;
    const int chunk_bytes = sizeof(typename V::T) * V::kWidth << t.lanes_log2;
    while (fill_lines && t.chunk_blocks % 2 == 0 && t.lanes_log2 + t.chunks_log2 < 5 &&
           chunk_bytes << t.chunks_log2 < kCacheLineBytes) {
      t.chunk_blocks /= 2;
      ++t.chunks_log2;
    }
    return t;
  }

  // The output rows that the call's pixels can touch, wherever they start.
  static int rows_covered(const Problem& p) {
    return std::min<int64_t>(p.rows.out_size, ceil_div(p.pixels - 1, p.cols.out_size) + 1);
  }

  void set_tile(const Problem& p, int tile_width_log2, int tile_height) {
    width_log2 = tile_width_log2;
    height = tile_height;
    tiles_across = ceil_div(p.cols.out_size, 1 << width_log2);
    tiles_down = ceil_div(rows_covered(p), height);
  }

  // For kernels whose teams each walk down one column of the tile. Tiles are as tall as they can
  // be while every multiprocessor still gets several blocks.
  void set_walk(const Problem& p, int threads, int max_width_log2, int max_height) {
    const int blocks_wanted = knob("K_BLOCKS", 12) * device_attribute(cudaDevAttrMultiProcessorCount);
    const int pixels_log2 = ceil_log2(threads) - lanes_log2 - chunks_log2;
    const int rows = rows_covered(p);
    const int tile_width_log2 = std::min({std::max(max_width_log2, pixels_log2 - ceil_log2(rows)),
                                          ceil_log2(p.cols.out_size), pixels_log2});
    const int step = 1 << (pixels_log2 - tile_width_log2);
    for (int most = std::max(max_height, step);; most /= 2) {
      set_tile(p, tile_width_log2, ceil_div(ceil_div(rows, ceil_div(rows, most)), step) * step);
      if (most <= step || blocks() * p.items >= blocks_wanted) return;
    }
  }

  int64_t blocks() const { return int64_t{chunk_blocks} * passes * tiles_across * tiles_down; }
};

// A thread's part of its block's tile.
struct Place {
  int lane, team;
  int pass;
  int channel;        // a thread beyond the end of its run stands in for the chunk's first
  bool has_channels;  // false for such a thread
  int top, left;      // the tile's corner
  int64_t first_pixel;

  __device__ Place(const Problem& p, const Tiling& t, int64_t item, int width) {
    lane = threadIdx.x & ((1 << t.lanes_log2) - 1);
    team = threadIdx.x >> t.lanes_log2;
    unsigned rest = blockIdx.x;
    const auto take = [&rest](unsigned extent) {
      const unsigned digit = rest % extent;
      rest /= extent;
      return digit;
    };
    const unsigned chunk =
        (take(t.chunk_blocks) << t.chunks_log2) + (team & ((1 << t.chunks_log2) - 1));
    pass = take(t.passes);
    left = take(t.tiles_across) << t.width_log2;
    first_pixel = p.first_pixel(item);
    top = rest * t.height + (p.start ? static_cast<unsigned>(first_pixel) / p.cols.out_size : 0);
    const int chunk_start = (chunk % t.chunks_per_run << t.lanes_log2) * width;
    has_channels = chunk_start + lane * width < p.run;
    channel = chunk / t.chunks_per_run * p.run + chunk_start + (has_channels ? lane * width : 0);
  }

  // A pixel's place among the call's pixels.
  __device__ int64_t pixel(const Problem& p, int row, int col) const {
    return int64_t{row} * p.cols.out_size + col - first_pixel;
  }

  __device__ bool covers(const Problem& p, int row, int col) const {
    return col < p.cols.out_size && static_cast<uint64_t>(pixel(p, row, col)) < p.pixels;
  }
};

// Walks a team down its column of the tile: visit(row, col, covered). All threads of a warp make
// the same calls, so `visit` may use whole-warp operations.
template <typename Visit>
__device__ __forceinline__ void walk_tile(const Problem& p, const Tiling& t, const Place& place,
                                          Visit&& visit) {
  const int slot = place.team >> t.chunks_log2;
  const int step = blockDim.x >> (t.lanes_log2 + t.chunks_log2 + t.width_log2);
  const int col = place.left + (slot & ((1 << t.width_log2) - 1));
  for (int down = 0; down < t.height; down += step) {
    const int row = place.top + down + (slot >> t.width_log2);
    const bool covered = place.covers(p, row, col);
    if (__any_sync(kWholeWarp, covered)) visit(row, col, covered);
  }
}

}  // namespace jaxops::deform

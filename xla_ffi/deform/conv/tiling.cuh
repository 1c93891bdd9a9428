// The tile scheduler of the depthwise kernels: how the work of one item is divided among blocks and
// threads.
//
// A *lane group* is up to eight adjacent threads, which cover one *chunk* of the channels of one
// pixel. A chunk never crosses the end of a run. A block owns a 2-D tile of output pixels, so that
// the corners that its taps share stay in L1, and as many adjacent chunks as fill a cache line.
#pragma once

#include "core/cuda/launch.cuh"
#include "deform/conv/params.h"

namespace jaxops::deform {

// Kernels hold this many taps of a pixel at a time, which is a 3x3 window. Larger windows take
// several rounds.
constexpr int kTapsPerRound = 9;
// A lane group takes this many pixels at once, one above the other. They share the loads of a fixed
// kernel's weights.
constexpr int kGroupPixels = 2;
// A lane group's room for their tap records. An odd number spreads the groups over the banks of
// shared memory.
constexpr int kGroupRecords = kGroupPixels * kTapsPerRound + 1;
constexpr int kTileWidthLog2 = 3;  // tiles of 8x16 pixels have little halo, and fit in L1
constexpr int kTileHeight = 16;
constexpr int kBlocksPerMultiprocessor = 12;  // at least, so that the last wave is a small part
constexpr int kMaxLanesLog2 = 3;
constexpr int kCacheLineBytes = 128;

enum class BlockChunks { kOne, kFillCacheLines };

struct Tiling {
  int lanes_log2;   // threads in a lane group
  int chunks_log2;  // chunks in a block
  int width_log2, height;
  FastDivmod chunks_per_run, chunk_blocks, tiles_across;
  FastDivmod passes;  // blocks that share a tile and its chunks, each taking some of the taps
  int tiles_down;

  // Divides the channels. With kFillCacheLines, a block takes several narrow chunks.
  template <typename V>
  static Tiling of_channels(const ConvParams& p, int least_lanes_log2, BlockChunks block_chunks) {
    Tiling t{};
    t.lanes_log2 = std::clamp(ceil_log2(p.run / V::kWidth), least_lanes_log2, kMaxLanesLog2);
    t.chunks_per_run = FastDivmod(ceil_div(p.run, V::kWidth << t.lanes_log2));
    const int chunks = p.channels / p.run * t.chunks_per_run.value();
    const int chunk_bytes = sizeof(typename V::T) * V::kWidth << t.lanes_log2;
    while (block_chunks == BlockChunks::kFillCacheLines && (chunks >> t.chunks_log2) % 2 == 0 &&
           1 << (t.lanes_log2 + t.chunks_log2) < kWarpSize &&
           chunk_bytes << t.chunks_log2 < kCacheLineBytes) {
      ++t.chunks_log2;
    }
    t.chunk_blocks = FastDivmod(chunks >> t.chunks_log2);
    return t;
  }

  // The output rows that the call's pixels can touch, wherever they start.
  static int rows_covered(const ConvParams& p) {
    return std::min<int64_t>(p.rows.out_size, ceil_div(p.pixels - 1, p.cols.out_size) + 1);
  }

  void set_tile(const ConvParams& p, int tile_width_log2, int tile_height) {
    width_log2 = tile_width_log2;
    height = tile_height;
    tiles_across = FastDivmod(ceil_div(p.cols.out_size, 1 << width_log2));
    tiles_down = ceil_div(rows_covered(p), height);
  }

  // Chooses the tile for kernels whose lane groups each walk down one column of it. Tiles are as
  // tall as they can be while every multiprocessor still gets several blocks.
  void set_walk(const ConvParams& p, int threads, int max_height,
                int least_width_log2 = kTileWidthLog2) {
    const int blocks_wanted =
        kBlocksPerMultiprocessor * device_attribute(cudaDevAttrMultiProcessorCount);
    const int pixels_log2 = ceil_log2(threads) - lanes_log2 - chunks_log2;
    const int rows = rows_covered(p);
    const int tile_width_log2 =
        std::min({std::max(least_width_log2, pixels_log2 - ceil_log2(ceil_div(rows, kGroupPixels))),
                  ceil_log2(p.cols.out_size), pixels_log2});
    const int step = kGroupPixels << (pixels_log2 - tile_width_log2);
    for (int most = std::max(max_height, step);; most /= 2) {
      set_tile(p, tile_width_log2, ceil_div(ceil_div(rows, ceil_div(rows, most)), step) * step);
      if (most <= step || blocks() * p.items >= blocks_wanted) return;
    }
  }

  // For such a kernel whose blocks have a slow prologue and epilogue, which cost about as much as
  // kOverheadRows rows: chooses the height at which the waves of `resident` blocks end soonest.
  void fit_waves(const ConvParams& p, int threads, int64_t resident) {
    constexpr int kOverheadRows = 6, kTallest = 256;
    const int step = this->step(threads);
    const auto time = [&](int tried) {
      set_tile(p, width_log2, tried);
      return ceil_div(blocks() * p.items, resident) *
             (std::min(tried, rows_covered(p)) + kOverheadRows);
    };
    int best = step;
    for (int tried = 2 * step; tried <= kTallest; tried += step)
      best = time(tried) < time(best) ? tried : best;
    set_tile(p, width_log2, best);
  }

  // The rows that so many threads take at once.
  __host__ __device__ int step(int threads) const {
    return kGroupPixels * (threads >> (lanes_log2 + chunks_log2 + width_log2));
  }

  int64_t blocks() const {
    return int64_t{chunk_blocks.value()} * passes.value() * tiles_across.value() * tiles_down;
  }
};

// A thread's coordinates: its block's tile, and its own channels.
template <typename V>
struct ThreadCoords {
  int lane, lane_group;
  int pass;
  int channel;        // a thread beyond the end of its run stands in for the chunk's first
  bool has_channels;  // false for such a thread
  int top, left;      // the tile's corner
  typename V::Index first_pixel;

  __device__ ThreadCoords(const ConvParams& p, const Tiling& t, int64_t item) {
    lane = threadIdx.x & ((1 << t.lanes_log2) - 1);
    lane_group = threadIdx.x >> t.lanes_log2;
    int rest = blockIdx.x;
    int chunk =
        (t.chunk_blocks.divmod(rest) << t.chunks_log2) + (lane_group & ((1 << t.chunks_log2) - 1));
    pass = t.passes.divmod(rest);
    left = t.tiles_across.divmod(rest) << t.width_log2;
    first_pixel = V::kIm2col ? p.first_pixel(item) : 0;
    top = rest * t.height + static_cast<unsigned>(first_pixel) / p.cols.out_size;
    const int chunk_start = (t.chunks_per_run.divmod(chunk) << t.lanes_log2) * V::kWidth;
    has_channels = chunk_start + lane * V::kWidth < p.run;
    channel = chunk * p.run + chunk_start + (has_channels ? lane * V::kWidth : 0);
  }

  // A pixel's place among the call's pixels.
  __device__ typename V::Index pixel(const ConvParams& p, int row, int col) const {
    return typename V::Index(row) * p.cols.out_size + col - first_pixel;
  }

  // A pixel outside the call locates the taps of a real one, so that it needs no special case.
  __device__ static int clamped_row(const ConvParams& p, int row) {
    return min(row, p.rows.out_size - 1);
  }
  __device__ static int clamped_col(const ConvParams& p, int col) {
    return min(col, p.cols.out_size - 1);
  }

  __device__ bool covers(const ConvParams& p, int row, int col) const {
    return row < p.rows.out_size && col < p.cols.out_size &&
           (!V::kIm2col || pixel(p, row, col) < p.pixels);
  }
};

// Walks a lane group down its column of the tile, kGroupPixels rows at a time, calling visit(first
// row, column). All threads of a warp make the same calls, so `visit` may use warp collectives.
template <typename V, typename Visit>
__device__ __forceinline__ void walk_tile(const ConvParams& p, const Tiling& t,
                                          const ThreadCoords<V>& thread, Visit&& visit) {
  const int slot = thread.lane_group >> t.chunks_log2;
  const int step = t.step(blockDim.x);
  const int col = thread.left + (slot & ((1 << t.width_log2) - 1));
  for (int down = 0; down < t.height; down += step) {
    const int row = thread.top + down + kGroupPixels * (slot >> t.width_log2);
    bool covered = false;
#pragma unroll
    for (int b = 0; b < kGroupPixels; ++b) covered |= thread.covers(p, row + b, col);
    if (__any_sync(kFullWarpMask, covered)) visit(row, col);
  }
}

}  // namespace jaxops::deform

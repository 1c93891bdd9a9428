// The tile scheduler of the sampling kernels: which threads take which points.
//
// A lane group takes a point, and divides its channels among its lanes. A block takes a tile of
// points in a few steps. Nearby points usually read nearby pixels, so tiles are compact in the
// array that the points form, and their taps hit in L1.
#pragma once

#include "core/cuda/warp.cuh"
#include "sampling/grid_sample/points.h"

namespace jaxops::sampling {

constexpr int kThreads = kSumThreads;

// The points are cut into *slices*: the planes of a volume, or bands of an image's rows. In each
// step a block covers a rectangular patch of one slice, and in the next step the same patch of the
// next slice.
struct TileScheduler {
  int lanes_log2, steps;
  int patch_log2[2];  // along x and y
  int extent[2];      // of a slice
  int slice_points, points;
  FastDivmod patches_along[2];
  int tiles;

  TileScheduler(const SampleParams& p, int lanes) : lanes_log2(ceil_log2(lanes)), points(p.points) {
    // Several steps amortise a block's prologue, but small calls take fewer, to fill the device. A
    // patch of at least 8 points across loads whole sectors of coordinates.
    // A step that scatters takes much longer, so fewer of those keep the last wave of blocks short.
    constexpr int kMaxSteps = 8, kMinPatchWidth = 8;
    const int scatter_steps = p.axes == 2 ? 2 : 4;
    const int per_step = kThreads >> lanes_log2, groups = kWarpSize >> lanes_log2;
    const int64_t busy = 8 * device_attribute(cudaDevAttrMultiProcessorCount);
    steps = p.d_x ? scatter_steps : kMaxSteps;
    while (steps > 1 && p.items * p.points < busy * steps * per_step) --steps;
    // A plane is cut into bands, which serve as slices.
    const int across = std::min(std::max(groups, kMinPatchWidth), per_step);
    const bool volume = p.axes == 3 && p.extent[2] > 1;
    const int rows = volume ? p.extent[1] : std::min(per_step / across, p.points / p.extent[0]);
    // A box that tiles would pad by over a quarter is walked as one line.
    if (!cut(p.extent[0], rows, across)) cut(per_step, 1, per_step);
  }

  // Calls body(point, is_real, stored) for the points of this thread's lane group, in this block's
  // tiles. Every thread makes every call, so the body may use warp collectives. A thread that has
  // no point gets point 0, and is_real = false.
  template <typename Points, typename Body>
  __device__ __forceinline__ void for_each_point(const Points& source, Body&& body) const {
    const unsigned group = threadIdx.x >> lanes_log2;
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      int rest = tile;
      const unsigned x =
          (patches_along[0].divmod(rest) << patch_log2[0]) + (group & ((1 << patch_log2[0]) - 1));
      const unsigned y =
          (patches_along[1].divmod(rest) << patch_log2[1]) + (group >> patch_log2[0]);
      // Once past the end it stays there, and so never wraps.
      unsigned next = x < extent[0] && y < extent[1]
                          ? rest * steps * unsigned(slice_points) + y * extent[0] + x
                          : points;
      // Each step loads the next one's coordinates, or it would wait for memory twice.
      auto ahead = source.load(next < points ? next : 0);
      JAXOPS_NO_UNROLL
      for (int left = steps; left > 0; --left) {
        const bool is_real = next < points;
        const int point = is_real ? next : 0;
        const auto stored = ahead;
        next = is_real ? next + slice_points : next;
        if (left > 1 && next < points) ahead = source.load(next);
        body(point, is_real, stored);
      }
    }
  }

  __device__ int lanes() const { return 1 << lanes_log2; }
  __device__ int lane_in_group() const { return threadIdx.x & (lanes() - 1); }

 private:
  // Sets the shape of the slices and patches. Returns whether that adds at most a quarter of
  // padding.
  bool cut(int width, int rows, int across) {
    const int per_step = kThreads >> lanes_log2;
    extent[0] = width, extent[1] = rows, slice_points = width * rows;
    patch_log2[0] = ceil_log2(across), patch_log2[1] = ceil_log2(per_step / across);
    for (int a = 0; a < 2; ++a)
      patches_along[a] = FastDivmod(ceil_div(extent[a], 1 << patch_log2[a]));
    const int64_t slices = ceil_div(points, slice_points), stacks = ceil_div(slices, steps);
    const int64_t count = stacks * patches_along[0].value() * patches_along[1].value();
    steps = ceil_div(slices, stacks);
    tiles = count;
    return 4 * count * steps * per_step <= int64_t{5} * points;
  }
};

}  // namespace jaxops::sampling

// What the three implicit GEMMs of the dense deformable convolution share. Each runs one block of
// kGemmThreads threads on a multiprocessor.
//
// Threads fill the operand tiles in lane groups of eight, each of which covers one 128-byte row of
// a tile.
#pragma once

#include "core/mma/block_gemm.cuh"
#include "deform/conv/tap_record.cuh"
#include "deform/conv/tiling.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {

constexpr int kLaneGroups = kGemmThreads / kTileRowVectors;  // lane groups in a block

// A thread holds one 16-byte vector of channels.
template <typename T>
using DenseVariant = Variant<T, 16 / sizeof(T), true, Weighting::kIm2col>;

// One stage of a pipeline: a tile of each operand.
template <int columns>
struct Stage {
  uint4 a[kGemmRows * kTileRowVectors], b[columns * kTileRowVectors];
};

// With tiles of zeros before the first, a main loop needs no special case for its first step.
template <int vectors>
__device__ __forceinline__ void clear_tile(uint4 (&tile)[vectors]) {
  for (int i = threadIdx.x; i < vectors; i += kGemmThreads) tile[i] = {};
  fence_tile_writes();
}

// Drains the pipeline: multiplies the tiles that the main loop filled last.
template <typename T, int columns>
__device__ __forceinline__ void add_last_step(BlockGemm<T, columns>& gemm, const uint4* a,
                                              const uint4* b) {
  gemm.finish();
  __syncthreads();
  gemm.start(a, b);
  gemm.finish();
}

struct Pixel {
  int row, col;

  __device__ int index(const ConvParams& p) const { return row * p.cols.out_size + col; }
};

// The output pixel with this index, counting down vertical strips of 16 columns. A GEMM tile of
// consecutive indices is then compact, so its taps hit in L1, and no tile is left partly empty at
// the end of a row.
__device__ inline Pixel pixel_in_strips(const ConvParams& p, unsigned index) {
  constexpr int kStripWidth = 16;
  const unsigned left = index / p.rows.out_size / kStripWidth * kStripWidth;
  const unsigned width = min(kStripWidth, p.cols.out_size - left);
  const unsigned in_strip = index - left * p.rows.out_size;
  return {int(in_strip / width), int(left + in_strip % width)};
}

// As with_locator, with or without offsets.
template <typename V, typename Body>
__device__ __forceinline__ void with_dense_locator(const ConvParams& p, const TapLocator& taps,
                                                   Body&& body) {
  if (p.offsets) return with_locator<V>(p, taps, body);
  body([&](int row, int col, int tap) { return taps.locate<float>(row, col, tap, false, false); });
}

// Chooses a split-K factor. Each of `tasks` tiles has `steps` steps, which several blocks may share
// at a cost of `overhead` steps for each. Returns the steps per block with which the last wave ends
// soonest.
inline int64_t steps_per_block(int64_t tasks, int64_t steps, double overhead) {
  const int processors = device_attribute(cudaDevAttrMultiProcessorCount);
  const auto time = [&](int64_t each) {
    return ceil_div(tasks * ceil_div(steps, each), processors) * (each + overhead);
  };
  int64_t best = steps;
  for (int parts = 2; parts <= std::min<int64_t>(steps, processors); ++parts) {
    if (time(ceil_div(steps, parts)) < time(best)) best = ceil_div(steps, parts);
  }
  return best;
}

// Calls `body` with a value of the element type. `buffers` are those that are read by channel.
template <typename Body>
void dispatch_dense(const ConvParams& p, int group_features, std::initializer_list<Batched> buffers,
                    const Body& body) {
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, double>) {
      require(false, "x must not be float64");
    } else {
      constexpr int kWidth = DenseVariant<T>::kWidth;
      require(can_vectorise(p, kWidth, buffers) && group_features % kWidth == 0,
              "arrays must be aligned, groups must hold whole 16-byte vectors of channels and of "
              "features, and an image must have at most 2^27 pixels");
      body(element);
    }
  });
}

}  // namespace jaxops::deform

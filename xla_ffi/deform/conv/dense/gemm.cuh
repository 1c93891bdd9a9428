// What the fused dense kernels share. Each has one block to a multiprocessor.
#pragma once

#include "core/mma/block_gemm.cuh"
#include "deform/conv/tap_record.cuh"
#include "deform/conv/tiling.cuh"
#include "deform/conv/variant.cuh"

namespace jaxops::deform {

constexpr int kTileTeams = kTileThreads / kTileRowVectors;

// A team covers a row of a tile.
template <typename T>
using DenseVariant = Variant<T, 16 / sizeof(T), true, Weighting::kColumns>;

template <int columns>
struct Stage {
  uint4 a[kTileRows * kTileRowVectors], b[columns * kTileRowVectors];

  // So that a loop can multiply the stage before its first, with no special case.
  __device__ void clear() {
    for (int i = threadIdx.x; i < sizeof(Stage) / sizeof(uint4); i += kTileThreads) {
      reinterpret_cast<uint4*>(this)[i] = {};
    }
    publish_tiles();
  }
};

template <typename T, int columns>
__device__ __forceinline__ void add_last_stage(TileProduct<T, columns>& product,
                                               const Stage<columns>& stage) {
  product.finish();
  __syncthreads();
  product.start(stage.a, stage.b);
  product.finish();
}

struct Pixel {
  int row, col;

  __device__ int index(const Problem& p) const { return row * p.cols.out_size + col; }
};

// Pixels are counted down strips: a tile of them is then compact, for L1's sake, and none is left
// part empty at the end of a row.
__device__ inline Pixel pixel_in_strips(const Problem& p, unsigned index) {
  constexpr int kStripWidth = 16;
  const unsigned left = index / p.rows.out_size / kStripWidth * kStripWidth;
  const unsigned width = min(kStripWidth, p.cols.out_size - left);
  const unsigned in_strip = index - left * p.rows.out_size;
  return {int(in_strip / width), int(left + in_strip % width)};
}

// As with_locator, with or without offsets.
template <typename V, typename Body>
__device__ __forceinline__ void with_dense_locator(const Problem& p, const TapLocator& taps,
                                                   Body&& body) {
  if (p.offsets) return with_locator<V>(p, taps, body);
  body([&](int row, int col, int tap) { return taps.locate<float>(row, col, tap, false, false); });
}

// Each of `tasks` has `steps`, which blocks may share at a cost of `overhead` steps each. Returns
// the steps to a block with which the last wave ends soonest.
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
void dispatch_dense(const Problem& p, int group_features, std::initializer_list<Batched> buffers,
                    const Body& body) {
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, double>) {
      require(false, "x must not be float64");
    } else {
      constexpr int kWidth = DenseVariant<T>::kWidth;
      require(can_pack(p, kWidth, buffers) && group_features % kWidth == 0,
              "arrays must be aligned, groups must hold whole 16-byte vectors of channels and of "
              "features, and an image must have at most 2^27 pixels");
      body(element);
    }
  });
}

}  // namespace jaxops::deform

// The gradient of `value` on CUDA. A block scatters one head of a run of queries: all their points,
// or if that would leave the GPU short of blocks, one of several `parts` of them.
#include "core/cuda/binned_scatter.cuh"
#include "deform/attention/math.h"

namespace jaxops::deform {
namespace {

template <typename T, bool kIsBinned>
__global__ void __launch_bounds__(kScatterThreads, kIsBinned ? 4 : 1)
    value_gradient_kernel(const __grid_constant__ AttentionParams p, const FastDivmod heads,
                          const FastDivmod parts, const int part_points) {
  using Real = Accumulator<T>;
  // The last items go first, since L2 still holds the end of the zeroed gradient.
  const int64_t item = p.items - 1 - grid_item();
  if (item < 0) return;
  int run = blockIdx.x;
  const int head = heads.divmod(run), first_point = parts.divmod(run) * part_points;
  const int first_query = run * kScatterTileRows;
  const int64_t first_row = int64_t{first_query} * p.heads + head;
  const AttentionPoints<Real> points(p, item);
  const ScatterTile<T> tile{p.y.item<const T>(item) + first_row * p.channels,
                            p.d_value.contiguous_item<Real>(item) + head * p.channels,
                            unsigned(p.stride()),
                            min(kScatterTileRows, p.queries - first_query),
                            p.channels,
                            min(part_points, p.points - first_point)};
  scatter_tile<kIsBinned>(tile, [&](int query, int index) {
    return points.locate(first_row + int64_t{query} * p.heads, first_point + index).terms();
  });
}

bool is_binned(const AttentionParams& p) {
  return suits_binned_scatter(p.value.dtype, p.channels, p.pixels,
                              p.y.aligned(sizeof(uint4)) && p.d_value.aligned(sizeof(uint4)));
}

}  // namespace

void scatter_value_gradient(const Device& device, const AttentionParams& p) {
  const int64_t tiles = ceil_div(p.queries, kScatterTileRows) * p.heads;
  dispatch_scatter(p.value.dtype, is_binned(p), [&](auto element, auto binned) {
    const auto kernel = value_gradient_kernel<decltype(element), binned>;
    // Several waves of blocks keep the last one from being a long tail.
    constexpr int kWaves = 4;
    const int64_t wanted =
        ceil_div(kWaves * resident_blocks(kernel, kScatterThreads), tiles * p.items);
    const int part_points = round_up(ceil_div(p.points, wanted), binning::kRoundSamples);
    const int parts = ceil_div(p.points, part_points);
    launch(device, kernel, item_grid(tiles * parts, p.items), kScatterThreads, 0, p,
           FastDivmod(p.heads), FastDivmod(parts), part_points);
  });
}

// A group of lanes adds up to 65 terms of a contended pixel. This counts on a quarter of that.
int merged_terms(const AttentionParams& p) { return is_binned(p) ? 16 : 1; }

}  // namespace jaxops::deform

// The two ways in which the weights of forward_wide.cu reach its pipeline. Each sets the shape of
// the kernel's tiles, and has a `Stream` that copies one tile of columns, a step at a time.
#pragma once

#include "core/mma/gather_gemm.cuh"
#include "core/mma/tile_pipeline.cuh"
#include "sparse/conv/implicit_gemm.cuh"

namespace jaxops::sparse {

// A kernel before the convolution lays the weights out as swizzled tiles, and pads and rounds them.
// That serves any call.
template <typename Element, int columns>
struct ArrangedWeights {
  using T = Element;
  using Gemm = GatherGemm<T, columns, kLongestRun, Major::kK>;
  using Pipeline = TilePipeline<columns * kTileRowBytes>;
  static constexpr int kColumns = columns, kTileVectors = columns * kTileRowVectors;
  static constexpr int kMaxWarpgroups = 4;  // as many accumulators as registers allow
  static constexpr int kStepsAhead = 3;     // enough to hide a gather's latency in L2
  static constexpr bool kIsInPlace = false;

  uint4* tiles;  // by kernel, group, tile of columns and step
  int steps, column_tiles;

  __device__ int64_t copy_of(const ConvParams& p, int64_t item) const {
    return item / p.items_per_kernel;
  }

  class Stream {
   public:
    __device__ Stream(const ArrangedWeights& weights, const ConvParams& p, int64_t copy, int group,
                      int column_tile)
        : first_(opaque(weights.tiles +
                        ((copy * p.groups + group) * weights.column_tiles + column_tile) *
                            weights.steps * kTileVectors)) {}

    __device__ void fill(const Pipeline& pipeline, int step, int ahead) const {
      pipeline.fill(first_ + int64_t{step} * kTileVectors, ahead);
    }

   private:
    const uint4* const first_;
  };
};

// A block writes one tile. Adjacent threads read adjacent weights. The kernel also zeroes each
// item's element of `counters`, which saves the tile scheduler a launch.
template <typename T, int columns>
__global__ void __launch_bounds__(columns* kTileRowVectors)
    arrange_tiles_kernel(const __grid_constant__ ConvParams p,
                         const __grid_constant__ ImplicitGemm gemm,
                         const ArrangedWeights<T, columns> weights, int64_t kernels,
                         unsigned* counters) {
  if (grid_item() >= kernels) return;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < p.items_per_kernel;
       i += int64_t{gridDim.x} * blockDim.x) {
    counters[grid_item() * p.items_per_kernel + i] = 0;
  }
  const int row = p.transposed ? threadIdx.x / kTileRowVectors : threadIdx.x % columns;
  const int vector = p.transposed ? threadIdx.x % kTileRowVectors : threadIdx.x / columns;
  const int step = blockIdx.x % weights.steps, matrix = blockIdx.x / weights.steps;
  const int out = matrix % weights.column_tiles * columns + operand_column(row, kLongestRun);
  weights.tiles[(grid_item() * gridDim.x + blockIdx.x) * blockDim.x + swizzled_index(row, vector)] =
      gemm.weight_vector<T>(p, grid_item(), matrix / weights.column_tiles,
                            step * kTileRowVectors + vector, out);
}

constexpr int kInPlaceColumns = 256;

// On Hopper, TMA copies 16-bit weights from where they are, since arranging those of a wide layer
// can take as long as multiplying by them, and tiles this wide gather each row half as often. The
// kernel is a matrix with a row for each tap and input channel. So the forward pass gets N-major
// tiles, and the transposed one K-major tiles.
template <typename Element, Major major>
struct InPlaceWeights {
  using T = Element;
  using Gemm = GatherGemm<T, kInPlaceColumns, kUnpermutedRun, major>;
  using Pipeline = TilePipeline<kInPlaceColumns * kTileRowBytes>;
  static constexpr int kColumns = kInPlaceColumns, kStrip = kTileRowBytes / sizeof(T);
  static constexpr int kMaxWarpgroups = 2;
  static constexpr int kStepsAhead = 2;  // since a step takes longer
  static constexpr bool kIsInPlace = true;

  CUtensorMap map;
  FastDivmod tap_steps;

  static bool suits(const ConvParams& p) {
    return p.ins > 0 && p.ins % kStrip == 0 && p.outs % kColumns == 0 &&
           p.kernel.aligned(sizeof(uint4)) && p.kernels() <= INT32_MAX &&
           int64_t{p.taps} * p.outs <= INT32_MAX;
  }

  explicit InPlaceWeights(const ConvParams& p) : tap_steps(p.ins / kStrip) {
    const auto [rows, width] = major == Major::kN ? std::pair{p.ins, p.out_channels()}
                                                  : std::pair{p.outs, p.in_channels()};
    const MatrixStack stack{p.kernel.data, uint64_t(p.kernels()), uint64_t(p.taps) * rows,
                            uint64_t(width / kStrip)};
    map = major == Major::kN ? tensor_map(stack, kStrip, kColumns / kStrip)
                             : tensor_map(stack, kColumns, 1);
  }

  __device__ int64_t copy_of(const ConvParams& p, int64_t item) const {
    const int64_t size = int64_t{p.taps} * p.ins * p.out_channels();
    return (p.kernel.item<const T>(item) - p.kernel.item<const T>(0)) / size;
  }

  class Stream {
   public:
    __device__ Stream(const InPlaceWeights& weights, const ConvParams& p, int64_t copy, int group,
                      int column_tile)
        : weights_(weights), p_(p) {
      const int first_out = column_tile * kColumns;
      first_ = major == Major::kN ? BoxCorner{0, (group * p.outs + first_out) / kStrip, int(copy)}
                                  : BoxCorner{first_out, group * p.ins / kStrip, int(copy)};
    }

    __device__ void fill(const Pipeline& pipeline, int step, int ahead) const {
      const int strip = weights_.tap_steps.divmod(step);
      const int tap = p_.flipped ? p_.taps - 1 - step : step;
      BoxCorner corner = first_;
      corner.row += major == Major::kN ? tap * p_.ins + strip * kStrip : tap * p_.outs;
      corner.strip += major == Major::kN ? 0 : strip;
      pipeline.fill(&weights_.map, corner, ahead);
    }

   private:
    const InPlaceWeights& weights_;
    const ConvParams& p_;
    BoxCorner first_;
  };
};

}  // namespace jaxops::sparse

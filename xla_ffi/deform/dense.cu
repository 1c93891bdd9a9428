// The fused dense forward pass: parallel over kernels, feature groups, pixels and features.
//
// A block owns kTileRows pixels and up to 256 features. For each chunk of channels and each tap it
// samples a tile into shared memory; the tensor cores multiply the tile before while its loads fly.
#include <cuda_pipeline.h>

#include "common/tile_product.cuh"
#include "deform/record.cuh"
#include "deform/tiling.cuh"
#include "deform/variant.cuh"

namespace jaxops::deform {
namespace {

// Pixels are counted down strips of this width, image after image: a tile is then compact, for
// L1's sake, and none is left part empty at the end of a row or an image.
constexpr int kStripWidth = 16;
constexpr int kTeams = kTileThreads / kTileRowVectors;
constexpr int kTeamRows = kTileRows / kTeams;

template <typename T>
using DenseVariant = Variant<T, 16 / sizeof(T), true, Weighting::kColumns>;

struct Layout {
  int64_t kernels, items_per_kernel;
  int group_features, features;
  Divisor feature_tiles, groups;
  int taps_per_round;
};

template <int columns>
struct Stage {
  uint4 samples[kTileRows * kTileRowVectors], weights[columns * kTileRowVectors];
};

template <typename T, int columns>
struct Shared {
  Stage<columns> stages[2];
  const T* x[kTileRows];
  T* y[kTileRows];  // null for a row past the last pixel
  // The records follow, by tap and row.
};

struct Pixel {
  int64_t item;
  int row, col;
};

__device__ Pixel pixel_in_strips(const Problem& p, int64_t index) {
  const unsigned rest = index % p.pixels;
  const unsigned left = rest / p.rows.out_size / kStripWidth * kStripWidth;
  const unsigned width = min(kStripWidth, p.cols.out_size - left);
  const unsigned in_strip = rest - left * p.rows.out_size;
  return {index / p.pixels, int(in_strip / width), int(left + in_strip % width)};
}

template <typename T, int columns>
__global__ void __launch_bounds__(kTileThreads, 1)
    dense_kernel(const __grid_constant__ Problem p, const Layout layout,
                 const __grid_constant__ Batched y) {
  using V = DenseVariant<T>;
  if (grid_item() >= layout.kernels) return;
  auto& shared = *reinterpret_cast<Shared<T, columns>*>(aligned_for_tiles(dynamic_shared<char>()));
  CellRecord<V>* const records = reinterpret_cast<CellRecord<V>*>(&shared + 1);

  int tile = blockIdx.x;
  const int first_feature = layout.feature_tiles.take(tile) * columns;
  const int group = layout.groups.take(tile);
  const int features = min(columns, layout.group_features - first_feature);
  const int64_t first_item = grid_item() * layout.items_per_kernel;
  const int64_t index = int64_t{tile} * kTileRows + threadIdx.x % kTileRows;
  const int64_t last = layout.items_per_kernel * p.pixels - 1;
  const Pixel own = pixel_in_strips(p, first_item * p.pixels + min(index, last));
  const int group_feature = group * layout.group_features + first_feature;
  if (threadIdx.x < kTileRows) {
    const int64_t place = (int64_t{own.row} * p.cols.out_size + own.col) * layout.features;
    shared.x[threadIdx.x] = p.x.item<const T>(own.item);
    shared.y[threadIdx.x] =
        index <= last ? y.own_item<T>(own.item) + place + group_feature : nullptr;
  }
  // The first step multiplies an empty stage, so that the loop needs no special case.
  for (int i = threadIdx.x; i < sizeof(Stage<columns>) / sizeof(uint4); i += kTileThreads) {
    reinterpret_cast<uint4*>(&shared.stages[1])[i] = {};
  }
  TileProduct<T, columns> product;

  const int lane = threadIdx.x % kTileRowVectors, team = threadIdx.x / kTileRowVectors;
  const int width = p.column_width.value();
  const int64_t feature_stride = int64_t{p.taps} * width;
  const T* const kernel =
      p.kernel.item<const T>(first_item) + (group_feature + team) * feature_stride;
  int stage = 0;
  for (int run = 0; run < width; run += p.run) {
    for (int first = 0; first < p.taps; first += layout.taps_per_round) {
      const int count = min(layout.taps_per_round, p.taps - first);
      const TapLocator taps(p, own.item, group * width + run);
      for (unsigned i = threadIdx.x; i < count * kTileRows; i += kTileThreads) {
        const Tap<float> tap =
            taps.locate<float>(own.row, own.col, first + i / kTileRows, bool{p.offsets}, false);
        records[i] = CellRecord<V>::of(tap.image, p.cols.size, tap.mask);
      }
      publish_tiles();

      for (int chunk = 0; chunk < p.run; chunk += kTileRowVectors * V::kWidth) {
        const bool has_channels = chunk + lane * V::kWidth < p.run;
        const int channel = run + chunk + lane * V::kWidth;  // within the group
#pragma unroll 1
        for (int k = 0; k < count; ++k, stage ^= 1) {
          Stage<columns>&next = shared.stages[stage], &ready = shared.stages[stage ^ 1];
          CellRecord<V> record[kTeamRows] = {};
          Patch<V> patch[kTeamRows];
#pragma unroll
          for (int r = 0; r < kTeamRows; ++r) {
            const int row = team + r * kTeams;
            if (has_channels) record[r] = records[k * kTileRows + row];
            patch[r].load({shared.x[row], p.cols.size, p.channels, group * width + channel},
                          record[r]);
          }
          const T* const source = kernel + int64_t{first + k} * width + channel;
#pragma unroll
          for (int row = 0; row < columns; row += kTeams) {
            uint4* const target = next.weights + tile_vector(team + row, lane);
            if (has_channels && team + row < features) {
              __pipeline_memcpy_async(target, source + row * feature_stride, sizeof(uint4));
            } else {
              *target = {};
            }
          }
          __pipeline_commit();
          product.add(ready.samples, ready.weights);
#pragma unroll
          for (int r = 0; r < kTeamRows; ++r) {
            next.samples[tile_vector(team + r * kTeams, lane)] =
                tile_bits<T>(patch[r].blend(record[r]));
          }
          __pipeline_wait_prior(0);
          publish_tiles();
        }
      }
    }
  }
  product.add(shared.stages[stage ^ 1].samples, shared.stages[stage ^ 1].weights);
  product.for_each_pair([&](int row, int column, const Pack<float, 2>& pair) {
    if (shared.y[row] && column < features) store_pack(shared.y[row] + column, pair);
  });
}

// Takes the widest tile that the features fill more than half of, and that shared memory holds.
template <typename T, int columns>
void launch_dense(const Device& device, const Problem& p, Layout layout, const Batched& y) {
  constexpr int kFixedBytes = sizeof(Shared<T, columns>) + kTileAlignment;
  constexpr int kBytesPerTap = kTileRows * sizeof(CellRecord<DenseVariant<T>>);
  const int fitting =
      (device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kFixedBytes) / kBytesPerTap;
  const int64_t tiles =
      ceil_div(layout.items_per_kernel * p.pixels, kTileRows) * layout.groups.value();
  if constexpr (columns > kTeams) {
    // Narrower tiles sample more often, but may occupy multiprocessors that would idle.
    const int64_t narrower = tiles * ceil_div(layout.group_features, columns / 2) * layout.kernels;
    if (layout.group_features <= columns / 2 || fitting < 1 ||
        narrower <= device_attribute(cudaDevAttrMultiProcessorCount)) {
      return launch_dense<T, columns / 2>(device, p, layout, y);
    }
  }
  layout.taps_per_round = std::min({p.taps, kTapsPerRound, fitting});
  layout.feature_tiles = Divisor(ceil_div(layout.group_features, columns));
  launch(device, dense_kernel<T, columns>,
         item_grid(tiles * layout.feature_tiles.value(), layout.kernels), kTileThreads,
         kFixedBytes + layout.taps_per_round * kBytesPerTap, p, layout, y);
}

}  // namespace

void fused_dense_forward(const Device& device, const Problem& p, int group_features,
                         const Batched& y) {
  Layout layout{};
  layout.items_per_kernel = p.kernel.sharing(p.items);
  layout.kernels = p.items / layout.items_per_kernel;
  layout.groups = Divisor(p.column_width.divide(p.channels));
  layout.group_features = group_features;
  layout.features = group_features * layout.groups.value();
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, double>) {
      require(false, "x must not be float64");
    } else {
      require(can_pack(p, DenseVariant<T>::kWidth, {p.x, p.kernel, y}) && group_features % 2 == 0,
              "x, kernel and y must be aligned, groups must hold whole 16-byte vectors of channels "
              "and pairs of features, and an image must have at most 2^27 pixels");
      launch_dense<T, 256>(device, p, layout, y);
    }
  });
}

}  // namespace jaxops::deform

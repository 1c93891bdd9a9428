// The fused dense forward pass: parallel over kernels, feature groups, pixels and features.
//
// A block owns kTileRows pixels and up to 256 features. For each chunk of channels and each tap it
// samples a tile into shared memory; the tensor cores multiply the tile before while its loads fly.
#include "deform/conv/dense/gemm.cuh"

namespace jaxops::deform {
namespace {

constexpr int kTeamPixelRows = kTileRows / kTileTeams;

struct Layout {
  int64_t kernels, items_per_kernel;
  int group_features, features;
  Divisor feature_tiles, groups;
  int taps_per_round;
  int64_t feature_bytes;  // of the kernel
};

template <typename T, int columns>
struct Shared {
  Stage<columns> stages[2];
  const T* x[kTileRows];
  T* y[kTileRows];  // null for a row past the last pixel
  // The records follow, by tap and row.
};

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
  const int64_t item = first_item + min(index, last) / p.pixels;
  const Pixel own = pixel_in_strips(p, min(index, last) % p.pixels);
  const int group_feature = group * layout.group_features + first_feature;
  if (threadIdx.x < kTileRows) {
    const int64_t place = int64_t{own.index(p)} * layout.features;
    shared.x[threadIdx.x] = p.x.item<const T>(item);
    shared.y[threadIdx.x] = index <= last ? y.own_item<T>(item) + place + group_feature : nullptr;
  }
  shared.stages[1].clear();
  TileProduct<T, columns> product;

  const int lane = threadIdx.x % kTileRowVectors, team = threadIdx.x / kTileRowVectors;
  const int width = p.column_width.value(), own_vector = tile_vector(team, lane);
  const int64_t feature_stride = int64_t{p.taps} * width;
  const T* const kernel =
      p.kernel.item<const T>(first_item) + (group_feature + team) * feature_stride;
  int stage = 0;
  for (int run = 0; run < width; run += p.run) {
    for (int first = 0; first < p.taps; first += layout.taps_per_round) {
      const int count = min(layout.taps_per_round, p.taps - first);
      with_dense_locator<V>(p, {p, item, group * width + run}, [&](auto locate) {
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < count * kTileRows; i += kTileThreads) {
          const Tap<float> tap = locate(own.row, own.col, first + i / kTileRows);
          records[i] = CellRecord<V>::of(tap.image, p.cols.size, tap.mask);
        }
      });
      __syncthreads();

      for (int chunk = 0; chunk < p.run; chunk += kTileRowVectors * V::kWidth) {
        // A thread beyond the run's channels reads no corners, and its weights are 0.
        const bool has_channels = chunk + lane * V::kWidth < p.run;
        const int channel = run + chunk + lane * V::kWidth;  // within the group
        const auto plane = [&](int row) {
          return Plane<V, const T>(shared.x[row], p.cols.size, p.channels, group * width + channel);
        };
        const Plane<V, const T> x[] = {plane(team), plane(team + kTileTeams)};
        const char* source =
            reinterpret_cast<const char*>(kernel + int64_t{first} * width + channel);
        const int rows_left = has_channels ? features - team : 0;
#pragma unroll 1
        for (int k = 0; k < count; ++k, stage ^= 1, source += width * sizeof(T)) {
          Stage<columns>&next = shared.stages[stage], &ready = shared.stages[stage ^ 1];
          CellRecord<V> record[kTeamPixelRows] = {};
          Patch<V> patch[kTeamPixelRows];
#pragma unroll
          for (int r = 0; r < kTeamPixelRows; ++r) {
            if (has_channels) record[r] = records[k * kTileRows + team + r * kTileTeams];
            patch[r].template load<true>(x[r], record[r]);
          }
          product.finish();
          __syncthreads();
          product.start(ready.a, ready.b);
          const SharedAddress weights = shared_address(next.b + own_vector);
#pragma unroll
          for (int row = 0; row < columns; row += kTileTeams) {
            copy_vector(weights + row * kTileRowBytes, opaque(source) + row * layout.feature_bytes,
                        row < rows_left);
          }
          close_copies();
#pragma unroll
          for (int r = 0; r < kTeamPixelRows; ++r) {
            next.a[own_vector + r * kTileThreads] = tile_bits<T>(patch[r].blend(record[r]));
          }
          await_copies<0>();
          publish_tiles();
        }
      }
    }
  }
  add_last_stage(product, shared.stages[stage ^ 1]);
  product.for_each_pair([&](int row, int column, const Pack<float, 2>& pair) {
    if (shared.y[row] && column < features) store_pack(shared.y[row] + column, pair);
  });
}

// Takes the widest tile that the features fill more than half of, and that shared memory holds.
template <typename T, int columns>
void launch_dense(const Device& device, const Problem& p, Layout layout, const Batched& y) {
  constexpr int kFixedBytes = sizeof(Shared<T, columns>) + kTileAlignment;
  constexpr int kBytesPerTap = kTileRows * sizeof(CellRecord<DenseVariant<T>>);
  const int fitting = (max_shared_bytes_per_block() - kFixedBytes) / kBytesPerTap;
  const int64_t tiles =
      ceil_div(layout.items_per_kernel * p.pixels, kTileRows) * layout.groups.value();
  if constexpr (columns > kTileTeams) {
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
  layout.feature_bytes = product({p.taps, p.column_width.value(), byte_width(p.x.dtype)});
  layout.features = group_features * layout.groups.value();
  dispatch_dense(p, group_features, {p.x, p.kernel, y},
                 [&](auto element) { launch_dense<decltype(element), 256>(device, p, layout, y); });
}

}  // namespace jaxops::deform

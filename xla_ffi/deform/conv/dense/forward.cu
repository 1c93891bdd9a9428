// The dense deformable convolution as an implicit GEMM:
//   y[pixel, f] = sum over (tap, c) of sample[pixel, tap, c] * kernel[f, tap, c].
//
// It is parallel over kernels, feature groups, pixels and features. A block owns kGemmRows pixels
// and up to 256 features. One step of K is a tap and 128 bytes of channels. While the tensor cores
// multiply one step, the threads sample the tile of A for the next. Meanwhile the corners and the
// weights of the step after that are on their way, so the weights have three stages and A has two.
#include "deform/conv/dense/faces.cuh"

namespace jaxops::deform {
namespace {

constexpr int kRowsPerGroup = kGemmRows / kLaneGroups;  // of the tile of A

struct Layout {
  int64_t kernels, items_per_kernel;  // items that share a kernel are rows of one GEMM
  int group_features, features;
  FastDivmod feature_tiles, groups;
  int taps_per_round;
  int64_t feature_bytes;  // between two features in the kernel
};

template <typename T, int columns>
struct Shared {
  uint4 a[2][kGemmRows * kTileRowVectors], b[3][columns * kTileRowVectors];
  const T* x[kGemmRows];
  T* y[kGemmRows];  // null for a row past the last pixel
  // The records follow, by tap, face and row.
};

// Locates `count` taps, from `first` on, for the run of channels that starts at `channel`. A thread
// does so for its own pixel, which is row `threadIdx.x % kGemmRows` of the tile.
template <typename V, typename Params, typename Place>
__device__ __forceinline__ void record_taps(const Params& p, int64_t item, int channel,
                                            const Place& own, int first, int count,
                                            CellRecord<V>* records) {
  Faces<Params>::template with_recorder<V>(p, item, channel, own, [&](auto record) {
#pragma unroll 1
    for (unsigned k = threadIdx.x / kGemmRows; k < count; k += kGemmThreads / kGemmRows)
      record(first + k, records + k * Faces<Params>::kCount * kGemmRows + threadIdx.x % kGemmRows);
  });
  __syncthreads();
}

// Starts copying this thread's vectors of a tile of weights. Rows from `rows_left` on are
// zero-filled.
template <int columns>
__device__ __forceinline__ void copy_weights(uint4* target, const char* source,
                                             int64_t feature_bytes, int rows_left) {
  const SharedAddress weights = shared_address(target);
#pragma unroll
  for (int row = 0; row < columns; row += kLaneGroups) {
    async_copy_vector(weights + row * kTileRowBytes, opaque(source) + row * feature_bytes,
                      row < rows_left);
  }
  commit_async_copies();
}

template <typename T, int columns, typename Params>
__global__ void __launch_bounds__(kGemmThreads, 1)
    dense_kernel(const __grid_constant__ Params p, const Layout layout,
                 const __grid_constant__ Batched y) {
  using V = DenseVariant<T>;
  // Only the narrowest tile leaves the registers to have both faces of a volume in flight.
  constexpr int kFaces = Faces<Params>::kCount, kEarlyFaces = columns == kLaneGroups ? kFaces : 1;
  if (grid_item() >= layout.kernels) return;
  auto& shared = *reinterpret_cast<Shared<T, columns>*>(aligned_for_tiles(dynamic_shared<char>()));
  CellRecord<V>* const records = reinterpret_cast<CellRecord<V>*>(&shared + 1);

  // The tile scheduler: find the block's features and pixels, and each row's place in x and y.
  int tile = blockIdx.x;
  const int first_feature = layout.feature_tiles.divmod(tile) * columns;
  const int group = layout.groups.divmod(tile);
  const int features = min(columns, layout.group_features - first_feature);
  const int64_t first_item = grid_item() * layout.items_per_kernel;
  const int64_t index = int64_t{tile} * kGemmRows + threadIdx.x % kGemmRows;
  const int64_t last = layout.items_per_kernel * p.pixels - 1;
  const int64_t item = first_item + min(index, last) / p.pixels;
  const auto own = Faces<Params>::place(p, min(index, last) % p.pixels);
  const int group_feature = group * layout.group_features + first_feature;
  if (threadIdx.x < kGemmRows) {
    const int64_t place = int64_t{own.index(p)} * layout.features;
    shared.x[threadIdx.x] = p.x.template item<const T>(item);
    shared.y[threadIdx.x] =
        index <= last ? y.contiguous_item<T>(item) + place + group_feature : nullptr;
  }
  clear_tile(shared.a[1]), clear_tile(shared.b[2]);
  BlockGemm<T, columns> gemm;

  // The main loop, over runs, rounds of taps, chunks of channels, and taps.
  const int lane = threadIdx.x % kTileRowVectors, lane_group = threadIdx.x / kTileRowVectors;
  const int width = p.column_width.value(), own_vector = swizzled_index(lane_group, lane);
  const int64_t feature_stride = int64_t{p.taps} * width;
  const T* const kernel =
      p.kernel.template item<const T>(first_item) + (group_feature + lane_group) * feature_stride;
  int a_stage = 0, b_stage = 0, last_b_stage = 2;
  for (int run = 0; run < width; run += p.run) {
    for (int first = 0; first < p.taps; first += layout.taps_per_round) {
      const int count = min(layout.taps_per_round, p.taps - first);
      record_taps(p, item, group * width + run, own, first, count, records);

      for (int chunk = 0; chunk < p.run; chunk += kTileRowVectors * V::kWidth) {
        // A thread beyond the run's channels reads no corners, and its weights are 0.
        const bool has_channels = chunk + lane * V::kWidth < p.run;
        const int channel = run + chunk + lane * V::kWidth;  // within the group
        const auto plane = [&](int row) {
          return Plane<V, const T>(shared.x[row], p.cols.size, p.channels, group * width + channel);
        };
        const Plane<V, const T> x[] = {plane(lane_group), plane(lane_group + kLaneGroups)};
        const char* source =
            reinterpret_cast<const char*>(kernel + int64_t{first} * width + channel);
        const int rows_left = has_channels ? features - lane_group : 0;
#pragma unroll 1
        for (int k = 0; k < count; ++k, source += width * sizeof(T)) {
          // Issue this step's loads. The stage of its weights was last read three steps ago.
          copy_weights<columns>(shared.b[b_stage] + own_vector, source, layout.feature_bytes,
                                rows_left);
          CellRecord<V> record[kFaces][kRowsPerGroup] = {};
          CornerValues<V> patch[kFaces][kRowsPerGroup];
#pragma unroll
          for (int face = 0; face < kFaces; ++face) {
#pragma unroll
            for (int r = 0; r < kRowsPerGroup; ++r) {
              const int row = lane_group + r * kLaneGroups;
              if (has_channels) record[face][r] = records[(k * kFaces + face) * kGemmRows + row];
              if (face < kEarlyFaces) patch[face][r].template load<true>(x[r], record[face][r]);
            }
          }
          // Once this step's tile of A is free, start the MMA on the step before, and fill it.
          gemm.finish();
          __syncthreads();
          gemm.start(shared.a[a_stage ^ 1], shared.b[last_b_stage]);
#pragma unroll
          for (int r = 0; r < kRowsPerGroup; ++r) {
            ChannelVector<V> sample{};
#pragma unroll
            for (int face = 0; face < kFaces; ++face) {
              if (face >= kEarlyFaces) patch[face][r].load(x[r], record[face][r]);
              patch[face][r].add_blend(sample, record[face][r]);
            }
            shared.a[a_stage][own_vector + r * kGemmThreads] = operand_bits<T>(sample);
          }
          wait_async_copies<0>();
          fence_tile_writes();
          a_stage ^= 1, last_b_stage = b_stage, b_stage = b_stage < 2 ? b_stage + 1 : 0;
        }
      }
    }
  }
  add_last_step(gemm, shared.a[a_stage ^ 1], shared.b[last_b_stage]);

  // The epilogue: store the accumulators straight to y.
  gemm.for_each_pair([&](int row, int column, const Vector<float, 2>& pair) {
    if (shared.y[row] && column < features) store_vector(shared.y[row] + column, pair);
  });
}

// Takes the widest tile that the features fill more than half of, and that shared memory holds.
template <typename T, int columns, typename Params>
void launch_dense(const Device& device, const Params& p, Layout layout, const Batched& y) {
  constexpr int kFixedBytes = sizeof(Shared<T, columns>) + kTileAlignment;
  constexpr int kBytesPerTap =
      Faces<Params>::kCount * kGemmRows * sizeof(CellRecord<DenseVariant<T>>);
  const int fitting = (max_shared_bytes_per_block() - kFixedBytes) / kBytesPerTap;
  const int64_t tiles =
      ceil_div(layout.items_per_kernel * p.pixels, kGemmRows) * layout.groups.value();
  if constexpr (columns > kLaneGroups) {
    // Narrower tiles sample more often, but may occupy multiprocessors that would idle.
    const int64_t narrower = tiles * ceil_div(layout.group_features, columns / 2) * layout.kernels;
    if (layout.group_features <= columns / 2 || fitting < 1 ||
        narrower <= device_attribute(cudaDevAttrMultiProcessorCount)) {
      return launch_dense<T, columns / 2>(device, p, layout, y);
    }
  }
  layout.taps_per_round = std::min({p.taps, kTapsPerRound, fitting});
  layout.feature_tiles = FastDivmod(ceil_div(layout.group_features, columns));
  launch(device, dense_kernel<T, columns, Params>,
         item_grid(tiles * layout.feature_tiles.value(), layout.kernels), kGemmThreads,
         kFixedBytes + layout.taps_per_round * kBytesPerTap, p, layout, y);
}

}  // namespace

template <typename Params>
void fused_dense_forward(const Device& device, const Params& p, int group_features,
                         const Batched& y) {
  Layout layout{};
  layout.items_per_kernel = p.kernel.sharing(p.items);
  layout.kernels = p.items / layout.items_per_kernel;
  layout.groups = FastDivmod(p.column_width.divide(p.channels));
  layout.group_features = group_features;
  layout.feature_bytes = product({p.taps, p.column_width.value(), byte_width(p.x.dtype)});
  layout.features = group_features * layout.groups.value();
  // With a volume's second face, a wider tile would spill registers.
  constexpr int kMostColumns = 256 / Faces<Params>::kCount;
  dispatch_dense(Faces<Params>::as_image(p), group_features, {p.x, p.kernel, y}, [&](auto element) {
    launch_dense<decltype(element), kMostColumns>(device, p, layout, y);
  });
}

template void fused_dense_forward(const Device&, const ConvParams&, int, const Batched&);
template void fused_dense_forward(const Device&, const VolumeParams&, int, const Batched&);

}  // namespace jaxops::deform

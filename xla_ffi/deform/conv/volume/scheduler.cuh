// The tile scheduler of the kernels for volumes, and the loop over taps that they share.
//
// A *lane group* is four or eight adjacent threads, which cover one *chunk* of the channels of one
// output voxel. A chunk never crosses the end of a run. A block takes some *tiles* of 64 voxels.
// Those are cubes, one behind another, so that the corners that their taps share stay in L1. For
// im2col, whose calls cover a range of voxels, they are ranges too.
#pragma once

#include "core/cuda/warp.cuh"
#include "deform/conv/volume/math.h"

namespace jaxops::deform {

constexpr int kVolumeThreads = 512;
constexpr int kCubeSide = 4, kTileVoxels = kCubeSide * kCubeSide * kCubeSide;

// An output voxel of a tile. One beyond the call's stands in for its first, and is not `covered`.
struct TileVoxel {
  Voxel voxel;
  bool covered;
  int64_t pixel;  // counts from the call's first
};

struct VolumeTiling {
  int lanes;
  int block_chunks = 1;  // adjacent lane groups take so many adjacent chunks of one voxel
  FastDivmod chunks_per_run, chunk_blocks;
  FastDivmod passes;  // blocks that share their tiles and chunks, each taking some of the taps
  int taps_per_pass;
  int cubes_deep, cubes_across;
  int64_t tiles;
  int tiles_per_block = 1;

  // A thread holds `width` channels.
  VolumeTiling(const VolumeParams& p, int width, int most_taps_per_pass)
      : lanes(p.run <= 4 * width ? 4 : 8),
        chunks_per_run(ceil_div(p.run, lanes * width)),
        chunk_blocks(p.channels / p.run * chunks_per_run.value()),
        passes(ceil_div(p.taps, most_taps_per_pass)),
        taps_per_pass(most_taps_per_pass),
        cubes_deep(ceil_div(p.planes.out_size, kCubeSide)),
        cubes_across(ceil_div(p.cols.out_size, kCubeSide)),
        tiles(p.weighting == Weighting::kIm2col
                  ? ceil_div(p.pixels, kTileVoxels)
                  : ceil_div(p.rows.out_size, kCubeSide) * cubes_across * cubes_deep) {}

  // Chunks of half a cache line go in pairs. Alone, they would all lie in the same banks of L1.
  void pair_narrow_chunks(int vector_bytes) {
    if (lanes * vector_bytes > 64 || chunk_blocks.value() % 2 != 0) return;
    block_chunks = 2;
    chunk_blocks = FastDivmod(chunk_blocks.value() / 2);
  }

  // Enough blocks to fill a GPU several times, and beyond that longer ones.
  void lengthen_blocks(const VolumeParams& p, int most_tiles) {
    constexpr int kBlocksPerMultiprocessor = 12;
    const int64_t enough =
        kBlocksPerMultiprocessor * device_attribute(cudaDevAttrMultiProcessorCount);
    tiles_per_block = std::clamp<int64_t>(blocks() * p.items / enough, 1, most_tiles);
  }

  // For a kernel whose lane groups each take one voxel at a time.
  int threads() const { return std::min(kTileVoxels * lanes * block_chunks, kVolumeThreads); }

  int64_t blocks() const {
    return product({ceil_div(tiles, tiles_per_block), chunk_blocks.value(), passes.value()});
  }
  dim3 grid(const VolumeParams& p) const { return item_grid(blocks(), p.items); }

  // `first` is the call's first voxel.
  __device__ TileVoxel voxel(const VolumeParams& p, int64_t tile, int place, int64_t first) const {
    if (p.weighting == Weighting::kIm2col) {
      const bool covered = tile * kTileVoxels + place < p.pixels;
      const int64_t pixel = covered ? tile * kTileVoxels + place : 0;
      return {Voxel::with_index(p, first + pixel), covered, pixel};
    }
    const int64_t column = tile / cubes_deep;
    const Voxel own{int(tile % cubes_deep) * kCubeSide + place / (kCubeSide * kCubeSide),
                    int(column / cubes_across) * kCubeSide + place / kCubeSide % kCubeSide,
                    int(column % cubes_across) * kCubeSide + place % kCubeSide};
    const bool covered =
        own.plane < p.planes.out_size && own.row < p.rows.out_size && own.col < p.cols.out_size;
    return covered ? TileVoxel{own, true, own.index(p)} : TileVoxel{};
  }
};

// The taps of a pass, unless the kernel has a limit of its own. A call of im2col has too few voxels
// to fill the GPU, and no sum over the taps, so its blocks take one round of them each.
inline int independent_taps(const VolumeParams& p) {
  return p.weighting == Weighting::kIm2col ? 8 : p.taps;
}

// A located tap, in two parts that are each one vector in shared memory.
struct alignas(16) CornerPlaces {
  int64_t offset;  // of corner 0 in x, which may lie outside
  unsigned inside, is_invalid;
};

template <typename Real>
struct alignas(16) CornerShares {
  Interpolator<Real, 3, 2> trilinear;
  Real mask;
};

template <typename Real>
struct VolumeRecord : CornerPlaces, CornerShares<Real> {
  using CornerShares<Real>::trilinear;
  using CornerShares<Real>::mask;

  __device__ Vector<Real, kVolumeCorners> weights() const {
    return corner_weights(trilinear, mask);
  }
  __device__ VolumeTap<Real> tap() const {
    return {{0, 0, 0, inside, trilinear}, mask, bool(is_invalid)};
  }
};

// One thread's part in a block's work. All threads of a block make each call together.
template <typename T, int kWidth>
class VolumeThread {
 public:
  using Real = Accumulator<T>;
  using Values = Vector<Real, kWidth>;
  using Record = VolumeRecord<Real>;

  const int64_t item = grid_item();
  int lane, first_tap, end_tap;
  int64_t first_tile;
  int channel;        // a thread beyond the end of its run stands in for the chunk's first
  bool has_channels;  // false for such a thread

  TileVoxel current;
  bool active;  // it has channels, and its voxel is covered

  __device__ VolumeThread(const VolumeParams& p, const VolumeTiling& tiling)
      : p_(p), tiling_(tiling) {
    lane = threadIdx.x & (tiling.lanes - 1);
    int rest = blockIdx.x;
    int chunk = tiling.chunk_blocks.divmod(rest) * tiling.block_chunks +
                (threadIdx.x & tiling.lanes ? tiling.block_chunks - 1 : 0);
    first_tap = tiling.passes.divmod(rest) * tiling.taps_per_pass;
    end_tap = min(first_tap + tiling.taps_per_pass, p.taps);
    first_tile = int64_t{rest} * tiling.tiles_per_block;
    const int start = tiling.chunks_per_run.divmod(chunk) * tiling.lanes * kWidth;
    has_channels = start + lane * kWidth < p.run;
    channel = chunk * p.run + start + (has_channels ? lane * kWidth : 0);
  }

  // Calls visit() once for each voxel of this lane group.
  template <typename Visit>
  __device__ __forceinline__ void for_each_voxel(const Visit& visit) {
    const int64_t first = p_.first_pixel(item);
    const int64_t end_tile = min(first_tile + tiling_.tiles_per_block, tiling_.tiles);
    const int voxel_threads = tiling_.lanes * tiling_.block_chunks;
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      for (int step = 0; step < kTileVoxels; step += blockDim.x / voxel_threads) {
        current = tiling_.voxel(p_, tile, step + threadIdx.x / voxel_threads, first);
        active = current.covered && has_channels;
        if (__any_sync(kFullWarpMask, current.covered)) visit();
      }
    }
  }

  // Calls visit(tap, record) for the taps of the current voxel. Locating a tap costs far more than
  // reading its corners, so each lane of a group locates one for them all.
  template <bool kBackward, typename Visit>
  __device__ __forceinline__ void for_each_tap(const VolumeTapLocator& taps, const Visit& visit) {
    __shared__ CornerPlaces places[kVolumeThreads];
    __shared__ CornerShares<Real> shares[kVolumeThreads];
    for (int first = first_tap; first < end_tap; first += tiling_.lanes) {
      VolumeTap<Real> tap = taps.locate<Real>(current.voxel, min(first + lane, end_tap - 1));
      if constexpr (kBackward) tap = for_backward(tap);
      const int64_t corner = tap.image.inside ? corner_index(p_, tap.image, 0) : 0;
      __syncwarp();
      places[threadIdx.x] = {corner * p_.channels, tap.image.inside, tap.is_invalid};
      shares[threadIdx.x] = {tap.image.trilinear, tap.mask};
      __syncwarp();
      const int count = min(tiling_.lanes, end_tap - first);
      for (int i = 0, own = threadIdx.x - lane; i < count; ++i, ++own)
        visit(first + i, Record{places[own], shares[own]});
    }
  }

  // How far corner k lies from corner 0, in elements of x.
  __device__ int64_t corner_step(int k) const {
    return ((int64_t{k / 4} * p_.rows.size + k / 2 % 2) * p_.cols.size + k % 2) * p_.channels;
  }

  // `x` points to this thread's channels. A corner outside the volume is 0.
  __device__ __forceinline__ void load_corners(const T* x, const Record& record,
                                               Values (&corners)[kVolumeCorners]) const {
#pragma unroll
    for (int k = 0; k < kVolumeCorners; ++k)
      corners[k] = load_vector<kWidth>(x + record.offset + corner_step(k), record.inside >> k & 1);
  }

  // The place of this thread's channels of a tap, in the output or its cotangent.
  __device__ int64_t out_offset(int tap) const { return out_offset(current.pixel, tap); }
  __device__ int64_t out_offset(int64_t pixel, int tap) const {
    return pixel * p_.out_pixel_stride() + p_.out_channel_offset(channel) + p_.out_tap_offset(tap);
  }

  // Multiplies by the tap's weights, if there is a kernel. `kernel` is the item's.
  __device__ Values weighed(const Values& values, const T* kernel, int tap) const {
    if (p_.weighting != Weighting::kFixed) return values;
    return values * load_vector<kWidth>(kernel + int64_t{tap} * p_.channels + channel);
  }

 private:
  const VolumeParams& p_;
  const VolumeTiling& tiling_;
};

template <typename Real, int kWidth>
__device__ __forceinline__ Vector<Real, kWidth> blend_corners(
    const Vector<Real, kWidth> (&corners)[kVolumeCorners],
    const Vector<Real, kVolumeCorners>& weights) {
  Vector<Real, kWidth> sum{};
#pragma unroll
  for (int k = 0; k < kVolumeCorners; ++k) multiply_add(sum, weights.at[k], corners[k]);
  return sum;
}

// Calls body(element, width), where the width is an integral constant: 4 if the runs divide into
// aligned vectors of so many channels, and otherwise 1. `buffers` are those accessed by channel.
template <typename Body>
void dispatch_volume(const VolumeParams& p, std::initializer_list<Batched> buffers,
                     const Body& body) {
  const bool is_aligned = std::all_of(buffers.begin(), buffers.end(),
                                      [](const Batched& b) { return b.aligned(kVectorBytes); });
  dispatch_float(p.x.dtype, [&](auto element) {
    if constexpr (sizeof(element) < sizeof(double)) {
      if (is_aligned && p.run % 4 == 0) return body(element, std::integral_constant<int, 4>{});
    }
    body(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace jaxops::deform

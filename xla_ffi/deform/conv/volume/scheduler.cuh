// The tile scheduler of the kernels for volumes, and the loop over taps that they share.
//
// A *lane group* is four or eight adjacent threads, which cover one *chunk* of the channels of one
// output voxel. A chunk never crosses the end of a run. A block takes one chunk of some *tiles* of
// 64 voxels. Those are cubes, so that the corners that their taps share stay in L1. For im2col,
// whose calls cover a range of voxels, they are ranges too.
#pragma once

#include "core/cuda/warp.cuh"
#include "deform/conv/volume/math.h"

namespace jaxops::deform {

constexpr int kVolumeThreads = 256;
constexpr int kCubeSide = 4, kTileVoxels = kCubeSide * kCubeSide * kCubeSide;

struct VolumeTiling {
  int lanes;
  FastDivmod chunks_per_run, chunks;
  FastDivmod passes;  // blocks that share their tiles and chunk, each taking some of the taps
  int taps_per_pass;
  int cubes_across, cubes_down;
  int64_t tiles;
  int tiles_per_block = 1;

  // A thread holds `width` channels.
  VolumeTiling(const VolumeParams& p, int width, int most_taps_per_pass)
      : lanes(p.run <= 4 * width ? 4 : 8),
        chunks_per_run(ceil_div(p.run, lanes * width)),
        chunks(p.channels / p.run * chunks_per_run.value()),
        passes(ceil_div(p.taps, most_taps_per_pass)),
        taps_per_pass(most_taps_per_pass),
        cubes_across(ceil_div(p.cols.out_size, kCubeSide)),
        cubes_down(ceil_div(p.rows.out_size, kCubeSide)),
        tiles(p.weighting == Weighting::kIm2col
                  ? ceil_div(p.pixels, kTileVoxels)
                  : ceil_div(p.planes.out_size, kCubeSide) * cubes_down * cubes_across) {}

  dim3 grid(const VolumeParams& p) const {
    return item_grid(product({ceil_div(tiles, tiles_per_block), chunks.value(), passes.value()}),
                     p.items);
  }
};

// The taps of a pass, unless the kernel has a limit of its own. A call of im2col has too few voxels
// to fill the GPU, and no sum over the taps, so its blocks take one round of them each.
inline int independent_taps(const VolumeParams& p) {
  return p.weighting == Weighting::kIm2col ? 8 : p.taps;
}

// A located tap in shared memory. Locating it costs far more than reading its corners, so each lane
// of a group locates one tap for them all.
template <typename Real>
struct alignas(16) VolumeRecord {
  int64_t offset;  // of corner 0 in x, which may lie outside
  uint16_t inside;
  bool is_invalid;
  Interpolator<Real, 3, 2> trilinear;
  Real mask;

  __device__ Vector<Real, kVolumeCorners> weights() const {
    return corner_weights(trilinear, mask);
  }
  __device__ VolumeTap<Real> tap() const {
    return {{0, 0, 0, inside, trilinear}, mask, is_invalid};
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
  int channel;        // a thread beyond the end of its run stands in for the chunk's first
  bool has_channels;  // false for such a thread

  // The current output voxel. One beyond the call's stands in for its first, and is not `active`.
  int64_t pixel;  // counts from the call's first
  bool covered, active;

  __device__ VolumeThread(const VolumeParams& p, const VolumeTiling& tiling)
      : p_(p), tiling_(tiling) {
    lane = threadIdx.x & (tiling.lanes - 1);
    int rest = blockIdx.x;
    int chunk = tiling.chunks.divmod(rest);
    first_tap = tiling.passes.divmod(rest) * tiling.taps_per_pass;
    end_tap = min(first_tap + tiling.taps_per_pass, p.taps);
    first_tile_ = int64_t{rest} * tiling.tiles_per_block;
    const int start = tiling.chunks_per_run.divmod(chunk) * tiling.lanes * kWidth;
    has_channels = start + lane * kWidth < p.run;
    channel = chunk * p.run + start + (has_channels ? lane * kWidth : 0);
  }

  // Calls visit() once for each voxel of this lane group.
  template <typename Visit>
  __device__ __forceinline__ void for_each_voxel(const Visit& visit) {
    const int64_t first = p_.first_pixel(item);
    const int64_t end_tile = min(first_tile_ + tiling_.tiles_per_block, tiling_.tiles);
    for (int64_t tile = first_tile_; tile < end_tile; ++tile) {
      for (int step = 0; step < kTileVoxels; step += kVolumeThreads / tiling_.lanes) {
        move_to(tile, step + threadIdx.x / tiling_.lanes, first);
        if (__any_sync(kFullWarpMask, covered)) visit();
      }
    }
  }

  // Calls visit(tap, record) for the taps of the current voxel.
  template <bool kBackward, typename Visit>
  __device__ __forceinline__ void for_each_tap(const VolumeTapLocator& taps, const Visit& visit) {
    __shared__ Record records[kVolumeThreads];
    for (int first = first_tap; first < end_tap; first += tiling_.lanes) {
      VolumeTap<Real> tap = taps.locate<Real>(voxel_, min(first + lane, end_tap - 1));
      if constexpr (kBackward) tap = for_backward(tap);
      const int64_t corner = tap.image.inside ? corner_index(p_, tap.image, 0) : 0;
      __syncwarp();
      records[threadIdx.x] = {corner * p_.channels, uint16_t(tap.image.inside), tap.is_invalid,
                              tap.image.trilinear, tap.mask};
      __syncwarp();
      const int count = min(tiling_.lanes, end_tap - first);
      for (int i = 0; i < count; ++i) visit(first + i, Record(records[threadIdx.x - lane + i]));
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
  __device__ int64_t out_offset(int tap) const {
    return pixel * p_.out_pixel_stride() + p_.out_channel_offset(channel) + p_.out_tap_offset(tap);
  }

  // Multiplies by the tap's weights, if there is a kernel. `kernel` is the item's.
  __device__ Values weighed(const Values& values, const T* kernel, int tap) const {
    if (p_.weighting != Weighting::kFixed) return values;
    return values * load_vector<kWidth>(kernel + int64_t{tap} * p_.channels + channel);
  }

 private:
  __device__ __forceinline__ void move_to(int64_t tile, int place, int64_t first) {
    if (p_.weighting == Weighting::kIm2col) {
      covered = tile * kTileVoxels + place < p_.pixels;
      pixel = covered ? tile * kTileVoxels + place : 0;
      voxel_ = Voxel::with_index(p_, first + pixel);
    } else {
      const int64_t row_of_cubes = tile / tiling_.cubes_across;
      voxel_ = {
          int(row_of_cubes / tiling_.cubes_down) * kCubeSide + place / (kCubeSide * kCubeSide),
          int(row_of_cubes % tiling_.cubes_down) * kCubeSide + place / kCubeSide % kCubeSide,
          int(tile % tiling_.cubes_across) * kCubeSide + place % kCubeSide};
      covered = voxel_.plane < p_.planes.out_size && voxel_.row < p_.rows.out_size &&
                voxel_.col < p_.cols.out_size;
      if (!covered) voxel_ = {};
      pixel = voxel_.index(p_);
    }
    active = covered && has_channels;
  }

  const VolumeParams& p_;
  const VolumeTiling& tiling_;
  int64_t first_tile_;
  Voxel voxel_;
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

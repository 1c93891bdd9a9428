// The gradient of x, for volumes on CUDA:
//   d_x[corner j, c] += b_j * mask * weight[k, c] * dy[o, c].
//
// It is parallel over items, tiles of output voxels, chunks of channels and passes of taps. An
// atomic for each corner would bound the time. So, as in ../sorted_taps.cuh, a block sorts its taps
// by cell, and a lane group sums in registers while the cell stays the same.
#include "core/cuda/block_bins.cuh"
#include "deform/conv/volume/scheduler.cuh"

namespace jaxops::deform {
namespace {

constexpr int kThreads = 256, kBins = 2048;

// The taps of a pass: a 3x3x3 window, or as many as Turing's shared memory holds.
template <typename Real>
constexpr int kPassTaps = sizeof(Real) == 4 ? 27 : 14;

// An *entry* names a tap of a voxel: (voxel within the tile) * kPassTaps + (tap within the pass).
template <typename Real>
struct Shared {
  static constexpr int kEntries = kTileVoxels * kPassTaps<Real>;
  CornerShares<Real> shares[kEntries];
  int64_t cells[kEntries];  // the number of corner 0 in x, and below it VolumeCell::inside
  uint16_t bin_of[kEntries], sorted[kEntries];
  TileVoxel voxels[kTileVoxels];
  BlockBins<kThreads, kBins> bins;
};

constexpr int64_t kCellStep = 1 << kVolumeCorners;  // from a cell to its right-hand neighbour

// Cells that are side by side get adjacent bins, and those that a tile usually reaches all differ.
// The bins repeat after 7 planes, and unless the call is im2col, a plane has room for 12 rows.
// Cells that share a bin cost time but not accuracy.
template <typename Real>
__device__ __forceinline__ unsigned bin_of_cell(const VolumeParams& p,
                                                const VolumeCell<Real>& cell) {
  constexpr unsigned kPlaneBins = kBins / 7, kCubeRowBins = kPlaneBins / 12;
  const unsigned row_bins =
      p.weighting == Weighting::kIm2col ? min(p.cols.size, kTileVoxels) + 2 : kCubeRowBins;
  return (cell.plane * kPlaneBins + cell.row * row_bins + cell.col) % kBins;
}

// The prologue: locates the tile's taps, and sorts those that read anything. Returns their number.
template <typename Thread, typename Real>
__device__ __forceinline__ int sort_taps(const VolumeParams& p, const VolumeTiling& tiling,
                                         const Thread& thread, Shared<Real>& shared) {
  constexpr uint16_t kNoBin = 0xffff;
  if (threadIdx.x < kTileVoxels) {
    shared.voxels[threadIdx.x] =
        tiling.voxel(p, thread.first_tile, threadIdx.x, p.first_pixel(thread.item));
  }
  shared.bins.clear();
  const VolumeTapLocator taps(p, thread.item, thread.channel);
  JAXOPS_NO_UNROLL
  for (unsigned entry = threadIdx.x; entry < shared.kEntries; entry += kThreads) {
    const TileVoxel& own = shared.voxels[entry / kPassTaps<Real>];
    const int index = thread.first_tap + entry % kPassTaps<Real>;
    shared.bin_of[entry] = kNoBin;
    if (!own.covered || index >= thread.end_tap) continue;
    const VolumeTap<Real> tap = for_backward(taps.locate<Real>(own.voxel, index));
    if (!tap.image.inside) continue;
    shared.shares[entry] = {tap.image.trilinear, tap.mask};
    shared.cells[entry] = corner_index(p, tap.image, 0) * kCellStep + tap.image.inside;
    shared.bins.count(shared.bin_of[entry] = bin_of_cell(p, tap.image));
  }
  const int total = shared.bins.finish_counting();
  for (unsigned entry = threadIdx.x; entry < shared.kEntries; entry += kThreads) {
    if (shared.bin_of[entry] != kNoBin)
      shared.sorted[shared.bins.take_place(shared.bin_of[entry])] = entry;
  }
  __syncthreads();
  return total;
}

// A lane group's sums for the corners of its current cell, which are not yet added to d_x.
template <typename Thread>
class CubeAccumulator {
 public:
  using Real = typename Thread::Real;
  using Values = typename Thread::Values;

  __device__ CubeAccumulator(const VolumeParams& p, const Thread& thread, Real* d_x)
      : p_(p), thread_(thread), d_x_(opaque(d_x + thread.channel)) {}

  __device__ __forceinline__ void add(int64_t cell, const CornerShares<Real>& shares,
                                      const Values& values) {
    if (cell != cell_) move_to(cell);
    const auto weights = corner_weights(shares.trilinear, shares.mask);
#pragma unroll
    for (int k = 0; k < kVolumeCorners; ++k) multiply_add(sums_[k], weights.at[k], values);
  }

  __device__ __forceinline__ void close() { move_to(0); }

 private:
  // Flushes the corners that the next cell does not share, and makes that cell current.
  __device__ __forceinline__ void move_to(int64_t cell) {
    constexpr unsigned kLeftFace = 0x55, kAllCorners = 0xff;
    const int64_t index = cell_ >> kVolumeCorners;
    // Numbers also follow each other across the end of a row, but there the flags disagree.
    const bool is_neighbour =
        cell >> kVolumeCorners == index + 1 && (cell & kLeftFace) == (cell_ >> 1 & kLeftFace);
    const unsigned leaving =
        thread_.has_channels ? cell_ & (is_neighbour ? kLeftFace : kAllCorners) : 0;
    Real* const first = d_x_ + index * p_.channels;
#pragma unroll
    for (int k = 0; k < kVolumeCorners; ++k)
      atomic_add_vector(first + thread_.corner_step(k), sums_[k], leaving & 1 << k);
#pragma unroll
    for (int k = 0; k < kVolumeCorners; k += 2) {
      sums_[k] = is_neighbour ? sums_[k + 1] : Values{};
      sums_[k + 1] = {};
    }
    cell_ = cell;
  }

  const VolumeParams& p_;
  const Thread& thread_;
  Real* const d_x_;
  int64_t cell_ = 0;
  Values sums_[kVolumeCorners] = {};
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 3)
    volume_scatter_kernel(const __grid_constant__ VolumeParams p,
                          const __grid_constant__ VolumeTiling tiling,
                          const __grid_constant__ ConvGradients g) {
  using Real = Accumulator<T>;
  using Values = Vector<Real, kWidth>;
  const VolumeThread<T, kWidth> thread(p, tiling);
  if (thread.item >= p.items) return;
  auto& shared = *dynamic_shared<Shared<Real>>();
  const int total = sort_taps(p, tiling, thread, shared);

  const T* const kernel = p.kernel.item<const T>(thread.item);
  const T* const d_out = g.d_out.item<const T>(thread.item);
  const auto cotangent_of = [&](unsigned entry) {
    const int tap = thread.first_tap + entry % kPassTaps<Real>;
    const int64_t pixel = shared.voxels[entry / kPassTaps<Real>].pixel;
    return thread.weighed(load_vector<kWidth>(d_out + thread.out_offset(pixel, tap)), kernel, tap);
  };

  // The main loop, over this lane group's range of the sorted taps, two at a time.
  CubeAccumulator cube(p, thread, g.d_x.contiguous_item<Real>(thread.item));
  const int groups = kThreads / tiling.lanes, group = threadIdx.x / tiling.lanes;
  const int end = (group + 1) * total / groups;
  JAXOPS_NO_UNROLL
  for (int next = group * total / groups; next < end; next += 2) {
    const unsigned first = shared.sorted[next], second = shared.sorted[min(next + 1, end - 1)];
    const Values cotangents[] = {cotangent_of(first), cotangent_of(second)};
    cube.add(shared.cells[first], shared.shares[first], cotangents[0]);
    if (next + 1 < end) cube.add(shared.cells[second], shared.shares[second], cotangents[1]);
  }
  cube.close();
}

}  // namespace

void input_gradient(const Device& device, const VolumeParams& p, const ConvGradients& g) {
  dispatch_volume(p, {p.kernel, g.d_out, g.d_x}, [&](auto element, auto width) {
    using Real = Accumulator<decltype(element)>;
    VolumeTiling tiling(p, width, kPassTaps<Real>);
    // Half the taps find fewer to share a cell with, but may occupy multiprocessors that would
    // idle.
    if (tiling.blocks() * p.items <= device_attribute(cudaDevAttrMultiProcessorCount))
      tiling = {p, width, int(ceil_div(kPassTaps<Real>, 2))};
    launch(device, volume_scatter_kernel<decltype(element), decltype(width)::value>, tiling.grid(p),
           kThreads, sizeof(Shared<Real>), p, tiling, g);
  });
}

}  // namespace jaxops::deform

// The gradients of the offsets, the mask and a depthwise kernel, for volumes on CUDA. ../params.h
// has the formulas. It is parallel as forward.cu is.
//
// For each tap, a thread takes the corners' dot products with the cotangent over its own channels,
// and turns them into its share of the tap's four gradients. Shuffles add up the group's shares.
// Each warp sums d_kernel in shared memory of its own, so a larger window takes several passes.
#include "deform/conv/sum_over_group.cuh"
#include "deform/conv/volume/scheduler.cuh"

namespace jaxops::deform {
namespace {

constexpr int kMaxLanes = 8;
constexpr int kSummedTaps = 27;  // a 3x3x3 window
// Two such blocks fit a multiprocessor, and their sums leave most of its L1.
constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

template <typename Values>
class KernelSums {
 public:
  __device__ KernelSums(const VolumeTiling& tiling, bool is_needed)
      : sums_(dynamic_shared<Values>()), lanes_(tiling.lanes * tiling.block_chunks) {
    for (int i = threadIdx.x; is_needed && i < kSize; i += kThreads) sums_[i] = {};
    __syncthreads();
  }

  static constexpr int kSize = kWarps * kSummedTaps * kMaxLanes;

  // Adds the terms of all the warp's lane groups. `tap` counts within the pass.
  __device__ __forceinline__ void add(int tap, Values terms) const {
    for (int step = lanes_; step < kWarpSize; step *= 2) {
#pragma unroll
      for (auto& term : terms.at) term += __shfl_xor_sync(kFullWarpMask, term, step);
    }
    const int lane = threadIdx.x % kWarpSize;
    if (lane < lanes_) at(threadIdx.x / kWarpSize, tap, lane) += terms;
  }

  // The epilogue: each lane group adds up some taps over the warps, and adds those to d_kernel.
  template <typename Thread, typename Real>
  __device__ __forceinline__ void flush(const VolumeParams& p, const Thread& thread,
                                        Real* d_kernel) const {
    __syncthreads();
    const int tap = threadIdx.x / lanes_;
    static_assert(kThreads / kMaxLanes >= kSummedTaps);
    if (thread.first_tap + tap >= thread.end_tap || !thread.has_channels) return;
    Values total{};
    for (int warp = 0; warp < kWarps; ++warp) total += at(warp, tap, threadIdx.x % lanes_);
    atomic_add_vector(d_kernel + int64_t{thread.first_tap + tap} * p.channels + thread.channel,
                      total);
  }

 private:
  __device__ Values& at(int warp, int tap, int lane) const {
    return sums_[(warp * kSummedTaps + tap) * kMaxLanes + lane];
  }

  Values* const sums_;
  const int lanes_;  // that take one voxel
};

// With `has_parts`, a group's channels span several chunks, so each adds its part to a zeroed
// result.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    volume_gather_kernel(const __grid_constant__ VolumeParams p,
                         const __grid_constant__ VolumeTiling tiling,
                         const __grid_constant__ ConvGradients g, const bool has_parts) {
  using Real = Accumulator<T>;
  using Values = Vector<Real, kWidth>;
  VolumeThread<T, kWidth> thread(p, tiling);
  if (thread.item >= p.items) return;
  const VolumeTapLocator taps(p, thread.item, thread.channel);
  const T* const x = opaque(p.x.item<const T>(thread.item) + thread.channel);
  const T* const kernel = p.kernel.item<const T>(thread.item);
  const T* const d_out = g.d_out.item<const T>(thread.item);
  T* const columns = g.clean_columns.contiguous_item<T>(thread.item);
  const KernelSums<Values> kernel_sums(tiling, bool{g.d_kernel});
  // Lanes 0 to 2 write the components of the offset's gradient, and lane 3 the mask's.
  const bool writes_mask = thread.lane == 3;
  const Batched& own_result = writes_mask ? g.d_mask : g.d_offsets;
  Real* const result = thread.lane > 3 || !own_result
                           ? nullptr
                           : own_result.contiguous_item<Real>(thread.item) + thread.lane % 3;

  thread.for_each_voxel([&] {
    thread.template for_each_tap<true>(taps, [&](int tap, const auto& record) {
      Values corners[kVolumeCorners];
      thread.load_corners(x, record, corners);
      const Values cotangent = load_vector<kWidth>(d_out + thread.out_offset(tap));
      if (g.d_kernel || columns) {
        const Values sample = blend_corners(corners, record.weights());
        if (columns && thread.active) store_vector(columns + thread.out_offset(tap), sample);
        if (g.d_kernel)
          kernel_sums.add(tap - thread.first_tap, thread.active ? cotangent * sample : Values{});
      }

      const Values weighed = thread.weighed(cotangent, kernel, tap);
      Vector<Real, kVolumeCorners> dots;
#pragma unroll
      for (int k = 0; k < kVolumeCorners; ++k) dots.at[k] = dot(weighed, corners[k]);
      const Vector<Real, 4> share = volume_gradient(record.tap(), dots, any_nonzero(cotangent));
      const Real sum = sum_four_over_group(thread.active ? share : Vector<Real, 4>{}, thread.lane,
                                           tiling.lanes == kMaxLanes ? 3 : 2);
      if (!result || !thread.current.covered) return;
      Real* const address =
          result + taps.offset_index(thread.current.pixel, tap) * (writes_mask ? 1 : 3);
      if (has_parts) {
        atomicAdd(address, sum);
      } else {
        *address = sum;
      }
    });
  });
  if (g.d_kernel) kernel_sums.flush(p, thread, g.d_kernel.item<Real>(thread.item));
}

}  // namespace

void other_gradients(const Device& device, const VolumeParams& p, const ConvGradients& g, Call&) {
  // With long blocks, few add to d_kernel. The limit keeps each float32 sum short.
  constexpr int kMostTiles = 64;
  const auto by_channel = {p.x, p.kernel, g.d_out, g.d_kernel, g.clean_columns};
  dispatch_volume(p, by_channel, [&](auto element, auto width) {
    using T = decltype(element);
    using Values = Vector<Accumulator<T>, decltype(width)::value>;
    VolumeTiling tiling(p, width, g.d_kernel ? kSummedTaps : independent_taps(p));
    const bool has_parts = tiling.chunk_blocks.value() > p.offset_groups;
    if (!g.d_kernel || tiling.lanes < kMaxLanes) tiling.pair_narrow_chunks(width * sizeof(T));
    tiling.lengthen_blocks(p, kMostTiles);
    for (const Batched& result : {g.d_offsets, g.d_mask}) {
      if (result && has_parts) device.zero(result.data, p.items * result.bytes_per_item);
    }
    launch(device, volume_gather_kernel<T, decltype(width)::value>, tiling.grid(p), kThreads,
           g.d_kernel ? KernelSums<Values>::kSize * sizeof(Values) : 0, p, tiling, g, has_parts);
  });
}

}  // namespace jaxops::deform

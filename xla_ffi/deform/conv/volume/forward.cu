// The forward pass of the depthwise ops and of im2col, for volumes on CUDA. It is parallel over
// items, tiles of output voxels, and chunks of channels (scheduler.cuh).
#include "deform/conv/volume/scheduler.cuh"

namespace jaxops::deform {
namespace {

template <typename T, int kWidth>
__global__ void __launch_bounds__(kVolumeThreads, sizeof(T) < 8 ? 2 : 1)
    volume_forward_kernel(const __grid_constant__ VolumeParams p,
                          const __grid_constant__ VolumeTiling tiling,
                          const __grid_constant__ Batched out) {
  using Values = typename VolumeThread<T, kWidth>::Values;
  VolumeThread<T, kWidth> thread(p, tiling);
  if (thread.item >= p.items) return;
  const VolumeTapLocator taps(p, thread.item, thread.channel);
  const T* const x = opaque(p.x.item<const T>(thread.item) + thread.channel);
  const T* const kernel = p.kernel.item<const T>(thread.item);
  T* const y = out.contiguous_item<T>(thread.item);

  thread.for_each_voxel([&] {
    Values sum{};
    thread.template for_each_tap<false>(taps, [&](int tap, const auto& record) {
      Values corners[kVolumeCorners];
      thread.load_corners(x, record, corners);
      const Values sample = blend_corners(corners, record.weights());
      if (p.weighting != Weighting::kIm2col) {
        sum += thread.weighed(sample, kernel, tap);
      } else if (thread.active) {
        store_vector(y + thread.out_offset(tap), sample);
      }
    });
    if (p.weighting != Weighting::kIm2col && thread.active)
      store_vector(y + thread.out_offset(0), sum);
  });
}

}  // namespace

void forward(const Device& device, const VolumeParams& p, const Batched& out) {
  dispatch_volume(p, {p.x, p.kernel, out}, [&](auto element, auto width) {
    constexpr int kMostTiles = 8;  // beyond which few more corners hit in L1
    VolumeTiling tiling(p, width, independent_taps(p));
    tiling.pair_narrow_chunks(width * sizeof(element));
    tiling.lengthen_blocks(p, kMostTiles);
    launch(device, volume_forward_kernel<decltype(element), decltype(width)::value>, tiling.grid(p),
           tiling.threads(), 0, p, tiling, out);
  });
}

}  // namespace jaxops::deform

// The gradient of x, for volumes on CUDA:
//   d_x[corner j, c] += b_j * mask * weight[k, c] * dy[o, c].
// It is parallel as forward.cu is, with one vector atomic for each corner.
#include "deform/conv/volume/scheduler.cuh"

namespace jaxops::deform {
namespace {

template <typename T, int kWidth>
__global__ void __launch_bounds__(kVolumeThreads)
    volume_scatter_kernel(const __grid_constant__ VolumeParams p,
                          const __grid_constant__ VolumeTiling tiling,
                          const __grid_constant__ ConvGradients g) {
  using Real = Accumulator<T>;
  using Values = Vector<Real, kWidth>;
  VolumeThread<T, kWidth> thread(p, tiling);
  if (thread.item >= p.items) return;
  const VolumeTapLocator taps(p, thread.item, thread.channel);
  const T* const kernel = p.kernel.item<const T>(thread.item);
  const T* const d_out = g.d_out.item<const T>(thread.item);
  Real* const d_x = opaque(g.d_x.contiguous_item<Real>(thread.item) + thread.channel);

  thread.for_each_voxel([&] {
    thread.template for_each_tap<true>(taps, [&](int tap, const auto& record) {
      const Values cotangent =
          thread.weighed(load_vector<kWidth>(d_out + thread.out_offset(tap)), kernel, tap);
      const auto weights = record.weights();
#pragma unroll
      for (int k = 0; k < kVolumeCorners; ++k) {
        atomic_add_vector(d_x + record.offset + thread.corner_step(k),
                          cotangent * filled<Values>(weights.at[k]),
                          thread.active && (record.inside >> k & 1));
      }
    });
  });
}

}  // namespace

void input_gradient(const Device& device, const VolumeParams& p, const ConvGradients& g) {
  dispatch_volume(p, {p.kernel, g.d_out, g.d_x}, [&](auto element, auto width) {
    const VolumeTiling tiling(p, width, independent_taps(p));
    launch(device, volume_scatter_kernel<decltype(element), decltype(width)::value>, tiling.grid(p),
           kVolumeThreads, 0, p, tiling, g);
  });
}

}  // namespace jaxops::deform

// The samplers' backward pass on CUDA. Only the image's gradient uses atomics.
#include "sampling/grid_sample/scheduler.cuh"

namespace jaxops::sampling {
namespace {

constexpr int kRgbRun = 6;  // the floats of two taps side by side

__device__ Pack<float, kRgbRun>* rgb_runs() {
  __shared__ Pack<float, kRgbRun> runs[2 * kThreads];
  return runs + 2 * (threadIdx.x - threadIdx.x % kWarpSize);
}

// An atomic costs by the sector, so the warp deals its runs out to adjacent lanes.
template <typename Stencil>
__device__ __forceinline__ void scatter_rgb(float* d_x, uint32_t row_stride, const Stencil& stencil,
                                            const Pack<float, 3>& cotangent) {
  const unsigned lane = threadIdx.x % kWarpSize;
  unsigned present = 0;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Pack<float, kRgbRun> run;
#pragma unroll
    for (int i = 0; i < kRgbRun; ++i)
      run.at[i] = stencil.weight(2 * row + i / 3) * cotangent.at[i % 3];
    rgb_runs()[row * kWarpSize + lane] = run;
    present |= (stencil.has(2 * row) | stencil.has(2 * row + 1) << 1) << 2 * row;
  }
  __syncwarp();
  // Five whole runs at a time, so that none is split between two instructions.
  constexpr int kAtOnce = kWarpSize / kRgbRun;
  const unsigned i = lane % kRgbRun;
#pragma unroll
  for (int first = 0; first < kWarpSize; first += kAtOnce) {
    const unsigned owner = first + lane / kRgbRun;
    const uint32_t offset = __shfl_sync(kWholeWarp, stencil.offset(0), owner) + i;
    const unsigned wanted = __shfl_sync(kWholeWarp, present, owner) >> (i / 3);
    if (lane >= kAtOnce * kRgbRun || owner >= kWarpSize) continue;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Pack<float, 1> value{rgb_runs()[row * kWarpSize + owner].at[i]};
      atomic_add_pack(d_x + (offset + row * row_stride), value, wanted >> 2 * row & 1);
    }
  }
  __syncwarp();
}

template <typename V, bool kScatters>
__global__ void __launch_bounds__(kThreads)
    blend_backward_kernel(const __grid_constant__ Sampling p, const __grid_constant__ V v,
                          const Sums<typename V::Real, kCameraNumbers> d_camera) {
  using T = typename V::T;
  using Real = typename V::Real;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto points = v.points.on(p, item);
  const T* const x = opaque(p.x.item<const T>(item));
  const T* const dy = opaque(p.dy.item<const T>(item));
  Real* const d_x = opaque(p.d_x.own_item<Real>(item));
  const bool gathers = V::kTaps > 1 && (p.d_coordinates || p.d_camera);

  CameraTerms<Real> terms = {};
  v.walk.over(points, [&](int point, bool real, const auto& stored) {
    const auto place = points.place(stored, point);
    Position<Real, V::Points::kAxes> gradient;
    with_stencil<V::kTaps>(v.image, place.position, real && !place.lost, [&](const auto& stencil) {
      Real dots[V::kStencilSize] = {};
      bool has_cotangent = false;
      v.over_channels(p, [&](int first) {
        const auto cotangent = V::load(dy + (typename V::Index(point) * p.channels + first), true);
        v.expect(dy, typename V::Index(point) * p.channels + first);
        if (gathers) {
          v.expect(x, stencil.offset(V::kStencilSize - 1) + first);
#pragma unroll
          for (int tap = 0; tap < V::kStencilSize; ++tap) {
            dots[tap] +=
                dot(cotangent, V::load(x + (stencil.offset(tap) + first), stencil.has(tap)));
          }
          has_cotangent |= any_nonzero(cotangent);
        }
        if (!kScatters || !p.d_x) return;
        if constexpr (V::kWidth == 3) {
          scatter_rgb(d_x, v.image.stride[1], stencil, cotangent);
        } else {
#pragma unroll
          for (int tap = 0; tap < V::kStencilSize; ++tap) {
            typename V::Channels share;
#pragma unroll
            for (int i = 0; i < V::kWidth; ++i) share.at[i] = stencil.weight(tap) * cotangent.at[i];
            atomic_add_pack(d_x + (stencil.offset(tap) + first), share, stencil.has(tap));
          }
        }
      });
      gradient = stencil.gradient(dots, has_cotangent);
    });
    if (!gathers) return;
    if constexpr (V::kWidth != 3) {
#pragma unroll
      for (Real& along : gradient.at) along = team_sum(along, v.walk.lanes());
    }
    if (real && v.walk.member() == 0) terms += points.push_back(place, gradient, point);
  });
  if (V::Points::kHasCamera && d_camera) d_camera.add_block(item, terms);
}

}  // namespace

void sample_backward(const Device& device, const Sampling& p, Call& call) {
  dispatch_variant<true>(p, [&](auto v) {
    Sums<typename decltype(v)::Real, kCameraNumbers> d_camera;
    if (p.d_camera) d_camera = {call, p.d_camera, p.items, p.points, v.walk.tiles};
    // Training warps RGB images, and never asks for their gradient.
    using V = decltype(v);
    launch(device,
           p.d_x ? blend_backward_kernel<V, true> : blend_backward_kernel<V, V::kWidth != 3>,
           item_grid(d_camera ? d_camera.parts() : v.walk.tiles, p.items), kThreads, 0, p, v,
           d_camera);
    if (d_camera) d_camera.finish(device);
  });
}

}  // namespace jaxops::sampling

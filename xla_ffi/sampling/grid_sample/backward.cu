// The backward pass of sampling on CUDA, parallel over points and their channels. params.h has the
// formulas.
//
// The gradient of x is scattered with atomics. Those of the coordinates and the camera are
// gathered, and so are deterministic.
#include "sampling/grid_sample/variant.cuh"

namespace jaxops::sampling {
namespace {

constexpr int kRgbRun = 6;  // the floats of two horizontally adjacent RGB taps

__device__ Vector<float, kRgbRun>* rgb_runs() {
  __shared__ Vector<float, kRgbRun> runs[2 * kThreads];
  return runs + 2 * (threadIdx.x - threadIdx.x % kWarpSize);
}

// Scatters the bilinear taps of a warp's 32 RGB points. L2 handles atomics sector by sector, and if
// each lane added its own point, an instruction would touch 32 sectors. So the warp transposes its
// runs of six floats through shared memory, and adjacent lanes add adjacent floats.
template <typename Stencil>
__device__ __forceinline__ void scatter_rgb(float* d_x, uint32_t row_stride, const Stencil& stencil,
                                            const Vector<float, 3>& cotangent) {
  const unsigned lane = threadIdx.x % kWarpSize;
  unsigned present = 0;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Vector<float, kRgbRun> run;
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
    const uint32_t offset = __shfl_sync(kFullWarpMask, stencil.offset(0), owner) + i;
    const unsigned taps_present = __shfl_sync(kFullWarpMask, present, owner) >> (i / 3);
    if (lane >= kAtOnce * kRgbRun || owner >= kWarpSize) continue;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Vector<float, 1> value{rgb_runs()[row * kWarpSize + owner].at[i]};
      atomic_add_vector(d_x + (offset + row * row_stride), value, taps_present >> 2 * row & 1);
    }
  }
  __syncwarp();
}

// d_x[tap] += weight * cotangent, for a lane's channels from `first` on.
template <typename V, typename Stencil>
__device__ __forceinline__ void scatter_taps(const V& v, typename V::Real* d_x,
                                             const Stencil& stencil, int first,
                                             const typename V::Values& cotangent) {
  if constexpr (V::kWidth == 3) {
    scatter_rgb(d_x, v.image.stride[1], stencil, cotangent);
  } else {
#pragma unroll
    for (int tap = 0; tap < V::kStencilSize; ++tap) {
      typename V::Values term;
#pragma unroll
      for (int i = 0; i < V::kWidth; ++i) term.at[i] = stencil.weight(tap) * cotangent.at[i];
      atomic_add_vector(d_x + (stencil.offset(tap) + first), term, stencil.has(tap));
    }
  }
}

// Without kScatters, the code for d_x is compiled out. With a camera, a block is one part of the
// two-stage sum of its gradient.
template <typename V, bool kScatters>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ SampleParams p, const __grid_constant__ V v,
                    const TwoStageSum<typename V::Real, kCameraNumbers> d_camera) {
  using T = typename V::T;
  using Real = typename V::Real;
  const int64_t item = grid_item();
  if (item >= p.items) return;
  const auto points = v.points.for_item(p, item);
  const T* const x = opaque(p.x.item<const T>(item));
  const T* const dy = opaque(p.dy.item<const T>(item));
  Real* const d_x = opaque(p.d_x.contiguous_item<Real>(item));
  const bool gathers = V::kTaps > 1 && (p.d_coordinates || p.d_camera);

  CameraTerms<Real> terms = {};
  v.scheduler.for_each_point(points, [&](int point, bool is_real, const auto& stored) {
    const auto located = points.locate(stored, point);
    Position<Real, V::Points::kAxes> gradient;
    with_stencil<V::kTaps>(v.image, located, is_real, [&](const auto& stencil) {
      // One pass over the cotangent serves the dot products with the taps, and the scatter.
      Real dots[V::kStencilSize] = {};
      bool has_cotangent = false;
      v.for_each_channel_vector(p, [&](int first) {
        const auto cotangent = V::load(dy + (typename V::Index(point) * p.channels + first), true);
        v.prefetch_next(dy, typename V::Index(point) * p.channels + first);
        if (gathers) {
          v.prefetch_next(x, stencil.offset(V::kStencilSize - 1) + first);
#pragma unroll
          for (int tap = 0; tap < V::kStencilSize; ++tap) {
            dots[tap] +=
                dot(cotangent, V::load(x + (stencil.offset(tap) + first), stencil.has(tap)));
          }
          has_cotangent |= any_nonzero(cotangent);
        }
        if (kScatters && p.d_x) scatter_taps(v, d_x, stencil, first, cotangent);
      });
      gradient = stencil.gradient(dots, has_cotangent);
    });
    if (!gathers) return;

    // Sum the position's gradient over the point's lanes, and take it back to the point source.
    if constexpr (V::kWidth != 3) {
#pragma unroll
      for (Real& along : gradient.at) along = lane_group_sum(along, v.scheduler.lanes());
    }
    if (is_real && v.scheduler.lane_in_group() == 0)
      terms += points.backward(located, gradient, point);
  });
  if (V::Points::kHasCamera && d_camera) d_camera.add_block(item, terms);
}

}  // namespace

void sample_backward(const Device& device, const SampleParams& p, Call& call) {
  dispatch_variant<true>(p, [&](auto v) {
    TwoStageSum<typename decltype(v)::Real, kCameraNumbers> d_camera;
    if (p.d_camera) d_camera = {call, p.d_camera, p.items, p.points, v.scheduler.tiles};
    // Training warps RGB images and seldom needs their gradient, so RGB has a variant without the
    // scatter, which needs fewer registers.
    using V = decltype(v);
    launch(device, p.d_x ? backward_kernel<V, true> : backward_kernel<V, V::kWidth != 3>,
           item_grid(d_camera ? d_camera.parts() : v.scheduler.tiles, p.items), kThreads, 0, p, v,
           d_camera);
    if (d_camera) d_camera.finish(device);
  });
}

}  // namespace jaxops::sampling

// The backward pass of sampling on CUDA, parallel over points and their channels. params.h has the
// formulas.
//
// The gradient of x is scattered with atomics. Those of the coordinates and the camera are
// gathered, and so are deterministic.
#include "sampling/grid_sample/rgb_scatter.cuh"
#include "sampling/grid_sample/variant.cuh"

namespace jaxops::sampling {
namespace {

// The scatter for any number of channels but three, with an atomic for each tap.
template <typename V>
struct DirectScatter {
  typename V::Real* d_x;

  __device__ DirectScatter(typename V::Real* d_x, const typename V::Image&) : d_x(d_x) {}

  // d_x[tap] += weight * cotangent, for a lane's channels from `first` on.
  template <typename Stencil>
  __device__ __forceinline__ void add(const Stencil& stencil, const typename V::Values& cotangent,
                                      int first) const {
#pragma unroll
    for (int tap = 0; tap < V::kStencilSize; ++tap) {
      typename V::Values term;
#pragma unroll
      for (int i = 0; i < V::kWidth; ++i) term.at[i] = stencil.weight(tap) * cotangent.at[i];
      atomic_add_vector(d_x + (stencil.offset(tap) + first), term, stencil.has(tap));
    }
  }
};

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
  constexpr bool kHasWindow = kScatters && V::kWidth == 3;
  std::conditional_t<kHasWindow, RgbScatter, DirectScatter<V>> scatter(
      opaque(p.d_x.contiguous_item<Real>(item)), v.image);
  const bool gathers = V::kTaps > 1 && (p.d_coordinates || p.d_camera);

  CameraTerms<Real> terms = {};
  v.scheduler.for_each_point(points, [&](int point, bool is_real, const auto& stored) {
    const auto located = points.locate(stored, point);
    if constexpr (kHasWindow) scatter.place_window(located.position);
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
        if constexpr (kHasWindow) {
          scatter.add(stencil, cotangent);
        } else if (kScatters && p.d_x) {
          scatter.add(stencil, cotangent, first);
        }
      });
      gradient = stencil.gradient(dots, has_cotangent);
    });
    if constexpr (kHasWindow) scatter.flush_window();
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

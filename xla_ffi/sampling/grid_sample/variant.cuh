// The compile-time variants of the sampling kernels, and the choice among them.
#pragma once

#include "sampling/grid_sample/scheduler.cuh"

namespace jaxops::sampling {

// A lane holds kWidth channels at a time: 4 as one aligned vector, 3 as a whole RGB pixel, or 1.
// The last serves any number of channels, any alignment and any size, with 64-bit offsets.
template <typename Element, int width, int taps, typename Source>
struct Variant {
  using T = Element;
  using Real = Accumulator<T>;
  using Points = Source;
  using Index = std::conditional_t<width == 1, uint64_t, uint32_t>;
  using Image = sampling::Image<Real, Points::kAxes, Index>;
  static constexpr int kStencilSize = Stencil<Real, Points::kAxes, taps, Index>::kSize;
  using Values = Vector<Real, width>;
  static constexpr int kWidth = width, kTaps = taps;

  Points points;
  Image image;
  TileScheduler scheduler;
  Index step, last;  // elements of x: how far a step moves if points follow pixels, and the last

  Variant(const SampleParams& p, const Points& points)
      : points(points),
        image(p.image<Real, Points::kAxes, Index>()),
        scheduler(p, lanes(p)),
        step(p.pixels() == p.points && !p.d_x ? Index(scheduler.slice_points) * p.channels : 0),
        last(p.pixels() * p.channels - 1) {}

  // Prefetches a guess at what the next step will read, in an array of the size of x. The guess is
  // good where the points are a warp of the image. With d_x it is off, since the atomics already
  // saturate L2.
  __device__ __forceinline__ void prefetch_next(const T* array, Index offset) const {
    if (step != 0) prefetch(array + min(offset + step, last));
  }

  // Loads a tap's channels. If not `enabled`, they are -0, which changes no sum, not even that of a
  // -0.
  static __device__ __forceinline__ Values load(const T* address, bool enabled) {
    constexpr int kAtOnce = width == 3 ? 1 : width;
    Vector<T, kAtOnce> minus_zeros;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) minus_zeros.at[i] = kMinusZero;
    Values channels;
#pragma unroll
    for (int first = 0; first < width; first += kAtOnce) {
      auto bits = bit_cast<VectorBits<T, kAtOnce>>(minus_zeros);
      load_if(bits, address + first, enabled);
      const auto wide = widen_bits<T, kAtOnce>(bits);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) channels.at[first + i] = wide.at[i];
    }
    return channels;
  }

  // Calls body(first) for this lane's channels.
  template <typename Body>
  __device__ __forceinline__ void for_each_channel_vector(const SampleParams& p,
                                                          Body&& body) const {
    if constexpr (width == 3) {
      body(0);
    } else {
      JAXOPS_NO_UNROLL
      for (int first = scheduler.lane_in_group() * width; first < p.channels;
           first += scheduler.lanes() * width)
        body(first);
    }
  }

 private:
  static constexpr T kMinusZero = [] {
    if constexpr (sizeof(T) == 2)
      return T{0x8000};
    else
      return -T{0};
  }();

  // The lanes for each point. Eight vectors are a cache line of float32.
  static int lanes(const SampleParams& p) {
    const int vectors = p.channels / width;
    return std::min(vectors <= 2 && width == 1 ? 1 : vectors, width == 1 ? kWarpSize : 8);
  }
};

template <bool kBackward, typename Body>
void dispatch_variant(const SampleParams& p, Body&& body) {
  const bool small = std::max<int64_t>(p.pixels(), p.points) * p.channels <= UINT32_MAX;
  const bool aligned = p.x.aligned(kVectorBytes) && p.y.aligned(kVectorBytes) &&
                       p.dy.aligned(kVectorBytes) && p.d_x.aligned(kVectorBytes);
  dispatch_sampler<kBackward>(p, [&](auto element, const auto& points, auto taps) {
    using T = decltype(element);
    using Points = std::decay_t<decltype(points)>;
    constexpr int kTaps = decltype(taps)::value;
    // A tricubic stencil's 64 taps leave no registers for several channels.
    constexpr bool kIsTricubic = kTaps == 4 && Points::kAxes == 3;
    if constexpr (!std::is_same_v<T, double> && kTaps > 1 && !kIsTricubic) {
      if (small && aligned && p.channels % 4 == 0)
        return body(Variant<T, 4, kTaps, Points>(p, points));
      if constexpr (kTaps == 2 && Points::kAxes == 2) {
        if (small && p.channels == 3) return body(Variant<T, 3, kTaps, Points>(p, points));
      }
    }
    body(Variant<T, 1, kTaps, Points>(p, points));
  });
}

}  // namespace jaxops::sampling

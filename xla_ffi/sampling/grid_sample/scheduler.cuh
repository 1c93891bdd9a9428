// How the samplers' kernels walk over points, and which variant of them runs.
//
// A team of lanes takes a point, and shares its channels. A block takes a tile of points in a few
// steps. Tiles are compact in the box that the points form, so that their taps meet in L1.
#pragma once

#include "core/cuda/warp.cuh"
#include "sampling/grid_sample/points.h"

namespace jaxops::sampling {

constexpr int kThreads = kSumThreads;

// A step covers a patch of one slice of the box, and the next step the same patch of the next
// slice.
struct Walk {
  int lanes_log2, steps;
  int patch_log2[2];  // along x and y
  int extent[2];      // of a slice
  int slice_points, points;
  Divisor patches_along[2];
  int tiles;

  Walk(const Sampling& p, int lanes) : lanes_log2(ceil_log2(lanes)), points(p.points) {
    constexpr int kMostSteps = 8, kLeastAcross = 8;
    const int per_step = kThreads >> lanes_log2, teams = kWarpSize >> lanes_log2;
    const int64_t busy = 8 * device_attribute(cudaDevAttrMultiProcessorCount);
    steps = kMostSteps;
    while (steps > 1 && p.items * p.points < busy * steps * per_step) --steps;
    // A plane is cut into bands, which serve as slices.
    const int across = std::min(std::max(teams, kLeastAcross), per_step);
    const bool volume = p.axes == 3 && p.extent[2] > 1;
    const int rows = volume ? p.extent[1] : std::min(per_step / across, p.points / p.extent[0]);
    // A box that tiles would pad by over a quarter is walked as one line.
    if (!cut(p.extent[0], rows, across)) cut(per_step, 1, per_step);
  }

  // Calls body(point, real, stored) for the points that this thread's team has in this block's
  // tiles. Every thread comes at every step; one that has no real point gets point 0.
  template <typename Points, typename Body>
  __device__ __forceinline__ void over(const Points& source, Body&& body) const {
    const unsigned team = threadIdx.x >> lanes_log2;
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      int rest = tile;
      const unsigned x =
          (patches_along[0].take(rest) << patch_log2[0]) + (team & ((1 << patch_log2[0]) - 1));
      const unsigned y = (patches_along[1].take(rest) << patch_log2[1]) + (team >> patch_log2[0]);
      // Once past the end it stays there, and so never wraps.
      unsigned next = x < extent[0] && y < extent[1]
                          ? rest * steps * unsigned(slice_points) + y * extent[0] + x
                          : points;
      // Each step loads the next one's coordinates, or it would wait for memory twice.
      auto ahead = source.load(next < points ? next : 0);
      JAXOPS_ROLLED
      for (int left = steps; left > 0; --left) {
        const bool real = next < points;
        const int point = real ? next : 0;
        const auto stored = ahead;
        next = real ? next + slice_points : next;
        if (left > 1 && next < points) ahead = source.load(next);
        body(point, real, stored);
      }
    }
  }

  __device__ int lanes() const { return 1 << lanes_log2; }
  __device__ int member() const { return threadIdx.x & (lanes() - 1); }

 private:
  bool cut(int width, int rows, int across) {
    const int per_step = kThreads >> lanes_log2;
    extent[0] = width, extent[1] = rows, slice_points = width * rows;
    patch_log2[0] = ceil_log2(across), patch_log2[1] = ceil_log2(per_step / across);
    for (int a = 0; a < 2; ++a) patches_along[a] = Divisor(ceil_div(extent[a], 1 << patch_log2[a]));
    const int64_t slices = ceil_div(points, slice_points), stacks = ceil_div(slices, steps);
    const int64_t count = stacks * patches_along[0].value() * patches_along[1].value();
    steps = ceil_div(slices, stacks);
    tiles = count;
    return 4 * count * steps * per_step <= int64_t{5} * points;
  }
};

// A lane holds kWidth channels at a time: 4 as a vector, 3 as a whole RGB pixel, or 1 of any
// number.
template <typename Element, int width, int taps, typename Source>
struct Variant {
  using T = Element;
  using Real = Accumulator<T>;
  using Points = Source;
  using Index = std::conditional_t<width == 1, uint64_t, uint32_t>;
  using Image = jaxops::Image<Real, Points::kAxes, Index>;
  static constexpr int kStencilSize = Stencil<Real, Points::kAxes, taps, Index>::kSize;
  using Channels = Pack<Real, width>;
  static constexpr int kWidth = width, kTaps = taps;

  Points points;
  Image image;
  Walk walk;
  Index step, last;  // in x: how far a step goes if the points follow the image, and the end

  Variant(const Sampling& p, const Points& points)
      : points(points),
        image(p.image<Real, Points::kAxes, Index>()),
        walk(p, lanes(p)),
        step(p.pixels() == p.points && !p.d_x ? Index(walk.slice_points) * p.channels : 0),
        last(p.pixels() * p.channels - 1) {}

  // A guess at what the next step will read, in an array of the size of x. Atomics leave L2 no
  // time for it.
  __device__ __forceinline__ void expect(const T* array, Index offset) const {
    if (step != 0) prefetch(array + min(offset + step, last));
  }

  // Gives -0, which changes no sum, unless `wanted`.
  static __device__ __forceinline__ Channels load(const T* address, bool wanted) {
    constexpr int kAtOnce = width == 3 ? 1 : width;
    Pack<T, kAtOnce> nothing;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) nothing.at[i] = kMinusZero;
    Channels channels;
#pragma unroll
    for (int first = 0; first < width; first += kAtOnce) {
      auto bits = bit_cast<PackBits<T, kAtOnce>>(nothing);
      load_if(bits, address + first, wanted);
      const auto wide = widen_bits<T, kAtOnce>(bits);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) channels.at[first + i] = wide.at[i];
    }
    return channels;
  }

  // Calls body(first) for this lane's channels.
  template <typename Body>
  __device__ __forceinline__ void over_channels(const Sampling& p, Body&& body) const {
    if constexpr (width == 3) {
      body(0);
    } else {
      JAXOPS_ROLLED
      for (int first = walk.member() * width; first < p.channels; first += walk.lanes() * width)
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

  static int lanes(const Sampling& p) {
    const int packs = p.channels / width;
    return std::min(packs <= 2 && width == 1 ? 1 : packs, width == 1 ? kWarpSize : 8);
  }
};

template <bool kBackward, typename Body>
void dispatch_variant(const Sampling& p, Body&& body) {
  const bool small = std::max<int64_t>(p.pixels(), p.points) * p.channels <= UINT32_MAX;
  const bool aligned = p.x.aligned(kWordBytes) && p.y.aligned(kWordBytes) &&
                       p.dy.aligned(kWordBytes) && p.d_x.aligned(kWordBytes);
  dispatch_sampler<kBackward>(p, [&](auto element, const auto& points, auto taps) {
    using T = decltype(element);
    using Points = std::decay_t<decltype(points)>;
    constexpr int kTaps = decltype(taps)::value;
    if constexpr (!std::is_same_v<T, double> && kTaps > 1) {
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

// The loops over taps and channels that the samplers' passes share on the CPU.
#pragma once

#include "sampling/grid_sample/points.h"

namespace jaxops::sampling {

constexpr int kPointsPerTask = 2048;
constexpr int kLanes = 8;  // channels at a time

template <typename Points, int kTaps>
using StencilOf = Stencil<typename Points::Real, Points::kAxes, kTaps, uint64_t>;

template <typename Points>
auto image_of(const SampleParams& p) {
  return p.image<typename Points::Real, Points::kAxes, uint64_t>();
}

// How the loops over a point's taps and channels are compiled. Unrolling them for every dtype and
// mode would take the compiler minutes, so only bilinear float32 gets that.
template <typename T, int kTaps>
struct Loops {
  static constexpr bool kUnrolled = std::is_same_v<T, float> && kTaps == 2;

  // Calls body(stencil).
  template <typename Image, typename Located, typename Body>
  static void at(const Image& image, const Located& located, const Body& body) {
    with_stencil<kTaps, kUnrolled>(image, located, /*is_real=*/true, body);
  }

  // Calls body(first, width) over [begin, end), with a width of at most kLanes.
  template <typename Body>
  static void channels(int begin, int end, const Body& body) {
    if constexpr (kUnrolled) {
      if (end - begin == 3) return body(begin, std::integral_constant<int, 3>{});
      for (; begin + kLanes <= end; begin += kLanes)
        body(begin, std::integral_constant<int, kLanes>{});
      for (; begin < end; ++begin) body(begin, std::integral_constant<int, 1>{});
    } else {
      for (; begin < end; begin += kLanes) body(begin, std::min(kLanes, end - begin));
    }
  }

  // Calls body(tap) for the taps that are present.
  template <typename Stencil, typename Body>
  static void taps(const Stencil& stencil, const Body& body) {
    if constexpr (kUnrolled) {
      JAXOPS_UNROLL
      for (int tap = 0; tap < Stencil::kSize; ++tap) {
        if (stencil.has(tap)) body(tap);
      }
    } else {
#pragma GCC unroll 1
      for (int tap = 0; tap < Stencil::kSize; ++tap) {
        if (stencil.has(tap)) body(tap);
      }
    }
  }
};

// Adds to the image's gradient. It has a file of its own, since each pass takes long to compile.
void scatter_to_image(const Device& device, const SampleParams& p);

}  // namespace jaxops::sampling

// The samplers on the CPU: parallel over points, but for the image's gradient, which one task per
// item and slice of channels adds up in a fixed order.
#include <cstring>

#include "depth/points.h"

namespace jaxops::depth {
namespace {

constexpr int kPointsPerTask = 2048;
constexpr int kLanes = 8;  // channels at a time

template <typename Points, int kTaps>
using StencilOf = Stencil<typename Points::Real, Points::kAxes, kTaps, uint64_t>;

template <typename Points>
auto image_of(const Sampling& p) {
  return p.image<typename Points::Real, Points::kAxes, uint64_t>();
}

// How the loops over a point's taps and channels are compiled. Unrolling them for every dtype and
// mode would take the compiler minutes, so only bilinear float32 gets that.
template <typename T, int kTaps>
struct Loops {
  static constexpr bool kUnrolled = std::is_same_v<T, float> && kTaps == 2;

  // Calls body(stencil).
  template <typename Image, typename Place, typename Body>
  static void at(const Image& image, const Place& place, const Body& body) {
    with_stencil<kTaps, kUnrolled>(image, place.position, !place.lost, body);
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
      JAXOPS_UNROLLED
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

template <typename Points>
void copy_nearest(const Sampling& p, const Points& points, int64_t item, int begin, int end) {
  const auto image = image_of<Points>(p);
  const int width = byte_width(p.x.dtype);
  const int64_t bytes = int64_t{p.channels} * width;
  const char* const x = p.x.item<const char>(item);
  for (int point = begin; point < end; ++point) {
    const auto place = points.place(points.load(point), point);
    points.mark(place, point);
    const StencilOf<Points, 1> stencil(image, place.position, !place.lost);
    char* const y = p.y.own_item<char>(item) + point * bytes;
    if (stencil.has(0)) {
      std::memcpy(y, x + stencil.offset(0) * width, bytes);
    } else {
      const uint64_t fill = stencil.is_nan() ? p.nan_bits() : 0;
      for (int64_t i = 0; i < bytes; i += width) std::memcpy(y + i, &fill, width);
    }
  }
}

template <typename T, int kTaps, typename Points>
void blend(const Sampling& p, const Points& points, int64_t item, int begin, int end) {
  using Real = Accumulator<T>;
  const auto image = image_of<Points>(p);
  const T* const x = p.x.item<const T>(item);
  for (int point = begin; point < end; ++point) {
    const auto place = points.place(points.load(point), point);
    points.mark(place, point);
    T* const y = p.y.own_item<T>(item) + int64_t{point} * p.channels;
    Loops<T, kTaps>::at(image, place, [&](auto stencil) {
      stencil.drop_weightless_taps();
      Loops<T, kTaps>::channels(0, p.channels, [&](int first, auto width) {
        Real sum[kLanes];
        std::fill_n(sum, int{width}, stencil.start());
        Loops<T, kTaps>::taps(stencil, [&](int tap) {
          const T* const pixel = x + stencil.offset(tap) + first;
#pragma omp simd
          for (int c = 0; c < int{width}; ++c) sum[c] += stencil.weight(tap) * widen(pixel[c]);
        });
#pragma omp simd
        for (int c = 0; c < int{width}; ++c) y[first + c] = narrow<T>(sum[c]);
      });
    });
  }
}

template <typename T, int kTaps, typename Points>
CameraTerms<double> gather(const Sampling& p, const Points& points, int64_t item, int begin,
                           int end) {
  using Real = Accumulator<T>;
  const auto image = image_of<Points>(p);
  const T* const x = p.x.item<const T>(item);
  const T* const cotangents = p.dy.item<const T>(item);
  CameraTerms<double> terms = {};
  for (int point = begin; point < end; ++point) {
    const auto place = points.place(points.load(point), point);
    const T* const dy = cotangents + int64_t{point} * p.channels;
    Loops<T, kTaps>::at(image, place, [&](const auto& stencil) {
      Real dots[StencilOf<Points, kTaps>::kSize] = {};
      bool has_cotangent = false;
      Loops<T, kTaps>::channels(0, p.channels, [&](int first, auto width) {
        Real cotangent[kLanes];
        for (int c = 0; c < int{width}; ++c) cotangent[c] = widen(dy[first + c]);
        for (int c = 0; c < int{width} && !has_cotangent; ++c) has_cotangent = cotangent[c] != 0;
        Loops<T, kTaps>::taps(stencil, [&](int tap) {
          const T* const pixel = x + stencil.offset(tap) + first;
          Real dot = 0;
#pragma omp simd reduction(+ : dot)
          for (int c = 0; c < int{width}; ++c) dot += cotangent[c] * widen(pixel[c]);
          dots[tap] += dot;
        });
      });
      const auto own = points.push_back(place, stencil.gradient(dots, has_cotangent), point);
      if constexpr (Points::kHasCamera) terms += own;
    });
  }
  return terms;
}

template <typename T, int kTaps, typename Points>
void scatter(const Sampling& p, const Points& points, int64_t item, int begin, int end) {
  using Real = Accumulator<T>;
  const auto image = image_of<Points>(p);
  const T* const cotangents = p.dy.item<const T>(item);
  Real* const d_x = p.d_x.own_item<Real>(item);
  for (int point = 0; point < p.points; ++point) {
    const auto place = points.place(points.load(point), point);
    const T* const dy = cotangents + int64_t{point} * p.channels;
    Loops<T, kTaps>::at(image, place, [&](const auto& stencil) {
      Loops<T, kTaps>::channels(begin, end, [&](int first, auto width) {
        Loops<T, kTaps>::taps(stencil, [&](int tap) {
          Real* const pixel = d_x + stencil.offset(tap) + first;
#pragma omp simd
          for (int c = 0; c < int{width}; ++c)
            pixel[c] += stencil.weight(tap) * widen(dy[first + c]);
        });
      });
    });
  }
}

}  // namespace

void sample(const Device& device, const Sampling& p) {
  if (p.mode == Mode::kNearest) {
    return dispatch_any_points(p, [&](const auto& points) {
      for_each_stretch(device, p.items, p.points, kPointsPerTask,
                       [&](int64_t item, int begin, int end) {
                         copy_nearest(p, points.on(p, item), item, begin, end);
                       });
    });
  }
  dispatch_sampler<false>(p, [&](auto element, const auto& points, auto taps) {
    for_each_stretch(
        device, p.items, p.points, kPointsPerTask, [&](int64_t item, int begin, int end) {
          blend<decltype(element), decltype(taps)::value>(p, points.on(p, item), item, begin, end);
        });
  });
}

void sample_backward(const Device& device, const Sampling& p, Call& call) {
  if (p.d_x) {
    // Whole cache lines, and no more slices than there are idle threads.
    constexpr int kLine = 16;
    const int64_t slice = kLine * ceil_div(p.channels, kLine * ceil_div(device.threads(), p.items));
    dispatch_sampler<true>(p, [&](auto element, const auto& points, auto taps) {
      for_each_stretch(device, p.items, p.channels, slice, [&](int64_t item, int begin, int end) {
        scatter<decltype(element), decltype(taps)::value>(p, points.on(p, item), item, begin, end);
      });
    });
  }
  if (!p.d_coordinates && !p.d_camera) return;
  dispatch_sampler<false>(p, [&](auto element, const auto& points, auto taps) {
    using T = decltype(element);
    const auto body = [&](int64_t item, int begin, int end) {
      return gather<T, decltype(taps)::value>(p, points.on(p, item), item, begin, end);
    };
    if (!p.d_camera) return for_each_stretch(device, p.items, p.points, kPointsPerTask, body);
    const Sums<Accumulator<T>, kCameraNumbers> sums(call, p.d_camera, p.items, p.points,
                                                    p.points / kPointsPerTask);
    sums.add_stretches(device, p.points, body);
  });
}

}  // namespace jaxops::depth

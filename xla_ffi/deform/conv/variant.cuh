// The compile-time variants of the CUDA kernels, and the choice among them.
#pragma once

#include <initializer_list>

#include "core/dtype.h"
#include "deform/conv/params.h"

namespace jaxops::deform {

// A thread holds kWidth adjacent channels, as one aligned vector, and then offsets count vectors in
// 32 bits. Width 1 serves any number of channels, any alignment and any size.
template <typename Element, int width, bool displaced, Weighting weighting>
struct Variant {
  using T = Element;
  using Real = Accumulator<T>;
  using Index = std::conditional_t<width == 1, uint64_t, uint32_t>;
  static constexpr int kWidth = width;
  static constexpr bool kDisplaced = displaced;
  static constexpr bool kFixed = weighting == Weighting::kFixed;
  static constexpr bool kScoped = weighting == Weighting::kScope;
  static constexpr bool kIm2col = weighting == Weighting::kIm2col;
};

// Whether the kernels can work on vectors of `width` channels.
inline bool can_vectorise(const ConvParams& p, int width, std::initializer_list<Batched> buffers) {
  for (const Batched& buffer : buffers) {
    if (!buffer.aligned(16)) return false;
  }
  // Records count cells in what their flags leave of 32 bits, and addresses count vectors in 32.
  const auto fits = [&](int64_t height, int64_t breadth) {
    const int64_t cells = (height + 2) * (breadth + 2);
    return cells <= 1 << 27 && cells * (p.channels / width) <= UINT32_MAX;
  };
  return p.run % width == 0 && fits(p.rows.size, p.cols.size) && fits(p.rows.scope, p.cols.scope) &&
         int64_t{p.rows.out_size} * p.cols.out_size <= INT32_MAX &&
         p.pixels * (p.out_pixel_stride() / width) <= UINT32_MAX;
}

template <typename T, int width, Weighting weighting, typename Body>
void dispatch_sampling(const ConvParams& p, Body& body) {
  if (p.offsets) return body(Variant<T, width, true, weighting>{});
  body(Variant<T, width, false, weighting>{});
}

template <typename T, int width, typename Body>
void dispatch_weighting(const ConvParams& p, Body& body) {
  switch (p.weighting) {
    case Weighting::kUnit:
      return body(Variant<T, width, true, Weighting::kUnit>{});
    case Weighting::kFixed:
      return dispatch_sampling<T, width, Weighting::kFixed>(p, body);
    case Weighting::kScope:
      return dispatch_sampling<T, width, Weighting::kScope>(p, body);
    case Weighting::kIm2col:
      return dispatch_sampling<T, width, Weighting::kIm2col>(p, body);
  }
}

// Calls `body` with the widest variant that fits: up to `max_width` channels and 16 bytes.
// `buffers` are those that the kernel reads or writes by channel.
template <int max_width, typename Body>
void dispatch_variant(const ConvParams& p, std::initializer_list<Batched> buffers, Body&& body) {
  dispatch_float(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      constexpr int kWidth = std::min<int>(max_width, 16 / sizeof(T));
      if (can_vectorise(p, kWidth, buffers)) return dispatch_weighting<T, kWidth>(p, body);
    }
    dispatch_weighting<T, 1>(p, body);
  });
}

}  // namespace jaxops::deform

// A cloud of points as kernels see it, and the distance between two points.
//
// A point is *live* if it is unmasked and all its coordinates are finite.
#pragma once

#include "core/ffi/call.h"
#include "core/vector.h"

namespace jaxops::points {

// Indices are compared as unsigned numbers, so this one, which a result shows as -1, ranks last.
constexpr uint32_t kNoPoint = UINT32_MAX;

template <typename Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

// The unsigned integer of a float's width. Floats of 0 or more are ordered as their bits are.
template <typename Real>
using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// A point of up to three dimensions. Its other coordinates are 0, which changes no distance.
constexpr int kSpaceDims = 3;
template <typename Real>
using Point = Array<Real, kSpaceDims>;

// A product and a sum that are each rounded, and never fused. The CPU build gets that from a
// compiler flag.
template <typename Real>
JAXOPS_HD Real square(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) return __fmul_rn(x, x);
  if constexpr (sizeof(Real) == 8) return __dmul_rn(x, x);
#else
  return x * x;
#endif
}

template <typename Real>
JAXOPS_HD Real add_square(Real sum, Real x) {
  return sum + square(x);
}

template <typename Real>
JAXOPS_HD Real squared_length(Real x, Real y, Real z) {
  return add_square(add_square(square(x), y), z);
}

// Here and throughout, a *distance* is the squared Euclidean one.
template <typename Real>
JAXOPS_HD Real distance(const Point<Real>& a, const Point<Real>& b) {
  return squared_length(a.at[0] - b.at[0], a.at[1] - b.at[1], a.at[2] - b.at[2]);
}

struct Cloud {
  int count, dims;
  Batched coordinates;  // (count, dims), in float32 or float64
  Batched mask;         // bool (count), or absent

  template <typename Real>
  JAXOPS_HD const Real* row(int64_t item, int64_t index) const {
    return coordinates.item<const Real>(item) + index * dims;
  }

  JAXOPS_HD bool is_unmasked(int64_t item, int64_t index) const {
    return index < count && (!mask || mask.item<const uint8_t>(item)[index]);
  }

  template <typename Real>
  JAXOPS_HD bool is_live(int64_t item, int64_t index) const {
    if (!is_unmasked(item, index)) return false;
    const Real* const own = row<Real>(item, index);
    bool finite = true;
    for (int c = 0; c < dims; ++c) finite &= is_finite(own[c]);
    return finite;
  }

  // For a cloud of up to three dimensions.
  template <typename Real>
  JAXOPS_HD Point<Real> point(int64_t item, int64_t index) const {
    const Real* const own = row<Real>(item, index);
    return {{own[0], dims > 1 ? own[1] : 0, dims > 2 ? own[2] : 0}};
  }
};

// Brute force gives NaN coordinates to a point that is not live. Every distance to it is then NaN,
// which no distance between live points can be.
template <typename Real>
JAXOPS_HD Real finite_or_nan(Real coordinate) {
  return is_finite(coordinate) ? coordinate : kNaN<Real>;
}

// Calls `body` with a float or a double.
template <typename Body>
void dispatch_real(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) return body(double{});
  body(float{});
}

// Checks a cloud, and leaves its mask absent.
inline Cloud read_cloud(const Buffer& coordinates, DType dtype) {
  const Shape shape = coordinates.item_shape(2);
  Cloud cloud{};
  cloud.count = bounded("the number of points", shape[0], 0, INT32_MAX);
  cloud.dims = bounded("the number of coordinates", shape[1], 1, 1 << 30);
  cloud.coordinates = coordinates.view(dtype, shape);
  return cloud;
}

inline Cloud read_cloud(const Buffer& coordinates, const Buffer& mask, DType dtype) {
  Cloud cloud = read_cloud(coordinates, dtype);
  cloud.mask = mask.optional_view(DType::kBool, {cloud.count});
  return cloud;
}

}  // namespace jaxops::points

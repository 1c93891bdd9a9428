// Tap records in shared memory, and the loads that they drive.
//
// Locating a tap costs far more instructions than reading one vector of its channels. So one thread
// locates each tap and leaves a 16-byte *record* of it. The threads that cover its channels then
// need a single shared-memory load to know where to read, and with which weights.
#pragma once

#include "core/cuda/vector_access.cuh"
#include "deform/conv/math.h"

namespace jaxops::deform {

// A Cell in 16 bytes, with the factor `scale` for its bilinear weights.
template <typename V>
struct alignas(V::kWidth == 1 ? 8 : 16) CellRecord {
  using Real = typename V::Real;
  using Index = typename V::Index;
  static constexpr unsigned kInvalid = 16;  // the flag of an invalid tap
  static constexpr int kFlagBits = 5;

  Index word;  // index() above the flags; the lowest four are Cell::inside
  Real down, right, scale;

  __device__ static CellRecord of(const Cell<Real>& cell, int plane_width, Real scale) {
    const Index index = Index(cell.row + 1) * plane_width + (cell.col + 1);
    return {index << kFlagBits | cell.inside, cell.down, cell.right, scale};
  }

  // The place of the bottom right corner, which is not negative if any is inside.
  __device__ Index index() const { return word >> kFlagBits; }
  __device__ unsigned inside() const { return word & 15; }
  __device__ bool is_invalid() const { return word & kInvalid; }
  __device__ Corners<Real> weights() const { return corner_weights(down, right, scale); }
  __device__ Cell<Real> cell() const { return {0, 0, inside(), down, right}; }
};

// The address `vectors` vectors after `origin`. With a 32-bit index it takes one instruction.
template <typename V, typename Element>
__device__ __forceinline__ Element* advance(Element* origin, typename V::Index vectors) {
  return origin + uint64_t{vectors} * V::kWidth;
}

// A thread's channels in an (H, W, C) array.
template <typename V, typename Element>
class Plane {
 public:
  using Index = typename V::Index;

  __device__ Plane(Element* data, int width, int channels, int channel)
      : origin_(opaque(data + channel - (width + int64_t{1}) * channels)),
        pixel_(channels / V::kWidth),
        row_(pixel_ * width) {}

  __device__ Element* corner(Index index, int k) const {
    return advance<V>(origin_, index * pixel_ + (k & 1 ? pixel_ : 0) + (k & 2 ? row_ : 0));
  }

 private:
  Element* origin_;    // the first corner of the cell with index 0, which lies outside
  Index pixel_, row_;  // in vectors
};

// Prefetches to L1 two pixels that the taps of a later row are likely to read: kAside columns to
// either side of the window's middle, kRowsAhead rows further down. Offsets are usually a few
// pixels long, so if all of a tile's threads do this, few taps miss.
template <typename V, typename Element>
__device__ __forceinline__ void prefetch_pixels(const ConvParams& p, const Plane<V, Element>& x,
                                                int out_row, int out_col) {
  constexpr int kAside = 4, kRowsAhead = 7;
  const auto inside = [](const Axis& axis, int out, int aside) {
    const int middle = axis.position(min(out, axis.out_size - 1), axis.taps / 2);
    return max(min(middle, axis.size - 1 - aside) + aside, 0);
  };
  const typename V::Index line =
      typename V::Index(inside(p.rows, out_row + kRowsAhead, 0) + 1) * p.cols.size + 1;
#pragma unroll
  for (int aside = -kAside; V::kDisplaced && aside <= kAside; aside += 2 * kAside)
    asm volatile("prefetch.global.L1 [%0];"
                 :
                 : "l"(x.corner(line + inside(p.cols, out_col, aside), 0)));
}

// A thread's channels in the output or its cotangent.
template <typename V, typename Element>
class Output {
 public:
  using Index = typename V::Index;

  __device__ Output(const ConvParams& p, Element* data, int channel)
      : data_(opaque(data + (V::kIm2col ? p.out_channel_offset(channel) : channel))),
        pixel_(Index(V::kIm2col ? p.taps : 1) * (p.channels / V::kWidth)),
        tap_(V::kIm2col ? p.column_width.value() / V::kWidth : 0) {}

  __device__ Element* at(Index pixel, int tap = 0) const {
    return advance<V>(data_, pixel * pixel_ + tap * tap_);
  }

 private:
  Element* data_;
  Index pixel_, tap_;  // in vectors
};

// A thread's channels of one pixel, in the accumulator's type.
template <typename V>
using ChannelVector = Vector<typename V::Real, V::kWidth>;

// A thread's channels at the corners of a cell, as they are stored, and zero outside the plane.
// Without `bilinear` there is one corner. Loading and blending are apart, so that several patches'
// loads can be in flight.
template <typename V, bool bilinear = true>
struct CornerValues {
  using T = typename V::T;
  static constexpr int kCorners = bilinear ? 4 : 1;

  VectorBits<T, V::kWidth> bits[kCorners];

  template <bool early = false>
  __device__ void load(const Plane<V, const T>& plane, const CellRecord<V>& record) {
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      bits[k] = {};
      const T* const address = plane.corner(record.index(), k);
      if constexpr (early) {
        load_early_if(bits[k], address, record.word & (1 << k));
      } else {
        load_if(bits[k], address, record.word & (1 << k));
      }
    }
  }

  __device__ ChannelVector<V> corner(int k) const { return widen_bits<T, V::kWidth>(bits[k]); }

  __device__ void add_blend(ChannelVector<V>& sum, const CellRecord<V>& record) const {
    const Corners<typename V::Real> weights = record.weights();
#pragma unroll
    for (int k = 0; k < kCorners; ++k) {
      multiply_add(sum, bilinear ? weights.at[k] : record.scale, corner(k));
    }
  }

  __device__ ChannelVector<V> blend(const CellRecord<V>& record) const {
    ChannelVector<V> sum{};
    add_blend(sum, record);
    return sum;
  }

  __device__ Corners<typename V::Real> dots(const ChannelVector<V>& values) const {
    Corners<typename V::Real> sums{};
#pragma unroll
    for (int k = 0; k < kCorners; ++k) sums.at[k] = dot(values, corner(k));
    return sums;
  }
};

// A tap's cell in the image, and with a scope also its cell there.
template <typename V>
struct TapRecord {
  CellRecord<V> cells[V::kScoped ? 2 : 1];

  __device__ static TapRecord of(const ConvParams& p, const Tap<typename V::Real>& tap) {
    TapRecord record;
    record.cells[0] = CellRecord<V>::of(tap.image, p.cols.size, tap.mask);
    if constexpr (V::kScoped) record.cells[1] = CellRecord<V>::of(tap.scope, p.cols.scope, 1);
    for (CellRecord<V>& cell : record.cells)
      cell.word = tap.is_invalid ? CellRecord<V>::kInvalid : cell.word;
    return record;
  }

  __device__ const CellRecord<V>& image() const { return cells[0]; }
  __device__ CellRecord<V> scope() const {
    CellRecord<V> record = cells[V::kScoped];
    record.scale = 1;
    return record;
  }
};

// Calls body(locate), where locate(row, col, tap) gives a Tap. The usual dtypes of the offsets and
// the mask get a copy of `body` each, whose loads then go out together, with no branch between.
template <typename V, typename Body>
__device__ __forceinline__ void with_locator(const ConvParams& p, const TapLocator& taps,
                                             Body&& body) {
  const auto run = [&](auto side) {
    body([&](int row, int col, int tap) {
      return taps.locate<typename V::Real, decltype(side)>(row, col, tap, V::kDisplaced,
                                                           V::kScoped);
    });
  };
  if constexpr (V::kWidth > 1) {
    if (p.side_dtype == DType::kFloat32) return run(float{});
    if constexpr (sizeof(typename V::T) == 2) {
      if (p.side_dtype == p.x.dtype) return run(typename V::T{});
    }
  }
  run(AnyFloats{});
}

// A thread's channels of the kernel array.
template <typename V>
class Weights {
 public:
  using T = typename V::T;
  using Index = typename V::Index;

  __device__ Weights(const ConvParams& p, int64_t item, int channel)
      : Weights(p, p.kernel.item<const T>(item), channel) {}

  __device__ ChannelVector<V> fixed(int tap) const {
    return load_vector<V::kWidth>(advance<V>(fixed_, tap * tap_));
  }

  __device__ CornerValues<V> patch(const TapRecord<V>& record) const {
    CornerValues<V> patch;
    patch.load(scope_, record.scope());
    return patch;
  }

  __device__ ChannelVector<V> scoped(const TapRecord<V>& record) const {
    return patch(record).blend(record.scope());
  }

 private:
  __device__ Weights(const ConvParams& p, const T* kernel, int channel)
      : scope_(kernel, p.cols.scope, p.channels, channel),
        fixed_(opaque(kernel + channel)),
        tap_(p.channels / V::kWidth) {}

  Plane<V, const T> scope_;
  const T* fixed_;
  Index tap_;  // in vectors
};

}  // namespace jaxops::deform

// How the photometric kernels walk an image.
//
// A warp takes a vertical *strip* that is 32 columns wide, with a lane for each column, and walks
// down it. A lane keeps the last three rows in registers, and gets its neighbours' values by
// shuffles, so no shared memory is needed. The outer lanes are the halo: they load, but do not
// store.
#pragma once

#include "core/cuda/warp.cuh"
#include "losses/photometric/math.h"

namespace jaxops::losses {

// A block is one warp, so that all the arithmetic on row indices is uniform.
constexpr int kUnrolled = 3;      // rows, so that the three rows' registers rotate without moves
constexpr int kPrefetchRows = 4;  // rows that are prefetched to L2

struct Strips {
  int rows;                   // of one strip
  FastDivmod across, groups;  // the number of strips across the image, and of groups of channels
  int64_t count;              // of blocks for each item
};

// One lane's column of a strip, for kGroup adjacent channels. A masked pixel is read as 0.
template <typename T, int kGroup, int kHalo, bool kMasked>
class Column {
 public:
  using Real = Accumulator<T>;
  static constexpr int kInner = kWarpSize - 2 * kHalo;

  struct Pixels {
    Vector<T, kGroup> x, y;
    uint8_t counts;
  };
  // A pixel's s and d, and their moments over it and its left and right neighbours.
  struct Row {
    Real s[kGroup], d[kGroup];
    Moments<Real> across_s[kGroup], across_d[kGroup];
    bool counts;
    Real across_count;
  };

  // The 3x3 window centred on the pixel of the middle row.
  struct Windows {
    const Row &above, &middle, &below;
    Window<Real, kMasked> window{above.across_count, middle.across_count, below.across_count};

    __device__ Moments<Real> s(int c) const {
      return window.down(above.across_s[c], middle.across_s[c], below.across_s[c]);
    }
    __device__ Moments<Real> d(int c) const {
      return window.down(above.across_d[c], middle.across_d[c], below.across_d[c]);
    }
  };

  __device__ Column(const PhotometricParams& p, const Strips& strips, int64_t item, int strip)
      : p_(p),
        lane(threadIdx.x),
        left(strips.across.divmod(strip) * kInner),
        column(left + lane - kHalo),
        top(strip * strips.rows),
        bottom(min(top + strips.rows, p.height)),
        x_(p.x.item<const T>(item) + int64_t{mirrored(column, p.width)} * p.channels),
        y_(p.y.item<const T>(item) + int64_t{mirrored(column, p.width)} * p.channels),
        mask_(kMasked ? p.mask.item<const uint8_t>(item) + mirrored(column, p.width) : nullptr) {}

  __device__ bool is_inner() const {
    return lane >= kHalo && lane < kHalo + kInner && column < p_.width;
  }

  __device__ Pixels load(int row, int channel) const {
    const int64_t start = mirrored(row, p_.height) * (int64_t{p_.width} * p_.channels) + channel;
    return {read(x_ + start), read(y_ + start),
            kMasked ? __ldg(mask_ + mirrored(row, p_.height) * int64_t{p_.width}) : uint8_t{1}};
  }

  __device__ void prefetch_row(int row, int channel) const {
    const int64_t start =
        min(row, min(bottom + kHalo, p_.height) - 1) * (int64_t{p_.width} * p_.channels) + channel;
    prefetch(x_ + start);
    prefetch(y_ + start);
  }

  // The horizontal half of the window.
  static __device__ Row sum_across(const Pixels& pixels) {
    Row row;
    row.counts = !kMasked || pixels.counts;
    const Real own = row.counts, left = kMasked ? before(own) : 1, right = kMasked ? after(own) : 1;
    const Window<Real, kMasked> window(left, own, right);
    row.across_count = left + own + right;
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      const Real x = widen(pixels.x.at[c]), y = widen(pixels.y.at[c]);
      const Real s = row.s[c] = row.counts ? x + y : 0, d = row.d[c] = row.counts ? x - y : 0;
      row.across_s[c] = window.across(before(s), s, after(s));
      row.across_d[c] = window.across(before(d), d, after(d));
    }
    return row;
  }

  static __device__ Real before(Real value) { return __shfl_up_sync(kFullWarpMask, value, 1); }
  static __device__ Real after(Real value) { return __shfl_down_sync(kFullWarpMask, value, 1); }

 private:
  // An RGB pixel is not aligned, so it takes three loads.
  static __device__ Vector<T, kGroup> read(const T* address) {
    using Bits = VectorBits<T, kGroup == 3 ? 1 : kGroup>;
    Vector<Bits, kGroup == 3 ? 3 : 1> bits;
#pragma unroll
    for (int i = 0; i < sizeof(bits) / sizeof(Bits); ++i)
      bits.at[i] = __ldg(reinterpret_cast<const Bits*>(address) + i);
    return bit_cast<Vector<T, kGroup>>(bits);
  }

  const PhotometricParams& p_;

 public:
  const int lane, left, column, top, bottom;

 private:
  const T *const x_, *const y_;
  const uint8_t* const mask_;
};

// Chooses the height of the strips. Tall strips waste less on their halo and prologue, but the last
// wave of them should fill the device. So this tries each height in a simple model of the time.
template <typename Real>
void launch_strips(const Device& device,
                   void (*kernel)(PhotometricParams, Strips, Dissimilarity<Real>),
                   const PhotometricParams& p, int halo, int groups) {
  constexpr int kMaxSteps = 72, kPrologueSteps = 3;  // a step is a row
  const int64_t across = ceil_div(p.width, kWarpSize - 2 * halo),
                wave = resident_blocks(kernel, kWarpSize);
  Strips best{};
  int64_t least = INT64_MAX;
  for (int steps = kUnrolled; steps <= kMaxSteps; steps += kUnrolled) {
    const int rows = steps - 2 * (halo - 1);
    const int64_t count = groups * across * ceil_div(p.height, rows);
    const int64_t time = ceil_div(p.items * count, wave) * (steps + kPrologueSteps);
    if (time < least) least = time, best = {rows, FastDivmod(across), FastDivmod(groups), count};
  }
  launch(device, kernel, item_grid(best.count, p.items), kWarpSize, 0, p, best,
         Dissimilarity<Real>(p));
}

// Calls body(element, group, is_masked). The last two are integral constants, and a group is the
// channels that a lane holds.
template <typename Body>
void dispatch_group(const PhotometricParams& p, Body&& body) {
  const bool aligned = p.x.aligned(kVectorBytes) && p.y.aligned(kVectorBytes) &&
                       p.d_x.aligned(kVectorBytes) && p.d_y.aligned(kVectorBytes);
  dispatch_float(p.x.dtype, [&](auto element) {
    const auto with_group = [&](auto group) {
      p.mask ? body(element, group, std::true_type{}) : body(element, group, std::false_type{});
    };
    if constexpr (!std::is_same_v<decltype(element), double>) {
      if (p.channels == 3) return with_group(std::integral_constant<int, 3>{});
      if (p.channels % 2 == 0 && aligned && !p.mask)
        return body(element, std::integral_constant<int, 2>{}, std::false_type{});
    }
    with_group(std::integral_constant<int, 1>{});
  });
}

}  // namespace jaxops::losses

// The photometric loss on CUDA. A warp walks down a strip of the image, a lane to a column, with
// the last rows' sums in registers and its neighbours' by shuffles. The outer lanes are the halo.
#include "core/cuda/warp.cuh"
#include "losses/photometric/math.h"

namespace jaxops::losses {
namespace {

// A block is one warp, so that all the arithmetic on rows is uniform.
constexpr int kUnrolled = 3;  // rows, so that the three rows' registers take turns
constexpr int kAhead = 4;     // rows that are on their way to L2

struct Strips {
  int rows;  // of one
  Divisor across, groups;
  int64_t count;
};

// One lane's column of a strip, for kGroup adjacent channels. A masked pixel is read as 0.
template <typename T, int kGroup, int kHalo, bool kMasked>
class Column {
 public:
  using Real = Accumulator<T>;
  static constexpr int kInner = kWarpSize - 2 * kHalo;

  struct Pixels {
    Pack<T, kGroup> x, y;
    uint8_t counts;
  };
  // A row's pixel, and the sums of the three round it.
  struct Row {
    Real s[kGroup], d[kGroup];
    Moments<Real> round_s[kGroup], round_d[kGroup];
    bool counts;
    Real round_count;
  };

  // The windows round the pixels of a row.
  struct Windows {
    const Row &above, &middle, &below;
    Window<Real, kMasked> window{above.round_count, middle.round_count, below.round_count};

    __device__ Moments<Real> s(int c) const {
      return window.down(above.round_s[c], middle.round_s[c], below.round_s[c]);
    }
    __device__ Moments<Real> d(int c) const {
      return window.down(above.round_d[c], middle.round_d[c], below.round_d[c]);
    }
  };

  __device__ Column(const Photometric& p, const Strips& strips, int64_t item, int strip)
      : p_(p),
        lane(threadIdx.x),
        left(strips.across.take(strip) * kInner),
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

  __device__ void expect(int row, int channel) const {
    const int64_t start =
        min(row, min(bottom + kHalo, p_.height) - 1) * (int64_t{p_.width} * p_.channels) + channel;
    prefetch(x_ + start);
    prefetch(y_ + start);
  }

  static __device__ Row spread(const Pixels& pixels) {
    Row row;
    row.counts = !kMasked || pixels.counts;
    const Real own = row.counts, left = kMasked ? before(own) : 1, right = kMasked ? after(own) : 1;
    const Window<Real, kMasked> window(left, own, right);
    row.round_count = left + own + right;
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      const Real x = widen(pixels.x.at[c]), y = widen(pixels.y.at[c]);
      const Real s = row.s[c] = row.counts ? x + y : 0, d = row.d[c] = row.counts ? x - y : 0;
      row.round_s[c] = window.across(before(s), s, after(s));
      row.round_d[c] = window.across(before(d), d, after(d));
    }
    return row;
  }

  static __device__ Real before(Real value) { return __shfl_up_sync(kWholeWarp, value, 1); }
  static __device__ Real after(Real value) { return __shfl_down_sync(kWholeWarp, value, 1); }

 private:
  static __device__ Pack<T, kGroup> read(const T* address) {
    using Bits = PackBits<T, kGroup == 3 ? 1 : kGroup>;
    Pack<Bits, kGroup == 3 ? 3 : 1> bits;
#pragma unroll
    for (int i = 0; i < sizeof(bits) / sizeof(Bits); ++i)
      bits.at[i] = __ldg(reinterpret_cast<const Bits*>(address) + i);
    return bit_cast<Pack<T, kGroup>>(bits);
  }

  const Photometric& p_;

 public:
  const int lane, left, column, top, bottom;

 private:
  const T *const x_, *const y_;
  const uint8_t* const mask_;
};

template <typename T, int kGroup, bool kMasked>
__global__ void __launch_bounds__(kWarpSize, blocks_that_fit(kWarpSize, 20))
    photometric_kernel(const __grid_constant__ Photometric p, const Strips strips,
                       const Dissimilarity<Accumulator<T>> measure) {
  using Real = Accumulator<T>;
  using Own = Column<T, kGroup, 1, kMasked>;
  if (grid_item() >= p.items) return;
  const Own own(p, strips, grid_item(), blockIdx.x);
  const int channels = kGroup == 3 ? 3 : p.channels;
  JAXOPS_ROLLED
  for (int channel = 0; channel < channels; channel += kGroup) {
    const typename Own::Pixels first[] = {own.load(own.top - 1, channel),
                                          own.load(own.top, channel)};
    auto next = own.load(own.top + 1, channel);
    for (int row = 2; row < kAhead + 1; ++row) own.expect(own.top + row, channel);
    auto above = Own::spread(first[0]), middle = Own::spread(first[1]);
    Real* out = p.loss.own_item<Real>(grid_item()) + int64_t{own.top} * p.width + own.column;
    JAXOPS_ROLLED
    for (int row = own.top; row < own.bottom;) {
#pragma unroll
      for (int turn = 0; turn < kUnrolled; ++turn, ++row, out += p.width) {
        const auto below = Own::spread(next);
        next = own.load(min(row + 2, own.bottom), channel);
        own.expect(row + kAhead + 1, channel);
        const bool stores = own.is_inner() && row < own.bottom;
        Real loss = channel > 0 && stores ? *out : -Real{0};
        const typename Own::Windows windows{above, middle, below};
#pragma unroll
        for (int c = 0; c < kGroup; ++c)
          loss += measure.loss(windows.s(c), windows.d(c), middle.d[c]);
        if (stores) *out = middle.counts ? loss : 0;
        above = middle, middle = below;
      }
    }
  }
}

template <typename T, int kGroup, bool kBoth, bool kMasked>
__global__ void __launch_bounds__(kWarpSize, kBoth ? 12 : 16)
    photometric_backward_kernel(const __grid_constant__ Photometric p, const Strips strips,
                                const Dissimilarity<Accumulator<T>> measure) {
  using Real = Accumulator<T>;
  using Own = Column<T, kGroup, 2, kMasked>;
  if (grid_item() >= p.items) return;
  int strip = blockIdx.x;
  const int channel = kGroup == 3 ? 0 : strips.groups.take(strip) * kGroup;
  const Own own(p, strips, grid_item(), strip);
  const Real* const d_loss = p.d_loss.item<const Real>(grid_item()) + own.column;
  const bool in_image = in_range(own.column, p.width);
  const auto cotangent_at = [&](int row) {
    return in_image && in_range(row, p.height) ? __ldg(d_loss + int64_t{row} * p.width) : 0;
  };
  const Real before = copies_in_previous(own.column), after = copies_in_next(own.column, p.width);
  const auto across = [&](Real k) { return k + before * Own::before(k) + after * Own::after(k); };
  const auto store = [&](const Batched& gradient, int row, const Pack<Real, kGroup>& values) {
    const bool wanted = own.top <= row && row < own.bottom;
    T* const line =
        gradient.own_item<T>(grid_item()) + int64_t{row} * p.width * p.channels + channel;
    if constexpr (kGroup == 3) {
      store_adjacent<kWarpSize>(line + int64_t{3} * own.left, values, 2,
                                wanted ? min(Own::kInner, p.width - own.left) : 0);
    } else if (wanted && own.is_inner()) {
      store_pack(line + int64_t{own.column} * p.channels, values);
    }
  };

  const typename Own::Pixels first[] = {own.load(own.top - 2, channel),
                                        own.load(own.top - 1, channel)};
  auto next = own.load(own.top, channel);
  for (int row = 1; row < kAhead; ++row) own.expect(own.top + row, channel);
  Real cotangent_above = 0, cotangent_next = cotangent_at(own.top - 1);
  auto above = Own::spread(first[0]), middle = Own::spread(first[1]);
  Coefficients<Real> earlier[kGroup] = {}, last[kGroup] = {};
  // Each step works out the windows of `row`, which complete the gradient of the row above.
  JAXOPS_ROLLED
  for (int row = own.top - 1; row <= own.bottom;) {
#pragma unroll
    for (int turn = 0; turn < kUnrolled; ++turn, ++row) {
      const auto below = Own::spread(next);
      const Real cotangent = middle.counts ? cotangent_next : 0;
      const typename Own::Windows windows{above, middle, below};
      next = own.load(min(row + 2, own.bottom + 1), channel);
      cotangent_next = cotangent_at(row + 1);
      own.expect(row + kAhead + 1, channel);
      if (in_image) prefetch(d_loss + int64_t{min(row + kAhead, p.height - 1)} * p.width);
      Pack<Real, kGroup> d_x, d_y;
#pragma unroll
      for (int c = 0; c < kGroup; ++c) {
        auto k =
            measure.coefficients(windows.s(c), windows.d(c), windows.window.gain() * cotangent);
        // The gradient of x needs only the sum of the two constants.
        k = {across(kBoth ? k.s_0 : k.s_0 + k.d_0), across(k.s_1), kBoth ? across(k.d_0) : -Real{0},
             across(k.d_1)};
        auto all = last[c]
                       .plus(copies_in_previous(row - 1), earlier[c])
                       .plus(copies_in_next(row - 1, p.height), k);
        if (!kBoth) all.d_0 = -Real{0};
        const auto gradient = measure.gradient(all, above.s[c], above.d[c], cotangent_above);
        d_x.at[c] = above.counts ? gradient.x : 0, d_y.at[c] = above.counts ? gradient.y : 0;
        earlier[c] = last[c], last[c] = k;
      }
      store(p.d_x, row - 1, d_x);
      if (kBoth) store(p.d_y, row - 1, d_y);
      above = middle, middle = below, cotangent_above = cotangent;
    }
  }
}

// Tall strips waste less on their halo, but the last wave of them should fill the device.
template <typename Real>
void launch_strips(const Device& device, void (*kernel)(Photometric, Strips, Dissimilarity<Real>),
                   const Photometric& p, int halo, int groups) {
  constexpr int kMostSteps = 72, kStartUp = 3;  // a step is a row
  const int64_t across = ceil_div(p.width, kWarpSize - 2 * halo),
                wave = resident_blocks(kernel, kWarpSize);
  Strips best{};
  int64_t least = INT64_MAX;
  for (int steps = kUnrolled; steps <= kMostSteps; steps += kUnrolled) {
    const int rows = steps - 2 * (halo - 1);
    const int64_t count = groups * across * ceil_div(p.height, rows);
    const int64_t time = ceil_div(p.items * count, wave) * (steps + kStartUp);
    if (time < least) least = time, best = {rows, Divisor(across), Divisor(groups), count};
  }
  launch(device, kernel, item_grid(best.count, p.items), kWarpSize, 0, p, best,
         Dissimilarity<Real>(p));
}

// Calls body(element, group, is_masked). The last two are integral constants, and a group is the
// channels that a lane holds.
template <typename Body>
void dispatch_group(const Photometric& p, Body&& body) {
  const bool aligned = p.x.aligned(kWordBytes) && p.y.aligned(kWordBytes) &&
                       p.d_x.aligned(kWordBytes) && p.d_y.aligned(kWordBytes);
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

}  // namespace

void photometric_loss(const Device& device, const Photometric& p) {
  dispatch_group(p, [&](auto element, auto group, auto is_masked) {
    launch_strips(
        device,
        photometric_kernel<decltype(element), decltype(group)::value, decltype(is_masked)::value>,
        p, 1, 1);
  });
}

void photometric_loss_backward(const Device& device, const Photometric& p) {
  dispatch_group(p, [&](auto element, auto group, auto is_masked) {
    using T = decltype(element);
    constexpr int kGroup = decltype(group)::value;
    constexpr bool kMasked = decltype(is_masked)::value;
    launch_strips(device,
                  p.d_y ? photometric_backward_kernel<T, kGroup, true, kMasked>
                        : photometric_backward_kernel<T, kGroup, false, kMasked>,
                  p, 2, p.channels / kGroup);
  });
}

}  // namespace jaxops::losses

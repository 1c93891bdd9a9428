// The exact bilateral filter on CUDA. params.h has the formulas.
//
// A thread takes two pixels, one above the other, so that each tap is loaded once for both. The
// lanes of a warp read along a row, through L1. Sums are formed for each row of the window first,
// which keeps large windows accurate.
#include "core/math/fast_math.h"
#include "core/parallel/two_stage_sum.h"
#include "filtering/bilateral/params.h"

namespace jaxops::filtering {
namespace {

constexpr int kPair = 2;  // pixels for each thread

// The scales are multiplied by this, so that a weight is a single exp2.
constexpr double kToBaseTwo = 0.8493218002880191;  // sqrt(log2(e) / 2)

// Grey and RGB images have kKnown channels and as many colours, all in registers. If kKnown is 0,
// there may be any numbers of them, and a thread holds one group.
template <typename Number, int known, bool self_guided>
struct Variant {
  using Real = Number;
  static constexpr int kKnown = known, kHeld = known ? known : kGroup;
  static constexpr bool kSelfGuided = self_guided;
};

// Turns a thread's index into its pixels.
struct PairGrid {
  FastDivmod columns, pairs;  // of a row, and of a plane
  int tasks;
};

// The two pixels of a thread, and their walk over the taps.
template <typename V>
class PixelPair {
 public:
  using Real = typename V::Real;
  static constexpr int kHeld = V::kHeld;

  __device__ PixelPair(const BilateralParams& p, const PairGrid& grid, int64_t item, int group,
                       int task)
      : p_(p),
        first(V::kKnown ? 0 : group * kGroup),
        x(p.x.item<const Real>(item)),
        guide(p.guide ? p.guide.item<const Real>(item) : x),
        scales_(p.scales.item<const Real>(item)),
        hole_distances_(p.hole_distances_of<Real>(item)) {
    at_[2] = grid.columns.divmod(task);
    at_[1] = grid.pairs.divmod(task) * kPair;
    at_[0] = task;
    inner_ = p.is_inner(0, at_[0]) && p.is_inner(2, at_[2]) &&
             (p.is_inner(1, at_[1]) || p.is_inner(1, at_[1] + 1));
#pragma unroll
    for (int r = 0; r < kPair; ++r) {
      pixel[r] = (at_[0] * p.extent[1] + min(at_[1] + r, p.extent[1] - 1)) * p.extent[2] + at_[2];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) own_guide_[r][i] = colour(first + i, pixel[r]);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      colour_scales_[i] = has_colour(first + i) ? scale(3 + first + i) : 0;
  }

  __device__ bool is_inner() const { return inner_; }
  __device__ bool is_real(int r) const { return at_[1] + r < p_.extent[1]; }
  __device__ bool has_channel(int c) const { return V::kKnown || c < p_.channels; }
  __device__ bool has_colour(int f) const { return V::kKnown || f < p_.colours; }
  __device__ int64_t place(int plane, int64_t pixel) const {
    return int64_t{plane} * p_.pixels + pixel;
  }
  __device__ Real read(const Real* planes, int plane, int64_t pixel) const {
    return __ldg(planes + place(plane, pixel));
  }
  __device__ Real value(int c, int64_t pixel) const {
    return has_channel(c) ? read(x, c, pixel) : 0;
  }
  __device__ Real colour(int f, int64_t pixel) const {
    return has_colour(f) ? read(V::kSelfGuided ? x : guide, f, pixel) : 0;
  }

  // The main loop. It calls on_tap(r, tap, h, the held colours' differences, t_x) along a row of
  // the window, and then on_row(r, counts, t_z, t_y), where r is one of the two pixels. A row
  // outside the window of pixel r does not count for it.
  template <typename OnTap, typename OnRow>
  __device__ __forceinline__ void walk(OnTap&& on_tap, OnRow&& on_row) const {
    hole_distances_ ? walk_taps<true>(on_tap, on_row) : walk_taps<false>(on_tap, on_row);
  }

 private:
  template <bool kHasHoles, typename OnTap, typename OnRow>
  __device__ __forceinline__ void walk_taps(OnTap& on_tap, OnRow& on_row) const {
    const Real per_z = scale(0), per_y = scale(1), per_x = scale(2);
    const int left = p_.first_tap(2, at_[2], inner_), length = p_.end_tap(2, at_[2], inner_) - left;
    for (int z = p_.first_tap(0, at_[0], inner_); z < p_.end_tap(0, at_[0], inner_); ++z) {
      JAXOPS_NO_UNROLL
      for (int y = p_.first_tap(1, at_[1], inner_); y < p_.end_tap(1, at_[1] + 1, inner_); ++y) {
        Real base[kPair], t_x = left - at_[2];
#pragma unroll
        for (int r = 0; r < kPair; ++r) {
          base[r] = square((z - at_[0]) * per_z) + square((y - at_[1] - r) * per_y);
          if (kHasHoles) base[r] += __ldg(hole_distances_ + pixel[r]);
        }
        const int start = (z * p_.extent[1] + y) * p_.extent[2] + left;
#pragma unroll 4
        for (int64_t tap = start; tap < int64_t{start} + length; ++tap, t_x += 1) {
          const Real along = t_x * per_x;
#pragma unroll
          for (int r = 0; r < kPair; ++r) {
            Real distance = base[r] + along * along, differences[kHeld];
            if (kHasHoles) distance += __ldg(hole_distances_ + tap);
#pragma unroll
            for (int i = 0; i < kHeld; ++i) {
              differences[i] = colour(first + i, tap) - own_guide_[r][i];
              if (V::kKnown) distance += square(differences[i] * colour_scales_[i]);
            }
            for (int f = 0; !V::kKnown && f < p_.colours; ++f)
              distance += square((colour(f, tap) - colour(f, pixel[r])) * scale(3 + f));
            on_tap(r, tap, fast_exp2(-distance), differences, t_x);
          }
        }
#pragma unroll
        for (int r = 0; r < kPair; ++r)
          on_row(r, abs(y - at_[1] - r) <= p_.radius[1], Real(z - at_[0]), Real(y - at_[1] - r));
      }
    }
  }

  static __device__ Real square(Real value) { return value * value; }
  __device__ Real scale(int index) const { return __ldg(scales_ + index) * Real(kToBaseTwo); }

  const BilateralParams& p_;

 public:
  const int first;  // of the channels and colours that this thread holds
  const Real *const x, *const guide;
  int pixel[kPair];

 private:
  const Real *const scales_, *const hole_distances_;
  int at_[3];
  bool inner_;
  Real own_guide_[kPair][kHeld], colour_scales_[kHeld];
};

// Parallel over items, groups of channels, and pairs of pixels.
template <typename V>
__global__ void __launch_bounds__(kSumThreads)
    forward_kernel(const __grid_constant__ BilateralParams p, const PairGrid grid, int groups) {
  using Real = typename V::Real;
  using Total = Array<Real, V::kHeld + 1>;
  const int64_t item = grid_item() / groups;
  const unsigned task = blockIdx.x * kSumThreads + threadIdx.x;
  if (item >= p.items || task >= grid.tasks) return;
  const PixelPair<V> pair(p, grid, item, grid_item() % groups, task);
  Total totals[kPair] = {}, rows[kPair] = {};
  if (pair.is_inner()) {
    pair.walk(
        [&](int r, int64_t tap, Real h, const Real*, Real) {
#pragma unroll
          for (int i = 0; i < V::kHeld; ++i) rows[r].at[i] += h * pair.value(pair.first + i, tap);
          rows[r].at[V::kHeld] += h;
        },
        [&](int r, bool counts, Real, Real) {
          if (counts) totals[r] += rows[r];
          rows[r] = {};
        });
  }
  // The epilogue. The first group also stores the sum of the weights.
  Real* const sums = p.sums.contiguous_item<Real>(item);
#pragma unroll
  for (int r = 0; r < kPair; ++r) {
    if (!pair.is_real(r)) continue;
#pragma unroll
    for (int i = 0; i < V::kHeld; ++i) {
      if (pair.has_channel(pair.first + i))
        sums[pair.place(pair.first + i, pair.pixel[r])] = totals[r].at[i];
    }
    if (pair.first == 0) sums[pair.place(p.channels, pair.pixel[r])] = totals[r].at[V::kHeld];
  }
}

// Parallel as the forward kernel is, but with a grid-stride loop, since each block is one part of
// the two-stage sum of the scales' moments.
template <typename V>
__global__ void __launch_bounds__(kSumThreads)
    backward_kernel(const __grid_constant__ BilateralParams p, const PairGrid grid, int groups,
                    const TwoStageSum<typename V::Real, kScaleSums> sums) {
  using Real = typename V::Real;
  constexpr int kHeld = V::kHeld;
  // The sums over a row of the window: of h dS_q, of e times the colours' differences, of e times
  // their squares, of e t_x^2, and of e.
  enum { kValues = 0, kPulls = kHeld, kSquares = 2 * kHeld, kAlong = 3 * kHeld, kPlain, kTerms };
  const int64_t item = grid_item() / groups;
  if (item >= p.items) return;
  const Real *const cotangents = p.sums.item<const Real>(item), *const scales =
                                                                    p.scales.item<const Real>(item);
  Array<Real, kScaleSums> moments = {};
  for (unsigned task = blockIdx.x * kSumThreads + threadIdx.x; task < grid.tasks;
       task += gridDim.x * kSumThreads) {
    const PixelPair<V> pair(p, grid, item, grid_item() % groups, task);
    const int channels = V::kKnown ? V::kKnown : p.channels;
    const auto cotangent = [&](int c, int64_t pixel) { return pair.read(cotangents, c, pixel); };
    // Load x, dS and dN at the thread's own pixels.
    Real own_values[kPair][kHeld], own_cotangents[kPair][kHeld + 1];
#pragma unroll
    for (int r = 0; r < kPair; ++r) {
#pragma unroll
      for (int c = 0; c < V::kKnown; ++c)
        own_values[r][c] = pair.value(c, pair.pixel[r]),
        own_cotangents[r][c] = cotangent(c, pair.pixel[r]);
      own_cotangents[r][kHeld] = cotangent(channels, pair.pixel[r]);
    }
    // Gather from the window.
    Array<Real, kTerms> rows[kPair] = {};
    Array<Real, 2 * kHeld> totals[kPair] = {};
    pair.walk(
        [&](int r, int64_t tap, Real h, const Real* differences, Real t_x) {
          Real e = own_cotangents[r][kHeld] + cotangent(channels, tap);
          for (int c = 0; c < channels; ++c) {
            e += (V::kKnown ? own_cotangents[r][c] : cotangent(c, pair.pixel[r])) *
                 pair.value(c, tap);
            e += (V::kKnown ? own_values[r][c] : pair.value(c, pair.pixel[r])) * cotangent(c, tap);
          }
          e *= h;
#pragma unroll
          for (int i = 0; i < kHeld; ++i) {
            if (pair.has_channel(pair.first + i))
              rows[r].at[kValues + i] += h * cotangent(pair.first + i, tap);
            const Real pull = e * differences[i];
            rows[r].at[kPulls + i] += pull;
            rows[r].at[kSquares + i] += pull * differences[i];
          }
          rows[r].at[kAlong] += e * (t_x * t_x);
          rows[r].at[kPlain] += e;
        },
        [&](int r, bool counts, Real t_z, Real t_y) {
          if (counts && pair.is_real(r)) {
#pragma unroll
            for (int i = 0; i < 2 * kHeld; ++i) totals[r].at[i] += rows[r].at[i];
#pragma unroll
            for (int i = 0; i < kHeld; ++i) moments.at[3 + i] += rows[r].at[kSquares + i];
            moments.at[0] += t_z * t_z * rows[r].at[kPlain];
            moments.at[1] += t_y * t_y * rows[r].at[kPlain];
            moments.at[2] += rows[r].at[kAlong];
          }
          rows[r] = {};
        });

    // Store the gradients of the thread's pixels.
#pragma unroll
    for (int r = 0; r < kPair; ++r) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (pair.is_real(r))
          store_gradients(p, item, pair.first + i, pair.pixel[r], scales, totals[r].at[kValues + i],
                          totals[r].at[kPulls + i]);
      }
    }
  }
  sums.add_block(grid_item(), moments);
}

PairGrid pair_grid(const BilateralParams& p) {
  const int pairs = ceil_div(p.extent[1], kPair);
  return {FastDivmod(p.extent[2]), FastDivmod(pairs), p.extent[0] * pairs * p.extent[2]};
}

template <typename Body>
void dispatch_variant(const BilateralParams& p, Body&& body) {
  if (p.x.dtype == DType::kFloat64) return body(Variant<double, 0, false>{});
  if (p.channels == 1 && p.colours == 1)
    return p.guide ? body(Variant<float, 1, false>{}) : body(Variant<float, 1, true>{});
  if (p.channels == 3 && p.colours == 3)
    return p.guide ? body(Variant<float, 3, false>{}) : body(Variant<float, 3, true>{});
  body(Variant<float, 0, false>{});
}

}  // namespace

void bilateral_sums(const Device& device, const BilateralParams& p) {
  const PairGrid grid = pair_grid(p);
  const int groups = ceil_div(p.channels, kGroup);
  dispatch_variant(p, [&](auto variant) {
    launch(device, forward_kernel<decltype(variant)>,
           item_grid(ceil_div(grid.tasks, kSumThreads), p.items * groups), kSumThreads, 0, p, grid,
           groups);
  });
}

void bilateral_sums_backward(const Device& device, const BilateralParams& p, Call& call) {
  const PairGrid grid = pair_grid(p);
  dispatch_variant(p, [&](auto variant) {
    using V = decltype(variant);
    using Moments = TwoStageSum<typename V::Real, kScaleSums>;
    // As few rounds as the parts allow, and all of them full.
    const int64_t blocks = ceil_div(grid.tasks, kSumThreads),
                  rounds = ceil_div(blocks, Moments::kMaxParts);
    const Moments sums(call, p.moments, p.items * p.groups(), p.pixels, ceil_div(blocks, rounds));
    launch(device, backward_kernel<V>, item_grid(sums.parts(), sums.items()), kSumThreads, 0, p,
           grid, p.groups(), sums);
    sums.finish(device);
  });
}

}  // namespace jaxops::filtering

// The CRF's pointwise update, parallel over points. params.h has the formulas. On a GPU, kLanes
// lanes share the classes of a point, so that all of them stay in registers.
#include "core/math/fast_math.h"
#include "core/parallel/for_each.h"
#include "filtering/crf/update/params.h"

#ifdef __CUDACC__
#include "core/cuda/warp.cuh"
#endif

namespace jaxops::filtering {
namespace {

// One lane's classes, which it counts from 0. A *column* is one number for each of them, called as
// a function. Up to kHeld classes, a column is an array in registers. If kHeld is 0, it is
// recomputed at each use.
template <int kLanes, int kHeld>
struct Classes {
  int count, lane;

  JAXOPS_HD int number(int c) const { return c * kLanes + lane; }

  template <typename Body>
  JAXOPS_HD void each(const Body& body) const {
    JAXOPS_UNROLL_ON_GPU
    for (int c = 0; c < (kHeld ? kHeld : count); ++c) {
      if (number(c) < count) body(c);
    }
  }

  // A reduction over all classes of the point. Its lanes are 32 / kLanes apart, so that adjacent
  // lanes read adjacent points.
  template <typename Real, typename Term, typename Join>
  JAXOPS_HD Real fold(Real total, const Term& term, const Join& join) const {
    each([&](int c) { total = join(total, term(c)); });
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int step = kWarpSize / kLanes; step < kWarpSize; step *= 2)
      total = join(total, __shfl_xor_sync(kFullWarpMask, total, step));
#endif
    return total;
  }

  template <typename Term>
  JAXOPS_HD auto sum(const Term& term) const {
    return fold(decltype(term(0)){0}, term, [](auto a, auto b) { return a + b; });
  }

  template <typename Real>
  struct Held {
    Real at[std::max(kHeld, 1)];
    JAXOPS_HD Real operator()(int c) const { return at[c]; }
  };

  template <typename Entry>
  JAXOPS_HD auto column(const Entry& entry) const {
    if constexpr (kHeld == 0) {
      return entry;
    } else {
      Held<decltype(entry(0))> held = {};
      each([&](int c) { held.at[c] = entry(c); });
      return held;
    }
  }
};

template <typename Real, int kLanes, int kHeld, bool kBackward>
class Updater {
 public:
  static constexpr int kPointsPerWarp = 32 / kLanes;

  JAXOPS_HD Updater(const UpdateParams& p, int64_t item)
      : p_(p),
        item_(item),
        logits_(p.logits.item<const Real>(item)),
        weights_(p.weights.item<const Real>(item)),
        filtered_{p.filtered[0].item<const Real>(item), p.filtered[1].item<const Real>(item)},
        out_(p.out.item<Real>(item)) {}

  // On the GPU a whole warp calls this, with one `part`.
  JAXOPS_HD void operator()(int point, bool is_real, int part, int lane) const {
    const Classes<kLanes, kHeld> classes{p_.classes, lane};
    const auto place = [&](int c) {
      return uint64_t{unsigned(classes.number(c))} * unsigned(p_.points) + unsigned(point);
    };
    const auto field = [&](const Real* planes) {
      return classes.column(
          [planes, &place](int c) { return planes ? read_only(planes + place(c)) : Real{0}; });
    };
    // Load the point's columns, and combine them into z.
    const auto logits = field(logits_), first = field(filtered_[0]), second = field(filtered_[1]);
    const auto cotangent = field(kBackward ? out_ : nullptr);
    // Only a masked point has no mass, and its filters are 0.
    const auto per_mass = [&](const auto& filter) {
      const Real mass = p_.by_mass ? classes.sum(filter) : 1;
      return mass == 0 ? 1 : fast_reciprocal(mass);
    };
    const Real inverse_masses[2] = {per_mass(first), per_mass(second)};
    const auto weight = [&](int l, int c) {
      return weights_ ? read_only(weights_ + l * p_.classes + classes.number(c)) : Real{0};
    };
    const auto z = classes.column([&](int c) {
      return logits(c) + weight(0, c) * (inverse_masses[0] * first(c)) +
             weight(1, c) * (inverse_masses[1] * second(c));
    });

    // The softmax.
    const Real max_z = classes.fold(-std::numeric_limits<Real>::infinity(), z,
                                    [](Real a, Real b) { return std::max(a, b); });
    const auto unscaled =
        classes.column([&](int c) { return p_.softmax ? exp_nonpositive(z(c) - max_z) : z(c); });
    const Real scale = p_.softmax ? fast_reciprocal(classes.sum(unscaled)) : 1;
    if constexpr (!kBackward) {
      if (is_real) classes.each([&](int c) { out_[place(c)] = scale * unscaled(c); });
    } else {
      const Real mean = scale * classes.sum([&](int c) { return unscaled(c) * cotangent(c); });
      const auto d_z = classes.column([&](int c) {
        return p_.softmax ? scale * unscaled(c) * (cotangent(c) - mean) : cotangent(c);
      });
      if (p_.d_logits && is_real)
        classes.each([&](int c) { p_.d_logits.contiguous_item<Real>(item_)[place(c)] = d_z(c); });
      if (!weights_) return;
      const auto filter_backward = [&](int l, const auto& filter) {
        const auto by_weight = [&](int c) { return d_z(c) * (inverse_masses[l] * filter(c)); };
        const Real by_mass =
            p_.by_mass ? classes.sum([&](int c) { return weight(l, c) * by_weight(c); }) : 0;
        Real* const d_filter = p_.d_filtered[l].contiguous_item<Real>(item_);
        Real* const sums =
            p_.d_weights.contiguous_item<Real>(item_) + int64_t{2 * part + l} * p_.classes;
        if (is_real)
          classes.each([&](int c) {
            d_filter[place(c)] = inverse_masses[l] * (weight(l, c) * d_z(c) - by_mass);
          });
        JAXOPS_UNROLL_ON_GPU
        for (int c = 0; c < (kHeld ? kHeld : p_.classes); ++c) {
          add(sums + classes.number(c), is_real ? by_weight(c) : 0, classes.number(c) < p_.classes);
        }
      };
      filter_backward(0, first);
      filter_backward(1, second);
    }
  }

 private:
  static JAXOPS_HD void add(Real* sum, Real term, bool enabled) {
#ifdef __CUDA_ARCH__
    // Only this warp adds to the sum. It uses an atomic because that need not wait for a load.
    const Vector<Real, 1> total{lane_group_sum(term, kPointsPerWarp)};
    atomic_add_vector(sum, total, enabled && threadIdx.x % kPointsPerWarp == 0);
#else
    if (enabled) *sum += term;
#endif
  }

  const UpdateParams& p_;
  const int64_t item_;
  const Real *const logits_, *const weights_, *const filtered_[2];
  Real* const out_;
};

#ifdef __CUDACC__
constexpr int kThreads = 128;

// A warp takes one part, and strides over the points.
template <typename Work>
__global__ void __launch_bounds__(kThreads) update_kernel(const __grid_constant__ UpdateParams p) {
  constexpr int kPoints = Work::kPointsPerWarp;
  const int part = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (grid_item() >= p.items || part >= p.parts) return;
  const Work work(p, grid_item());
  JAXOPS_NO_UNROLL
  for (unsigned first = part * kPoints; first < p.points; first += p.parts * kPoints) {
    const unsigned point = first + threadIdx.x % kPoints;
    work(min(point, p.points - 1u), point < p.points, part, threadIdx.x % kWarpSize / kPoints);
  }
}

template <typename Work>
void run(const Device& device, const UpdateParams& p) {
  launch(device, update_kernel<Work>, item_grid(ceil_div(p.parts, kThreads / kWarpSize), p.items),
         kThreads, 0, p);
}
#else
template <typename Work>
void run(const Device& device, const UpdateParams& p) {
  constexpr int kPartsPerTask = 32;
  const int64_t points_per_part = ceil_div(p.points, p.parts);
  for_each_range(device, p.items, p.parts, kPartsPerTask, [&](int64_t item, int begin, int end) {
    const Work work(p, item);
    for (int part = begin; part < end; ++part) {
      for (int64_t point = part * points_per_part;
           point < std::min<int64_t>((part + 1) * points_per_part, p.points); ++point)
        work(point, true, part, 0);
    }
  });
}
#endif

template <bool kBackward>
void dispatch(const Device& device, const UpdateParams& p) {
  if (p.out.dtype == DType::kFloat64) return run<Updater<double, 1, 0, kBackward>>(device, p);
  if (p.classes <= 2) return run<Updater<float, 1, 2, kBackward>>(device, p);
#ifdef __CUDACC__
  if (p.classes <= 8) return run<Updater<float, 2, 4, kBackward>>(device, p);
  if (p.classes <= 24) return run<Updater<float, 4, 6, kBackward>>(device, p);
#else
  if (p.classes <= 24) return run<Updater<float, 1, 24, kBackward>>(device, p);
#endif
  run<Updater<float, 1, 0, kBackward>>(device, p);
}

}  // namespace

void update(const Device& device, const UpdateParams& p) { dispatch<false>(device, p); }
void update_backward(const Device& device, const UpdateParams& p) { dispatch<true>(device, p); }

}  // namespace jaxops::filtering

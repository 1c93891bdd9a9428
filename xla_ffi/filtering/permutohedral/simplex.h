// The simplex of the permutohedral lattice that holds a point.
//
// D features become D + 1 coordinates u = q + r, with q whole. A vertex is a vector of D + 1 whole
// numbers, up to adding the same to each. Corner k of the simplex adds 1 to q at the k + 1 greatest
// remainders, and its weight is the gap from the least of those down to the next, cyclically.
//
// Every kernel works a point's weights out anew, and all must agree on the order of its corners. So
// each sum of products here is a written `fma`, which leaves the compiler no choice of rounding.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/dtype.h"

namespace jaxops::filtering {

constexpr int kMaxDims = 32;
constexpr double kMaxFeature = 1 << 20;  // so that coordinates stay far inside an int

// The number of features: kKnown, or if that is 0, a number known at run time.
template <int kKnown>
struct Dims {
  static constexpr int kMost = kKnown ? kKnown : kMaxDims;
  static constexpr bool kIsKnown = kKnown > 0;
  int given;

  JAXOPS_HD constexpr int count() const { return kKnown ? kKnown : given; }
  JAXOPS_HD constexpr int corners() const { return count() + 1; }
};

// What feature i is multiplied by, on its way into the coordinates.
template <typename Real>
struct Stretches {
  Real at[kMaxDims];

  Stretches() {
    for (int i = 0; i < kMaxDims; ++i) at[i] = std::sqrt(2.0 / (3 * (i + 1) * (i + 2)));
  }
};

JAXOPS_HD uint64_t stirred(uint64_t bits) {
  bits *= 0x9e3779b97f4a7c15;
  return bits ^ bits >> 32;
}

// A vertex, with its last number subtracted from the others.
template <typename D>
struct Key {
  // A key whose numbers all fit into this many bits can be packed into 63.
  static constexpr int kBits = D::kIsKnown ? std::min(63 / D::kMost, 30) : 1,
                       kBias = 1 << (kBits - 1);
  int at[D::kMost];

  static JAXOPS_HD bool packs(int number) {
    return D::kIsKnown && in_range(unsigned(number) + kBias, 2 * kBias);
  }

  JAXOPS_HD bool equals(const Key& other, D dims) const {
    bool same = true;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims.count(); ++j) same &= at[j] == other.at[j];
    return same;
  }

  // Moves to the next vertex along blur axis `axis`, of D + 1.
  JAXOPS_HD void advance(int axis, D dims) {
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims.count(); ++j) at[j] += (j == axis) - (axis == dims.count());
  }

  JAXOPS_HD uint64_t hash(D dims) const {
    uint64_t state = 0;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims.count(); ++j) state = stirred(state + static_cast<uint32_t>(at[j]));
    return stirred(state);
  }
};

template <typename Real, typename D>
class Simplex {
 public:
  using Corners = Real[D::kMost + 1];

  Simplex() = default;

  JAXOPS_HD Simplex(const Real* features, const Stretches<Real>& stretches, D dims) : dims_(dims) {
    // One running sum, so that zero features give exactly equal coordinates.
    Real sum = 0;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = dims.count(); j > 0; --j) {
      const Real stretch = stretches.at[j - 1];
      place(j, std::fma(features[j - 1], -j * stretch, sum));
      sum = std::fma(features[j - 1], stretch, sum);
    }
    place(0, sum);
  }

  JAXOPS_HD void weigh(Corners& weights) const {
    weights[0] = remainder_[0];
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 1; j < dims_.corners(); ++j) {
      Real next = remainder_[j];
      JAXOPS_UNROLLED_IF_KNOWN
      for (int i = 0; i < j; ++i) {
        const Real held = weights[i];
        weights[i] = greater(held, next);
        next = lesser(held, next);
      }
      weights[j] = next;
    }
    const Real greatest = weights[0];
    JAXOPS_UNROLLED_IF_KNOWN
    for (int k = 0; k < dims_.count(); ++k) weights[k] -= weights[k + 1];
    weights[dims_.count()] += 1 - greatest;
  }

  // The functions below need this first. Of equal remainders the first counts as greater.
  JAXOPS_HD void rank() {
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims_.corners(); ++j) {
      rank_[j] = j;
      JAXOPS_UNROLLED_IF_KNOWN
      for (int i = 0; i < j; ++i) {
        const float overtakes = remainder_[j] > remainder_[i];
        rank_[i] += overtakes, rank_[j] -= overtakes;
      }
    }
  }

  JAXOPS_HD bool is_raised(int j, int corner) const { return rank_[j] <= corner; }

  // Only for features within kMaxFeature.
  JAXOPS_HD Key<D> key(int corner) const {
    const auto number = [&](int j) { return static_cast<int>(whole_[j]) + is_raised(j, corner); };
    Key<D> key;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims_.count(); ++j) key.at[j] = number(j) - number(dims_.count());
    return key;
  }

  // Number j of the last corner's key, and the least of any corner's. The greatest is one more.
  JAXOPS_HD Real last(int j) const { return whole_[j] - whole_[dims_.count()]; }
  JAXOPS_HD Real least(int j) const { return last(j) - clamped(rank_[j] - rank_[dims_.count()]); }

  // 1 if it `is_raised`, and else 0.
  JAXOPS_HD float raised(int j, int corner) const { return clamped(corner + 1 - rank_[j]); }

  // The sum of a corner's key times `unit`, in that unsigned type. Corners share most of the work.
  template <typename Unit>
  JAXOPS_HD auto project(int corner, const Unit& unit) const {
    decltype(unit(0)) sum = 0, all = 0;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims_.count(); ++j)
      sum += static_cast<int>(last(j)) * unit(j), all += unit(j);
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims_.corners() && corner < dims_.count(); ++j) {
      if (is_raised(j, corner)) sum += j < dims_.count() ? unit(j) : -all;
    }
    return sum;
  }

  // From the weights' gradient to the features'.
  JAXOPS_HD void push_back(const Corners& d_weights, const Stretches<Real>& stretches,
                           Real* d_features) const {
    const auto by_coordinate = [&](int j) {
      // Given `==`, the compiler would index the weights, and so move them out of registers.
      Real slope = d_weights[0] - d_weights[dims_.count()];
      JAXOPS_UNROLLED_IF_KNOWN
      for (int k = 1; k < dims_.corners(); ++k)
        slope = rank_[j] >= k ? d_weights[k] - d_weights[k - 1] : slope;
      return slope;
    };
    Real sum = by_coordinate(0);
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 1; j < dims_.corners(); ++j) {
      const Real slope = by_coordinate(j);
      d_features[j - 1] = stretches.at[j - 1] * (sum - j * slope);
      sum += slope;
    }
  }

 private:
  JAXOPS_HD void place(int j, Real u) {
    whole_[j] = std::ceil(u - Real{0.5});
    remainder_[j] = u - whole_[j];
  }

  // One instruction each, on either back end. Nothing reads the weights of a NaN point.
#ifdef __CUDA_ARCH__
  static __device__ Real greater(Real a, Real b) { return fmax(a, b); }
  static __device__ Real lesser(Real a, Real b) { return fmin(a, b); }
  static __device__ float clamped(float a) { return __saturatef(a); }
#else
  static JAXOPS_HD Real greater(Real a, Real b) { return a > b ? a : b; }
  static JAXOPS_HD Real lesser(Real a, Real b) { return b > a ? a : b; }
  static JAXOPS_HD float clamped(float a) { return a < 0 ? 0 : a > 1 ? 1 : a; }
#endif

  D dims_;
  Corners whole_, remainder_;
  float rank_[D::kMost + 1];  // a GPU has twice as many units for floats as for integers
};

}  // namespace jaxops::filtering

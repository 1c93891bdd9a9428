// The barycentric embedding of a point: the simplex of the permutohedral lattice that holds it, and
// its weights on that simplex's corners.
//
// A linear map *elevates* the D features to D + 1 coordinates u = q + r, with q an integer and r a
// remainder. A vertex is a vector of D + 1 integers, up to adding the same number to each. Corner k
// of the simplex adds 1 to q at the k + 1 greatest remainders. With the remainders sorted
// downwards, its weight is w_k = r_k - r_(k+1), and the last is 1 + r_D - r_0.
//
// Weights are not stored: every kernel recomputes them, and all must agree on the order of a
// point's corners. So each sum of products here is an explicit `fma`, which leaves the compiler no
// choice of rounding.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/math/fast_math.h"

namespace jaxops::filtering {

constexpr int kMaxDims = 32;
constexpr double kMaxFeature = 1 << 20;  // so that coordinates stay far inside an int

// The number of features: kKnown, or if that is 0, a number known at run time.
template <int kKnown>
struct Dims {
  static constexpr int kMax = kKnown ? kKnown : kMaxDims;
  static constexpr bool kIsKnown = kKnown > 0;
  int given;

  JAXOPS_HD constexpr int count() const { return kKnown ? kKnown : given; }
  JAXOPS_HD constexpr int corners() const { return count() + 1; }
};

// The factors of the elevation, one for each feature. They are chosen so that splat, blur and slice
// together have unit variance.
template <typename Real>
struct Elevation {
  Real at[kMaxDims];

  Elevation() {
    for (int i = 0; i < kMaxDims; ++i) at[i] = std::sqrt(2.0 / (3 * (i + 1) * (i + 2)));
  }
};

// One round of a multiplicative hash. The factor is 2^64 over the golden ratio.
JAXOPS_HD uint64_t mix_bits(uint64_t bits) {
  bits *= 0x9e3779b97f4a7c15;
  return bits ^ bits >> 32;
}

// The key of a vertex: its first D integers, less the last.
template <typename D>
struct Key {
  // A key whose numbers all fit into this many bits can be packed into 63.
  static constexpr int kBits = D::kIsKnown ? std::min(63 / D::kMax, 30) : 1,
                       kBias = 1 << (kBits - 1);
  int at[D::kMax];

  static JAXOPS_HD bool packs(int number) {
    return D::kIsKnown && in_range(unsigned(number) + kBias, 2 * kBias);
  }

  JAXOPS_HD bool equals(const Key& other, D dims) const {
    bool same = true;
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j) same &= at[j] == other.at[j];
    return same;
  }

  // Moves to the next vertex along blur axis `axis`, of D + 1.
  JAXOPS_HD void advance(int axis, D dims) {
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j) at[j] += (j == axis) - (axis == dims.count());
  }

  JAXOPS_HD uint64_t hash(D dims) const {
    uint64_t state = 0;
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j) state = mix_bits(state + static_cast<uint32_t>(at[j]));
    return mix_bits(state);
  }
};

template <typename Real, typename D>
class Simplex {
 public:
  using Corners = Real[D::kMax + 1];

  Simplex() = default;

  JAXOPS_HD Simplex(const Real* features, const Elevation<Real>& elevation, D dims) : dims_(dims) {
    // One running sum, so that zero features give exactly equal coordinates.
    Real sum = 0;
    JAXOPS_UNROLL_ON_GPU
    for (int j = dims.count(); j > 0; --j) {
      const Real factor = elevation.at[j - 1];
      place(j, std::fma(features[j - 1], -j * factor, sum));
      sum = std::fma(features[j - 1], factor, sum);
    }
    place(0, sum);
  }

  // Computes the barycentric weights. The sort is a network of minima and maxima, with no branches,
  // which needs no ranks.
  JAXOPS_HD void weigh(Corners& weights) const {
    weights[0] = remainder_[0];
    JAXOPS_UNROLL_ON_GPU
    for (int j = 1; j < dims_.corners(); ++j) {
      Real next = remainder_[j];
      JAXOPS_UNROLL_ON_GPU
      for (int i = 0; i < j; ++i) {
        // The back ends order a NaN differently, but nothing reads the weights of a NaN point.
        const Real held = weights[i];
        weights[i] = fast_max(held, next);
        next = fast_min(held, next);
      }
      weights[j] = next;
    }
    const Real greatest = weights[0];
    JAXOPS_UNROLL_ON_GPU
    for (int k = 0; k < dims_.count(); ++k) weights[k] -= weights[k + 1];
    weights[dims_.count()] += 1 - greatest;
  }

  // Ranks the remainders, from the greatest. All functions below need this first. Of equal
  // remainders, the first counts as greater.
  JAXOPS_HD void rank() {
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims_.corners(); ++j) {
      rank_[j] = j;
      JAXOPS_UNROLL_ON_GPU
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
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims_.count(); ++j) key.at[j] = number(j) - number(dims_.count());
    return key;
  }

  // Number j of the last corner's key, and the least of any corner's. The greatest is one more.
  JAXOPS_HD Real last(int j) const { return whole_[j] - whole_[dims_.count()]; }
  JAXOPS_HD Real least(int j) const { return last(j) - saturate(rank_[j] - rank_[dims_.count()]); }

  // 1 if it `is_raised`, and else 0.
  JAXOPS_HD float raised(int j, int corner) const { return saturate(corner + 1 - rank_[j]); }

  // The dot product of a corner's key with unit(j), in that unsigned type. The corners of a simplex
  // share most of this work.
  template <typename Unit>
  JAXOPS_HD auto project(int corner, const Unit& unit) const {
    decltype(unit(0)) sum = 0, all = 0;
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims_.count(); ++j)
      sum += static_cast<int>(last(j)) * unit(j), all += unit(j);
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims_.corners() && corner < dims_.count(); ++j) {
      if (is_raised(j, corner)) sum += j < dims_.count() ? unit(j) : -all;
    }
    return sum;
  }

  // The features' gradient, from that of the weights. The remainder of rank k appears in w_k with a
  // plus and in w_(k-1) with a minus, so its coordinate has the gradient d w_k - d w_(k-1),
  // cyclically. The transpose of the elevation takes that to the features.
  JAXOPS_HD void backward(const Corners& d_weights, const Elevation<Real>& elevation,
                          Real* d_features) const {
    const auto by_coordinate = [&](int j) {
      // Given `==`, the compiler would index the weights, and so move them out of registers.
      Real slope = d_weights[0] - d_weights[dims_.count()];
      JAXOPS_UNROLL_ON_GPU
      for (int k = 1; k < dims_.corners(); ++k)
        slope = rank_[j] >= k ? d_weights[k] - d_weights[k - 1] : slope;
      return slope;
    };
    Real sum = by_coordinate(0);
    JAXOPS_UNROLL_ON_GPU
    for (int j = 1; j < dims_.corners(); ++j) {
      const Real slope = by_coordinate(j);
      d_features[j - 1] = elevation.at[j - 1] * (sum - j * slope);
      sum += slope;
    }
  }

 private:
  JAXOPS_HD void place(int j, Real u) {
    whole_[j] = std::ceil(u - Real{0.5});
    remainder_[j] = u - whole_[j];
  }

  D dims_;
  Corners whole_, remainder_;
  float rank_[D::kMax + 1];  // a GPU has twice as many units for floats as for integers
};

}  // namespace jaxops::filtering

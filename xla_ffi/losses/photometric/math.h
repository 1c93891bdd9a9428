// The mathematics of the photometric loss over one 3x3 window, for both back ends:
//   loss = mean over channels of  a clip((1 - SSIM) / 2, 0, 1) + (1 - a) |x - y|,   a =
//   ssim_weight.
//
// Everything is written in s = x + y and d = x - y. With the window's means m and variances v,
//   1 - SSIM = P + Q - P Q,
//   P = 2 m_d^2 / (m_s^2 + m_d^2 + 2 C1),   Q = 2 v_d / (v_s + v_d + 2 C2).
// So the loss is exactly 0 where the images agree, and nothing cancels near there. The variances
// come from differences of neighbours, so they do not cancel either, and are never negative.
#pragma once

#include "core/math/fast_math.h"
#include "losses/photometric/params.h"

namespace jaxops::losses {

// Reflection padding by one pixel. An index further outside gets some valid pixel, whose value is
// never used.
JAXOPS_HD int mirrored(int index, int size) {
  return index < 0 ? 1 : index < size ? index : size - 2;
}

// How many times the window centred before `index`, or after it, holds that pixel. Next to a border
// it is twice, because of the reflection.
JAXOPS_HD int copies_in_previous(int index) { return index == 1 ? 2 : 1; }
JAXOPS_HD int copies_in_next(int index, int size) { return index == size - 2 ? 2 : 1; }

// A window's sum, 9 m, and its `spread`, 13.5 v. These multiples save divisions. `Window` also uses
// the type for its partial result over a row of three.
template <typename Real>
struct Moments {
  Real sum, spread;
};

// Computes a window's moments separably: `across` each row of three, and then `down`. The
// constructor is given the number of unmasked pixels in each of the three parts that are combined.
template <typename Real, bool kMasked>
struct Window;

// All pixels count. A row keeps its sum, and 4.5 times its variance.
template <typename Real>
struct Window<Real, false> {
  JAXOPS_HD Window(Real, Real, Real) {}

  JAXOPS_HD Moments<Real> across(Real a, Real b, Real c) const {
    const Real p = a - b, q = b - c;
    return {a + b + c, p * (p + q) + q * q};
  }

  JAXOPS_HD Moments<Real> down(const Moments<Real>& a, const Moments<Real>& b,
                               const Moments<Real>& c) const {
    const Moments<Real> rows = across(a.sum, b.sum, c.sum);
    return {rows.sum, a.spread + b.spread + c.spread + rows.spread * Real(1.0 / 3)};
  }

  // How much more than a ninth each pixel weighs.
  JAXOPS_HD Real gain() const { return 1; }
};

// A row keeps its mean and the sum of its squared deviations, which add up as in Chan's formula.
// The window then has the moments that nine pixels with its mean and variance would have.
template <typename Real>
struct Window<Real, true> {
  Real counts[3], per_count;

  JAXOPS_HD Window(Real a, Real b, Real c)
      : counts{a, b, c}, per_count(fast_reciprocal(a + b + c > 0 ? a + b + c : 1)) {}

  // A number that does not count must be finite.
  JAXOPS_HD Moments<Real> across(Real a, Real b, Real c) const {
    const Real mean = (counts[0] * a + counts[1] * b + counts[2] * c) * per_count;
    a -= mean, b -= mean, c -= mean;
    return {mean, counts[0] * a * a + counts[1] * b * b + counts[2] * c * c};
  }

  JAXOPS_HD Moments<Real> down(const Moments<Real>& a, const Moments<Real>& b,
                               const Moments<Real>& c) const {
    const Moments<Real> rows = across(a.sum, b.sum, c.sum);
    return {9 * rows.sum, Real(13.5) * per_count * (a.spread + b.spread + c.spread + rows.spread)};
  }

  JAXOPS_HD Real gain() const { return 9 * per_count; }
};

// The backward pass. A window's loss depends on its pixels through m and v alone, and
//   d m_s / d s_i = 1 / 9,     d v_s / d s_i = 2 (s_i - m_s) / 9.
// So the gradient that it sends to a pixel is affine in that pixel's value: s_0 + s_1 s_i for s,
// and d_0 + d_1 d_i for d. A pixel adds up the coefficients of the nine windows that hold it, which
// is separable again, and evaluates the sum once.
template <typename Real>
struct Coefficients {
  Real s_0, s_1, d_0, d_1;

  JAXOPS_HD Coefficients plus(Real copies, const Coefficients& k) const {
    return {s_0 + copies * k.s_0, s_1 + copies * k.s_1, d_0 + copies * k.d_0, d_1 + copies * k.d_1};
  }
};

// The loss of one channel as a function of the window's moments, and its derivative.
template <typename Real>
class Dissimilarity {
 public:
  // SSIM's constants are C1 = (0.01 range)^2 and C2 = (0.03 range)^2, here scaled as the Moments
  // are.
  explicit Dissimilarity(const PhotometricParams& p)
      : c1_(bounded(2 * 81 * 1e-4 * p.data_range * p.data_range)),
        c2_(bounded(2 * 13.5 * 9e-4 * p.data_range * p.data_range)),
        ssim_share_(p.ssim_weight / p.channels),
        l1_share_((1 - p.ssim_weight) / p.channels) {}

  // One channel's part of the loss, for the window round a pixel with the difference `centre`.
  JAXOPS_HD Real loss(const Moments<Real>& s, const Moments<Real>& d, Real centre) const {
    const Ratios r = ratios(s, d);
    const Real half = r.means + r.spreads - 2 * r.means * r.spreads;
    return ssim_share_ * (half > 1 ? 1 : half < 0 ? 0 : half) + l1_share_ * std::abs(centre);
  }

  // The chain rule through h = (1 - SSIM) / 2 = p + q - 2 p q, where p = P / 2 and q = Q / 2:
  //   dh/dp = 1 - 2 q,   dp/dm_s = -2 m_s p / D_p,   dp/dm_d = 2 m_d (1 - p) / D_p,
  //   dh/dq = 1 - 2 p,   dq/dv_s = -q / D_q,         dq/dv_d = (1 - q) / D_q,
  // with D_p and D_q the two denominators. The clip only ever catches rounding, so it is left out.
  JAXOPS_HD Coefficients<Real> coefficients(const Moments<Real>& s, const Moments<Real>& d,
                                            Real cotangent) const {
    const Ratios r = ratios(s, d);
    const Real scale = ssim_share_ * cotangent;
    const Real by_means = scale * (2 - 4 * r.spreads) * r.per_means;
    const Real by_spreads = scale * (3 - 6 * r.means) * r.per_spreads;
    const Real s_1 = -by_spreads * r.spreads, d_1 = by_spreads - by_spreads * r.spreads;
    const Real ninth = 1.0 / 9;
    const Real s_0 = -s.sum * (by_means * r.means + ninth * s_1);
    const Real d_0 = d.sum * (by_means - by_means * r.means - ninth * d_1);
    const bool live = cotangent != 0;  // so that a NaN can be masked
    return {live ? s_0 : 0, live ? s_1 : 0, live ? d_0 : 0, live ? d_1 : 0};
  }

  struct Gradient {
    Real x, y;
  };

  // For a pixel, from the sum of the coefficients of the windows that hold it.
  JAXOPS_HD Gradient gradient(const Coefficients<Real>& k, Real s, Real d, Real cotangent) const {
    // The coefficients are NaN already if such a pixel matters.
    const bool finite = is_finite(std::abs(s) + std::abs(d));
    s = finite ? s : 0, d = finite ? d : 0;
    const Real by_s = k.s_0 + k.s_1 * s, by_d = k.d_0 + k.d_1 * d + l1_share_ * cotangent * sign(d);
    return {by_s + by_d, by_s - by_d};
  }

 private:
  // p and q, and the reciprocals of their denominators.
  struct Ratios {
    Real means, spreads, per_means, per_spreads;
  };

  JAXOPS_HD Ratios ratios(const Moments<Real>& s, const Moments<Real>& d) const {
    const Real per_means = fast_reciprocal(s.sum * s.sum + d.sum * d.sum + c1_);
    const Real per_spreads = fast_reciprocal(s.spread + d.spread + c2_);
    return {d.sum * d.sum * per_means, d.spread * per_spreads, per_means, per_spreads};
  }

  // Keeps a constant positive and finite in Real, whatever the data's range.
  static Real bounded(double c) {
    using Limits = std::numeric_limits<Real>;
    return std::clamp<double>(c, Limits::min() / Limits::epsilon(), Limits::max());
  }

  Real c1_, c2_, ssim_share_, l1_share_;
};

}  // namespace jaxops::losses

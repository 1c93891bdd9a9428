// The photometric loss: its checked arguments, and the mathematics of one 3x3 window.
//
// All is in terms of s = x + y and d = x - y. Variances come from differences of neighbours, so
// they do not cancel, and are never negative.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "core/math/fast_math.h"

namespace jaxops::losses {

struct Photometric {
  int64_t items;
  int height, width, channels;
  double ssim_weight, data_range;
  Batched x, y;
  Batched mask;              // bool (height, width), or absent
  Batched loss;              // forward
  Batched d_loss, d_x, d_y;  // backward: d_y may be absent
};

// The index that is read in place of one outside [0, size). Beyond the first, any will do.
JAXOPS_HD int mirrored(int index, int size) {
  return index < 0 ? 1 : index < size ? index : size - 2;
}

// How often the window before `index`, or the one after it, holds that pixel.
JAXOPS_HD int copies_in_previous(int index) { return index == 1 ? 2 : 1; }
JAXOPS_HD int copies_in_next(int index, int size) { return index == size - 2 ? 2 : 1; }

// A window's sum, and 13.5 times its variance; or what `Window` keeps of a row of three.
template <typename Real>
struct Moments {
  Real sum, spread;
};

// Takes the moments of a window in two steps: `across` each row of three, and then `down`. Its
// constructor is given how many of the pixels count in each of the three parts.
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
      : counts{a, b, c}, per_count(reciprocal(a + b + c > 0 ? a + b + c : 1)) {}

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

// A window adds `s_0 + s_1 s` to the gradient of the s of each of its pixels, and likewise for d.
template <typename Real>
struct Coefficients {
  Real s_0, s_1, d_0, d_1;

  JAXOPS_HD Coefficients plus(Real copies, const Coefficients& k) const {
    return {s_0 + copies * k.s_0, s_1 + copies * k.s_1, d_0 + copies * k.d_0, d_1 + copies * k.d_1};
  }
};

template <typename Real>
class Dissimilarity {
 public:
  explicit Dissimilarity(const Photometric& p)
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

  // The clip only ever catches rounding, so it is left out here.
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
  // Half of P and of Q, where 1 - SSIM = P + Q - P Q, and their divisors' reciprocals.
  struct Ratios {
    Real means, spreads, per_means, per_spreads;
  };

  JAXOPS_HD Ratios ratios(const Moments<Real>& s, const Moments<Real>& d) const {
    const Real per_means = reciprocal(s.sum * s.sum + d.sum * d.sum + c1_);
    const Real per_spreads = reciprocal(s.spread + d.spread + c2_);
    return {d.sum * d.sum * per_means, d.spread * per_spreads, per_means, per_spreads};
  }

  static Real bounded(double c) {
    using Limits = std::numeric_limits<Real>;
    return std::clamp<double>(c, Limits::min() / Limits::epsilon(), Limits::max());
  }

  Real c1_, c2_, ssim_share_, l1_share_;
};

// Neither is called without items.
void photometric_loss(const Device& device, const Photometric& p);
void photometric_loss_backward(const Device& device, const Photometric& p);

}  // namespace jaxops::losses

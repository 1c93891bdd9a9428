// Where a point of deformable attention lies, and its own gradients, on either back end.
#pragma once

#include "core/math/bilinear_cell.h"
#include "deform/attention/params.h"

namespace jaxops::deform {

template <typename Real>
struct AttentionPoint {
  enum Place { kInside, kOutside, kInvalid };  // the last has a NaN, or an infinite weight

  BilinearCell<Real> cell;  // with no pixels, unless the point is inside
  Place place = kOutside;
  Real weight = 0;
  int height = 0, width = 0;

  JAXOPS_HD BilinearTerms<Real> terms() const { return cell.terms(weight); }
};

// The points of one item.
template <typename Real>
class AttentionPoints {
 public:
  using Point = AttentionPoint<Real>;

  JAXOPS_HD AttentionPoints(const AttentionParams& p, int64_t item)
      : p_(p),
        item_(item),
        locations_(p.locations.floats(item)),
        weights_(p.weights.floats(item)),
        mask_(p.mask.item<const uint8_t>(item)),
        levels_(p.levels.item<const int>(item)) {}

  // An invalid point gets the weight NaN.
  JAXOPS_HD Point locate(int64_t row, int index) const {
    const int64_t at = row * p_.points + index;
    const Real lx = locations_.load<Real>(2 * at), ly = locations_.load<Real>(2 * at + 1);
    const Real weight = weights_.load<Real>(at);
    const int* const level = levels_ + int64_t{3} * index;
    const int first = read_only(level), height = read_only(level + 1), width = read_only(level + 2);
    Point point;
    if (lx != lx || ly != ly || !is_finite(weight)) {
      point.place = Point::kInvalid, point.weight = kNaN<Real>;
      return point;
    }
    // The table of levels is in device memory, where the handler cannot check it.
    if (first < 0 || height < 1 || width < 1 || int64_t{height} * width + first > p_.pixels)
      return point;
    // With one rounding, a position that is a whole number comes out as one.
    const auto x = split<Real>(std::fma(lx, Real(width), Real(-0.5)));
    const auto y = split<Real>(std::fma(ly, Real(height), Real(-0.5)));
    if (!in_range(x.whole + 1, width + 1) || !in_range(y.whole + 1, height + 1)) return point;

    point = {{}, Point::kInside, weight, height, width};
    point.cell.interpolator = {{{x.fraction}, {y.fraction}}};
    JAXOPS_UNROLL
    for (int k = 0; k < kCellCorners; ++k) {
      const int column = x.whole + k % 2, line = y.whole + k / 2;
      if (!in_range(column, width) || !in_range(line, height)) continue;
      const int pixel = first + line * width + column;
      if (!mask_ || mask_[pixel]) point.cell.pixels.at[k] = pixel;
    }
    return point;
  }

  // Stores the gradients of a point's location and weight, from the s_k of params.h.
  JAXOPS_HD void store_gradients(int64_t row, int index, const Point& point,
                                 const Vector<Real, kCellCorners>& dots) const {
    Real d_x = 0, d_y = 0, d_weight = 0;
    if (point.place == Point::kInside) {
      const auto& interpolator = point.cell.interpolator;
      d_weight = interpolator.blend(dots.at);
      d_x = interpolator.blend(dots.at, {0}) * point.weight * point.width;
      d_y = interpolator.blend(dots.at, {1}) * point.weight * point.height;
    } else if (point.place == Point::kInvalid && has_cotangent(row)) {
      d_x = d_y = d_weight = kNaN<Real>;
    }
    const int64_t at = row * p_.points + index;
    if (p_.d_weights) p_.d_weights.output_floats(item_).store(at, d_weight);
    if (!p_.d_locations) return;
    p_.d_locations.output_floats(item_).store(2 * at, d_x);
    p_.d_locations.output_floats(item_).store(2 * at + 1, d_y);
  }

 private:
  JAXOPS_HD bool has_cotangent(int64_t row) const {
    const AnyFloats dy = p_.y.floats(item_);
    JAXOPS_NO_UNROLL
    for (int c = 0; c < p_.channels; ++c) {
      if (dy.load<Real>(row * p_.channels + c) != 0) return true;
    }
    return false;
  }

  const AttentionParams& p_;
  const int64_t item_;
  const AnyFloats locations_, weights_;
  const uint8_t* const mask_;
  const int* const levels_;
};

}  // namespace jaxops::deform

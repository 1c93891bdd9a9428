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
    const int* const level = levels_ + int64_t{3} * index;
    const int first = read_only(level), height = read_only(level + 1), width = read_only(level + 2);
    const auto [lx, ly, weight] = load(row * p_.points + index).at;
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
    // Unsigned, since an absent corner's number may wrap round.
    const unsigned top_left = first + unsigned(y.whole) * width + x.whole;
    const bool has_column[] = {x.whole >= 0, x.whole + 1 < width};
    const bool has_line[] = {y.whole >= 0, y.whole + 1 < height};
    JAXOPS_UNROLL
    for (int k = 0; k < kCellCorners; ++k) {
      const int pixel = top_left + k / 2 * width + k % 2;
      point.cell.pixels.at[k] = has_column[k % 2] & has_line[k / 2] ? pixel : kAbsentPixel;
    }
    if (!mask_) return point;
    JAXOPS_UNROLL
    for (int& pixel : point.cell.pixels.at) {
      if (pixel != kAbsentPixel && !mask_[pixel]) pixel = kAbsentPixel;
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
  // A point's location and weight. For the usual dtypes there is no branch between the loads, so
  // that a GPU waits for them together.
  JAXOPS_HD Array<Real, 3> load(int64_t at) const {
    if (locations_.dtype == weights_.dtype) {
      if (weights_.dtype == DType::kFloat32) return load_as<float>(at);
      if (weights_.dtype == DType::kBFloat16) return load_as<BFloat16>(at);
    }
    return {locations_.load<Real>(2 * at), locations_.load<Real>(2 * at + 1),
            weights_.load<Real>(at)};
  }
  template <typename T>
  JAXOPS_HD Array<Real, 3> load_as(int64_t at) const {
    using Location = std::conditional_t<kIsCuda, Vector<T, 2>, Array<T, 2>>;
    const Location location = static_cast<const Location*>(locations_.data)[at];
    return {widen(location.at[0]), widen(location.at[1]), weights_.load<Real, T>(at)};
  }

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

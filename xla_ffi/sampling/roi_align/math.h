// Where the samples of an RoI lie, and the gradient of its box, on either back end.
#pragma once

#include "core/math/bilinear_cell.h"
#include "sampling/roi_align/params.h"

namespace jaxops::sampling {

// The samples along one side of a box.
template <typename Real>
struct SampleAxis {
  int per_bin = 0;
  Real count = 0, step = 0;  // in the whole side, and from one to the next

  SampleAxis() = default;
  // The step is a true quotient, so that whole positions come out whole.
  JAXOPS_HD SampleAxis(Real side, int bins, int sampling_ratio, const PyramidLevel& level) {
    const int most = ceil_div(int64_t{level.height} + level.width, bins);
    const Real wanted = std::ceil(side / bins);
    per_bin = sampling_ratio > 0     ? sampling_ratio
              : wanted >= Real(most) ? most
              : wanted > 0           ? int(wanted)
                                     : 0;
    count = Real(per_bin) * bins;
    step = per_bin > 0 ? side / count : 0;
  }

  // How many steps a sample is from the box's centre.
  JAXOPS_HD Real steps(int bin, int index) const {
    return Real(bin) * per_bin + (index + (1 - count) / 2);
  }
};

template <typename Real>
struct RoiSample {
  BilinearCell<Real> cell;  // with no pixels, if the sample is outside
  Real steps_u, steps_v;
  bool moves_x = false, moves_y = false;  // whether it is not clamped along that axis
};

template <typename Real>
class Roi {
 public:
  // The sums of params.h for the centre's x and y, the width, the height and the angle, and then
  // the number of cotangents that are not 0.
  using Sums = Array<Real, 6>;

  JAXOPS_HD Roi(const RoiParams& p, int64_t item, int index) : p_(p) {
    if (p.mask && !p.mask.item<const uint8_t>(item)[index]) return;
    const Real* const box = p.boxes.item<const Real>(item) + int64_t{index} * p.box_numbers();
    const int given = p.level_of_roi(item, index);
    const Real angle = p.rotated ? box[4] : 0;
    is_invalid_ = !in_range(given, p.levels) || !is_finite(angle);
    for (int i = 0; i < 4; ++i) is_invalid_ |= !is_finite(box[i]);
    if (is_invalid_) return;

    level_ = given;
    height_ = level().height, width_ = level().width;
    if (p.rotated) cos_ = std::cos(angle), sin_ = std::sin(angle);
    const Real scale = level().scale;
    JAXOPS_UNROLL
    for (int a = 0; a < 2; ++a) {
      Real side = (p.rotated ? box[2 + a] : box[2 + a] - box[a]) * scale;
      is_raised_[a] = !p.aligned && side < 1;
      if (is_raised_[a]) side = 1;
      centre_[a] = box[a] * scale + (p.rotated ? 0 : side / 2) - Real(p.aligned ? 0.5 : 0);
      axes_[a] = {side, a == 0 ? p.bins_x : p.bins_y, p.sampling_ratio, level()};
    }
  }

  // A masked or invalid RoI has level 0, and no samples.
  JAXOPS_HD const PyramidLevel& level() const { return p_.pyramid[level_]; }
  JAXOPS_HD bool is_invalid() const { return is_invalid_; }
  JAXOPS_HD int samples_x() const { return axes_[0].per_bin; }
  JAXOPS_HD int samples_y() const { return axes_[1].per_bin; }
  JAXOPS_HD Real sample_weight() const { return 1 / (Real(samples_x()) * samples_y()); }

  // Sample (a, b) of bin (i, j).
  JAXOPS_HD RoiSample<Real> sample(int i, int j, int a, int b) const {
    RoiSample<Real> sample{{}, axes_[0].steps(j, b), axes_[1].steps(i, a)};
    const Real u = sample.steps_u * axes_[0].step, v = sample.steps_v * axes_[1].step;
    const Real x = centre_[0] + (cos_ * u - sin_ * v), y = centre_[1] + (sin_ * u + cos_ * v);
    // The NaN of an overflow fails these comparisons too.
    if (!(x >= -1 && x <= Real(width_) && y >= -1 && y <= Real(height_))) return sample;
    const Clamped column(x, width_), line(y, height_);
    const int top = line.low * width_, bottom = line.high * width_;
    sample.cell = {{top + column.low, top + column.high, bottom + column.low, bottom + column.high},
                   {{{column.fraction}, {line.fraction}}}};
    sample.moves_x = column.moves, sample.moves_y = line.moves;
    return sample;
  }

  // A sample's share of its bin. Both are numbered row by row.
  JAXOPS_HD BilinearTerms<Real> terms(int bin, int64_t number) const {
    return sample(bin / p_.bins_x, bin % p_.bins_x, number / samples_x(), number % samples_x())
        .cell.terms(sample_weight());
  }

  // Calls body(sample) for each sample in row a of bin (i, j).
  template <typename Body>
  JAXOPS_HD void for_each_in_row(int i, int j, int a, const Body& body) const {
    for (int b = 0; b < samples_x(); ++b) body(sample(i, j, a, b));
  }

  // Adds the samples of bin (i, j) to `total`, where add(sample, sum) adds one. It sums each row
  // apart, since a bin can have millions of samples, over which one float32 sum would drift by 1%.
  template <typename Sum, typename Add>
  JAXOPS_HD void add_samples(int i, int j, Sum& total, const Add& add) const {
    for (int a = 0; a < samples_y(); ++a) {
      Sum row = {};
      for_each_in_row(i, j, a, [&](const RoiSample<Real>& sample) { add(sample, row); });
      total += row;
    }
  }

  // `dots` are those of the bin's cotangent with the sample's corners.
  JAXOPS_HD void add_gradient(const RoiSample<Real>& sample, const Vector<Real, kCellCorners>& dots,
                              Sums& sums) const {
    if (!sample.moves_x && !sample.moves_y) return;
    const Real gx = sample.moves_x ? sample.cell.interpolator.blend(dots.at, {0}) : 0;
    const Real gy = sample.moves_y ? sample.cell.interpolator.blend(dots.at, {1}) : 0;
    const Real gu = cos_ * gx + sin_ * gy, gv = cos_ * gy - sin_ * gx;
    const Real u = sample.steps_u * axes_[0].step, v = sample.steps_v * axes_[1].step;
    sums += Sums{gx, gy, sample.steps_u * gu, sample.steps_v * gv, u * gv - v * gu, 0};
  }

  // From the sums to the gradient of the box's numbers. An upright box has the centre x1 + w / 2
  // and the side w = x2 - x1, and a side that was raised to 1 is a constant.
  JAXOPS_HD void store_gradient(const Sums& sums, Real* d_box) const {
    if (samples_x() == 0 || samples_y() == 0) {
      for (int i = 0; i < p_.box_numbers(); ++i)
        d_box[i] = is_invalid_ && sums.at[5] != 0 ? kNaN<Real> : 0;
      return;
    }
    const Real factor = sample_weight() * Real(level().scale);
    JAXOPS_UNROLL
    for (int a = 0; a < 2; ++a) {
      const Real d_centre = sums.at[a] * factor;
      const Real d_side =
          sums.at[2 + a] / axes_[a].count * factor + (p_.rotated ? 0 : d_centre / 2);
      d_box[2 + a] = is_raised_[a] ? 0 : d_side;
      d_box[a] = d_centre - (p_.rotated ? 0 : d_box[2 + a]);
    }
    if (p_.rotated) d_box[4] = sums.at[4] * sample_weight();
  }

 private:
  // A coordinate in [-1, size], clamped to the pixels' centres.
  struct Clamped {
    int low, high;
    Real fraction;
    bool moves;

    JAXOPS_HD Clamped(Real coordinate, int size) {
      const int whole = int(std::floor(coordinate));
      moves = in_range(whole, size - 1);
      low = std::min(std::max(whole, 0), size - 1);
      high = low + moves;
      fraction = moves ? coordinate - whole : 0;
    }
  };

  const RoiParams& p_;
  int level_ = 0, height_ = 0, width_ = 0;
  bool is_invalid_ = false, is_raised_[2] = {};
  Real centre_[2] = {}, cos_ = 1, sin_ = 0;
  SampleAxis<Real> axes_[2];  // along the width, and along the height
};

}  // namespace jaxops::sampling

// What one point reads from the tables, for one pack of channels, on either back end.
#pragma once

#include "lattice/problem.h"

namespace jaxops::lattice {

template <typename Real, int kWidth>
struct alignas(sizeof(Real) * kWidth) Channels {
  Real at[kWidth];

  JAXOPS_HD void add(Real weight, const Channels& other) {
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) at[c] += weight * other.at[c];
  }
  JAXOPS_HD Real dot(const Channels& other) const {
    Real sum = 0;
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) sum += at[c] * other.at[c];
    return sum;
  }
  static JAXOPS_HD Channels all(Real value) {
    Channels channels;
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) channels.at[c] = value;
    return channels;
  }
};

// One pack of an item's planar values.
template <typename Real, int kWidth>
class Planes {
 public:
  JAXOPS_HD Planes(const Filtering& p, const Batched& buffer, int64_t item, int pack)
      : channels_(buffer ? p.channels - pack * kWidth : 0) {
    Real* const first = buffer.item<Real>(item);
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) {
      planes_[c] = opaque(
          first + (c < channels_ ? int64_t{pack * kWidth + c} * p.lattice.cloud.tiling.points : 0));
    }
  }

  JAXOPS_HD Channels<Real, kWidth> load(const Point& point) const {
    Channels<Real, kWidth> values;
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c)
      values.at[c] = c < channels_ ? read_only(planes_[c] + point.index) : 0;
    return values;
  }

  JAXOPS_HD void store(const Point& point, const Channels<Real, kWidth>& values) const {
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) {
      if (c < channels_ && point.is_real) planes_[c][point.index] = values.at[c];
    }
  }

 private:
  const int channels_;
  Real* planes_[kWidth];
};

// One pack of an item's table, for reading. Any vertex is safe to ask for.
template <typename Row>
class Rows {
 public:
  // An item with no vertices has no row that was written, so it reads some other bytes.
  JAXOPS_HD Rows(const Filtering& p, const Batched& table, int64_t item, int pack, int size)
      : last_(std::max(size - 1, 0)),
        rows_(opaque(size > 0 ? p.pack<const Row>(table, item, pack)
                              : reinterpret_cast<const Row*>(p.lattice.order.data))) {}

  JAXOPS_HD Row operator[](int vertex) const {
    const Row* const row = rows_ + std::min<unsigned>(vertex, last_);
#ifdef __CUDA_ARCH__
    return bit_cast<Row>(__ldg(reinterpret_cast<const PackBits<char, sizeof(Row)>*>(row)));
#else
    return *row;
#endif
  }

 private:
  const unsigned last_;
  const Row* const rows_;
};

// A masked point gives 0, and one that is too far its own value. One that is not finite, or is in
// an item that overflowed, gives 1: the caller puts the NaN there, at the very end, so that a
// cotangent of 0 can mask it.
template <typename Real, typename D, int kWidth>
class Slicer {
 public:
  using Row = Channels<Real, kWidth>;
  using Values = typename Features<Real, D>::Values;

  JAXOPS_HD Slicer(const Filtering& p, const Features<Real, D>& features, int64_t item, int pack)
      : features_(features),
        size_(p.lattice.size(item)),
        alpha_(p.alpha),
        values_(p, p.values, item, pack),
        table_(p, p.table, item, pack, size_) {}

  // `vertices` has the point's, kTilePoints apart.
  JAXOPS_HD Row slice(const Point& point, const Values& unscaled, const int* vertices) const {
    Row sum = {};
    typename Simplex<Real, D>::Corners weights;
    features_.simplex(unscaled).weigh(weights);
    JAXOPS_UNROLLED_IF_KNOWN
    for (int k = 0; k < features_.dims.corners(); ++k)
      sum.add(weights[k], table_[vertices[k * kTilePoints<D>]]);
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) sum.at[c] *= alpha_;
    const int absent = absence(vertices);
    if (__builtin_expect(!absent, true)) return sum;
    return absent == kTooFar ? values_.load(point) : Row::all(absent != kMasked);
  }

  // Returns the gradient of the point's values, and if `with_features`, gives that of its features.
  JAXOPS_HD Row push_back(const Point& point, const Values& unscaled, const int* vertices,
                          const Rows<Row>& d_table, const Row& cotangent, bool with_features,
                          const Stretches<Real>& stretches, Values& d_features) const {
    const D dims = features_.dims;
    const Row own = with_features ? values_.load(point) : Row{};
    Simplex<Real, D> simplex = features_.simplex(unscaled);
    typename Simplex<Real, D>::Corners weights, d_weights;
    simplex.weigh(weights);
    Row sum = {};
    JAXOPS_UNROLLED_IF_KNOWN
    for (int k = 0; k < dims.corners(); ++k) {
      const Row back = d_table[vertices[k * kTilePoints<D>]];
      sum.add(alpha_ * weights[k], back);
      d_weights[k] =
          with_features
              ? alpha_ * (own.dot(back) + cotangent.dot(table_[vertices[k * kTilePoints<D>]]))
              : 0;
    }
    simplex.rank();
    simplex.push_back(d_weights, stretches, d_features.at);
    const int absent = absence(vertices);
    if (__builtin_expect(!absent, true)) return sum;

    bool spoilt = false;
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) spoilt |= absent < kTooFar && cotangent.at[c] != 0;
    const Real blank = spoilt ? kNaN<Real> : 0;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims.count(); ++j) d_features.at[j] = blank;
    return absent == kTooFar ? cotangent : Row::all(blank);
  }

 private:
  JAXOPS_HD int absence(const int* vertices) const {
    return size_ < 0 ? kNotFinite : std::min(vertices[0], 0);
  }

  const Features<Real, D>& features_;
  const int size_;
  const Real alpha_;
  const Planes<Real, kWidth> values_;
  const Rows<Row> table_;
};

// A gradient times a factor that may be NaN or infinite where the gradient is 0.
template <typename Real>
JAXOPS_HD Real chained(Real gradient, Real factor) {
  return gradient == 0 ? 0 : gradient * factor;
}

// Calls body(real, dims, width), with the width as an integral constant.
template <typename Body>
void dispatch_filter(const Filtering& p, Body&& body) {
  dispatch_cloud(p.lattice.cloud, [&](auto real, auto dims) {
    if constexpr (std::is_same_v<decltype(real), float>) {
      if (p.width == 4) return body(real, dims, std::integral_constant<int, 4>{});
    }
    body(real, dims, std::integral_constant<int, 2>{});
  });
}

// Calls body(row), for the ops on tables alone.
template <typename Body>
void dispatch_row(const Filtering& p, Body&& body) {
  if (p.lattice.cloud.scales.dtype == DType::kFloat64) return body(Channels<double, 2>{});
  if (p.width == 4) return body(Channels<float, 4>{});
  body(Channels<float, 2>{});
}

// One vertex after a blur along one axis.
template <typename Row>
JAXOPS_HD Row blurred(const Row* from, int vertex, int next, int previous, int size) {
  Row sum = {};
  sum.add(0.5f, from[vertex]);
  if (in_range(next, size)) sum.add(0.25f, from[next]);
  if (in_range(previous, size)) sum.add(0.25f, from[previous]);
  return sum;
}

}  // namespace jaxops::lattice

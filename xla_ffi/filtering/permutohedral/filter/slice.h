// The slice of one point and its backward pass, on either back end. params.h has the formulas.
#pragma once

#include "core/vector.h"
#include "filtering/permutohedral/filter/params.h"

namespace jaxops::filtering {

// An item's planar values.
template <typename Real, int kWidth>
class Planes {
 public:
  using Row = Vector<Real, kWidth>;

  JAXOPS_HD Planes(const FilterParams& p, const Batched& buffer, int64_t item)
      : channels_(buffer ? p.channels : 0),
        points_(p.lattice.cloud.tiling.points),
        first_(opaque(buffer.item<Real>(item))) {}

  JAXOPS_HD Row load(const Point& point, int pack) const {
    Row values;
    JAXOPS_UNROLL
    for (int c = 0; c < kWidth; ++c)
      values.at[c] = has(pack, c) ? read_only(address(point, pack, c)) : 0;
    return values;
  }

  JAXOPS_HD void store(const Point& point, int pack, const Row& values) const {
    JAXOPS_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      if (has(pack, c) && point.is_real) *address(point, pack, c) = values.at[c];
    }
  }

  // Prefetches what `load` will read.
  JAXOPS_HD void prefetch_values([[maybe_unused]] const Point& point,
                                 [[maybe_unused]] int pack) const {
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      if (has(pack, c)) prefetch(address(point, pack, c));
    }
#endif
  }

 private:
  JAXOPS_HD bool has(int pack, int c) const { return pack * kWidth + c < channels_; }
  JAXOPS_HD Real* address(const Point& point, int pack, int c) const {
    return first_ + (uint64_t{unsigned(pack * kWidth + c)} * points_ + point.index);
  }

  const int channels_;
  const unsigned points_;
  Real* const first_;
};

// An item's table, for reading. Any vertex is safe to ask for.
template <typename Row>
class Rows {
 public:
  // An item with no vertices has no row that was written, so it reads some other bytes.
  JAXOPS_HD Rows(const FilterParams& p, const Batched& table, int64_t item, int size)
      : last_(std::max(size - 1, 0)),
        stride_(size > 0 ? p.lattice.capacity : 0),
        rows_(opaque(size > 0 ? table.item<const Row>(item)
                              : reinterpret_cast<const Row*>(p.lattice.order.data))) {}

  JAXOPS_HD Row operator()(int pack, int vertex) const {
    const Row* const row =
        rows_ + uint64_t{unsigned(pack)} * stride_ + std::min<unsigned>(vertex, last_);
#ifdef __CUDA_ARCH__
    return bit_cast<Row>(__ldg(reinterpret_cast<const VectorBits<char, sizeof(Row)>*>(row)));
#else
    return *row;
#endif
  }

 private:
  const unsigned last_, stride_;
  const Row* const rows_;
};

struct PackRange {
  int begin, end;
};

// Slices some packs of an item. A point's `vertices` are kTilePoints apart.
//
// A masked point gives 0, and one that is too far its own value. One that is not finite, or is in
// an item that overflowed, gives 1: the caller puts the NaN there, at the very end, so that a
// cotangent of 0 can mask it.
template <typename Real, typename D, int kWidth>
class Slicer {
 public:
  using Row = Vector<Real, kWidth>;
  using Values = typename Features<Real, D>::Values;

  JAXOPS_HD Slicer(const FilterParams& p, const Features<Real, D>& features, int64_t item,
                   PackRange packs)
      : features_(features),
        packs_(kIsOnePack ? PackRange{0, 1} : packs),
        size_(p.lattice.size(item)),
        alpha_(p.alpha),
        with_features_(p.d_colour || p.d_scales),
        values_(p, p.values, item),
        out_(p, p.out, item),
        d_out_(p, p.d_out, item),
        table_(p, p.table, item, size_),
        d_table_(p, p.d_table, item, size_) {}

  JAXOPS_HD void slice(const Point& point, const Values& unscaled, const int* vertices) const {
    const Corners corners(*this, features_.simplex(unscaled), vertices);
    JAXOPS_NO_UNROLL
    for (int pack = packs_.begin; pack < packs_.end; ++pack) {
      Row sum = {};
      JAXOPS_UNROLL_ON_GPU
      for (int k = 0; k < features_.dims.corners(); ++k)
        multiply_add(sum, corners.weights[k], table_(pack, corners.vertices[k]));
      if (__builtin_expect(corners.sentinel, false)) {
        sum = corners.sentinel == kTooFar ? values_.load(point, pack)
                                          : filled<Row>(corners.sentinel != kMasked);
      }
      out_.store(point, pack, sum);
    }
  }

  // Prefetches what `backward` will read first.
  JAXOPS_HD void prefetch_values(const Point& point) const { prefetch_values(point, packs_.begin); }

  // Writes the gradient of the point's values, and returns that of its features.
  JAXOPS_HD Values backward(const Point& point, const Values& unscaled, const int* vertices,
                            const Elevation<Real>& elevation) const {
    const D dims = features_.dims;
    Simplex<Real, D> simplex = features_.simplex(unscaled);
    const Corners corners(*this, simplex, vertices);
    typename Simplex<Real, D>::Corners d_weights = {};
    bool is_nan = false;
    JAXOPS_NO_UNROLL
    for (int pack = packs_.begin; pack < packs_.end; ++pack) {
      const Row cotangent = d_out_.load(point, pack),
                own = with_features_ ? values_.load(point, pack) : Row{};
      if (pack + 1 < packs_.end) prefetch_values(point, pack + 1);
      Row sum = {};
      JAXOPS_UNROLL_ON_GPU
      for (int k = 0; k < dims.corners(); ++k) {
        const Row d_row = d_table_(pack, corners.vertices[k]);
        multiply_add(sum, corners.weights[k], d_row);
        if (with_features_)
          d_weights[k] += dot(own, d_row) + dot(cotangent, table_(pack, corners.vertices[k]));
      }
      if (__builtin_expect(corners.sentinel, false)) {
        const bool reaches_nan = corners.sentinel < kTooFar && any_nonzero(cotangent);
        sum = corners.sentinel == kTooFar ? cotangent : filled<Row>(reaches_nan ? kNaN<Real> : 0);
        is_nan |= reaches_nan;
      }
      out_.store(point, pack, sum);
    }
    Values d_features;
    simplex.rank();
    simplex.backward(d_weights, elevation, d_features.at);
    JAXOPS_UNROLL_ON_GPU
    for (int j = 0; j < dims.count(); ++j)
      d_features.at[j] = !corners.sentinel ? alpha_ * d_features.at[j] : is_nan ? kNaN<Real> : 0;
    return d_features;
  }

 private:
  static constexpr bool kIsOnePack = sizeof(Row) < 16;

  struct Corners {
    typename Simplex<Real, D>::Corners weights;
    int vertices[D::kMax + 1], sentinel;

    JAXOPS_HD Corners(const Slicer& slicer, const Simplex<Real, D>& simplex, const int* found)
        : sentinel(slicer.size_ < 0 ? kNotFinite : std::min(found[0], 0)) {
      simplex.weigh(weights);
      JAXOPS_UNROLL_ON_GPU
      for (int k = 0; k < slicer.features_.dims.corners(); ++k)
        weights[k] *= slicer.alpha_, vertices[k] = found[k * kTilePoints<D>];
    }
  };

  JAXOPS_HD void prefetch_values(const Point& point, int pack) const {
    d_out_.prefetch_values(point, pack);
    if (with_features_) values_.prefetch_values(point, pack);
  }

  const Features<Real, D>& features_;
  const PackRange packs_;
  const int size_;
  const Real alpha_;
  const bool with_features_;
  const Planes<Real, kWidth> values_, out_, d_out_;
  const Rows<Row> table_, d_table_;
};

// The chain rule's product, for a factor that may be NaN or infinite where the gradient is 0.
template <typename Real>
JAXOPS_HD Real chained(Real gradient, Real factor) {
  return gradient == 0 ? 0 : gradient * factor;
}

// Calls body(real, dims, width), with the width as an integral constant.
template <typename Body>
void dispatch_filter(const FilterParams& p, Body&& body) {
  dispatch_cloud(p.lattice.cloud, [&](auto real, auto dims) {
    if constexpr (std::is_same_v<decltype(real), float>) {
      if (p.width == 4) return body(real, dims, std::integral_constant<int, 4>{});
    }
    body(real, dims, std::integral_constant<int, 2>{});
  });
}

}  // namespace jaxops::filtering

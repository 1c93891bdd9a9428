// What one point reads from the tables, for one pack of channels, on either back end.
#pragma once

#include "core/vector.h"
#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

// An item's planar values.
template <typename Real, int kWidth>
class Planes {
 public:
  using Row = Pack<Real, kWidth>;

  JAXOPS_HD Planes(const Filtering& p, const Batched& buffer, int64_t item)
      : channels_(buffer ? p.channels : 0),
        points_(p.lattice.cloud.tiling.points),
        first_(opaque(buffer.item<Real>(item))) {}

  JAXOPS_HD Row load(const Point& point, int pack) const {
    Row values;
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c)
      values.at[c] = has(pack, c) ? read_only(address(point, pack, c)) : 0;
    return values;
  }

  JAXOPS_HD void store(const Point& point, int pack, const Row& values) const {
    JAXOPS_UNROLLED
    for (int c = 0; c < kWidth; ++c) {
      if (has(pack, c) && point.is_real) *address(point, pack, c) = values.at[c];
    }
  }

  // Starts to fetch what `load` will read.
  JAXOPS_HD void expect([[maybe_unused]] const Point& point, [[maybe_unused]] int pack) const {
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
  JAXOPS_HD Rows(const Filtering& p, const Batched& table, int64_t item, int size)
      : last_(std::max(size - 1, 0)),
        stride_(size > 0 ? p.lattice.capacity : 0),
        rows_(opaque(size > 0 ? table.item<const Row>(item)
                              : reinterpret_cast<const Row*>(p.lattice.order.data))) {}

  JAXOPS_HD Row operator()(int pack, int vertex) const {
    const Row* const row =
        rows_ + uint64_t{unsigned(pack)} * stride_ + std::min<unsigned>(vertex, last_);
#ifdef __CUDA_ARCH__
    return bit_cast<Row>(__ldg(reinterpret_cast<const PackBits<char, sizeof(Row)>*>(row)));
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
  using Row = Pack<Real, kWidth>;
  using Values = typename Features<Real, D>::Values;

  JAXOPS_HD Slicer(const Filtering& p, const Features<Real, D>& features, int64_t item,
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
    JAXOPS_ROLLED
    for (int pack = packs_.begin; pack < packs_.end; ++pack) {
      Row sum = {};
      JAXOPS_UNROLLED_IF_KNOWN
      for (int k = 0; k < features_.dims.corners(); ++k)
        add_product(sum, corners.weights[k], table_(pack, corners.vertices[k]));
      if (__builtin_expect(corners.absence, false)) {
        sum = corners.absence == kTooFar ? values_.load(point, pack)
                                         : filled<Row>(corners.absence != kMasked);
      }
      out_.store(point, pack, sum);
    }
  }

  // Starts to fetch what `push_back` will read first.
  JAXOPS_HD void expect(const Point& point) const { expect(point, packs_.begin); }

  // Writes the gradient of the point's values, and returns that of its features.
  JAXOPS_HD Values push_back(const Point& point, const Values& unscaled, const int* vertices,
                             const Stretches<Real>& stretches) const {
    const D dims = features_.dims;
    Simplex<Real, D> simplex = features_.simplex(unscaled);
    const Corners corners(*this, simplex, vertices);
    typename Simplex<Real, D>::Corners d_weights = {};
    bool spoilt = false;
    JAXOPS_ROLLED
    for (int pack = packs_.begin; pack < packs_.end; ++pack) {
      const Row cotangent = d_out_.load(point, pack),
                own = with_features_ ? values_.load(point, pack) : Row{};
      if (pack + 1 < packs_.end) expect(point, pack + 1);
      Row sum = {};
      JAXOPS_UNROLLED_IF_KNOWN
      for (int k = 0; k < dims.corners(); ++k) {
        const Row back = d_table_(pack, corners.vertices[k]);
        add_product(sum, corners.weights[k], back);
        if (with_features_)
          d_weights[k] += dot(own, back) + dot(cotangent, table_(pack, corners.vertices[k]));
      }
      if (__builtin_expect(corners.absence, false)) {
        const bool spoils = corners.absence < kTooFar && any_nonzero(cotangent);
        sum = corners.absence == kTooFar ? cotangent : filled<Row>(spoils ? kNaN<Real> : 0);
        spoilt |= spoils;
      }
      out_.store(point, pack, sum);
    }
    Values d_features;
    simplex.rank();
    simplex.push_back(d_weights, stretches, d_features.at);
    JAXOPS_UNROLLED_IF_KNOWN
    for (int j = 0; j < dims.count(); ++j)
      d_features.at[j] = !corners.absence ? alpha_ * d_features.at[j] : spoilt ? kNaN<Real> : 0;
    return d_features;
  }

 private:
  static constexpr bool kIsOnePack = sizeof(Row) < 16;

  struct Corners {
    typename Simplex<Real, D>::Corners weights;
    int vertices[D::kMost + 1], absence;

    JAXOPS_HD Corners(const Slicer& slicer, const Simplex<Real, D>& simplex, const int* found)
        : absence(slicer.size_ < 0 ? kNotFinite : std::min(found[0], 0)) {
      simplex.weigh(weights);
      JAXOPS_UNROLLED_IF_KNOWN
      for (int k = 0; k < slicer.features_.dims.corners(); ++k)
        weights[k] *= slicer.alpha_, vertices[k] = found[k * kTilePoints<D>];
    }
  };

  JAXOPS_HD void expect(const Point& point, int pack) const {
    d_out_.expect(point, pack);
    if (with_features_) values_.expect(point, pack);
  }

  const Features<Real, D>& features_;
  const PackRange packs_;
  const int size_;
  const Real alpha_;
  const bool with_features_;
  const Planes<Real, kWidth> values_, out_, d_out_;
  const Rows<Row> table_, d_table_;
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
  if (p.lattice.cloud.scales.dtype == DType::kFloat64) return body(Pack<double, 2>{});
  if (p.width == 4) return body(Pack<float, 4>{});
  if (p.width == 1) return body(Pack<float, 1>{});
  body(Pack<float, 2>{});
}

// One pass of the blur over one pack of an item's table: z'(a) = z(a) / 2 + (z(next) + z(previous))
// / 4.
template <typename Row>
class Blur {
 public:
  JAXOPS_HD Blur(const Filtering& p, BlurAxes axes, int64_t item, const Row* from, int size)
      : axes_(axes),
        from_(from),
        size_(size),
        is_one_way_(p.lattice.is_one_way(size)),
        pairs_per_axis_(p.lattice.pairs),
        pairs_(p.lattice.neighbours.item<const Pair>(item)) {}

  // A call for each vertex writes each row of `to` once. One-way links allow only one axis a pass.
  JAXOPS_HD void operator()(int vertex, Row* to) const {
    if (axes_.first == kNoAxis) {
      to[vertex] = from_[vertex];
    } else if (is_one_way_) {
      follow_links(vertex, to);
    } else {
      const auto once = [&](int v) {
        return along(axes_.first, v, [&](int other) { return from_[other]; });
      };
      to[vertex] = axes_.second == kNoAxis ? once(vertex) : along(axes_.second, vertex, once);
    }
  }

 private:
  using Pair = Pack<int, 2>;

  // A vertex does not know its previous neighbour, but it is that of its next one, whose row it
  // therefore works out. A vertex that has no previous neighbour works out its own row too.
  JAXOPS_HD void follow_links(int vertex, Row* to) const {
    const unsigned* const links =
        reinterpret_cast<const unsigned*>(pairs_ + axes_.first * pairs_per_axis_);
    const unsigned link = links[vertex];
    const int next = link & kNoNext;
    const Row own = from_[vertex];
    Row own_sum = {};
    add_product(own_sum, 0.5f, own);
    if (next < size_) {
      const int third = links[next] & kNoNext;
      const Row middle = from_[next];
      Row sum = {};
      add_product(own_sum, 0.25f, middle);
      add_product(sum, 0.5f, middle);
      if (third < size_) add_product(sum, 0.25f, from_[third]);
      add_product(sum, 0.25f, own);
      to[next] = sum;
    }
    if (link & kHasNoPrevious) to[vertex] = own_sum;
  }

  // A missing neighbour reads the vertex itself, and drops it, so that no load waits on a branch.
  template <typename Read>
  JAXOPS_HD Row along(int axis, int vertex, const Read& read) const {
    const Pair pair = pairs_[axis * pairs_per_axis_ + vertex];
    Row sum = {};
    add_product(sum, 0.5f, read(vertex));
    JAXOPS_UNROLLED
    for (int side = 0; side < 2; ++side) {
      const bool exists = in_range(pair.at[side], size_);
      const Row row = read(exists ? pair.at[side] : vertex);
      if (exists) add_product(sum, 0.25f, row);
    }
    return sum;
  }

  const BlurAxes axes_;
  const Row* const from_;
  const int size_;
  const bool is_one_way_;
  const int64_t pairs_per_axis_;
  const Pair* const pairs_;
};

}  // namespace jaxops::filtering

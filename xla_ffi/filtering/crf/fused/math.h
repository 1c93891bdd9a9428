// What a sweep does for one voxel, on either back end.
//
// Each back end brings a *stage* for each lattice. It holds a tile's rows by segment, and has:
//   segments(place, segments)         finds those of a voxel's corners;
//   read(segments, rows)              gets their rows;
//   add(segments, weights, fields)    splats a voxel.
// The two come as `bilateral` and `gaussian`, with a constant `kHasFarVoxels`.
#pragma once

#include "core/math/fast_math.h"
#include "core/terms.h"
#include "filtering/crf/fused/params.h"
#include "filtering/permutohedral/filter/slice.h"

namespace jaxops::filtering {

constexpr int kSweepPoints = kTilePoints<Dims<1>>;

// What a sweep reads of a vertex. The mass of an absent one is its Absence.
enum Reading { kValue, kMass, kBack, kBackMass };
template <bool kBackward>
using SweptRow = Pack<float, kBackward ? 4 : 2>;

using Fields = Pack<float, 2>;  // kValue and kMass, or their cotangents
using Splats = Terms<Fields, kLattices>;
using Couple = Pack<float, 2>;  // a number for each class, or for each lattice

// One lattice of one item.
struct ItemLattice {
  const uint16_t *order, *counts;
  const int* vertices;
  const float *masses, *values, *backs;
  float* targets;
  int size, capacity, entries;

  ItemLattice() = default;
  JAXOPS_HD ItemLattice(const Sweep& p, int l, int64_t item)
      : order(p.lattices[l].order.item<const uint16_t>(item)),
        counts(p.lattices[l].starts.item<const uint16_t>(item)),
        vertices(p.lattices[l].vertices.item<const int>(item)),
        masses(p.masses[l].item<const float>(item)),
        values(p.values[l].item<const float>(item)),
        backs(p.d_tables[l].own_item<const float>(item)),
        targets(p.targets[l].own_item<float>(item)),
        size(p.lattices[l].size(item)),
        capacity(p.lattices[l].capacity),
        entries(p.lattices[l].entries) {}

  JAXOPS_HD int segments(int tile) const {
    const int count = read_only(counts + tile);
    return count < 1 ? 1 : count < entries ? count : entries;
  }

  // A vertex that exists, or an Absence.
  JAXOPS_HD int vertex(int tile, unsigned segment) const {
    const int code = read_only(vertices + (unsigned(tile * entries) + segment));
    return size < 0 ? kNotFinite : code < size ? code : kMasked;
  }

  template <bool kBackward>
  JAXOPS_HD SweptRow<kBackward> row(const Sweep& p, int vertex) const {
    SweptRow<kBackward> row = {};
    row.at[kMass] = vertex < 0 ? vertex : 1;
    const auto read = [&](Reading reading, const float* table, bool wanted) {
#ifdef __CUDA_ARCH__
      load_if(row.at[reading], table + unsigned(vertex), wanted && vertex >= 0);
#else
      if (wanted && vertex >= 0) row.at[reading] = table[vertex];
#endif
    };
    read(kValue, values, p.step > 0);
    read(kMass, masses, p.step > 0);
    if constexpr (kBackward) {
      read(kBack, backs, p.step < p.iterations);
      read(kBackMass, backs + capacity, p.step == 0 && p.with_features);
    }
    return row;
  }

  // What an earlier step read as kValue.
  JAXOPS_HD float earlier_value(int step, int vertex) const {
    return vertex < 0 ? 0 : read_only(masses + vertex - int64_t{step} * capacity);
  }

  JAXOPS_HD float* target(int field, int vertex) const {
    return targets + (unsigned(field * capacity) + vertex);
  }
};

struct ItemScene {
  ItemLattice lattices[kLattices];
  const float *colours, *unary, *last_leads;
  Couple* result;
  float *leads, *carried, *d_unary, *d_colours;
  float scales[kLattices][kMaxKnownDims], origins[kMaxKnownDims], coefficients[kCoefficients];

  ItemScene() = default;
  JAXOPS_HD ItemScene(const Sweep& p, int64_t item)
      : lattices{{p, 0, item}, {p, 1, item}},
        colours(p.lattices[0].cloud.colour.item<const float>(item)),
        unary(p.unary.item<const float>(item)),
        last_leads(p.last_leads.item<const float>(item)),
        result(p.result.item<Couple>(item)),
        leads(p.leads.own_item<float>(item)),
        carried(p.carried.own_item<float>(item)),
        d_unary(p.d_unary.own_item<float>(item)),
        d_colours(p.d_colour.own_item<float>(item)) {
    JAXOPS_UNROLLED
    for (int l = 0; l < kLattices; ++l) {
      const Cloud& cloud = p.lattices[l].cloud;
      const float* const given = cloud.scales.item<const float>(item);
      JAXOPS_UNROLLED
      for (int j = 0; j < kMaxKnownDims; ++j) scales[l][j] = j < cloud.dims ? given[j] : 0;
    }
    const Cloud& bilateral = p.lattices[0].cloud;
    const float* const origin = bilateral.origins.item<const float>(item);
    JAXOPS_UNROLLED
    for (int j = 0; j < kMaxKnownDims; ++j)
      origins[j] = origin && j < bilateral.dims ? origin[j] : 0;
    const float* const given = p.coefficients.item<const float>(item);
    JAXOPS_UNROLLED
    for (int i = 0; i < kCoefficients; ++i) coefficients[i] = given[i];
  }
};

struct Logistic {
  float value, rest, slope;  // σ(x), σ(-x) and their product

  JAXOPS_HD explicit Logistic(float x) {
    const float odds = decay(-std::abs(x)), likelier = reciprocal(1 + odds);
    value = x >= 0 ? likelier : odds * likelier;
    rest = x >= 0 ? odds * likelier : likelier;
    slope = odds * likelier * likelier;
  }
};

// A voxel's simplex in one lattice, and what it reads there.
template <int kDims, bool kBackward>
struct Footing {
  Simplex<float, Dims<kDims>> simplex;
  float weights[kDims + 1];
  unsigned segments[kDims + 1];
  SweptRow<kBackward> rows[kDims + 1], sum;
  float filter;

  template <typename Stage>
  JAXOPS_HD void place(const Stage& stage, unsigned place, const float* unscaled,
                       const float* scales, const Stretches<float>& stretches) {
    stage.segments(place, segments);
    float features[kDims];
    JAXOPS_UNROLLED
    for (int j = 0; j < kDims; ++j) features[j] = unscaled[j] * scales[j];
    simplex = {features, stretches, {}};
    simplex.weigh(weights);
  }

  JAXOPS_HD bool is_absent() const { return rows[0].at[kMass] < 0; }
  JAXOPS_HD bool is(Absence absence) const { return rows[0].at[kMass] == float(absence); }

  template <typename Stage>
  JAXOPS_HD void slice(const Stage& stage) {
    stage.read(segments, rows);
    sum = {};
    JAXOPS_UNROLLED
    for (int k = 0; k <= kDims; ++k) add_product(sum, weights[k], rows[k]);
    filter = filter_of(sum.at[kValue]);
  }

  // The filter that an earlier step sliced, for a voxel whose probability was `own`.
  JAXOPS_HD float earlier_filter(const ItemLattice& lattice, int tile, int step, float own) const {
    float value = 0;
    JAXOPS_UNROLLED
    for (int k = 0; k <= kDims; ++k)
      value += weights[k] * lattice.earlier_value(step, lattice.vertex(tile, segments[k]));
    return is(kTooFar) ? own : filter_of(value);
  }

 private:
  // That of an absent voxel is finite, as in `Slicer`.
  JAXOPS_HD float filter_of(float value) const {
    return is_absent() ? 0.5f : value * reciprocal(sum.at[kMass]);
  }
};

template <int kAxes, int kColours, bool kBackward>
class Sweeper {
 public:
  static constexpr int kDims = kAxes + kColours, kTerms = kCoefficients + kDims + kAxes;
  using Sums = Terms<float, kTerms>;

  // What a voxel reads of its own, which a GPU asks for early.
  struct Given {
    unsigned place;
    float unary, colours[kColours];
  };

  JAXOPS_HD Sweeper(const Sweep& p, const Stretches<float>& stretches, const ItemScene& scene,
                    int tile)
      : p_(p),
        stretches_(stretches),
        scene_(scene),
        number_(tile),
        tile_(p.lattices[0].cloud, tile) {
    JAXOPS_UNROLLED
    for (int j = 0; j < kDims; ++j)
      scales_[0][j] = scene.scales[0][j], scales_[1][j] = scene.scales[1][j];
    JAXOPS_UNROLLED
    for (int i = 0; i < kCoefficients; ++i) coefficients_[i] = scene.coefficients[i];
  }

  template <typename Read>
  JAXOPS_HD Given load(unsigned place, const Read& read) const {
    const unsigned index = tile_.point(place).index;
    Given given{place, read(scene_.unary + index), {}};
    JAXOPS_UNROLLED
    for (int j = 0; j < kColours; ++j)
      given.colours[j] = read(scene_.colours + index * kColours + j);
    return given;
  }
  JAXOPS_HD Given load(unsigned place) const {
    return load(place, [](const float* address) { return read_only(address); });
  }

#ifdef __CUDACC__
  // Starts bringing what `backward` reads of a voxel and its neighbours in the row to L2.
  __device__ void expect(unsigned place) const {
    const Point point = tile_.point(place);
    prefetch(scene_.unary + point.index);
    prefetch(scene_.colours + point.index * kColours);
    if (p_.step == p_.iterations) return prefetch(scene_.result + point.index);
    for (int l = 0; l < kLattices; ++l) prefetch(&carried(l, point));
    prefetch(scene_.d_unary + point.index);
  }
#endif

  // In each sweep but the last. Returns the probability that it has splatted.
  template <typename Stages>
  JAXOPS_HD float forward(const Stages& stages, const Given& given) const {
    Voxel v = voxel(stages, given);
    if (p_.step > 0) slice(stages, v);
    const float d = lead(v, p_.step, v.bilateral.filter, v.gaussian.filter), q = Logistic(d).value;
    const bool is_far = Stages::kHasFarVoxels && p_.step > 0 && v.is_far();
    if ((p_.stores_all_leads || (is_far && p_.leads)) && v.point.is_real)
      own(scene_.leads, v.point) = d;
    splat(stages, v, {{{q, 1}, {q, 1}}});
    return q;
  }

  // Apart from `forward`, since together they would spill a GPU's registers.
  template <typename Stages>
  JAXOPS_HD void finish(const Stages& stages, const Given& given) const {
    Voxel v = voxel(stages, given);
    slice(stages, v);
    const Logistic q(lead(v, p_.step, v.bilateral.filter, v.gaussian.filter));
    if (!v.point.is_real) return;
    own(scene_.result, v.point) = !p_.softmax  ? Couple{v.bilateral.filter, v.gaussian.filter}
                                  : v.is_bad() ? filled<Couple>(kNaN<float>)
                                               : Couple{q.rest, q.value};
  }

  // Adds to the voxel's gradients and to `sums`, and returns what it must splat.
  template <typename Stages>
  JAXOPS_HD Splats backward(const Stages& stages, const Given& given, Sums& sums) const {
    Voxel v = voxel(stages, given);
    if (!v.point.is_real) return {};
    const bool is_first = p_.step == p_.iterations;
    Couple dy = {}, d_masses = {};
    if (is_first) dy = own(scene_.result, v.point);
    if (!is_first && p_.with_features && p_.step > 0)
      d_masses = {carried(0, v.point), carried(1, v.point)};
    float d_unary = is_first ? 0 : own(scene_.d_unary, v.point);
    slice(stages, v);

    float q = 0;
    Couple d_filters = dy;
    if (!is_first || p_.softmax) {
      const Logistic logistic(lead(v, p_.step, v.bilateral.filter, v.gaussian.filter));
      float d_lead;
      if (is_first) {
        d_lead = v.is_bad() && any_nonzero(dy) ? kNaN<float> : dy.at[1] - dy.at[0];
      } else {
        d_lead = d_probability(v.bilateral, 0, v) + d_probability(v.gaussian, 1, v);
        q = logistic.value;
      }
      d_lead *= logistic.slope;
      d_unary += d_lead;
      if (p_.step > 0) {
        sums.at[0] += d_lead, sums.at[1] += d_lead * v.bilateral.filter,
            sums.at[2] += d_lead * v.gaussian.filter;
        d_filters = {coefficients_[1] * d_lead, coefficients_[2] * d_lead};
      }
    }
    own(scene_.d_unary, v.point) = d_unary;
    float* const d_scales = sums.at + kCoefficients;
    return {push_back(v.bilateral, 0, v, q, d_filters.at[0], d_masses.at[0], d_scales),
            push_back(v.gaussian, 1, v, q, d_filters.at[1], d_masses.at[1], d_scales + kDims)};
  }

  template <typename Stages>
  JAXOPS_HD void splat(const Stages& stages, const Given& given, const Splats& splats) const {
    splat(stages, voxel(stages, given), splats);
  }

 private:
  struct Voxel {
    Point point;
    float unary, unscaled[kDims];
    Footing<kDims, kBackward> bilateral;
    Footing<kAxes, kBackward> gaussian;

    JAXOPS_HD bool is_bad() const { return bilateral.is(kNotFinite) || gaussian.is(kNotFinite); }
    JAXOPS_HD bool is_far() const { return bilateral.is(kTooFar) || gaussian.is(kTooFar); }
  };

  template <typename Stages>
  JAXOPS_HD Voxel voxel(const Stages& stages, const Given& given) const {
    Voxel v;
    const unsigned place = given.place;
    v.point = tile_.point(place);
    v.unary = given.unary;
    JAXOPS_UNROLLED
    for (int j = 0; j < kDims; ++j) {
      v.unscaled[j] = j < kAxes ? tile_.along(3 - kAxes + j, place)
                                : given.colours[j < kAxes ? 0 : j - kAxes] - scene_.origins[j];
    }
    v.bilateral.place(stages.bilateral, place, v.unscaled, scales_[0], stretches_);
    v.gaussian.place(stages.gaussian, place, v.unscaled, scales_[1], stretches_);
    v.bilateral.filter = v.gaussian.filter = 0;
    return v;
  }

  template <typename T>
  JAXOPS_HD T& own(T* planes, const Point& point, int plane = 0) const {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(planes));
#endif
    return planes[unsigned(plane * p_.lattices[0].cloud.tiling.points) + point.index];
  }
  JAXOPS_HD float& carried(int plane, const Point& point) const {
    return own(scene_.carried, point, plane);
  }

  JAXOPS_HD float lead(const Voxel& v, int step, float bilateral, float gaussian) const {
    return step == 0 ? v.unary
                     : v.unary + coefficients_[0] + coefficients_[1] * bilateral +
                           coefficients_[2] * gaussian;
  }

  template <typename Stages>
  JAXOPS_HD void slice(const Stages& stages, Voxel& v) const {
    v.bilateral.slice(stages.bilateral);
    v.gaussian.slice(stages.gaussian);
    if (!Stages::kHasFarVoxels || !v.is_far()) return;
    // It is its own only neighbour, so no table has its last probability.
    float q = Logistic(p_.last_leads ? own(scene_.last_leads, v.point) : v.unary).value;
    JAXOPS_ROLLED
    for (int step = 1; !p_.last_leads && step < p_.step; ++step) {
      q = Logistic(lead(v, step, v.bilateral.earlier_filter(scene_.lattices[0], number_, step, q),
                        v.gaussian.earlier_filter(scene_.lattices[1], number_, step, q)))
              .value;
    }
    if (v.bilateral.is(kTooFar)) v.bilateral.filter = q;
    if (v.gaussian.is(kTooFar)) v.gaussian.filter = q;
  }

  template <typename Stages>
  JAXOPS_HD void splat(const Stages& stages, const Voxel& v, const Splats& splats) const {
    stages.bilateral.add(v.bilateral.segments, v.bilateral.weights, splats.at[0]);
    stages.gaussian.add(v.gaussian.segments, v.gaussian.weights, splats.at[1]);
  }

  // A voxel that is too far has no mass, and carries its filter's cotangent instead.
  template <int kCount>
  JAXOPS_HD float d_probability(const Footing<kCount, true>& footing, int l, const Voxel& v) const {
    if (footing.is(kTooFar)) return carried(l, v.point);
    return footing.is_absent() ? 0 : footing.sum.at[kBack];
  }

  template <int kCount>
  JAXOPS_HD Fields push_back(Footing<kCount, true>& footing, int l, const Voxel& v, float q,
                             float d_filter, float d_mass, float* d_scales) const {
    const bool is_absent = footing.is_absent();
    const float d_value = is_absent ? 0 : d_filter * reciprocal(footing.sum.at[kMass]);
    d_mass = is_absent ? 0 : d_mass - d_value * footing.filter;
    if (footing.is(kTooFar) || (p_.with_features && p_.step > 1))
      carried(l, v.point) = is_absent ? d_filter : d_mass;
    if (!p_.with_features) return {d_value, 0};

    float d_weights[kCount + 1], d_features[kCount];
    JAXOPS_UNROLLED
    for (int k = 0; k <= kCount; ++k) {
      const float* const row = footing.rows[k].at;
      d_weights[k] =
          row[kBackMass] + q * row[kBack] + d_value * (row[kValue] - footing.filter * row[kMass]);
    }
    footing.simplex.rank();
    footing.simplex.push_back(d_weights, stretches_, d_features);
    const float if_absent = footing.is(kNotFinite) && d_filter != 0 ? kNaN<float> : 0;
    JAXOPS_UNROLLED
    for (int j = 0; j < kCount; ++j) {
      const float d_feature = is_absent ? if_absent : d_features[j];
      d_scales[j] += j < kAxes ? d_feature * v.unscaled[j] : chained(d_feature, v.unscaled[j]);
      if (j < kAxes || !p_.d_colour) continue;
      float& d_colour = scene_.d_colours[v.point.index * kColours + (j - kAxes)];
      d_colour = (p_.step < p_.iterations ? d_colour : 0) + chained(d_feature, scales_[0][j]);
    }
    return {d_value, d_mass};
  }

  const Sweep& p_;
  const Stretches<float>& stretches_;
  const ItemScene& scene_;
  const int number_;
  const Tile<Dims<kDims>> tile_;
  float scales_[kLattices][kDims], coefficients_[kCoefficients];
};

}  // namespace jaxops::filtering

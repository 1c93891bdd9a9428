// What a step on two classes does for one voxel, on either back end. ../params.h has the forward
// formulas.
//
// The backward steps run from the last to the first. In lattice l, let w_k be the voxel's
// barycentric weights, V_k and M_k the blurred values and masses at its corners, and V, M their
// weighted sums, so that F = V / M. Let V'_k and M'_k be what the step before splatted, blurred in
// reverse. Then
//   d q  = sum over l and k of w_k V'_k              (or the cotangent, in the last iteration)
//   d d  = σ'(d) d q,    d u += d d,    d c += d d * (1, F_0, F_1)
//   d F  = c_(l+1) d d,  d V  = d F / M,   d M -= F d V
//   d w_k = q V'_k + d V (V_k - F M_k) + M'_k.
// The step splats d V. The masses are the same in every iteration, so d M is summed over the steps
// and splatted once, and M' is 0 before the final step.
//
// Each back end brings a *tile accumulator* for each lattice, which holds the tile's rows by
// segment:
//   segments(place, segments)        finds the segments of a voxel's corners;
//   read(segments, rows)             gets their rows;
//   add(segments, weights, fields)   splats a voxel.
// The two come as the members `bilateral` and `gaussian` of a struct with a constant
// `kHasFarVoxels`.
#pragma once

#include "core/math/fast_math.h"
#include "filtering/crf/fused/binary/item.h"
#include "filtering/permutohedral/filter/slice.h"

namespace jaxops::filtering {

struct Logistic {
  float value, rest, slope;  // σ(x), σ(-x) and their product

  JAXOPS_HD explicit Logistic(float x) {
    const float odds = exp_nonpositive(-std::abs(x)), likelier = fast_reciprocal(1 + odds);
    value = x >= 0 ? likelier : odds * likelier;
    rest = x >= 0 ? odds * likelier : likelier;
    slope = odds * likelier * likelier;
  }
};

// A voxel's barycentric embedding in one lattice, and what it slices there.
template <int kDims, bool kBackward>
struct Embedding {
  Simplex<float, Dims<kDims>> simplex;
  float weights[kDims + 1];
  unsigned segments[kDims + 1];
  VertexRow<kBackward> rows[kDims + 1], sum;
  float filter;  // F

  template <typename TileAccumulator>
  JAXOPS_HD void place(const TileAccumulator& accumulator, unsigned place, const float* unscaled,
                       const float* scales, const Elevation<float>& elevation) {
    accumulator.segments(place, segments);
    float features[kDims];
    JAXOPS_UNROLL
    for (int j = 0; j < kDims; ++j) features[j] = unscaled[j] * scales[j];
    simplex = {features, elevation, {}};
    simplex.weigh(weights);
  }

  JAXOPS_HD bool is_absent() const { return rows[0].at[kMass] < 0; }
  JAXOPS_HD bool is(Sentinel sentinel) const { return rows[0].at[kMass] == float(sentinel); }

  template <typename TileAccumulator>
  JAXOPS_HD void slice(const TileAccumulator& accumulator) {
    accumulator.read(segments, rows);
    sum = {};
    JAXOPS_UNROLL
    for (int k = 0; k <= kDims; ++k) multiply_add(sum, weights[k], rows[k]);
    filter = filter_of(sum.at[kValue]);
  }

  // The filter that an earlier step sliced, for a voxel whose probability was `own`.
  JAXOPS_HD float earlier_filter(const ItemLattice& lattice, int tile, int step, float own) const {
    float value = 0;
    JAXOPS_UNROLL
    for (int k = 0; k <= kDims; ++k)
      value += weights[k] * lattice.earlier_value(step, lattice.vertex(tile, segments[k]));
    return is(kTooFar) ? own : filter_of(value);
  }

 private:
  // An absent voxel gets a finite result, as in `Slicer`, so that its NaN can be masked.
  JAXOPS_HD float filter_of(float value) const {
    return is_absent() ? 0.5f : value * fast_reciprocal(sum.at[kMass]);
  }
};

// One step on one tile. `Sums` are the gradients of c, and of the scales of each lattice.
template <int kAxes, int kColours, bool kBackward>
class TileStep {
 public:
  static constexpr int kDims = kAxes + kColours, kTerms = kBinaryCoefficients + kDims + kAxes;
  using Sums = Array<float, kTerms>;

  // A voxel's own inputs. A GPU loads them early, to hide their latency.
  struct VoxelInputs {
    unsigned place;
    float unary, colours[kColours];
  };

  JAXOPS_HD TileStep(const StepParams& p, const Elevation<float>& elevation,
                     const ItemArrays& arrays, int tile)
      : p_(p),
        elevation_(elevation),
        arrays_(arrays),
        number_(tile),
        tile_(p.lattices[0].cloud, tile) {
    JAXOPS_UNROLL
    for (int j = 0; j < kDims; ++j)
      scales_[0][j] = arrays.scales[0][j], scales_[1][j] = arrays.scales[1][j];
    JAXOPS_UNROLL
    for (int i = 0; i < kBinaryCoefficients; ++i) coefficients_[i] = arrays.coefficients[i];
  }

  template <typename Read>
  JAXOPS_HD VoxelInputs load(unsigned place, const Read& read) const {
    const unsigned index = tile_.point(place).index;
    VoxelInputs inputs{place, read(arrays_.unary + index), {}};
    JAXOPS_UNROLL
    for (int j = 0; j < kColours; ++j)
      inputs.colours[j] = read(arrays_.colours + index * kColours + j);
    return inputs;
  }
  JAXOPS_HD VoxelInputs load(unsigned place) const {
    return load(place, [](const float* address) { return read_only(address); });
  }

#ifdef __CUDACC__
  // Prefetches what `backward` reads of a voxel, and so of its neighbours in the same cache line.
  __device__ void prefetch_voxel(unsigned place) const {
    const Point point = tile_.point(place);
    prefetch(arrays_.unary + point.index);
    prefetch(arrays_.colours + point.index * kColours);
    if (p_.step == p_.iterations) return prefetch(arrays_.result + point.index);
    for (int l = 0; l < kLattices; ++l) prefetch(&d_masses_so_far(l, point));
    prefetch(arrays_.d_unary + point.index);
  }
#endif

  // Every forward step but the last: slices, updates and splats. Returns the probability that it
  // splatted.
  template <typename Accumulators>
  JAXOPS_HD float forward(const Accumulators& accumulators, const VoxelInputs& inputs) const {
    Voxel v = voxel(accumulators, inputs);
    if (p_.step > 0) slice(accumulators, v);
    const float d = logit_difference(v, p_.step, v.bilateral.filter, v.gaussian.filter),
                q = Logistic(d).value;
    const bool is_far = Accumulators::kHasFarVoxels && p_.step > 0 && v.is_far();
    if ((p_.stores_all_states || (is_far && p_.states)) && v.point.is_real)
      at_voxel(arrays_.differences, v.point) = d;
    splat(accumulators, v, {{{q, 1}, {q, 1}}});
    return q;
  }

  // The last forward step, which stores the result. It is apart from `forward`, since together they
  // would spill a GPU's registers.
  template <typename Accumulators>
  JAXOPS_HD void finish(const Accumulators& accumulators, const VoxelInputs& inputs) const {
    Voxel v = voxel(accumulators, inputs);
    slice(accumulators, v);
    const Logistic q(logit_difference(v, p_.step, v.bilateral.filter, v.gaussian.filter));
    if (!v.point.is_real) return;
    at_voxel(arrays_.result, v.point) =
        !p_.softmax         ? Vector<float, 2>{v.bilateral.filter, v.gaussian.filter}
        : v.is_not_finite() ? filled<Vector<float, 2>>(kNaN<float>)
                            : Vector<float, 2>{q.rest, q.value};
  }

  // Adds to the voxel's gradients and to `sums`, and returns the d V and d M that it must splat.
  template <typename Accumulators>
  JAXOPS_HD Splats backward(const Accumulators& accumulators, const VoxelInputs& inputs,
                            Sums& sums) const {
    Voxel v = voxel(accumulators, inputs);
    if (!v.point.is_real) return {};
    // Load what earlier backward steps left for this voxel, and recompute its forward slice.
    const bool is_first = p_.step == p_.iterations;
    Vector<float, 2> dy = {}, d_masses = {};
    if (is_first) dy = at_voxel(arrays_.result, v.point);
    if (!is_first && p_.with_features && p_.step > 0)
      d_masses = {d_masses_so_far(0, v.point), d_masses_so_far(1, v.point)};
    float d_unary = is_first ? 0 : at_voxel(arrays_.d_unary, v.point);
    slice(accumulators, v);

    // From d q to d d, and on to d u, d c and d F.
    float q = 0;
    Vector<float, 2> d_filters = dy;
    if (!is_first || p_.softmax) {
      const Logistic logistic(logit_difference(v, p_.step, v.bilateral.filter, v.gaussian.filter));
      float d_difference;
      if (is_first) {
        d_difference = v.is_not_finite() && any_nonzero(dy) ? kNaN<float> : dy.at[1] - dy.at[0];
      } else {
        d_difference = d_probability(v.bilateral, 0, v) + d_probability(v.gaussian, 1, v);
        q = logistic.value;
      }
      d_difference *= logistic.slope;
      d_unary += d_difference;
      if (p_.step > 0) {
        sums.at[0] += d_difference, sums.at[1] += d_difference * v.bilateral.filter,
            sums.at[2] += d_difference * v.gaussian.filter;
        d_filters = {coefficients_[1] * d_difference, coefficients_[2] * d_difference};
      }
    }
    at_voxel(arrays_.d_unary, v.point) = d_unary;
    // From each d F to d V, d M and the features.
    float* const d_scales = sums.at + kBinaryCoefficients;
    return {
        filter_backward(v.bilateral, 0, v, q, d_filters.at[0], d_masses.at[0], d_scales),
        filter_backward(v.gaussian, 1, v, q, d_filters.at[1], d_masses.at[1], d_scales + kDims)};
  }

  template <typename Accumulators>
  JAXOPS_HD void splat(const Accumulators& accumulators, const VoxelInputs& inputs,
                       const Splats& splats) const {
    splat(accumulators, voxel(accumulators, inputs), splats);
  }

 private:
  struct Voxel {
    Point point;
    float unary, unscaled[kDims];
    Embedding<kDims, kBackward> bilateral;
    Embedding<kAxes, kBackward> gaussian;

    JAXOPS_HD bool is_not_finite() const {
      return bilateral.is(kNotFinite) || gaussian.is(kNotFinite);
    }
    JAXOPS_HD bool is_far() const { return bilateral.is(kTooFar) || gaussian.is(kTooFar); }
  };

  template <typename Accumulators>
  JAXOPS_HD Voxel voxel(const Accumulators& accumulators, const VoxelInputs& inputs) const {
    Voxel v;
    const unsigned place = inputs.place;
    v.point = tile_.point(place);
    v.unary = inputs.unary;
    JAXOPS_UNROLL
    for (int j = 0; j < kDims; ++j) {
      v.unscaled[j] = j < kAxes ? tile_.along(3 - kAxes + j, place)
                                : inputs.colours[j < kAxes ? 0 : j - kAxes] - arrays_.origins[j];
    }
    v.bilateral.place(accumulators.bilateral, place, v.unscaled, scales_[0], elevation_);
    v.gaussian.place(accumulators.gaussian, place, v.unscaled, scales_[1], elevation_);
    v.bilateral.filter = v.gaussian.filter = 0;
    return v;
  }

  template <typename T>
  JAXOPS_HD T& at_voxel(T* planes, const Point& point, int plane = 0) const {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(planes));
#endif
    return planes[unsigned(plane * p_.lattices[0].cloud.tiling.points) + point.index];
  }
  JAXOPS_HD float& d_masses_so_far(int plane, const Point& point) const {
    return at_voxel(arrays_.d_masses_so_far, point, plane);
  }

  JAXOPS_HD float logit_difference(const Voxel& v, int step, float bilateral,
                                   float gaussian) const {
    return step == 0 ? v.unary
                     : v.unary + coefficients_[0] + coefficients_[1] * bilateral +
                           coefficients_[2] * gaussian;
  }

  template <typename Accumulators>
  JAXOPS_HD void slice(const Accumulators& accumulators, Voxel& v) const {
    v.bilateral.slice(accumulators.bilateral);
    v.gaussian.slice(accumulators.gaussian);
    if (!Accumulators::kHasFarVoxels || !v.is_far()) return;
    // It is its own only neighbour, so no table has its last probability.
    float q =
        Logistic(p_.last_states ? at_voxel(arrays_.last_differences, v.point) : v.unary).value;
    JAXOPS_NO_UNROLL
    for (int step = 1; !p_.last_states && step < p_.step; ++step) {
      q = Logistic(logit_difference(
                       v, step, v.bilateral.earlier_filter(arrays_.lattices[0], number_, step, q),
                       v.gaussian.earlier_filter(arrays_.lattices[1], number_, step, q)))
              .value;
    }
    if (v.bilateral.is(kTooFar)) v.bilateral.filter = q;
    if (v.gaussian.is(kTooFar)) v.gaussian.filter = q;
  }

  template <typename Accumulators>
  JAXOPS_HD void splat(const Accumulators& accumulators, const Voxel& v,
                       const Splats& splats) const {
    accumulators.bilateral.add(v.bilateral.segments, v.bilateral.weights, splats.at[0]);
    accumulators.gaussian.add(v.gaussian.segments, v.gaussian.weights, splats.at[1]);
  }

  // One lattice's part of d q. A voxel that is too far has F = q, so it carries d F from step to
  // step in the place of d M.
  template <int kCount>
  JAXOPS_HD float d_probability(const Embedding<kCount, true>& embedding, int l,
                                const Voxel& v) const {
    if (embedding.is(kTooFar)) return d_masses_so_far(l, v.point);
    return embedding.is_absent() ? 0 : embedding.sum.at[kValueGradient];
  }

  // From d F in lattice l: returns d V and d M, and adds the features' gradient to the colours' and
  // to `d_scales`.
  template <int kCount>
  JAXOPS_HD Fields filter_backward(Embedding<kCount, true>& embedding, int l, const Voxel& v,
                                   float q, float d_filter, float d_mass, float* d_scales) const {
    const bool is_absent = embedding.is_absent();
    const float d_value = is_absent ? 0 : d_filter * fast_reciprocal(embedding.sum.at[kMass]);
    d_mass = is_absent ? 0 : d_mass - d_value * embedding.filter;
    if (embedding.is(kTooFar) || (p_.with_features && p_.step > 1))
      d_masses_so_far(l, v.point) = is_absent ? d_filter : d_mass;
    if (!p_.with_features) return {d_value, 0};

    float d_weights[kCount + 1], d_features[kCount];
    JAXOPS_UNROLL
    for (int k = 0; k <= kCount; ++k) {
      const float* const row = embedding.rows[k].at;
      d_weights[k] = row[kMassGradient] + q * row[kValueGradient] +
                     d_value * (row[kValue] - embedding.filter * row[kMass]);
    }
    embedding.simplex.rank();
    embedding.simplex.backward(d_weights, elevation_, d_features);
    const float if_absent = embedding.is(kNotFinite) && d_filter != 0 ? kNaN<float> : 0;
    JAXOPS_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const float d_feature = is_absent ? if_absent : d_features[j];
      d_scales[j] += j < kAxes ? d_feature * v.unscaled[j] : chained(d_feature, v.unscaled[j]);
      if (j < kAxes || !p_.d_colour) continue;
      float& d_colour = arrays_.d_colours[v.point.index * kColours + (j - kAxes)];
      d_colour = (p_.step < p_.iterations ? d_colour : 0) + chained(d_feature, scales_[0][j]);
    }
    return {d_value, d_mass};
  }

  const StepParams& p_;
  const Elevation<float>& elevation_;
  const ItemArrays& arrays_;
  const int number_;
  const Tile<Dims<kDims>> tile_;
  float scales_[kLattices][kDims], coefficients_[kBinaryCoefficients];
};

}  // namespace jaxops::filtering

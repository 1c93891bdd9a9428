// What a step on more than two classes does for one voxel, on either back end. ../params.h has the
// forward formulas.
//
// In lattice l, let w_k be the voxel's barycentric weights, V_k the blurred rows at its corners,
// and V their weighted sum. Probabilities add up to 1, so the mass is m = sum(V), and F = V / m.
// The *message* is s = c_0 * F_0 + c_1 * F_1.
//
// The backward steps run from the last to the first. Let V'_k be what the step before splatted,
// blurred in reverse. Then
//   d q   = sum over l and k of w_k V'_k         (or the cotangent, in the last iteration)
//   d z   = q * (d q - dot(q, d q)),   d u += d z
//   d s   = d z @ M^T,   d c_l += d s * F,   d F = c_l * d s
//   d V   = (d F - dot(d F, F)) / m
//   d w_k = dot(q, V'_k) + dot(d V, V_k).
// The step splats d V. The gradient of M is the sum of outer(s, d z), which is left to the caller.
#pragma once

#include "core/math/fast_math.h"
#include "filtering/crf/fused/multiclass/classes.h"
#include "filtering/crf/fused/multiclass/tile.h"

namespace jaxops::filtering {

// A voxel's simplex in one lattice, for slicing that lattice's tables. The corners of an absent
// voxel are some other vertex, so what it slices must be dropped.
class Slice {
 public:
  using Row = Classes::Row;

  JAXOPS_COLLECTIVE Slice(const Classes& classes, const TileArrays::OfLattice& lattice,
                          const Corner* corners, int count)
      : classes_(classes), count_(count) {
    const unsigned last = std::max(lattice.size - 1, 0);
    for_each_corner([&](int k) {
      const Corner corner = corners[k * kStepPoints];
      if (k == 0) sentinel = lattice.size < 0 ? kNotFinite : std::min(corner.vertex, 0);
      weights_[k] = corner.weight, vertices_[k] = std::min<unsigned>(corner.vertex, last);
    });
  }

  int sentinel = 0;  // 0 if the voxel is in the lattice

  JAXOPS_COLLECTIVE Row weighted_sum(const float* table) const {
    return classes_.row([&](int i) {
      Pack sum = {};
      for_each_corner(
          [&](int k) { multiply_add(sum, weights_[k], classes_.load(table, vertices_[k], i)); });
      return sum;
    });
  }

  // d w_k += dot(row, table[k]), over this thread's classes.
  JAXOPS_COLLECTIVE void add_dots(const Row& row, const float* table, float* d_weights) const {
    for_each_corner([&](int k) {
      d_weights[k] += classes_.own_sum(
          [&](int i) { return row.at[i] * classes_.load(table, vertices_[k], i); });
    });
  }

  template <typename Body>
  JAXOPS_COLLECTIVE void for_each_corner(const Body& body) const {
    JAXOPS_UNROLL_ON_GPU
    for (int k = 0; k < kMaxCorners && k < count_; ++k) body(k);
  }

 private:
  const Classes& classes_;
  const int count_;
  float weights_[kMaxCorners];
  unsigned vertices_[kMaxCorners];
};

// One step on one tile, whose `corners` have their weights and vertices. Places that pad the tile
// are worked on too, as masked voxels with zeros for logits, so that every row is written.
class MulticlassStep {
 public:
  using Row = Classes::Row;

  // A GPU kernel passes constant `counts`.
  JAXOPS_COLLECTIVE MulticlassStep(const StepParams& p, const Classes& classes,
                                   const TileArrays& arrays, Corner* corners, CornerCounts counts)
      : p_(p), classes_(classes), arrays_(arrays), corners_(corners), counts_(counts) {}

  // Slices and updates, and stores the state or the result. `point` is from `point_at`.
  JAXOPS_COLLECTIVE void forward(int place, int point) const {
    Row z = classes_.load_unpadded(arrays_.unary, point, -std::numeric_limits<float>::infinity());
    bool is_not_finite = false;
    if (p_.step > 0) {
      const Slice slices[] = {slice(0, place), slice(1, place)};
      const Row sums[] = {slices[0].weighted_sum(arrays_.lattices[0].values),
                          slices[1].weighted_sum(arrays_.lattices[1].values)};
      float masses[] = {classes_.own_sum([&](int i) { return sums[0].at[i]; }),
                        classes_.own_sum([&](int i) { return sums[1].at[i]; })};
      classes_.total(masses);
      Row message = classes_.zeros();
      JAXOPS_UNROLL_ON_GPU
      for (int l = 0; l < kLattices; ++l) {
        add_to_message(message, l, filter(slices[l], place, sums[l], fast_reciprocal(masses[l])));
        is_not_finite |= slices[l].sentinel == kNotFinite;
      }
      if (p_.compatibility) classes_.multiply(message, arrays_.compatibility);
      for (int i = 0; i < classes_.packs(); ++i) z.at[i] += message.at[i];
    }

    const bool is_last = p_.step == p_.iterations;
    if (is_last && !p_.softmax) classes_.store_unpadded(arrays_.result, point, z);
    const Row q = softmax(z);
    if (!is_last || p_.stores_all_states) classes_.store(arrays_.states, place, q);
    if (is_last && p_.softmax) {
      const auto marked = [&](int i) {
        return is_not_finite ? filled<Pack>(kNaN<float>) : q.at[i];
      };
      classes_.store_unpadded(arrays_.result, point, classes_.row(marked));
    }
  }

  // Adds to d u and `d_coefficients`, stores each d V in `carried`, and leaves d w in the corners.
  JAXOPS_COLLECTIVE void backward(int place, int point, Row (&d_coefficients)[kLattices]) const {
    WeightGradients d_weights = {};
    Row d_unary = p_.step < p_.iterations ? classes_.load_unpadded(arrays_.d_unary, point, 0)
                                          : classes_.zeros();
    Row d_z = logits_gradient(place, point, d_weights);
    for (int i = 0; i < classes_.packs(); ++i) d_unary.at[i] += d_z.at[i];
    classes_.store_unpadded(arrays_.d_unary, point, d_unary);

    // An absent voxel has no d w, unless it is not finite and a NaN has reached it.
    const float if_not_finite = classes_.own_sum([&](int i) { return d_z.at[i] * Pack{}; });
    if (p_.step > 0) {
      if (p_.d_logits) classes_.store(arrays_.d_logits, place, d_z);
      Row& d_message = d_z;
      if (p_.compatibility) classes_.multiply(d_message, arrays_.compatibility);
      Row message = classes_.zeros();
      JAXOPS_UNROLL_ON_GPU
      for (int l = 0; l < kLattices; ++l)
        filter_backward(l, place, d_message, message, d_coefficients[l], d_weights[l]);
      if (p_.messages) classes_.store(arrays_.messages, place, message);
    }
    JAXOPS_UNROLL_ON_GPU
    for (int l = 0; l < kLattices; ++l) {
      if (p_.with_features) store_weight_gradients(l, place, d_weights[l], if_not_finite);
    }
  }

 private:
  using WeightGradients = float[kLattices][kMaxCorners];

  JAXOPS_COLLECTIVE Slice slice(int l, int place) const {
    return {classes_, arrays_.lattices[l], counts_.first_of(l, corners_) + place, counts_.at[l]};
  }

  // F, from V. For a voxel that is too far it is its own last q, and for any other absent one 0.
  JAXOPS_COLLECTIVE Row filter(const Slice& own, int place, const Row& sum,
                               float inverse_mass) const {
    return classes_.row([&](int i) {
      if (!own.sentinel) return sum.at[i] * filled<Pack>(inverse_mass);
      return own.sentinel == kTooFar ? classes_.reload(arrays_.last_states, place, i) : Pack{};
    });
  }

  JAXOPS_COLLECTIVE void add_to_message(Row& message, int l, const Row& filter) const {
    for (int i = 0; i < classes_.packs(); ++i)
      multiply_add(message.at[i], classes_.load(arrays_.coefficients, l, i), filter.at[i]);
  }

  JAXOPS_COLLECTIVE Row softmax(const Row& z) const {
    Pack most = z.at[0];
    for (int i = 1; i < classes_.packs(); ++i)
      most = pack_of([&](int c) { return std::max(most.at[c], z.at[i].at[c]); });
    const float max_z = classes_.greatest(
        std::max(std::max(most.at[0], most.at[1]), std::max(most.at[2], most.at[3])));
    const Row unscaled = classes_.row([&](int i) {
      return pack_of([&](int c) { return exp_nonpositive(z.at[i].at[c] - max_z); });
    });
    const float scale = fast_reciprocal(classes_.sum([&](int i) { return unscaled.at[i]; }));
    return classes_.row([&](int i) { return unscaled.at[i] * filled<Pack>(scale); });
  }

  // d z, with the first term of each d w.
  JAXOPS_COLLECTIVE Row logits_gradient(int place, int point, WeightGradients& d_weights) const {
    const bool is_first = p_.step == p_.iterations;
    Row d_q = is_first ? classes_.load_unpadded(arrays_.result, point, 0) : classes_.zeros();
    if (is_first && !p_.softmax) return d_q;
    const Row q = classes_.row([&](int i) { return classes_.load(arrays_.states, place, i); });
    JAXOPS_UNROLL_ON_GPU
    for (int l = 0; l < kLattices; ++l) {
      const TileArrays::OfLattice& lattice = arrays_.lattices[l];
      const Slice own = slice(l, place);
      if (is_first) {  // a result that is NaN sends NaN back, unless its cotangent is 0
        for (int i = 0; own.sentinel == kNotFinite && i < classes_.packs(); ++i) {
          if (any_nonzero(d_q.at[i])) d_q.at[i] = filled<Pack>(kNaN<float>);
        }
        continue;
      }
      const Row sliced = own.weighted_sum(lattice.d_values);
      if (p_.with_features) own.add_dots(q, lattice.d_values, d_weights[l]);
      for (int i = 0; i < classes_.packs(); ++i) {
        if (!own.sentinel) d_q.at[i] += sliced.at[i];
        if (own.sentinel == kTooFar) d_q.at[i] += classes_.reload(lattice.carried, place, i);
      }
    }
    const float mean = classes_.sum([&](int i) { return q.at[i] * d_q.at[i]; });
    return classes_.row([&](int i) {
      return pack_of([&](int c) { return q.at[i].at[c] * (d_q.at[i].at[c] - mean); });
    });
  }

  // From d s to d c and d V in lattice l, with the second term of each d w. It also recomputes this
  // lattice's part of the message. A voxel that is too far has F = q, so it carries d F instead.
  JAXOPS_COLLECTIVE void filter_backward(int l, int place, const Row& d_message, Row& message,
                                         Row& d_coefficients, float* d_weights) const {
    const TileArrays::OfLattice& lattice = arrays_.lattices[l];
    const float* const table = lattice.values;
    const Slice own = slice(l, place);
    const Row sum = own.weighted_sum(table);
    const Row d_filter = classes_.row(
        [&](int i) { return classes_.load(arrays_.coefficients, l, i) * d_message.at[i]; });
    float mass_and_dot[] = {classes_.own_sum([&](int i) { return sum.at[i]; }),
                            classes_.own_sum([&](int i) { return d_filter.at[i] * sum.at[i]; })};
    classes_.total(mass_and_dot);
    const float inverse_mass = fast_reciprocal(mass_and_dot[0]),
                mean = mass_and_dot[1] * inverse_mass;
    const Row d_values = classes_.row([&](int i) {
      if (own.sentinel) return d_filter.at[i];
      return pack_of([&](int c) { return (d_filter.at[i].at[c] - mean) * inverse_mass; });
    });
    if (p_.with_features) own.add_dots(d_values, table, d_weights);

    const Row filtered = filter(own, place, sum, inverse_mass);
    if (p_.messages) add_to_message(message, l, filtered);
    for (int i = 0; i < classes_.packs(); ++i)
      multiply_add(d_coefficients.at[i], d_message.at[i], filtered.at[i]);
    classes_.store(lattice.carried, place, d_values);
  }

  // Adds up the threads' parts of each d w in lattice l, and stores them in place of its vertices.
  JAXOPS_COLLECTIVE void store_weight_gradients(int l, int place, float (&d_weights)[kMaxCorners],
                                                float if_not_finite) const {
    const Slice own = slice(l, place);
    const float if_absent = own.sentinel == kNotFinite ? if_not_finite : 0;
    own.for_each_corner([&](int k) { d_weights[k] = own.sentinel ? if_absent : d_weights[k]; });
    classes_.total(d_weights, counts_.at[l]);
    classes_.synchronise();  // after all have read the vertices
    Corner* const corners = counts_.first_of(l, corners_) + place;
    if (classes_.is_first_thread())
      own.for_each_corner([&](int k) { corners[k * kStepPoints].d_weight = d_weights[k]; });
  }

  const StepParams& p_;
  const Classes& classes_;
  const TileArrays& arrays_;
  Corner* const corners_;
  const CornerCounts counts_;
};

}  // namespace jaxops::filtering

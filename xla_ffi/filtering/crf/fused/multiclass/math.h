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

// A voxel's simplex in one lattice, for slicing that lattice's tables.
template <int kCorners>
class Slice {
 public:
  using Row = Classes::Row;

  JAXOPS_COLLECTIVE Slice(const Classes& classes, const TileArrays::OfLattice& lattice,
                          const Corner* corners)
      : classes_(classes), size_(std::max(lattice.size, 0)) {
    JAXOPS_UNROLL
    for (int k = 0; k < kCorners; ++k) corners_[k] = corners[k * kStepPoints];
    sentinel = lattice.size < 0 ? kNotFinite : std::min(corners_[0].vertex, 0);
  }

  int sentinel;  // 0 if the voxel is in the lattice

  JAXOPS_COLLECTIVE Pack weighted_sum(const float* table, int i) const {
    Pack sum = {};
    JAXOPS_UNROLL
    for (int k = 0; k < kCorners; ++k) multiply_add(sum, corners_[k].weight, corner(table, k, i));
    return sum;
  }

  // d w_k += dot(row, table[k]), over this thread's classes.
  JAXOPS_COLLECTIVE void add_dots(const Row& row, const float* table, float* d_weights) const {
    JAXOPS_UNROLL
    for (int k = 0; k < kCorners; ++k)
      d_weights[k] += classes_.own_sum([&](int i) { return row.at[i] * corner(table, k, i); });
  }

 private:
  JAXOPS_COLLECTIVE Pack corner(const float* table, int k, int i) const {
    return classes_.load(table, corners_[k].vertex, i, in_range(corners_[k].vertex, size_));
  }

  const Classes& classes_;
  const int size_;
  Corner corners_[kCorners];
};

// One step on one tile, whose `corners` have their weights and vertices. Places that pad the tile
// are worked on too, as masked voxels with zeros for logits, so that every row is written.
template <int kAxes, int kColours>
class MulticlassStep {
 public:
  using Row = Classes::Row;
  static constexpr int kBilateralCorners = kAxes + kColours + 1, kGaussianCorners = kAxes + 1;
  static constexpr int kEntries = (kBilateralCorners + kGaussianCorners) * kStepPoints;

  JAXOPS_COLLECTIVE MulticlassStep(const StepParams& p, const Classes& classes,
                                   const TileArrays& arrays, int tile, Corner* corners)
      : p_(p),
        classes_(classes),
        arrays_(arrays),
        tile_(p.lattices[0].cloud, tile),
        corners_(corners) {}

  static JAXOPS_HD Corner* corners_of(int l, Corner* corners) {
    return corners + l * kBilateralCorners * kStepPoints;
  }

  // Slices and updates, and stores the state or the result.
  JAXOPS_COLLECTIVE void forward(int place) const {
    const Point point = tile_.point(place);
    Row z = classes_.load_unpadded(arrays_.unary, point, -std::numeric_limits<float>::infinity());
    bool is_not_finite = false;
    if (p_.step > 0) {
      Row message = classes_.zeros();
      for_both_lattices(place, [&](int l, const auto& slice) {
        float inverse_mass;
        add_to_message(message, l, filter(l, slice, place, inverse_mass));
        is_not_finite |= slice.sentinel == kNotFinite;
      });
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
  JAXOPS_COLLECTIVE void backward(int place, Row (&d_coefficients)[kLattices]) const {
    const Point point = tile_.point(place);
    WeightGradients d_weights = {};
    Row d_unary = p_.step < p_.iterations ? classes_.load_unpadded(arrays_.d_unary, point, 0)
                                          : classes_.zeros();
    Row d_z = logits_gradient(point, d_weights);
    for (int i = 0; i < classes_.packs(); ++i) d_unary.at[i] += d_z.at[i];
    classes_.store_unpadded(arrays_.d_unary, point, d_unary);

    if (p_.step > 0) {
      if (p_.d_logits) classes_.store(arrays_.d_logits, place, d_z);
      Row& d_message = d_z;
      if (p_.compatibility) classes_.multiply(d_message, arrays_.compatibility);
      Row message = classes_.zeros();
      for_both_lattices(place, [&](int l, const auto& slice) {
        filter_backward(l, slice, place, d_message, message, d_coefficients[l], d_weights[l]);
      });
      if (p_.messages) classes_.store(arrays_.messages, place, message);
    }
    if (p_.with_features) store_weight_gradients(place, d_weights);
  }

 private:
  using WeightGradients = float[kLattices][kBilateralCorners];

  // Calls body(l, the voxel's Slice in lattice l).
  template <typename Body>
  JAXOPS_COLLECTIVE void for_both_lattices(int place, const Body& body) const {
    body(0, Slice<kBilateralCorners>(classes_, arrays_.lattices[0], corners_ + place));
    body(1,
         Slice<kGaussianCorners>(classes_, arrays_.lattices[1], corners_of(1, corners_) + place));
  }

  // F. For a voxel that is too far it is its own last q, and for any other absent one 0.
  template <typename AnySlice>
  JAXOPS_COLLECTIVE Row filter(int l, const AnySlice& slice, int place, float& inverse_mass) const {
    const float* const table = arrays_.lattices[l].values;
    const Row sum = classes_.row([&](int i) { return slice.weighted_sum(table, i); });
    inverse_mass = fast_reciprocal(classes_.sum([&](int i) { return sum.at[i]; }));
    return classes_.row([&](int i) {
      if (!slice.sentinel) return sum.at[i] * filled<Pack>(inverse_mass);
      return classes_.reload(arrays_.last_states, place, i, slice.sentinel == kTooFar);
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
  JAXOPS_COLLECTIVE Row logits_gradient(const Point& point, WeightGradients& d_weights) const {
    const bool is_first = p_.step == p_.iterations;
    Row d_q = is_first ? classes_.load_unpadded(arrays_.result, point, 0) : classes_.zeros();
    if (is_first && !p_.softmax) return d_q;
    const Row q =
        classes_.row([&](int i) { return classes_.load(arrays_.states, point.place, i); });
    for_both_lattices(point.place, [&](int l, const auto& slice) {
      const TileArrays::OfLattice& lattice = arrays_.lattices[l];
      if (is_first) {  // a result that is NaN sends NaN back, unless its cotangent is 0
        for (int i = 0; slice.sentinel == kNotFinite && i < classes_.packs(); ++i) {
          if (any_nonzero(d_q.at[i])) d_q.at[i] = filled<Pack>(kNaN<float>);
        }
        return;
      }
      for (int i = 0; i < classes_.packs(); ++i) {
        const Pack sliced = slice.weighted_sum(lattice.d_values, i);
        d_q.at[i] += !slice.sentinel ? sliced
                                     : classes_.reload(lattice.carried, point.place, i,
                                                       slice.sentinel == kTooFar);
      }
      if (p_.with_features) slice.add_dots(q, lattice.d_values, d_weights[l]);
    });
    const float mean = classes_.sum([&](int i) { return q.at[i] * d_q.at[i]; });
    return classes_.row([&](int i) {
      return pack_of([&](int c) { return q.at[i].at[c] * (d_q.at[i].at[c] - mean); });
    });
  }

  // From d s to d c and d V in lattice l, with the second term of each d w. It also recomputes this
  // lattice's part of the message. A voxel that is too far has F = q, so it carries d F instead.
  template <typename AnySlice>
  JAXOPS_COLLECTIVE void filter_backward(int l, const AnySlice& slice, int place,
                                         const Row& d_message, Row& message, Row& d_coefficients,
                                         float* d_weights) const {
    float inverse_mass;
    const Row own = filter(l, slice, place, inverse_mass);
    add_to_message(message, l, own);
    for (int i = 0; i < classes_.packs(); ++i)
      multiply_add(d_coefficients.at[i], d_message.at[i], own.at[i]);
    const Row d_filter = classes_.row(
        [&](int i) { return classes_.load(arrays_.coefficients, l, i) * d_message.at[i]; });
    const float mean = classes_.sum([&](int i) { return d_filter.at[i] * own.at[i]; });
    const Row d_values = classes_.row([&](int i) {
      if (slice.sentinel) return d_filter.at[i];
      return pack_of([&](int c) { return (d_filter.at[i].at[c] - mean) * inverse_mass; });
    });
    classes_.store(arrays_.lattices[l].carried, place, d_values);
    if (p_.with_features) slice.add_dots(d_values, arrays_.lattices[l].values, d_weights);
  }

  // Adds up the threads' parts of each d w. The rows of an absent voxel are zeros, so its parts are
  // 0, or NaN where a NaN has reached it. Only one that is not finite itself passes that on.
  JAXOPS_COLLECTIVE void store_weight_gradients(int place, const WeightGradients& d_weights) const {
    for_both_lattices(place, [&](int l, const auto& slice) {
      const bool counts = !slice.sentinel || slice.sentinel == kNotFinite;
      JAXOPS_UNROLL
      for (int k = 0; k < (l == 0 ? kBilateralCorners : kGaussianCorners); ++k) {
        classes_.store_total(corners_of(l, corners_)[k * kStepPoints + place].d_weight,
                             counts ? d_weights[l][k] : 0);
      }
    });
  }

  const StepParams& p_;
  const Classes& classes_;
  const TileArrays& arrays_;
  const Tile<Dims<1>> tile_;
  Corner* const corners_;
};

}  // namespace jaxops::filtering

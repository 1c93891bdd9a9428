// What a step on more than two classes keeps for one tile: its arrays, and its voxels' corners.
#pragma once

#include "filtering/crf/fused/params.h"
#include "filtering/permutohedral/filter/slice.h"

namespace jaxops::filtering {

// One corner of one voxel. A tile has them by lattice, corner and place, as entries are numbered.
struct alignas(8) Corner {
  float weight;
  union {
    int vertex;
    float d_weight;  // which the backward pass leaves in its place
  };
};

// How many corners a voxel has in each lattice.
struct CornerCounts {
  int at[kLattices];

  JAXOPS_HD Corner* first_of(int l, Corner* corners) const {
    return corners + l * at[0] * kStepPoints;
  }
};
constexpr int kMaxCorners = kMaxKnownDims + 1, kMaxGaussianCorners = 4;

// The number in its item of the voxel at a place of a tile, or -1 if that place is padding.
JAXOPS_HD int point_at(const StepParams& p, int tile, int place) {
  const Point point = Tile<Dims<1>>(p.lattices[0].cloud, tile).point(place);
  return point.is_real ? int(point.index) : -1;
}

// The arrays of one item. Those of states begin at one of its tiles.
struct TileArrays {
  struct OfLattice {
    const float *values, *d_values;
    float *targets, *carried;
    int size;
  } lattices[kLattices];
  const float *unary, *coefficients, *compatibility, *last_states;
  float *states, *result, *d_unary, *messages, *d_logits, *sums;

  TileArrays() = default;
  JAXOPS_HD TileArrays(const StepParams& p, int64_t item, int tile)
      : unary(p.unary.item<const float>(item)),
        coefficients(p.coefficients.item<const float>(item)),
        compatibility(p.compatibility.item<const float>(item)),
        result(p.result.item<float>(item)),
        d_unary(p.d_unary.contiguous_item<float>(item)) {
    const auto from = [&](const Batched& array, int64_t first) {
      return array ? array.item<float>(item) + first : nullptr;
    };
    const int64_t first = int64_t{tile} * kStepPoints * p.width;
    last_states = from(p.last_states, first), states = from(p.states, first);
    messages = from(p.messages, first), d_logits = from(p.d_logits, first);
    sums = from(p.sums, int64_t{tile} * p.terms());
    JAXOPS_UNROLL
    for (int l = 0; l < kLattices; ++l) {
      // A table with no vertices has no row that was written, so the coefficients stand in for it.
      const int size = p.lattices[l].size(item);
      lattices[l] = {size > 0 ? from(p.values[l], 0) : coefficients,
                     size > 0 ? from(p.d_tables[l], 0) : coefficients, from(p.targets[l], 0),
                     from(p.carried, first + int64_t{l} * p.state_rows() * p.width), size};
    }
  }

  // The rows that the step splats into lattice l: q, or backward d V.
  JAXOPS_HD const float* splatted(const StepParams& p, int l) const {
    return p.is_backward ? lattices[l].carried : states;
  }
};

// The simplices of a tile's voxels in one lattice. One thread takes a voxel.
template <int kDims>
class TileSimplices {
 public:
  using D = Dims<kDims>;
  using Values = typename Features<float, D>::Values;

  JAXOPS_HD TileSimplices(const Cloud& cloud, const Elevation<float>& elevation, int64_t item,
                          int tile)
      : cloud_(cloud),
        elevation_(elevation),
        features_(cloud, elevation, item),
        tile_(cloud, tile) {}

  JAXOPS_HD void weigh(int place, Corner* corners) const {
    float weights[kDims + 1];
    features_.simplex(features_.unscaled(tile_, tile_.point(place))).weigh(weights);
    JAXOPS_UNROLL
    for (int k = 0; k <= kDims; ++k) corners[k * kStepPoints + place].weight = weights[k];
  }

  // Takes a voxel's d w on to its features, and adds to the gradients of the scales and of any
  // colours. The latter starts from 0 in the first step.
  JAXOPS_HD void backward(int place, const Corner* corners, Values& d_scales, float* d_colours,
                          bool is_first) const {
    const Point point = tile_.point(place);
    if (!point.is_real) return;
    float d_weights[kDims + 1], d_features[kDims];
    JAXOPS_UNROLL
    for (int k = 0; k <= kDims; ++k) d_weights[k] = corners[k * kStepPoints + place].d_weight;
    const Values unscaled = features_.unscaled(tile_, point);
    features_.ranked_simplex(unscaled).backward(d_weights, elevation_, d_features);
    JAXOPS_UNROLL
    for (int j = 0; j < kDims; ++j) {
      d_scales.at[j] += chained(d_features[j], features_.centred(unscaled, j));
      if (!d_colours || !cloud_.is_colour(j)) continue;
      float& d_colour = d_colours[point.index * cloud_.colours + j - cloud_.first_colour];
      d_colour = (is_first ? 0 : d_colour) + chained(d_features[j], features_.scale(j));
    }
  }

 private:
  const Cloud& cloud_;
  const Elevation<float>& elevation_;
  const Features<float, D> features_;
  const Tile<D> tile_;
};

}  // namespace jaxops::filtering

// One batch item of a step on two classes. A block resolves its addresses once, into shared memory.
#pragma once

#include "core/vector.h"
#include "filtering/crf/fused/params.h"

namespace jaxops::filtering {

// What a step reads of a vertex: V and M, and in the backward pass V' and M' (see math.h). In place
// of its mass, an absent vertex has its sentinel.
enum Reading { kValue, kMass, kValueGradient, kMassGradient };
template <bool kBackward>
using VertexRow = Vector<float, kBackward ? 4 : 2>;

using Fields = Vector<float, 2>;  // kValue and kMass, or their cotangents
using Splats = Array<Fields, kLattices>;

// One lattice of one item.
struct ItemLattice {
  const uint16_t *order, *counts;
  const int* vertices;
  const float *masses, *values, *d_values;
  float* targets;
  int size, capacity, entries;

  ItemLattice() = default;
  JAXOPS_HD ItemLattice(const StepParams& p, int l, int64_t item)
      : order(p.lattices[l].order.item<const uint16_t>(item)),
        counts(p.lattices[l].starts.item<const uint16_t>(item)),
        vertices(p.lattices[l].vertices.item<const int>(item)),
        masses(p.masses[l].item<const float>(item)),
        values(p.values[l].item<const float>(item)),
        d_values(p.d_tables[l].contiguous_item<const float>(item)),
        targets(p.targets[l].contiguous_item<float>(item)),
        size(p.lattices[l].size(item)),
        capacity(p.lattices[l].capacity),
        entries(p.lattices[l].entries) {}

  JAXOPS_HD int segments(int tile) const {
    const int count = read_only(counts + tile);
    return count < 1 ? 1 : count < entries ? count : entries;
  }

  // A vertex that exists, or a sentinel.
  JAXOPS_HD int vertex(int tile, unsigned segment) const {
    const int code = read_only(vertices + (unsigned(tile * entries) + segment));
    return size < 0 ? kNotFinite : code < size ? code : kMasked;
  }

  template <bool kBackward>
  JAXOPS_HD VertexRow<kBackward> row(const StepParams& p, int vertex) const {
    VertexRow<kBackward> row = {};
    row.at[kMass] = vertex < 0 ? vertex : 1;
    const auto read = [&](Reading reading, const float* table, bool enabled) {
#ifdef __CUDA_ARCH__
      load_if(row.at[reading], table + unsigned(vertex), enabled && vertex >= 0);
#else
      if (enabled && vertex >= 0) row.at[reading] = table[vertex];
#endif
    };
    read(kValue, values, p.step > 0);
    read(kMass, masses, p.step > 0);
    if constexpr (kBackward) {
      read(kValueGradient, d_values, p.step < p.iterations);
      read(kMassGradient, d_values + capacity, p.step == 0 && p.with_features);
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

struct ItemArrays {
  ItemLattice lattices[kLattices];
  const float *colours, *unary, *last_differences;
  Vector<float, 2>* result;
  float *differences, *d_masses_so_far, *d_unary, *d_colours;
  float scales[kLattices][kMaxKnownDims], origins[kMaxKnownDims], coefficients[kBinaryCoefficients];

  ItemArrays() = default;
  JAXOPS_HD ItemArrays(const StepParams& p, int64_t item)
      : lattices{{p, 0, item}, {p, 1, item}},
        colours(p.lattices[0].cloud.colour.item<const float>(item)),
        unary(p.unary.item<const float>(item)),
        last_differences(p.last_states.item<const float>(item)),
        result(p.result.item<Vector<float, 2>>(item)),
        differences(p.states.contiguous_item<float>(item)),
        d_masses_so_far(p.carried.contiguous_item<float>(item)),
        d_unary(p.d_unary.contiguous_item<float>(item)),
        d_colours(p.d_colour.contiguous_item<float>(item)) {
    JAXOPS_UNROLL
    for (int l = 0; l < kLattices; ++l) {
      const Cloud& cloud = p.lattices[l].cloud;
      const float* const given = cloud.scales.item<const float>(item);
      JAXOPS_UNROLL
      for (int j = 0; j < kMaxKnownDims; ++j) scales[l][j] = j < cloud.dims ? given[j] : 0;
    }
    const Cloud& bilateral = p.lattices[0].cloud;
    const float* const origin = bilateral.origins.item<const float>(item);
    JAXOPS_UNROLL
    for (int j = 0; j < kMaxKnownDims; ++j)
      origins[j] = origin && j < bilateral.dims ? origin[j] : 0;
    const float* const given = p.coefficients.item<const float>(item);
    JAXOPS_UNROLL
    for (int i = 0; i < kBinaryCoefficients; ++i) coefficients[i] = given[i];
  }
};

}  // namespace jaxops::filtering

// The checked arguments of the permutohedral filter, and what each back end provides for it.
//
// With W the (vertices, points) matrix of barycentric weights and B the product of the blurs along
// all axes,
//   out      = alpha W^T B W values,
//   d_values = alpha W^T B^T W d_out,
// and B^T is the same blurs in reverse order. A point's weight on its corner k has the gradient
//   d w_k = alpha (dot(d_out, table[k]) + dot(values, d_table[k])),
// where `table` is B W values and `d_table` is B^T W d_out. Simplex::backward takes that on to the
// features.
#pragma once

#include "filtering/permutohedral/lattice.h"

namespace jaxops::filtering {

// Values are planar, (channels, points). A *table* holds values at the vertices, in *packs* of
// `width` channels that are read as one vector: (packs, capacity, width). Its rows past the last
// vertex are never touched, so time follows the data and not the capacity.
struct FilterParams {
  Lattice lattice;
  int channels, width, packs;
  // The fused CRF's tables may have rows of several vectors of `width`, in a single pack. Only
  // `clear` and `blur` take more than one.
  int row_vectors = 1;
  double alpha;           // scales the result to that of a Gaussian filter whose peak is 1
  Batched values, table;  // the table is the values' splat, blurred
  Batched out;            // the filter; backward, the values' gradient
  // Backward. Any gradient may be absent; those of the features have been zeroed if they are sums.
  Batched d_out, d_table;  // the cotangent, and its splat, blurred in reverse
  Batched d_colour, d_scales;
  bool adds_to_colours;  // whether other passes, for other channels, add to d_colour too
  double* scale_sums;    // scratch on the CPU: up to kScaleSumParts for each feature of each item
  // `blur` skips an item with fewer vertices than the first, or more than the last.
  int min_vertices = 0, max_vertices = INT32_MAX;

  JAXOPS_HD int vertices_to_blur(int64_t item) const {
    const int size = lattice.size(item);
    return min_vertices <= size && size <= max_vertices ? size : 0;
  }

  template <typename Row>
  JAXOPS_HD const Row* pack(const Batched& table, int64_t item, int index) const {
    return table.item<const Row>(item) + int64_t{index} * lattice.capacity;
  }
  // For a table that no two items share.
  template <typename Row>
  JAXOPS_HD Row* own_pack(const Batched& table, int64_t item, int index) const {
    return table.contiguous_item<Row>(item) + int64_t{index} * lattice.capacity;
  }
};

constexpr int kScaleSumParts = 256;  // also in jaxops/_src/filtering/permutohedral/filter.py

// A pass blurs along one axis, or two. With none it copies.
constexpr int kNoAxis = -1;
struct BlurAxes {
  int first, second;
};

// None of these is called without points or channels. `clear` zeroes the rows of a table that are
// in use, and `splat` adds to them.
void clear(const Device& device, const FilterParams& p, const Batched& table);
void splat(const Device& device, const FilterParams& p, const Batched& values,
           const Batched& table);
void blur(const Device& device, const FilterParams& p, BlurAxes axes, const Batched& from,
          const Batched& to);
void slice(const Device& device, const FilterParams& p);
void slice_backward(const Device& device, const FilterParams& p);

}  // namespace jaxops::filtering

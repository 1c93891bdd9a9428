// The blur of one vertex, on either back end.
#pragma once

#include "core/vector.h"
#include "filtering/permutohedral/filter/params.h"

namespace jaxops::filtering {

// One pass of the blur over one pack of an item's table. Along an axis,
//   z'(vertex) = z(vertex) / 2 + (z(next) + z(previous)) / 4,
// where a neighbour that is not in the lattice counts as 0.
template <typename Row>
class Blur {
 public:
  JAXOPS_HD Blur(const FilterParams& p, BlurAxes axes, int64_t item, const Row* from, int size)
      : axes_(axes),
        from_(from),
        stride_(p.row_vectors),
        size_(size),
        is_one_way_(p.lattice.is_one_way(size)),
        pairs_per_axis_(p.lattice.pairs),
        pairs_(p.lattice.neighbours.item<const Pair>(item)) {}

  // A call for each vector of each vertex writes all of `to` once. One-way links allow only one
  // axis a pass.
  JAXOPS_HD void operator()(int vertex, int vector, Row* to) const {
    const Column<const Row> source{from_, stride_, unsigned(vector)};
    const Column<Row> target{to, stride_, unsigned(vector)};
    if (axes_.first == kNoAxis) {
      target[vertex] = source[vertex];
    } else if (is_one_way_) {
      follow_links(vertex, source, target);
    } else {
      const auto once = [&](int v) {
        return along(axes_.first, v, [&](int other) { return source[other]; });
      };
      target[vertex] = axes_.second == kNoAxis ? once(vertex) : along(axes_.second, vertex, once);
    }
  }

 private:
  using Pair = Vector<int, 2>;

  // One vector of every vertex.
  template <typename Element>
  struct Column {
    Element* rows;
    unsigned stride, vector;

    JAXOPS_HD Element& operator[](int vertex) const { return rows[vertex * stride + vector]; }
  };

  // A vertex does not know its previous neighbour, but it is that of its next one, whose row it
  // therefore works out. A vertex that has no previous neighbour works out its own row too.
  JAXOPS_HD void follow_links(int vertex, Column<const Row> from, Column<Row> to) const {
    const unsigned* const links =
        reinterpret_cast<const unsigned*>(pairs_ + axes_.first * pairs_per_axis_);
    const unsigned link = links[vertex];
    const int next = link & kNoNext;
    const Row own = from[vertex];
    Row own_sum = {};
    multiply_add(own_sum, 0.5f, own);
    if (next < size_) {
      const int third = links[next] & kNoNext;
      const Row middle = from[next];
      Row sum = {};
      multiply_add(own_sum, 0.25f, middle);
      multiply_add(sum, 0.5f, middle);
      if (third < size_) multiply_add(sum, 0.25f, from[third]);
      multiply_add(sum, 0.25f, own);
      to[next] = sum;
    }
    if (link & kHasNoPrevious) to[vertex] = own_sum;
  }

  // A missing neighbour reads the vertex itself, and drops it, so that no load waits on a branch.
  template <typename Read>
  JAXOPS_HD Row along(int axis, int vertex, const Read& read) const {
    const Pair pair = pairs_[axis * pairs_per_axis_ + vertex];
    Row sum = {};
    multiply_add(sum, 0.5f, read(vertex));
    JAXOPS_UNROLL
    for (int side = 0; side < 2; ++side) {
      const bool exists = in_range(pair.at[side], size_);
      const Row row = read(exists ? pair.at[side] : vertex);
      if (exists) multiply_add(sum, 0.25f, row);
    }
    return sum;
  }

  const BlurAxes axes_;
  const Row* const from_;
  const unsigned stride_;
  const int size_;
  const bool is_one_way_;
  const int64_t pairs_per_axis_;
  const Pair* const pairs_;
};

// Calls body(row), for the ops on tables alone.
template <typename Body>
void dispatch_row(const FilterParams& p, Body&& body) {
  if (p.lattice.cloud.scales.dtype == DType::kFloat64) return body(Vector<double, 2>{});
  if (p.width == 4) return body(Vector<float, 4>{});
  if (p.width == 1) return body(Vector<float, 1>{});
  body(Vector<float, 2>{});
}

}  // namespace jaxops::filtering

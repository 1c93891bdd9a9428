// Both searches on the CPU. A task takes a range of queries, and SIMD loops measure 32 points or
// boxes at a time.
#include "core/math/bits.h"
#include "core/parallel/for_each.h"
#include "points/neighbors/selection.h"

namespace jaxops::points {
namespace {

// Bit i says whether distances[i] is at most `reach`.
template <typename Real>
uint32_t within(const Real (&distances)[kFanOut], Real reach) {
  uint32_t bits = 0;
#pragma omp simd reduction(| : bits)
  for (int i = 0; i < kFanOut; ++i) bits |= uint32_t{distances[i] <= reach} << i;
  return bits;
}

template <typename Real>
class SortedList {
 public:
  using Entry = Candidate<Real>;
  Selection<Real> selection;

  void start_pass(int k, int first) {
    selection.start_pass(k, first);
    length_ = 0;
  }

  // Offers 32 points. index_of(i) gives the index of each.
  template <typename IndexOf>
  void offer(const Real (&distances)[kFanOut], const IndexOf& index_of) {
    for (uint32_t bits = within(distances, selection.reach()); bits; bits &= bits - 1) {
      const int i = lowest_bit(bits);
      const Entry point{distances[i], index_of(i)};
      if (!selection.is_candidate(point)) continue;
      selection.count(1);
      if (selection.enters_list(point)) insert(point);
    }
  }

  void store(const SearchParams& p, int64_t item, int64_t query, int64_t first) const {
    for (int i = 0; i < selection.size(); ++i)
      store_neighbor(p, item, query, first + i, i < length_ ? entries_[i] : Entry::none());
    store_overflow(p, item, query, selection);
  }

 private:
  void insert(const Entry& added) {
    length_ = std::min(length_ + 1, selection.size());
    int place = length_ - 1;
    for (; place > 0 && selection.precedes(added, entries_[place - 1]); --place)
      entries_[place] = entries_[place - 1];
    entries_[place] = added;
    if (length_ == selection.size()) selection.set_last(entries_[length_ - 1]);
  }

  Entry entries_[kListSize];
  int length_ = 0;
};

// The children of one node, on the path from the root.
template <typename Real>
struct Children {
  Real distances[kFanOut];
  const uint32_t* indices;
  uint32_t unopened;  // a bit for each

  // Takes the best child that the selection still needs, or returns -1.
  int take_best(const Selection<Real>& selection) {
    unopened &= within(distances, selection.reach());
    int best = -1;
    Candidate<Real> leader = Candidate<Real>::none();
    for (uint32_t bits = unopened; bits; bits &= bits - 1) {
      const int i = lowest_bit(bits);
      const Candidate<Real> box{distances[i], indices[i]};
      if (!selection.must_open(box)) {
        unopened &= ~(1u << i);
      } else if (best < 0 || selection.precedes(box, leader)) {
        best = i, leader = box;
      }
    }
    if (best >= 0) unopened &= ~(1u << best);
    return best;
  }
};

// Depth first, and the best child first.
template <typename Real>
void traverse(const Tree& shape, const ItemTree<const Real>& tree, const Point<Real>& query,
              SortedList<Real>& list) {
  Children<Real> stack[kMaxLevels];
  int level = shape.levels - 1, node = 0;
  const auto measure_children = [&] {
    const int place = shape.first_node[level] + node;
    Children<Real>& own = stack[level];
#pragma omp simd
    for (int i = 0; i < kFanOut; ++i) own.distances[i] = tree.box(place, i).distance_to(query);
    own.indices = tree.box_indices[place];
    own.unopened = UINT32_MAX >> std::max((node + 1) * kFanOut - shape.children(level), 0);
  };

  for (measure_children(); level < shape.levels;) {
    const int slot = stack[level].take_best(list.selection), child = node * kFanOut + slot;
    if (slot < 0) {
      ++level, node /= kFanOut;
    } else if (level > 0) {
      --level, node = child;
      measure_children();
    } else {
      Real distances[kFanOut];
      for (int i = 0; i < kFanOut; ++i) distances[i] = distance(query, tree.point(child, i));
      list.offer(distances, [&](int i) { return tree.leaf_indices[child][i]; });
    }
  }
}

template <typename Real>
void search_query(const SearchParams& p, int64_t item, int64_t query) {
  SortedList<Real> list;
  list.selection = Selection<Real>(p, query);
  bool can_find = p.queries.is_live<Real>(item, query);
  for (int64_t first = 0; first < p.k; first += kListSize) {
    list.start_pass(p.k, first);
    if (can_find)
      traverse(p.tree, p.tree.of<const Real>(item), p.queries.point<Real>(item, query), list);
    list.store(p, item, query, first);
    can_find = list.selection.is_full();
  }
}

constexpr int kTileQueries = 64, kTileDims = 64;

// Adds to sums[q][i] the distance of query `begin + q` to point `first_point + i`. The points are
// transposed first, which the queries then share.
template <typename Real>
void measure_tile(const SearchParams& p, int64_t item, int64_t begin, int queries,
                  int64_t first_point, Real (*sums)[kFanOut]) {
  Real tile[kTileDims][kFanOut];
  for (int first_dim = 0; first_dim < p.points.dims; first_dim += kTileDims) {
    const int dims = std::min(kTileDims, p.points.dims - first_dim);
    for (int i = 0; i < kFanOut; ++i) {
      for (int c = 0; c < dims; ++c)
        tile[c][i] = p.points.coordinate_or_nan<Real>(item, first_point + i, first_dim + c);
    }
    for (int q = 0; q < queries; ++q) {
      const Real* const query = p.queries.row<Real>(item, begin + q) + first_dim;
      Real own[kFanOut];
      std::copy_n(sums[q], kFanOut, own);
      for (int c = 0; c < dims; ++c) {
#pragma omp simd
        for (int i = 0; i < kFanOut; ++i) own[i] = add_square(own[i], query[c] - tile[c][i]);
      }
      std::copy_n(own, kFanOut, sums[q]);
    }
  }
}

template <typename Real>
void search_tile_of_queries(const SearchParams& p, int64_t item, int64_t begin, int queries) {
  SortedList<Real> lists[kTileQueries];
  bool can_find[kTileQueries];
  for (int q = 0; q < queries; ++q) {
    lists[q].selection = Selection<Real>(p, begin + q);
    can_find[q] = p.queries.is_live<Real>(item, begin + q);
  }
  for (int64_t first = 0; first < p.k; first += kListSize) {
    for (int q = 0; q < queries; ++q) lists[q].start_pass(p.k, first);
    const int64_t end = std::count(can_find, can_find + queries, true) ? p.points.count : 0;
    for (int64_t first_point = 0; first_point < end; first_point += kFanOut) {
      Real sums[kTileQueries][kFanOut] = {};
      measure_tile(p, item, begin, queries, first_point, sums);
      // A NaN is within no reach, so a point that is not live is passed over.
      for (int q = 0; q < queries; ++q) {
        if (can_find[q]) lists[q].offer(sums[q], [&](int i) { return uint32_t(first_point + i); });
      }
    }
    for (int q = 0; q < queries; ++q) {
      lists[q].store(p, item, begin + q, first);
      can_find[q] = lists[q].selection.is_full();
    }
  }
}

}  // namespace

void search_tree(const Device& device, const SearchParams& p) {
  dispatch_real(p.dtype, [&](auto real) {
    for_each(device, p.items, p.queries.count,
             [&](int64_t item, int64_t query) { search_query<decltype(real)>(p, item, query); });
  });
}

void search_by_brute_force(const Device& device, const SearchParams& p) {
  dispatch_real(p.dtype, [&](auto real) {
    for_each_range(device, p.items, p.queries.count, kTileQueries,
                   [&](int64_t item, int64_t begin, int64_t end) {
                     search_tile_of_queries<decltype(real)>(p, item, begin, end - begin);
                   });
  });
}

}  // namespace jaxops::points

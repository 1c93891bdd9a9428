// Both searches on the CPU. A task takes a range of queries, and SIMD loops measure 32 points or
// boxes at a time.
#include "core/math/bits.h"
#include "core/parallel/for_each.h"
#include "points/neighbors/home.h"
#include "points/neighbors/simd_list.h"

namespace jaxops::points {
namespace {

// The children of one node, on the path from the root.
template <typename Real>
struct Children {
  Real distances[kFanOut];
  const uint32_t* indices;
  uint32_t unopened;  // a bit for each
  // The order in which to open them, as one number: the distance, most of the index, and the slot.
  // It affects only the speed, so rounding does no harm.
  uint64_t keys[kFanOut];

  // Takes the best child that the selection still needs, or returns -1.
  int take_best(const Selection<Real>& selection) {
    for (unopened &= within(distances, selection.reach()); unopened;) {
      uint64_t least = UINT64_MAX;
      for (uint32_t bits = unopened; bits; bits &= bits - 1)
        least = std::min(least, keys[lowest_bit(bits)]);
      const int slot = least % kFanOut;
      unopened &= ~(1u << slot);
      if (selection.needs({distances[slot], indices[slot]})) return slot;
      // It is within reach, so its lowest index ruled it out, as happens among ties and in a search
      // by index. Most others will fail too, so test them all now, without finding the best each
      // time.
      for (uint32_t bits = unopened; bits; bits &= bits - 1) {
        const int other = lowest_bit(bits);
        unopened &= ~(uint32_t{!selection.needs({distances[other], indices[other]})} << other);
      }
    }
    return -1;
  }
};

// The queries come in Z-order, so a query's home is usually that of the one before, `last`, or the
// next leaf. Only otherwise does it take a binary search.
template <typename Real>
int next_home_leaf(const SearchParams& p, const ItemTree<const Real>& tree,
                   const Point<Real>& query, int last) {
  if (last == kNoHome) return home_leaf(p, tree, query);
  for (const int home : {last, last + 1}) {
    if (home + 1 == p.tree.leaves || !starts_before(tree, home + 1, bits_of(query))) return home;
  }
  return home_leaf(p, tree, query);
}

// It starts in the query's home, and climbs from there, so that the bound is tight before the large
// boxes are tested. Below each node on that way it goes depth first, and takes the best child
// first. A search with no home starts at the root.
template <typename Real>
void traverse(const SearchParams& p, const ItemTree<const Real>& tree, const Point<Real>& query,
              int home, SimdList<Real>& list) {
  const Tree& shape = p.tree;
  const uint32_t rank_mask = p.by_index ? 0 : UINT32_MAX;
  Children<Real> stack[kMaxLevels];
  const auto measure_children = [&](int level, int node) {
    const int place = shape.first_node[level] + node;
    Children<Real>& own = stack[level];
    for (int i = 0; i < kFanOut; ++i) {
      const Box<Real> box = tree.box(place, i);
      own.distances[i] = box.distance_to(query);
      const uint64_t rank = bit_cast<uint32_t>(float(own.distances[i])) & rank_mask;
      own.keys[i] = rank << 32 | (box.lowest_index & -kFanOut) | i;
    }
    own.indices = tree.box_indices[place];
    own.unopened = UINT32_MAX >> std::max((node + 1) * kFanOut - shape.children[level], 0);
  };

  const auto offer_leaf = [&](int leaf) {
    Real distances[kFanOut];
    for (int i = 0; i < kFanOut; ++i) distances[i] = distance(query, tree.point(leaf, i));
    list.offer(distances, [&](int i) { return tree.leaf_indices[leaf][i]; });
  };

  // All that is below a node of the level `top`, except for the children with a bit in `searched`.
  const auto search_below = [&](int top, int node, uint32_t searched) {
    measure_children(top, node);
    stack[top].unopened &= ~searched;
    for (int level = top; level <= top;) {
      const int slot = stack[level].take_best(list.selection), child = node * kFanOut + slot;
      if (slot < 0) {
        ++level, node /= kFanOut;
      } else if (level > 0) {
        measure_children(--level, node = child);
      } else {
        offer_leaf(child);
      }
    }
  };

  if (home == kNoHome) return search_below(shape.levels - 1, 0, 0);
  offer_leaf(home);
  for (int level = 0, child = home; level < shape.levels; ++level, child /= kFanOut)
    search_below(level, child / kFanOut, 1u << child % kFanOut);
}

// The queries at some adjacent places of their Z-order.
template <typename Real>
void search_range(const SearchParams& p, const SortedPoints<Real>& queries, int64_t item,
                  int64_t begin, int64_t end) {
  const auto tree = p.tree.of<const Real>(item);
  int home = kNoHome;
  for (int64_t place = begin; place < end; ++place) {
    const Point<Real> query = queries.point(item, place);
    const uint32_t index = queries.index(item, place);
    home = next_home_leaf(p, tree, query, home);
    SimdList<Real> list;
    list.selection = Selection<Real>(p, index, p.by_index);
    bool can_find = is_finite(query.at[0]);
    for (int64_t first = 0; first < p.k; first += kListSize) {
      list.start_pass(p.k, first);
      if (can_find) traverse(p, tree, query, home, list);
      list.store({p, item}, index, first);
      can_find = list.selection.is_full();
    }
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
      const bool is_unmasked = p.points.is_unmasked(item, first_point + i);
      const Real* const row =
          p.points.row<Real>(item, is_unmasked ? first_point + i : 0) + first_dim;
      for (int c = 0; c < dims; ++c) tile[c][i] = is_unmasked ? finite_or_nan(row[c]) : kNaN<Real>;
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
  SimdList<Real> lists[kTileQueries];
  bool can_find[kTileQueries];
  for (int q = 0; q < queries; ++q) {
    lists[q].selection = Selection<Real>(p, begin + q, p.by_index);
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
      lists[q].store({p, item}, begin + q, first);
      can_find[q] = lists[q].selection.is_full();
    }
  }
}

}  // namespace

// Queries go in Z-order too, so that each finds most of its nodes and leaves in the cache.
void search_tree(const Device& device, Call& call, const SearchParams& p) {
  dispatch_real(p.dtype, [&](auto real) {
    using Real = decltype(real);
    const auto sorted = SortedPoints<Real>::of(device, call, p.queries);
    constexpr int kRangeLength = 256;  // queries, of which the first must search for its home
    for_each_range(device, p.items, p.queries.count, kRangeLength,
                   [&](int64_t item, int64_t begin, int64_t end) {
                     search_range(p, sorted, item, begin, end);
                   });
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

// The search of a tree on CUDA. A warp takes a few queries, one after another.
//
// It starts in the query's home, and then walks the tree depth first. At a node, each lane measures
// one child's box, and the warp opens the children best first, for as long as the selection still
// needs any. At a leaf, each lane offers one point to the list.
#include "core/parallel/for_each.h"
#include "points/neighbors/home.h"
#include "points/neighbors/warp_list.cuh"

namespace jaxops::points {
namespace {

constexpr int kWarps = 2;  // few, since a block lasts as long as its slowest warp
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kNotLive = kNoHome - 1;
static_assert(kFanOut == kWarpSize);

// A binary search is work for one thread, so the homes are found beforehand.
template <typename Real>
struct FindHome {
  SearchParams p;
  int* homes;

  JAXOPS_HD void operator()(int64_t item, int64_t query) const {
    homes[item * p.queries.count + query] =
        p.queries.is_live<Real>(item, query)
            ? home_leaf(p, p.tree.of<const Real>(item), p.queries.point<Real>(item, query))
            : kNotLive;
  }
};

// `tree` starts at this lane's slot. For each level above the current one, stack[level * kThreads]
// holds this lane's child there, unless that has been opened.
template <typename Real, int kRows>
__device__ __forceinline__ void traverse(const Tree& shape, const ItemTree<const Real>& tree,
                                         const Point<Real>& query, int home, Candidate<Real>* stack,
                                         WarpList<Real, kRows>& list) {
  using Entry = Candidate<Real>;
  const int lane = threadIdx.x % kWarpSize;
  int level = shape.levels - 1, node = 0;
  const auto measure_child = [&] {
    const Box<Real> box = tree.box(shape.first_node[level] + node, 0);
    const int child = node * kFanOut + lane;
    const bool counts = (child < shape.children[level]) & ((level > 0) | (child != home));
    return either(counts, {box.distance_to(query), box.lowest_index}, Entry::none());
  };
  const auto offer_leaf = [&](int leaf) {
    list.offer({distance(query, tree.point(leaf, 0)), tree.leaf_indices[leaf][0]});
  };

  Entry own = measure_child();
  if (!list.selection.is_by_index()) offer_leaf(home);
  while (true) {
    const uint32_t best = best_lane(own, list.selection.needs(own), list.selection.is_by_index());
    if (best == kNoLane) {  // go up
      if (++level == shape.levels) return;
      node = unsigned(node) / kFanOut;
      own = stack[level * kThreads];
      continue;
    }
    const int slot = best % kWarpSize, child = node * kFanOut + slot;
    own = either(lane == slot, Entry::none(), own);
    if (level == 0) {
      offer_leaf(child);
    } else {  // go down
      stack[level-- * kThreads] = own;
      node = child;
      own = measure_child();
    }
  }
}

template <typename Real, int kRows, bool kByIndex>
__global__ void __launch_bounds__(kThreads)
    tree_search_kernel(const __grid_constant__ SearchParams p, const int* homes, int warp_queries) {
  const int64_t item = grid_item();
  const int64_t first_query = (int64_t{blockIdx.x} * kWarps + warp_index()) * warp_queries;
  if (item >= p.items || first_query >= p.queries.count) return;
  __shared__ Candidate<Real> stacks[kMaxLevels * kThreads];
  Candidate<Real>* const stack = opaque(stacks + threadIdx.x);
  __builtin_assume(__isShared(stack));
  const auto tree = p.tree.of<const Real>(item).from_slot(threadIdx.x % kWarpSize);
  const ItemResults<Real> results(p, item);
  const int queries = min(warp_queries, int(p.queries.count - first_query));
  // Lane i loads query i.
  const int own_query = first_query + min(int(threadIdx.x % kWarpSize), queries - 1);
  const Point<Real> own_point = p.queries.point<Real>(item, own_query);
  const int own_home = homes[item * p.queries.count + own_query];

  JAXOPS_NO_UNROLL
  for (int i = 0; i < queries; ++i) {
    const auto of_query = [&](auto own) { return __shfl_sync(kFullWarpMask, own, i); };
    const int query = first_query + i, home = of_query(own_home);
    const Point<Real> point{
        {of_query(own_point.at[0]), of_query(own_point.at[1]), of_query(own_point.at[2])}};
    WarpList<Real, kRows> list;
    list.selection = Selection<Real>(p, query, kByIndex);
    bool can_find = home != kNotLive;
    for_each_pass<kRows>(p.k, [&](int first) {
      list.start_pass(p.k, first);
      if (can_find) traverse(p.tree, tree, point, home, stack, list);
      list.store(results, query, first);
      can_find = list.selection.is_full();
    });
  }
}

}  // namespace

void search_tree(const Device& device, Call& call, const SearchParams& p) {
  // More queries for each warp share its prologue, as long as the warps still make several waves.
  constexpr int kMostWarpQueries = 8, kWarpsPerMultiprocessor = 256;
  const int64_t queries = product({p.items, p.queries.count});
  const int warp_queries = std::clamp<int64_t>(
      queries / (kWarpsPerMultiprocessor * device_attribute(cudaDevAttrMultiProcessorCount)), 1,
      kMostWarpQueries);
  int* const homes = call.scratch<int>("homes", queries);
  dispatch_list(p, [&](auto real, auto rows, auto by_index) {
    using Real = decltype(real);
    for_each(device, p.items, p.queries.count, FindHome<Real>{p, homes});
    launch(device, tree_search_kernel<Real, decltype(rows)::value, decltype(by_index)::value>,
           item_grid(ceil_div(p.queries.count, kWarps * warp_queries), p.items), kThreads, 0, p,
           homes, warp_queries);
  });
}

}  // namespace jaxops::points

// The search of a tree on CUDA. A warp takes one query.
//
// It walks the tree depth first. At a node, each lane measures one child's box, and the warp opens
// the children best first, for as long as the selection still needs any. At a leaf, each lane
// offers one point to the list.
#include "points/neighbors/warp_list.cuh"

namespace jaxops::points {
namespace {

constexpr int kWarps = 4;  // few, since a block lasts as long as its slowest query
constexpr int kThreads = kWarps * kWarpSize;
static_assert(kFanOut == kWarpSize);

template <typename Real, int kRows>
__device__ __forceinline__ void traverse(const SearchParams& p, const ItemTree<const Real>& tree,
                                         const Point<Real>& query, WarpList<Real, kRows>& list) {
  using Entry = Candidate<Real>;
  // For each level above the current one, this lane's child there, unless it has been opened.
  __shared__ Entry stack[kMaxLevels][kThreads];
  const int lane = threadIdx.x % kWarpSize;
  int level = p.tree.levels - 1, node = 0;
  const auto measure_child = [&] {
    const Box<Real> box = tree.box(p.tree.first_node[level] + node, lane);
    const bool exists = node * kFanOut + lane < p.tree.children(level);
    return Entry{box.distance_to(query), exists ? box.lowest_index : kNoPoint};
  };

  for (Entry own = measure_child();;) {
    const bool is_needed = list.selection.must_open(own);
    if (!__any_sync(kFullWarpMask, is_needed)) {  // go up
      if (++level == p.tree.levels) return;
      node /= kFanOut;
      own = stack[level][threadIdx.x];
      continue;
    }
    const int slot = best_lane(own, is_needed, p.by_index), child = node * kFanOut + slot;
    if (lane == slot) own = Entry::none();
    if (level == 0) {
      list.offer({distance(query, tree.point(child, lane)), tree.leaf_indices[child][lane]});
    } else {  // go down
      stack[level--][threadIdx.x] = own;
      node = child;
      own = measure_child();
    }
  }
}

template <typename Real, int kRows>
__global__ void __launch_bounds__(kThreads)
    tree_search_kernel(const __grid_constant__ SearchParams p) {
  const int64_t item = grid_item(), query = int64_t{blockIdx.x} * kWarps + warp_index();
  if (item >= p.items || query >= p.queries.count) return;
  const Point<Real> point = p.queries.point<Real>(item, query);
  WarpList<Real, kRows> list;
  list.selection = Selection<Real>(p, query);
  bool can_find = p.queries.is_live<Real>(item, query);
  for (int64_t first = 0; first < p.k; first += kListSize) {
    list.start_pass(p.k, first);
    if (can_find) traverse(p, p.tree.of<const Real>(item), point, list);
    list.store(p, item, query, first);
    can_find = list.selection.is_full();
  }
}

}  // namespace

void search_tree(const Device& device, Call&, const SearchParams& p) {
  dispatch_list(p, [&](auto real, auto rows) {
    launch(device, tree_search_kernel<decltype(real), decltype(rows)::value>,
           item_grid(ceil_div(p.queries.count, kWarps), p.items), kThreads, 0, p);
  });
}

}  // namespace jaxops::points

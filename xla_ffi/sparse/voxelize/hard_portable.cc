// Hard voxelisation on either back end, by two stable sorts.
//
// The first sorts the points by cloud and cell. A voxel's points are then a *run*, in input order,
// whose first point is its *head*. The second takes the heads in input order and sorts them by
// cloud, which numbers each cloud's voxels. Then every point knows its voxel and its slot.
//
// Scattered writes are slow, so only one pass scatters: it takes what the first sort found back to
// input order. The later passes stay in that order, which is also that of each cloud's voxels.
//
// All items of the call are sorted together. A point's *id* counts through all of them, so the
// points of one cell in several items lie item after item, and each item's part is a run of its
// own.
#include "core/math/fast_divmod.h"
#include "core/parallel/for_each.h"
#include "sparse/sort_pairs.h"
#include "sparse/voxelize/params.h"

namespace jaxops::sparse {
namespace {

// The points in the order of the first sort.
struct Runs {
  const uint64_t* keys;
  const int* ids;
  int count;
  FastDivmod points_per_item;

  // Whether the point at `other` is in the run of the point at `place`.
  JAXOPS_HD bool share_run(int place, int64_t other) const {
    return 0 <= other && other < count && keys[other] == keys[place] &&
           (count == points_per_item.value() ||
            points_per_item.divide(ids[other]) == points_per_item.divide(ids[place]));
  }

  // Gallops backwards and then bisects, so that a long run costs each point only its logarithm.
  JAXOPS_HD int head_of(int place) const {
    int64_t step = 1, head = place;
    for (; share_run(place, head - step); step *= 2) head -= step;
    while (step /= 2) head -= share_run(place, head - step) ? step : 0;
    return head;
  }
};

// What a point learns from its run. It has the size of a key, and is stored as one.
struct Membership {
  int head;                         // its id, or -1 if the point is dropped
  unsigned slot : 31, is_last : 1;  // the point's place in the run, and whether the run ends there
};

// The first of `count` ascending keys that is not below `key`.
JAXOPS_HD int lower_bound(const uint64_t* keys, int count, uint64_t key) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    keys[middle] < key ? low = middle + 1 : high = middle;
  }
  return low;
}

}  // namespace

void fill_hard_voxels(const Device& device, Call& call, const HardVoxelParams& p) {
  const int64_t items = call.items();
  const int count = items * p.points;
  Pairs points(call, count), members(call, count), spare(call, count);
  int* const first_heads = call.scratch<int>("first_heads", product({items, p.clouds}));

  // Sort the points by cloud and cell. Those that are dropped go last.
  const uint64_t cells = product({p.sides[0], p.sides[1], p.sides[2]}), dropped = p.clouds * cells;
  for_each(device, items, p.points, [=] JAXOPS_LAMBDA(int64_t item, int64_t point) {
    const Site site = Site::load(p.cells.item<const Site>(item) + point);
    bool is_inside = in_range(site.batch, p.clouds);
    uint64_t key = site.batch;
    for (int a = 0; a < 3; ++a) {
      is_inside &= in_range(site.at[a], p.sides[a]);
      key = key * p.sides[a] + site.at[a];
    }
    const int id = item * p.points + point;
    points.keys[id] = is_inside ? key : dropped;
    points.values[id] = id;
  });
  sort_pairs(device, call, points, spare, count, ceil_log2(dropped + 1));
  const Runs runs{points.keys, points.values, count, FastDivmod(std::max(p.points, 1))};

  // Store each point's Membership under its id.
  for_each(device, 1, count, [=] JAXOPS_LAMBDA(int64_t, int64_t place) {
    Membership own{-1, 0, 0};
    if (runs.keys[place] != dropped) {
      const int head = runs.head_of(place);
      own = {runs.ids[head], unsigned(place - head), !runs.share_run(place, place + 1)};
    }
    members.keys[runs.ids[place]] = bit_cast<uint64_t>(own);
  });

  // Sort the heads by item and cloud. The other points go after an item's last cloud.
  Pairs heads = points;  // the first sort's buffers are free again
  const uint64_t keys_per_item = p.clouds + 1;
  for_each(device, items, p.points, [=] JAXOPS_LAMBDA(int64_t item, int64_t point) {
    const int id = item * p.points + point;
    const bool is_head = bit_cast<Membership>(members.keys[id]).head == id;
    const int cloud = is_head ? p.cells.item<const Site>(item)[point].batch : p.clouds;
    heads.keys[id] = item * keys_per_item + cloud;
    heads.values[id] = id;
  });
  sort_pairs(device, call, heads, spare, count, ceil_log2(items * keys_per_item));
  for_each(device, items, p.clouds, [=] JAXOPS_LAMBDA(int64_t item, int64_t cloud) {
    const uint64_t key = item * keys_per_item + cloud;
    const int first = first_heads[item * p.clouds + cloud] = lower_bound(heads.keys, count, key);
    p.required.contiguous_item<int>(item)[cloud] = lower_bound(heads.keys, count, key + 1) - first;
  });

  // A head's voxel is its rank among those of its cloud. Any other point gets -1.
  int* const row_of_head = members.values;
  for_each(device, items, p.points, [=] JAXOPS_LAMBDA(int64_t item, int64_t i) {
    const int rank = item * p.points + i, cloud = heads.keys[rank] - item * keys_per_item;
    const int voxel = cloud < p.clouds ? rank - first_heads[item * p.clouds + cloud] : INT32_MAX;
    row_of_head[heads.values[rank]] = voxel < p.max_voxels ? cloud * p.max_voxels + voxel : -1;
  });

  // Each point takes its head's row. The first of a run writes the site, and the last the count.
  // The results are cleared only now, so that the cache still holds them.
  device.fill(p.sources.data, items * p.sources.bytes_per_item, 0xff);
  device.fill(p.coords.data, items * p.coords.bytes_per_item, 0xff);
  device.zero(p.counts.data, items * p.counts.bytes_per_item);
  for_each(device, items, p.points, [=] JAXOPS_LAMBDA(int64_t item, int64_t point) {
    const auto own = bit_cast<Membership>(members.keys[item * p.points + point]);
    const int row = own.head < 0 ? -1 : row_of_head[own.head], slot = own.slot;
    p.index.contiguous_item<int>(item)[point] = row;
    if (row < 0) return;
    if (slot < p.max_points)
      p.sources.contiguous_item<int>(item)[row * p.max_points + slot] = point;
    if (slot == 0) {
      Site::load(p.cells.item<const Site>(item) + point)
          .store(p.coords.contiguous_item<Site>(item) + row);
    }
    if (own.is_last) p.counts.contiguous_item<int>(item)[row] = std::min(slot + 1, p.max_points);
  });
}

}  // namespace jaxops::sparse

// Quantises points to cells, and merges those that share a cell, on either back end.
#include "core/parallel/for_each.h"
#include "sparse/ranked_bits.h"
#include "sparse/voxelize/params.h"

namespace jaxops::sparse {

// A task takes one coordinate of one point. XLA cannot do this exactly: it multiplies by a
// constant's reciprocal, and on a GPU its division is two ulps off. Either moves points that lie on
// a face into the next cell.
template <typename Real>
struct FindCell {
  CellParams p;

  JAXOPS_HD void operator()(int64_t item, int64_t index) const {
    const Real place = p.coordinates.item<const Real>(item)[index] - Real(p.origin[index % 3]);
    const Real cell = std::floor(place / Real(p.size[index % 3]));
    p.cells.contiguous_item<int>(item)[index] =
        std::abs(cell) <= Real{kCoordinateLimit} ? int(cell) : CellParams::kFarCell;
  }
};

void find_cells(const Device& device, int64_t items, const CellParams& p) {
  const int64_t numbers = int64_t{3} * p.points;
  if (p.coordinates.dtype == DType::kFloat64)
    return for_each(device, items, numbers, FindCell<double>{p});
  for_each(device, items, numbers, FindCell<float>{p});
}

void merge_sites(const Device& device, Call& call, const MergeParams& p) {
  const int64_t items = call.items();
  Record* const records = call.scratch<Record>("records", product({items, p.points}));
  const RankedBits heads(call, 1, p.points);

  // Sort the points of all items at once. Those with an illegal site go to the end of their item.
  for_each(device, items, p.points, [=] JAXOPS_LAMBDA(int64_t item, int64_t row) {
    const Site site = Site::load(p.coords.item<const Site>(item) + row);
    records[item * p.points + row] = {site.is_legal() ? site : Site{INT_MAX, {}}, int(row),
                                      int(item)};
  });
  sort_records(device, call, records, items * p.points);
  // Mark the first point of each site, and count the marks. A task makes one word of them.
  for_each(device, items, heads.item_words, [=] JAXOPS_LAMBDA(int64_t item, int64_t index) {
    const Record* const own = records + item * p.points;
    uint32_t word = 0;
    for (int64_t i = index * kWordBits; i < (index + 1) * kWordBits && i < p.points; ++i) {
      const bool is_head = i == 0 || own[i].site.key() != own[i - 1].site.key();
      word |= uint32_t{is_head && !own[i].is_dropped()} << i % kWordBits;
    }
    heads.of(item).word(0, index) = word;
  });
  heads.rank(device, call);

  // A point's row is the number of marks up to its own, less one.
  const int tasks = std::max({p.points, p.out.capacity, 1});
  for_each(device, items, tasks, [=] JAXOPS_LAMBDA(int64_t item, int64_t i) {
    const RankedBits own = heads.of(item);
    Site* const sites = p.out.coords.contiguous_item<Site>(item);
    if (i == 0) p.out.set_count(item, own.total());
    if (own.total() <= i && i < p.out.capacity) Site::padding().store(sites + i);
    if (i >= p.points) return;
    const Record record = records[item * p.points + i];
    const int row = own.before_place(0, i + 1) - 1;
    const bool stays = !record.is_dropped() && row < p.out.capacity;
    if (stays && own.before_place(0, i) == row) record.site.store(sites + row);
    p.index.contiguous_item<int>(item)[record.row] = stays ? row : -1;
    p.rows.contiguous_item<int>(item)[i] = record.row;
    p.segments.contiguous_item<int>(item)[i] = stays ? row : p.out.capacity;
  });
}

}  // namespace jaxops::sparse

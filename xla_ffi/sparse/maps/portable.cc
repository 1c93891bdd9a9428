// Making sites, and rearranging tables, on either back end.
#include "core/parallel/for_each.h"
#include "sparse/maps/params.h"
#include "sparse/maps/ranked_bits.h"

namespace jaxops::sparse {
namespace {

// Output sites without a sort. Each site has one owner: the first tap that finds a source, and
// that source. The sites that a tap owns ascend with their sources, so a site's row is the sum,
// over all taps, of the owners below the source that the tap would have.
struct Generation {
  enum Fault : uint32_t { kDisorder = 1, kOutOfRange = 2 };

  Sites source;
  Window window;
  RankedBits owners;  // a line for each tap, a place for each source
  uint32_t* faults;
  Divisor rows, periods[3];  // `periods` counts them

  // A task takes one source, and one period of taps on each axis.
  JAXOPS_HD void mark_owner(int64_t item, int task) const {
    const SiteList list = source.of(item);
    const int row = rows.take(task);
    if (task == 0 && !list.is_canonical(row)) atomic_or(faults + item, kDisorder);
    if (row >= list.count) return;
    const Site own = list[row];
    Site out{own.batch, {}};
    int tap = 0;
    JAXOPS_UNROLLED
    for (int a = 0; a < 3; ++a) {
      const Axis& axis = window.axes[a];
      int k = periods[a].take(task) * axis.period;
      const int last = std::min(k + axis.period, axis.taps) - 1;
      Quotient image = axis.image(own.at[a], k);
      while (!image.exact && k < last) image = axis.image(own.at[a], ++k);
      if (!image.exact || axis.crops(image.value)) return;
      out.at[a] = image.value;
      tap = tap * axis.taps + k;
    }
    if (!out.is_legal()) return atomic_or(faults + item, kOutOfRange);
    bool owns = true;
    if (tap > 0) {
      window.walk<true>(list, out, 0, window.axes[0].taps, [&](int other, int, bool found) {
        owns = !found || other >= tap;
        return owns && other + 1 < tap;
      });
    }
    if (owns) atomic_or(&owners.of(item).word(tap, row / kWordBits), 1u << row % kWordBits);
  }

  // The site of the n-th owner, and its row.
  JAXOPS_HD int place(int64_t item, int n, Site& out) const {
    const SiteList list = source.of(item);
    const RankedBits bits = owners.of(item);
    int tap, source_row, row = 0;
    bits.select(n, tap, source_row);
    out = list[source_row];
    JAXOPS_UNROLLED
    for (int a = 2; a >= 0; --a) {
      out.at[a] = window.axes[a].image(out.at[a], tap % window.axes[a].taps).value;
      tap /= window.axes[a].taps;
    }
    window.walk(list, out, 0, window.axes[0].taps, [&](int other, int below, bool) {
      row += bits.before_place(other, below) - bits.before_line(other);
      return true;
    });
    return row;
  }
};

}  // namespace

// XLA cannot do this: it multiplies by a constant's reciprocal, and on a GPU its division is two
// ulps off, either of which moves points that lie on a face to the next cell.
template <typename Real>
struct FindCell {
  Quantisation p;

  JAXOPS_HD void operator()(int64_t item, int64_t index) const {
    const Real place = p.coordinates.item<const Real>(item)[index] - Real(p.origin[index % 3]);
    const Real cell = std::floor(place / Real(p.size[index % 3]));
    p.cells.own_item<int>(item)[index] =
        std::abs(cell) <= Real{kCoordinateLimit} ? int(cell) : Quantisation::kFarCell;
  }
};

void find_cells(const Device& device, int64_t items, const Quantisation& p) {
  const int64_t numbers = int64_t{3} * p.points;
  if (p.coordinates.dtype == DType::kFloat64)
    return for_each(device, items, numbers, FindCell<double>{p});
  for_each(device, items, numbers, FindCell<float>{p});
}

void generate_sites(const Device& device, Call& call, const Sites& source, const Window& window,
                    const NewSites& out, const Batched& overflow) {
  const RankedBits owners(call, window.taps(), source.capacity, /*spare=*/1);
  uint32_t* const faults = owners.words + call.items() * owners.item_words;
  const int rows = std::max(source.capacity, 1);
  Generation p{source, window, owners, faults, Divisor(rows), {}};
  int candidates = rows;
  for (int a = 0; a < 3; ++a) {
    p.periods[a] = Divisor(ceil_div(window.axes[a].taps, window.axes[a].period));
    candidates *= p.periods[a].value();
  }
  device.zero(owners.words, call.items() * (owners.item_words + 1) * sizeof(uint32_t));
  for_each(device, call.items(), candidates,
           [=] JAXOPS_TASK(int64_t item, int64_t task) { p.mark_owner(item, task); });
  p.owners.rank(device, call);

  // After an overflow any owner may be among those that stay, so tasks stride over them all.
  constexpr int kLeastTasks = 1 << 16;
  const int tasks = std::max(out.capacity, std::min(candidates, kLeastTasks));
  for_each(device, call.items(), tasks, [=] JAXOPS_TASK(int64_t item, int64_t task) {
    const int required = p.faults[item] & Generation::kDisorder ? 0 : p.owners.of(item).total();
    if (task == 0) {
      out.set_count(item, required);
      *overflow.own_item<bool>(item) = p.faults[item] != 0 || required > out.capacity;
    }
    if (out.capacity == 0) return;
    Site* const sites = out.coords.own_item<Site>(item);
    if (required <= task && task < out.capacity) Site::padding().store(sites + task);
    for (int64_t n = task; n < required; n += tasks) {
      Site site;
      const int row = p.place(item, n, site);
      if (in_range(row, out.capacity)) site.store(sites + row);
    }
  });
}

void merge_sites(const Device& device, Call& call, const Merging& p) {
  const int64_t items = call.items();
  Record* const records = call.scratch<Record>(product({items, p.points}));
  const RankedBits heads(call, 1, p.points);
  for_each(device, items, p.points, [=] JAXOPS_TASK(int64_t item, int64_t row) {
    const Site site = Site::load(p.coords.item<const Site>(item) + row);
    records[item * p.points + row] = {site.is_legal() ? site : Site{INT_MAX, {}}, int(row),
                                      int(item)};
  });
  sort_records(device, call, records, items * p.points);
  for_each(device, items, heads.item_words, [=] JAXOPS_TASK(int64_t item, int64_t index) {
    const Record* const own = records + item * p.points;
    uint32_t word = 0;
    for (int64_t i = index * kWordBits; i < (index + 1) * kWordBits && i < p.points; ++i) {
      const bool is_head = i == 0 || own[i].site.key() != own[i - 1].site.key();
      word |= uint32_t{is_head && !own[i].is_dropped()} << i % kWordBits;
    }
    heads.of(item).word(0, index) = word;
  });
  heads.rank(device, call);

  const int tasks = std::max({p.points, p.out.capacity, 1});
  for_each(device, items, tasks, [=] JAXOPS_TASK(int64_t item, int64_t i) {
    const RankedBits own = heads.of(item);
    Site* const sites = p.out.coords.own_item<Site>(item);
    if (i == 0) p.out.set_count(item, own.total());
    if (own.total() <= i && i < p.out.capacity) Site::padding().store(sites + i);
    if (i >= p.points) return;
    const Record record = records[item * p.points + i];
    const int row = own.before_place(0, i + 1) - 1;
    const bool stays = !record.is_dropped() && row < p.out.capacity;
    if (stays && own.before_place(0, i) == row) record.site.store(sites + row);
    p.index.own_item<int>(item)[record.row] = stays ? row : -1;
    p.rows.own_item<int>(item)[i] = record.row;
    p.segments.own_item<int>(item)[i] = stays ? row : p.out.capacity;
  });
}

void reverse_table(const Device& device, int64_t items, const Table& table,
                   const Batched& reversed) {
  device.fill(reversed.data, items * reversed.bytes_per_item, 0xff);
  const Divisor taps(table.taps);
  for_each(device, items, table.rows * table.taps, [=] JAXOPS_TASK(int64_t item, int64_t entry) {
    const int source = table.entries.item<const int>(item)[entry];
    if (!in_range(source, table.sources)) return;
    int row = entry;
    const int tap = taps.take(row);
    // Only a table that is not canonical names a source twice. The last row then wins on every run.
    atomic_max(reversed.own_item<int>(item) + source * table.taps + tap, row);
  });
}

void list_pairs(const Device& device, Call& call, const Table& table, const Batched& pairs,
                const Batched& starts) {
  const RankedBits present(call, table.taps, table.rows);
  const Divisor taps(table.taps);
  // Adjacent tasks take adjacent taps, and so read adjacent entries.
  for_each(device, call.items(), present.item_words, [=] JAXOPS_TASK(int64_t item, int64_t task) {
    int index = task;
    const int tap = taps.take(index), first = index * kWordBits;
    const int* const entries = table.entries.item<const int>(item);
    uint32_t word = 0;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int bit = 0; bit < kWordBits; ++bit) {
      const int source = bit < table.rows - first ? entries[(first + bit) * table.taps + tap] : -1;
      word |= uint32_t{in_range(source, table.sources)} << bit;
    }
    present.of(item).word(tap, index) = word;
  });
  present.rank(device, call);
  write_pairs(device, call.items(), table, present, pairs, starts);
}

}  // namespace jaxops::sparse

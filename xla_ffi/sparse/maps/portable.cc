// Generating output sites, reversing a neighbour map and counting its pairs, on either back end.
#include "core/parallel/for_each_if.h"
#include "sparse/maps/params.h"
#include "sparse/ranked_bits.h"

namespace jaxops::sparse {
namespace {

// Finds the output sites in canonical order, without a sort.
//
// Each output site has one *owner*: the first tap that finds a source for it, together with that
// source. The sites that one tap owns ascend with their sources. So a site's row is a sum over all
// taps: of how many sources that tap owns below the one that it would read for this site. A bit set
// of the owners, with prefix counts, answers that in constant time for each tap.
struct SiteGenerator {
  enum Fault : uint32_t { kDisorder = 1, kOutOfRange = 2 };

  Sites source;
  Window window;
  RankedBits owners;  // a line for each tap, a place for each source
  uint32_t* faults;
  FastDivmod rows, periods[3];  // `periods` counts them

  // A source's row, a tap, and the output site whose tap reads that source.
  struct Candidate {
    int row, tap;
    Site site;
  };

  // A task takes one source, and one period of taps on each axis. This finds the output site that
  // those reach, and returns whether there is one.
  JAXOPS_HD bool find_candidate(const SiteList& list, int task, Candidate& found) const {
    found.row = rows.divmod(task), found.tap = 0;
    if (found.row >= list.count) return false;
    const Site own = list[found.row];
    found.site.batch = own.batch;
    JAXOPS_UNROLL
    for (int a = 0; a < 3; ++a) {
      const Axis& axis = window.axes[a];
      int k = periods[a].divmod(task) * axis.period;
      const int last = std::min(k + axis.period, axis.taps) - 1;
      Quotient image = axis.image(own.at[a], k);
      while (!image.exact && k < last) image = axis.image(own.at[a], ++k);
      if (!image.exact || axis.crops(image.value)) return false;
      found.site.at[a] = image.value;
      found.tap = found.tap * axis.taps + k;
    }
    return true;
  }

  // The tests that need no search. Most tasks reach no site, or one that also reads the row before
  // theirs.
  JAXOPS_HD bool may_own(int64_t item, int task) const {
    const SiteList list = source.of(item);
    if (task < rows.value() && !list.is_canonical(task)) atomic_or(faults + item, kDisorder);
    Candidate own;
    if (!find_candidate(list, task, own)) return false;
    if (!own.site.is_legal()) {
      atomic_or(faults + item, kOutOfRange);
      return false;
    }
    return own.row == 0 || !window.reads(own.site, list[own.row - 1]);
  }

  // Sets the task's bit in `owners`, unless an earlier tap also finds a source for its site.
  JAXOPS_HD void mark_owner(int64_t item, int task) const {
    const SiteList list = source.of(item);
    Candidate own;
    if (!find_candidate(list, task, own)) return;
    bool owns = true;
    if (own.tap > 0) {
      const SiteList earlier{list.sites, own.row, false};
      window.walk<true>(earlier, own.site, 0, own.tap / window.plane_taps() + 1,
                        [&](int other, int, bool found) {
                          owns = !found;
                          return owns && other + 1 < own.tap;
                        });
    }
    if (owns)
      atomic_or(&owners.of(item).word(own.tap, own.row / kWordBits), 1u << own.row % kWordBits);
  }

  // The site of the n-th owner, and its row.
  JAXOPS_HD int place(int64_t item, int n, Site& out) const {
    const SiteList list = source.of(item);
    const RankedBits bits = owners.of(item);
    int tap, source_row, row = 0;
    bits.select(n, tap, source_row);
    out = list[source_row];
    JAXOPS_UNROLL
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

void generate_sites(const Device& device, Call& call, const Sites& source, const Window& window,
                    const NewSites& out, const Batched& overflow) {
  const RankedBits owners(call, window.taps(), source.capacity, /*spare=*/1);
  uint32_t* const faults = owners.words + call.items() * owners.item_words;
  const int rows = std::max(source.capacity, 1);
  SiteGenerator p{source, window, owners, faults, FastDivmod(rows), {}};
  int candidates = rows;
  for (int a = 0; a < 3; ++a) {
    p.periods[a] = FastDivmod(ceil_div(window.axes[a].taps, window.axes[a].period));
    candidates *= p.periods[a].value();
  }
  // Mark the owners, and count them.
  device.zero(owners.words, call.items() * (owners.item_words + 1) * sizeof(uint32_t));
  for_each_if(
      device, call.items(), candidates,
      [=] JAXOPS_LAMBDA(int64_t item, int64_t task) { return p.may_own(item, task); },
      [=] JAXOPS_LAMBDA(int64_t item, int64_t task) { p.mark_owner(item, task); });
  p.owners.rank(device, call);

  // Write each owner's site to its row, and pad the rest. After an overflow, any owner may be among
  // those that stay, so the tasks stride over them all.
  constexpr int kLeastTasks = 1 << 16;
  const int tasks = std::max(out.capacity, std::min(candidates, kLeastTasks));
  for_each(device, call.items(), tasks, [=] JAXOPS_LAMBDA(int64_t item, int64_t task) {
    const int required = p.faults[item] & SiteGenerator::kDisorder ? 0 : p.owners.of(item).total();
    if (task == 0) {
      out.set_count(item, required);
      *overflow.contiguous_item<bool>(item) = p.faults[item] != 0 || required > out.capacity;
    }
    if (out.capacity == 0) return;
    Site* const sites = out.coords.contiguous_item<Site>(item);
    if (required <= task && task < out.capacity) Site::padding().store(sites + task);
    for (int64_t n = task; n < required; n += tasks) {
      Site site;
      const int row = p.place(item, n, site);
      if (in_range(row, out.capacity)) site.store(sites + row);
    }
  });
}

void reverse_table(const Device& device, int64_t items, const NeighbourMap& table,
                   const Batched& reversed) {
  device.fill(reversed.data, items * reversed.bytes_per_item, 0xff);
  const FastDivmod taps(table.taps);
  for_each(device, items, table.rows * table.taps, [=] JAXOPS_LAMBDA(int64_t item, int64_t entry) {
    const int source = table.entries.item<const int>(item)[entry];
    if (!in_range(source, table.sources)) return;
    int row = entry;
    const int tap = taps.divmod(row);
    // Only a table that is not canonical names a source twice. The last row then wins on every run.
    atomic_max(reversed.contiguous_item<int>(item) + source * table.taps + tap, row);
  });
}

void list_pairs(const Device& device, Call& call, const NeighbourMap& table, const Rulebook& book) {
  const RankedBits present(call, book.taps, table.rows);
  const FastDivmod taps(book.taps);
  // Adjacent tasks take adjacent taps, and so read adjacent entries.
  for_each(device, call.items(), present.item_words, [=] JAXOPS_LAMBDA(int64_t item, int64_t task) {
    int index = task;
    const int tap = taps.divmod(index), first = index * kWordBits;
    const int* const entries = table.entries.item<const int>(item);
    uint32_t word = 0;
    JAXOPS_UNROLL_ON_GPU
    for (int bit = 0; bit < kWordBits; ++bit) {
      const int source = bit < table.rows - first ? entries[(first + bit) * table.taps + tap] : -1;
      word |= uint32_t{in_range(source, table.sources)} << bit;
    }
    present.of(item).word(tap, index) = word;
  });
  present.rank(device, call);
  write_pairs(device, call.items(), table, present, book);
}

}  // namespace jaxops::sparse

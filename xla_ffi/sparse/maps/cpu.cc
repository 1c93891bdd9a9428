// The CPU's versions of the steps that have kernels of their own on CUDA.
#include <numeric>

#include "core/parallel/for_each.h"
#include "sparse/maps/params.h"
#include "sparse/ranked_bits.h"

namespace jaxops::sparse {

void look_up(const Device& device, const Lookup& p) {
  constexpr int kRunsPerTask = 16;
  const int taps = p.window.taps();
  const auto fill_run = [&](int64_t item, int first) {
    const SiteList sources = p.source.of(item), targets = p.target.of(item);
    int* const table = p.table.contiguous_item<int>(item);
    const int end = first + Lookup::kRunRows, live_end = std::min(end, targets.count);
    for (int row = first; row < end; ++row) {
      p.check_order(sources, targets, item, row);
      if (live_end <= row && row < p.target.capacity) std::fill_n(table + row * taps, taps, -1);
    }
    for (int plane = 0; first < live_end && plane < p.window.axes[0].taps; ++plane) {
      RowRange range{0, unsigned(sources.count)};
      if (p.target_is_tensor) {
        range.begin = sources.lower_bound(p.first_read(targets[first], plane).key());
        range.end = sources.lower_bound(p.end_read(targets[live_end - 1], plane).key());
      }
      for (int row = first; row < live_end; ++row)
        p.fill_plane(sources, range, targets[row], plane,
                     table + row * taps + plane * p.window.plane_taps());
    }
  };
  for_each_range(device, p.items, p.runs(), kRunsPerTask, [&](int64_t item, int begin, int end) {
    for (int run = begin; run < end; ++run) fill_run(item, run * Lookup::kRunRows);
  });
}

// Any order is right, and the CPU's convolution skips absent taps row by row.
void schedule_rows(const Device& device, Call& call, const NeighbourMap& table, const int (&)[3],
                   const Batched& order) {
  device.parallel_for(call.items(), [&](int64_t item) {
    std::iota(order.contiguous_item<int>(item), order.contiguous_item<int>(item) + table.rows, 0);
  });
}

void write_pairs(const Device& device, int64_t items, const NeighbourMap& table,
                 const RankedBits& present, const Rulebook& book) {
  const FastDivmod taps(book.taps);
  for_each(device, items, present.item_words, [&](int64_t item, int64_t task) {
    int index = task;
    const int tap = taps.divmod(index), first = index * kWordBits;
    const RankedBits own = present.of(item);
    int place = own.before_place(tap, first);
    int* const starts = book.starts.contiguous_item<int>(item);
    Pair* const pairs = book.pairs.contiguous_item<Pair>(item);
    if (index == 0) starts[tap] = place;
    if (task == 0) {
      starts[book.taps] = own.total();
      for (int spare = own.total(); spare < book.padded_size; ++spare) pairs[spare] = {-1, -1};
    }
    const int* const entries = table.entries.item<const int>(item);
    for (uint32_t word = own.word(tap, index); word != 0; word &= word - 1) {
      const int row = first + lowest_bit(word);
      pairs[place++] = {entries[row * table.taps + tap], row};
    }
  });
}

}  // namespace jaxops::sparse

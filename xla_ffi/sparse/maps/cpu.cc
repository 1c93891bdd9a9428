// The CPU's versions of the steps that have kernels of their own on CUDA.
#include <numeric>

#include "core/parallel/for_each.h"
#include "sparse/maps/params.h"
#include "sparse/ranked_bits.h"

namespace jaxops::sparse {

void look_up(const Device& device, const Lookup& p) {
  for_each(device, p.items, p.tasks(), [&](int64_t item, int64_t task) {
    const int64_t first = task < p.filling_tasks() ? task * p.window.plane_taps() : 0;
    p.run(item, task, p.table.contiguous_item<int>(item) + first);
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
                 const RankedBits& present, const Batched& pairs, const Batched& starts) {
  const FastDivmod taps(table.taps);
  for_each(device, items, present.item_words, [&](int64_t item, int64_t task) {
    int index = task;
    const int tap = taps.divmod(index), first = index * kWordBits;
    const RankedBits own = present.of(item);
    int place = own.before_place(tap, first);
    if (index == 0) starts.contiguous_item<int>(item)[tap] = place;
    if (task == 0) starts.contiguous_item<int>(item)[table.taps] = own.total();
    const int* const entries = table.entries.item<const int>(item);
    for (uint32_t word = own.word(tap, index); word != 0; word &= word - 1) {
      const int row = first + lowest_bit(word);
      pairs.contiguous_item<Pair>(item)[place++] = {entries[row * table.taps + tap], row};
    }
  });
}

}  // namespace jaxops::sparse

#include <numeric>

#include "sparse/maps.inl"

namespace jaxops::sparse {

void look_up(const Device& device, const Lookup& p) {
  for_each(device, p.items, p.tasks(), [&](int64_t item, int64_t task) {
    const int64_t first = task < p.filling_tasks() ? task * p.window.plane_taps() : 0;
    p.run(item, task, p.table.own_item<int>(item) + first);
  });
}

void RankedBits::rank(const Device&, Call& call) const {
  uint32_t total = 0;
  for (int64_t i = 0; i < call.items() * item_words; ++i) {
    before[i] = total;
    total += count_bits(words[i]);
  }
}

void sort_records(const Device&, Call&, Record* records, int64_t count) {
  std::sort(records, records + count);
}

// Any order is right, and the CPU's convolution skips absent taps row by row.
void schedule_rows(const Device& device, Call& call, const Table& table, const int (&)[3],
                   const Batched& order) {
  device.parallel_for(call.items(), [&](int64_t item) {
    std::iota(order.own_item<int>(item), order.own_item<int>(item) + table.rows, 0);
  });
}

}  // namespace jaxops::sparse

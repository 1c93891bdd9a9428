// Neighbour maps: the checked arguments of the calls that build them, and what each back end
// provides.
//
// A *neighbour map* is a table with a row for each output site and a column for each tap. It holds
// the row of the source site that the tap reads, or -1. Whoever reads it takes any entry outside
// the source's rows for -1.
//
// A *rulebook* lists the same entries as (source, output) pairs, tap by tap. The gradient of the
// kernel uses that form.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "core/parallel/atomic.h"
#include "sparse/maps/window.h"
#include "sparse/ranked_bits.h"

namespace jaxops::sparse {

// Builds the neighbour map from `source` to `target`.
struct Lookup {
  int64_t items;
  Sites source, target;
  bool target_is_tensor;  // or else its rows are any cells, in any order
  Window window;
  FastDivmod planes;        // of taps: the window's size along its first axis
  Batched table, disorder;  // the second is a flag: a tensor's rows are not in canonical order

  // Each task fills one plane of taps of one output. It also checks the order of one row of each
  // tensor, so there are at least as many tasks as rows.
  int64_t tasks() const { return std::max({filling_tasks(), source.capacity, 1}); }
  JAXOPS_HD int filling_tasks() const { return target.capacity * planes.value(); }

  JAXOPS_HD void run(int64_t item, int task, int* entries) const {
    const SiteList sources = source.of(item), targets = target.of(item);
    if (!sources.is_canonical(task) || (target_is_tensor && !targets.is_canonical(task))) {
      atomic_store(disorder.contiguous_item<uint8_t>(item), uint8_t{1});
    }
    if (task >= filling_tasks()) return;
    int row = task;
    const int plane = planes.divmod(row);
    if (row >= targets.count) {
      for (int i = 0; i < window.plane_taps(); ++i) entries[i] = -1;
      return;
    }
    window.walk(sources, targets[row], plane, plane + 1, [&](int, int source_row, bool found) {
      *entries++ = found ? source_row : -1;
      return true;
    });
  }
};

// A pair of a rulebook. CUDA moves both rows at once, and only its handlers ask for the alignment.
struct alignas(kIsCuda ? 8 : 4) Pair {
  int source, row;
};

struct NeighbourMap {
  Batched entries;
  int rows, taps, sources;
};

void look_up(const Device& device, const Lookup& p);
// Finds the output sites of a strided or transposed convolution: all that the window reaches from
// `source`.
void generate_sites(const Device& device, Call& call, const Sites& source, const Window& window,
                    const NewSites& out, const Batched& overflow);

// The map of the transposed convolution: for each source and tap, the output that reads it.
void reverse_table(const Device& device, int64_t items, const NeighbourMap& table,
                   const Batched& reversed);
// Builds the rulebook. starts[tap] is where a tap's pairs begin.
void list_pairs(const Device& device, Call& call, const NeighbourMap& table, const Batched& pairs,
                const Batched& starts);

// Its last step, which each back end has. `present` has a line for each tap, with a bit for each
// row.
void write_pairs(const Device& device, int64_t items, const NeighbourMap& table,
                 const RankedBits& present, const Batched& pairs, const Batched& starts);

// Orders the rows so that those with the same taps are adjacent, which speeds up the convolution on
// CUDA. A row's taps must fit a 32-bit mask.
constexpr int kMaxScheduledTaps = 32;
void schedule_rows(const Device& device, Call& call, const NeighbourMap& table,
                   const int (&size)[3], const Batched& order);

}  // namespace jaxops::sparse

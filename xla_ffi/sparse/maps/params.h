// Neighbour maps: the checked arguments of the calls that build them, and what each back end
// provides.
//
// A *neighbour map* is a table with a row for each output site and a column for each tap. It holds
// the row of the source site that the tap reads, or -1. Whoever reads it takes any entry outside
// the source's rows for -1.
//
// A *rulebook* lists the same entries as (source, output) pairs, tap by tap. The gradient of the
// kernel uses that form. In a *symmetric* map, tap `taps - 1 - t` has the pairs of tap t, reversed,
// so its rulebook ends with the central tap.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "core/parallel/atomic.h"
#include "sparse/maps/window.h"
#include "sparse/ranked_bits.h"

namespace jaxops::sparse {

// Builds the neighbour map from `source` to `target`, a *run* of rows and a plane of taps at a
// time. A tensor's rows are sorted, so a run's sources for one plane lie in a short range of rows.
// Two searches find that range, and each row then searches only within it.
struct Lookup {
  static constexpr int kRunRows = 32;

  int64_t items;
  Sites source, target;
  bool target_is_tensor;  // or else its rows are any cells, in any order
  Window window;
  Batched table, disorder;  // the second is a flag: a tensor's rows are not in canonical order

  // The runs also check the order of both tensors' rows, so they cover the longer one.
  int64_t runs() const {
    return ceil_div(std::max({target.capacity, source.capacity, 1}), kRunRows);
  }

  JAXOPS_HD void check_order(const SiteList& sources, const SiteList& targets, int64_t item,
                             int row) const {
    if (sources.is_canonical(row) && (!target_is_tensor || targets.is_canonical(row))) return;
    atomic_store(disorder.contiguous_item<uint8_t>(item), uint8_t{1});
  }

  // The site that the first tap of a plane reads.
  JAXOPS_HD Site first_read(const Site& out, int plane) const {
    const Axis* const axes = window.axes;
    return {out.batch,
            {axes[0].origin(out.at[0]) + plane * axes[0].dilation, axes[1].origin(out.at[1]),
             axes[2].origin(out.at[2])}};
  }

  // The site after the one that its last tap reads.
  JAXOPS_HD Site end_read(const Site& out, int plane) const {
    Site site = first_read(out, plane);
    site.at[1] += (window.axes[1].taps - 1) * window.axes[1].dilation;
    site.at[2] += (window.axes[2].taps - 1) * window.axes[2].dilation + 1;
    return site;
  }

  // Fills a plane's entries for one output, whose sources lie in `range`.
  JAXOPS_HD void fill_plane(const SiteList& sources, RowRange range, const Site& out, int plane,
                            int* entries) const {
    constexpr int kLines = 3;  // that are searched together, so that their loads overlap
    const Axis &y = window.axes[1], &z = window.axes[2];
    const Site first = first_read(out, plane);
    JAXOPS_NO_UNROLL
    for (int j = 0; j < y.taps; j += kLines) {
      unsigned rows[kLines] = {};
      JAXOPS_NO_UNROLL
      for (int k = 0; k < z.taps; ++k) {
        Key keys[kLines];
        JAXOPS_UNROLL
        for (int i = 0; i < kLines; ++i) {
          const int line = first.at[1] + (j + i) * y.dilation;
          keys[i] = Site{first.batch, {first.at[0], line, first.at[2] + k * z.dilation}}.key();
        }
        // Adjacent sites are in adjacent rows, so one search serves a line of undilated taps.
        if (k == 0 || z.dilation > 1) sources.lower_bounds(keys, range, rows);
        JAXOPS_UNROLL
        for (int i = 0; i < kLines; ++i) {
          const bool found = rows[i] < range.end && sources[rows[i]].key() == keys[i];
          if (j + i < y.taps) entries[(j + i) * z.taps + k] = found ? int(rows[i]) : -1;
          rows[i] += found;
        }
      }
    }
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

inline int listed_taps(int taps, bool symmetric) { return symmetric ? (taps + 1) / 2 : taps; }

struct Rulebook {
  Batched pairs, starts;  // starts[tap] is where a tap's pairs begin
  int taps;               // that are listed
  int padded_size;        // the places from the last pair up to this one get (-1, -1)
};

void look_up(const Device& device, const Lookup& p);
// Finds the output sites of a strided or transposed convolution: all that the window reaches from
// `source`.
void generate_sites(const Device& device, Call& call, const Sites& source, const Window& window,
                    const NewSites& out, const Batched& overflow);

// The map of the transposed convolution: for each source and tap, the output that reads it.
void reverse_table(const Device& device, int64_t items, const NeighbourMap& table,
                   const Batched& reversed);
// Builds the rulebook.
void list_pairs(const Device& device, Call& call, const NeighbourMap& table, const Rulebook& book);

// Its last step, which each back end has. `present` has a line for each listed tap, with a bit for
// each row.
void write_pairs(const Device& device, int64_t items, const NeighbourMap& table,
                 const RankedBits& present, const Rulebook& book);

// Orders the rows so that those with the same taps are adjacent, which speeds up the convolution on
// CUDA. A row's taps must fit a 32-bit mask.
constexpr int kMaxScheduledTaps = 32;
void schedule_rows(const Device& device, Call& call, const NeighbourMap& table,
                   const int (&size)[3], const Batched& order);

}  // namespace jaxops::sparse

// The calls that find sites and pair them. Their buffers are described in jaxops/sparse/calls.py.
//
// A table has a row for each output and a column for each tap, and holds the source's row or -1.
// Whoever reads a table takes any entry outside the source's rows for -1.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "core/parallel/atomic.h"
#include "sparse/maps/window.h"

namespace jaxops::sparse {

struct Lookup {
  int64_t items;
  Sites source, target;
  bool target_is_tensor;  // or else its rows are any cells, in any order
  Window window;
  Divisor planes;
  Batched table, disorder;

  // Each task fills a plane of taps of one output, and checks a row of each tensor.
  int64_t tasks() const { return std::max({filling_tasks(), source.capacity, 1}); }
  JAXOPS_HD int filling_tasks() const { return target.capacity * planes.value(); }

  JAXOPS_HD void run(int64_t item, int task, int* entries) const {
    const SiteList sources = source.of(item), targets = target.of(item);
    if (!sources.is_canonical(task) || (target_is_tensor && !targets.is_canonical(task))) {
      atomic_store(disorder.own_item<uint8_t>(item), uint8_t{1});
    }
    if (task >= filling_tasks()) return;
    int row = task;
    const int plane = planes.take(row);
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

// The sites that a call makes.
struct NewSites {
  Batched coords, count, required;
  int capacity;

  JAXOPS_HD void set_count(int64_t item, int arisen) const {
    *required.own_item<int>(item) = arisen;
    *count.own_item<int>(item) = std::min(arisen, capacity);
  }
};

// A tap joins these two rows. CUDA moves both at once, and only its handlers ask for the alignment.
struct alignas(kIsCuda ? 8 : 4) Pair {
  int source, row;
};

struct Table {
  Batched entries;
  int rows, taps, sources;
};

// A row to be sorted by its site.
struct Record {
  Site site;
  int row, item;

  JAXOPS_HD bool is_dropped() const { return site.batch == INT_MAX; }
  JAXOPS_HD bool operator<(const Record& other) const {
    if (item != other.item) return item < other.item;
    const Key own = site.key(), others = other.site.key();
    return own != others ? own < others : row < other.row;
  }
};

struct Merging {
  int points;
  Batched coords, index, rows, segments;
  NewSites out;
};

// The cells floor((points - origin) / size). A cell out of the legal range, or NaN, becomes
// kFarCell.
struct Quantisation {
  static constexpr int kFarCell = kCoordinateLimit + 256;

  int points;
  double origin[3], size[3];
  Batched coordinates, cells;
};

void find_cells(const Device& device, int64_t items, const Quantisation& p);
void look_up(const Device& device, const Lookup& p);
void generate_sites(const Device& device, Call& call, const Sites& source, const Window& window,
                    const NewSites& out, const Batched& overflow);
void merge_sites(const Device& device, Call& call, const Merging& p);
void reverse_table(const Device& device, int64_t items, const Table& table,
                   const Batched& reversed);
void list_pairs(const Device& device, Call& call, const Table& table, const Batched& pairs,
                const Batched& starts);

constexpr int kMaxScheduledTaps = 32;
void schedule_rows(const Device& device, Call& call, const Table& table, const int (&size)[3],
                   const Batched& order);

void sort_records(const Device& device, Call& call, Record* records, int64_t count);

}  // namespace jaxops::sparse

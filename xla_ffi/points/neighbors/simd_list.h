// The best candidates of one query, on the CPU. An insertion sort would spend most of its time on
// mispredicted branches, so this list moves all its entries at once, with SIMD selects:
//   slot[i] = added < slot[i - 1] ? slot[i - 1] : added < slot[i] ? added : slot[i].
//
// A *row* is one SIMD vector of slots. With R rows, slot i is in row i % R and lane i / R. So slot
// i - 1 is in the same lane of the row above. Only the first row needs a shuffle, since its
// predecessors are in the last row, one lane lower.
#pragma once

#include <limits>
#include <utility>

#include "core/math/bits.h"
#include "points/neighbors/selection.h"

namespace jaxops::points {

// Bit i says whether distances[i] is at most `reach`.
template <typename Real>
uint32_t within(const Real (&distances)[kFanOut], Real reach) {
  uint32_t bits = 0;
#pragma omp simd reduction(| : bits)
  for (int i = 0; i < kFanOut; ++i) bits |= uint32_t{distances[i] <= reach} << i;
  return bits;
}

template <typename Real>
class SimdList {
 public:
  using Entry = Candidate<Real>;
  Selection<Real> selection;

  void start_pass(int k, int first) {
    selection.start_pass(k, first);
    length_ = 0;
    row_count_ = ceil_div(selection.size(), kLanes);
    for (int row = 0; row < row_count_; ++row)
      rows_[row].major = rows_[row].minor = Words{} + kEmpty;
  }

  // Offers 32 points. index_of(i) gives the index of each. The selection's bound tightens only
  // after the last, which keeps its test predictable. A point that ranks too low changes no slot.
  template <typename IndexOf>
  void offer(const Real (&distances)[kFanOut], const IndexOf& index_of) {
    int accepted = 0;
    for (uint32_t bits = within(distances, selection.reach()); bits; bits &= bits - 1) {
      const int i = lowest_bit(bits);
      const Entry point{distances[i], index_of(i)};
      if (!selection.accepts(point)) continue;
      insert(point);
      ++accepted;
    }
    if (accepted == 0) return;
    selection.count(accepted);
    length_ = std::min(length_ + accepted, selection.size());
    if (length_ == selection.size())
      selection.set_last(entry((length_ - 1) % row_count_, (length_ - 1) / row_count_));
  }

  void store(const ItemResults<Real>& results, int query, int first) const {
    for (int slot = 0, row = 0, lane = 0; slot < length_; ++slot) {
      results.store(query, first + slot, entry(row, lane));
      if (++row == row_count_) row = 0, ++lane;
    }
    for (int slot = length_; slot < selection.size(); ++slot)
      results.store(query, first + slot, Entry::none());
    results.store_overflow(query, selection);
  }

 private:
  // A distance is not negative, so its bits rank as it does.
  using Word = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  typedef Word Words __attribute__((vector_size(32)));
  static constexpr int kLanes = sizeof(Words) / sizeof(Word);
  static constexpr Word kEmpty = std::numeric_limits<Word>::max();

  // Entries rank by `major` and then `minor`: the distance and the index, or in a search by index
  // the index and the distance.
  struct Row {
    Words major, minor;
  };

  Entry entry(int row, int lane) const {
    Word distance = rows_[row].major[lane], index = rows_[row].minor[lane];
    if (selection.is_by_index()) std::swap(distance, index);
    return {bit_cast<Real>(distance), uint32_t(index)};
  }

  // Moves each word one lane on, and puts -1 in the first, which ranks before every point.
  template <size_t... kLane>
  static void shift_lanes(Words& words, std::index_sequence<kLane...>) {
#ifdef __clang__
    words = __builtin_shufflevector(words, Words{} - 1, kLanes, kLane...);
#else
    words = __builtin_shuffle(words, Words{} - 1, Words{kLanes, kLane...});
#endif
  }

  void insert(const Entry& point) {
    Word major = bit_cast<Word>(point.distance), minor = point.index;
    if (selection.is_by_index()) std::swap(major, minor);
    if (selection.size() == 1) return keep_least(major, minor);

    Words above_major = rows_[row_count_ - 1].major, above_minor = rows_[row_count_ - 1].minor;
    shift_lanes(above_major, std::make_index_sequence<kLanes - 1>());
    shift_lanes(above_minor, std::make_index_sequence<kLanes - 1>());
    // (a, b) < (c, d) exactly if a - (b < d) < c. A true comparison of vectors gives -1, so here it
    // is added.
    Words precedes_above = major + (minor < above_minor) < above_major;
    for (Row *row = rows_, *const end = rows_ + row_count_; row < end; ++row) {
      const Words own_major = row->major, own_minor = row->minor;
      const Words precedes_own = major + (minor < own_minor) < own_major;
      row->major = precedes_above ? above_major : precedes_own ? major : own_major;
      row->minor = precedes_above ? above_minor : precedes_own ? minor : own_minor;
      above_major = own_major, above_minor = own_minor, precedes_above = precedes_own;
    }
  }

  // The nearest neighbour alone, as for the chamfer distance, is not worth a shuffle. This is
  // the same comparison, on scalars.
  void keep_least(Word major, Word minor) {
    Row& own = rows_[0];
    const bool precedes = major - (minor < own.minor[0]) < own.major[0];
    own.major[0] = precedes ? major : own.major[0];
    own.minor[0] = precedes ? minor : own.minor[0];
  }

  Row rows_[kListSize / kLanes];
  int row_count_ = 0, length_ = 0;
};

}  // namespace jaxops::points

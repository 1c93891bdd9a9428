// Which candidates a query keeps, and which boxes it must open, for both back ends.
//
// A *pass* over the cloud selects up to kListSize neighbours, in a sorted list. For a larger k,
// each further pass selects those that rank after the last one of the pass before.
#pragma once

#include "points/neighbors/params.h"

namespace jaxops::points {

constexpr int kListSize = 64;

// A point, or a box. No point in a box has a lower distance or a lower index than the box has.
template <typename Real>
struct Candidate {
  Real distance;
  uint32_t index;

  static JAXOPS_HD Candidate none() { return {kInfinity<Real>, kNoPoint}; }
};

// The state of one query's search, apart from the list itself.
template <typename Real>
class Selection {
 public:
  using Entry = Candidate<Real>;

  Selection() = default;
  // `by_index` is that of `p`. A GPU kernel passes a constant.
  JAXOPS_HD Selection(const SearchParams& p, int64_t query, bool by_index)
      : by_index_(by_index),
        has_radius_(p.has_radius),
        squared_radius_(p.squared_radius),
        excluded_(p.excludes_self ? uint32_t(query) : kNoPoint) {}

  // Starts the pass for the slots from `first` on. The list must be emptied too.
  JAXOPS_HD void start_pass(int k, int first) {
    size_ = std::min(k - first, int{kListSize});
    least_ = first == 0 ? Entry{0, 0} : Entry{last_.distance, last_.index + 1};
    seen_ = 0;
    set_last(Entry::none());
  }

  JAXOPS_HD bool is_by_index() const { return by_index_; }
  JAXOPS_HD bool has_radius() const { return has_radius_; }
  JAXOPS_HD int size() const { return size_; }
  // Whether a later pass could find anything.
  JAXOPS_HD bool is_full() const { return last_.index != kNoPoint; }
  JAXOPS_HD bool overflows() const { return seen_ > size_; }

  // A NaN distance, which brute force finds to a point that is not live, precedes nothing.
  JAXOPS_HD bool precedes(const Entry& a, const Entry& b) const {
    if (by_index_) return a.index < b.index;
    if constexpr (sizeof(Real) == 4) {
      const auto key = [](const Entry& entry) {
        return uint64_t{bit_cast<uint32_t>(entry.distance)} << 32 | entry.index;
      };
      return key(a) < key(b);
    } else {
      return a.distance == b.distance ? a.index < b.index : a.distance < b.distance;
    }
  }

  // Whether a point, or anything in a box, could still change the result.
  JAXOPS_HD bool needs(const Entry& entry) const {
    return precedes(entry, limit_) & (!by_index_ | (entry.distance < squared_radius_));
  }
  // Whether a point is needed, and belongs to this pass.
  JAXOPS_HD bool accepts(const Entry& point) const {
    return needs(point) & (point.index != excluded_) & !precedes(point, least_);
  }
  // No point or box beyond this distance is needed.
  JAXOPS_HD Real reach() const { return by_index_ ? squared_radius_ : limit_.distance; }

  // Records that so many more points were accepted.
  JAXOPS_HD void count(int points) {
    seen_ = std::min(seen_ + points, kListSize + 1);
    set_last(last_);
  }

  // After insertions: the entry at the end of the list, or none if it is not yet full. Until a
  // ball is known to overflow, all its points must be counted, even those that rank after that.
  JAXOPS_HD void set_last(Entry last) {
    const bool is_counting = has_radius_ & !overflows();
    last_ = last;
    limit_ = {is_counting ? squared_radius_ : last.distance, !is_counting ? last.index
                                                             : by_index_  ? kNoPoint
                                                                          : 0};
  }

 private:
  bool by_index_, has_radius_;
  Real squared_radius_;
  uint32_t excluded_;
  int size_ = 0, seen_ = 0;
  Entry last_ = Entry::none();
  Entry least_, limit_;  // this pass wants the entries from the first, and before the second
};

// The results of one item.
template <typename Real>
class ItemResults {
 public:
  JAXOPS_HD ItemResults(const SearchParams& p, int64_t item)
      : k_(p.k),
        indices_(opaque(p.indices.contiguous_item<uint32_t>(item))),
        distances_(opaque(p.distances.contiguous_item<Real>(item))),
        overflow_(p.overflow.contiguous_item<bool>(item)) {}

  JAXOPS_HD void store(uint32_t query, uint32_t slot, const Candidate<Real>& neighbor) const {
    const uint64_t place = uint64_t{query} * k_ + slot;
    indices_[place] = neighbor.index;
    distances_[place] = neighbor.distance;
  }

  JAXOPS_HD void store_overflow(uint32_t query, const Selection<Real>& selection) const {
    if (selection.has_radius()) overflow_[query] = selection.overflows();
  }

 private:
  const uint32_t k_;
  uint32_t* const indices_;
  Real* const distances_;
  bool* const overflow_;
};

}  // namespace jaxops::points

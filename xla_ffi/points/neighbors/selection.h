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

  // In a search by brute force, the distance to a point that is not live is NaN.
  static JAXOPS_HD Candidate unless_nan(Real distance, uint32_t index) {
    return distance == distance ? Candidate{distance, index} : none();
  }
};

// The state of one query's search, apart from the list itself.
template <typename Real>
class Selection {
 public:
  using Entry = Candidate<Real>;

  Selection() = default;
  JAXOPS_HD Selection(const SearchParams& p, int64_t query)
      : by_index_(p.by_index),
        has_radius_(p.has_radius),
        squared_radius_(p.squared_radius),
        excluded_(p.excludes_self ? uint32_t(query) : kNoPoint) {}

  // Starts the pass for the slots from `first` on. The list must be emptied too.
  JAXOPS_HD void start_pass(int k, int first) {
    is_first_pass_ = first == 0;
    size_ = std::min(k - first, int{kListSize});
    after_ = last_;
    last_ = Entry::none();
    seen_ = 0;
  }

  JAXOPS_HD bool is_by_index() const { return by_index_; }
  JAXOPS_HD int size() const { return size_; }
  // Whether a later pass could find anything.
  JAXOPS_HD bool is_full() const { return last_.index != kNoPoint; }
  JAXOPS_HD bool overflows() const { return seen_ > size_; }

  JAXOPS_HD bool precedes(const Entry& a, const Entry& b) const {
    return by_index_ || a.distance == b.distance ? a.index < b.index : a.distance < b.distance;
  }

  // Whether a point counts in this pass.
  JAXOPS_HD bool is_candidate(const Entry& point) const {
    return is_in_reach(point) && point.index != excluded_ &&
           (is_first_pass_ || precedes(after_, point));
  }
  JAXOPS_HD bool enters_list(const Entry& candidate) const { return precedes(candidate, last_); }

  // Until a ball is known to overflow, all its points must be counted, even those that rank late.
  JAXOPS_HD bool must_open(const Entry& box) const {
    return is_in_reach(box) && (enters_list(box) || is_counting());
  }

  // No point or box beyond this distance matters any longer.
  JAXOPS_HD Real reach() const {
    return by_index_ || is_counting() ? squared_radius_ : last_.distance;
  }

  JAXOPS_HD void count(int candidates) { seen_ = std::min(seen_ + candidates, kListSize + 1); }
  // After each insertion: the entry at the end of the list, or none if it is not yet full.
  JAXOPS_HD void set_last(const Entry& last) { last_ = last; }

 private:
  JAXOPS_HD bool is_in_reach(const Entry& entry) const {
    return entry.index != kNoPoint && (!has_radius_ || entry.distance < squared_radius_);
  }
  JAXOPS_HD bool is_counting() const { return has_radius_ && !overflows(); }

  bool by_index_, has_radius_;
  Real squared_radius_;
  uint32_t excluded_;
  bool is_first_pass_ = true;
  int size_ = 0, seen_ = 0;
  Entry after_ = Entry::none(), last_ = Entry::none();
};

template <typename Real>
JAXOPS_HD void store_neighbor(const SearchParams& p, int64_t item, int64_t query, int64_t slot,
                              const Candidate<Real>& neighbor) {
  p.indices.contiguous_item<uint32_t>(item)[query * p.k + slot] = neighbor.index;
  p.distances.contiguous_item<Real>(item)[query * p.k + slot] = neighbor.distance;
}

template <typename Real>
JAXOPS_HD void store_overflow(const SearchParams& p, int64_t item, int64_t query,
                              const Selection<Real>& selection) {
  if (p.overflow) p.overflow.contiguous_item<bool>(item)[query] = selection.overflows();
}

}  // namespace jaxops::points

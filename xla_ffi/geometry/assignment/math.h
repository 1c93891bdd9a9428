// Solves one assignment problem by shortest augmenting paths (Jonker and Volgenant, 1987), on
// either back end.
//
// The side with fewer real entries holds the *sources*, and the other the *targets*. The potentials
// u of the sources and v of the targets keep each reduced cost c - u - v at 0 or more, and at 0 for
// a matched pair, which proves the matching optimal. For each source in turn, Dijkstra's algorithm
// finds the path of least reduced cost to a free target, through matched pairs. Swapping the pairs
// along that path matches one more.
//
// Each step of a search settles a new target, which bounds the loops whatever the costs are. All
// arithmetic is sums of doubles in a fixed order, so both back ends break ties alike.
//
// A `Threads` class says who works on the problem. Thread `rank()` of `size()` owns every
// `size()`-th target. `sync()` is a barrier, and `least(candidate)` gives all the least of theirs.
#pragma once

#include "geometry/assignment/params.h"

namespace jaxops::geometry {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLargestCost = 1e300;  // so that no sum overflows

// The next target to settle: the nearest, or of equals a free one, or of those the first.
struct Nearest {
  static constexpr uint32_t kMatched = 1u << 31;
  double distance = kInfinity;
  uint32_t code = UINT32_MAX;  // the target, plus kMatched if it is not free

  JAXOPS_HD bool operator<(const Nearest& other) const {
    return distance < other.distance || (distance == other.distance && code < other.code);
  }
  JAXOPS_HD int target() const { return code & ~kMatched; }
};

// Arrays as long as the longer side.
struct Workspace {
  enum State : uint8_t { kOpen, kSettled, kMasked };
  double *u, *v, *distance;
  int *target_of, *source_of;  // the matching, with -1 for none
  int* reached_from;           // the source before a target, on its shortest path
  State* state;

  JAXOPS_HD Workspace(char* memory, int64_t size)
      : u(reinterpret_cast<double*>(memory)),
        v(u + size),
        distance(v + size),
        target_of(reinterpret_cast<int*>(distance + size)),
        source_of(target_of + size),
        reached_from(source_of + size),
        state(reinterpret_cast<State*>(reached_from + size)) {}
};

template <typename T, typename Threads>
class AssignmentSolver {
 public:
  JAXOPS_HD AssignmentSolver(const AssignmentParams& p, int64_t item, char* memory,
                             Threads& threads)
      : threads_(threads),
        w_(memory, std::max(p.rows, p.columns)),
        cost_(p.cost.item<const T>(item)),
        sources_{p.rows, p.columns, p.row_mask.item<const uint8_t>(item),
                 p.row_to_column.contiguous_item<int>(item)},
        targets_{p.columns, 1, p.column_mask.item<const uint8_t>(item),
                 p.column_to_row.contiguous_item<int>(item)},
        valid_(p.valid.contiguous_item<bool>(item)) {
    const int real_rows = real_entries(sources_), real_columns = real_entries(targets_);
    is_square_ = real_rows == real_columns;
    if (real_rows <= real_columns) return;
    const Side rows = sources_;
    sources_ = targets_, targets_ = rows;
  }

  JAXOPS_HD void solve() {
    for_own(sources_, [&](int i) { w_.u[i] = 0, w_.target_of[i] = -1; });
    for_own(targets_, [&](int j) {
      w_.v[j] = first_potential(j), w_.source_of[j] = -1, w_.distance[j] = kInfinity;
      w_.state[j] = targets_.is_real(j) ? Workspace::kOpen : Workspace::kMasked;
    });
    threads_.sync();
    bool is_valid = true;
    for (int source = 0; source < sources_.count && is_valid; ++source) {
      if (!sources_.is_real(source)) continue;
      const Nearest end = shortest_path(source);
      is_valid = is_finite(end.distance);
      if (is_valid) augment(source, end);
    }
    for_own(sources_, [&](int i) { sources_.result[i] = is_valid ? w_.target_of[i] : -1; });
    for_own(targets_, [&](int j) { targets_.result[j] = is_valid ? w_.source_of[j] : -1; });
    if (threads_.rank() == 0) *valid_ = is_valid;
  }

 private:
  struct Side {
    int count;
    int64_t stride;  // in the cost matrix
    const uint8_t* mask;
    int* result;

    JAXOPS_HD bool is_real(int i) const { return !mask || mask[i]; }
  };

  template <typename Body>
  JAXOPS_HD void for_own(const Side& side, const Body& body) const {
    for (int i = threads_.rank(); i < side.count; i += threads_.size()) body(i);
  }

  JAXOPS_HD int real_entries(const Side& side) const {
    int count = 0;
    for_own(side, [&](int i) { count += side.is_real(i); });
    return threads_.sum(count);
  }

  // A target that stays free must keep the potential 0. If none does, each may start from its least
  // cost, which is Jonker and Volgenant's *column reduction*, and makes the paths much shorter.
  JAXOPS_HD double first_potential(int target) const {
    Accumulator<T> least = kInfinity;
    for (int i = 0; is_square_ && i < sources_.count; ++i) {
      const auto cost = widen(cost_[i * sources_.stride + target * targets_.stride]);
      if (sources_.is_real(i) && cost < least) least = cost;
    }
    return std::abs(least) <= kLargestCost ? least : 0;
  }

  // Returns the free target at its end. Its distance is +inf if there is no path, and -inf if a
  // cost is NaN or -inf. Every search begins with all of its source's costs, so none goes unseen.
  JAXOPS_HD Nearest shortest_path(int source) {
    Nearest nearest{0};
    for (int step = 0; step < targets_.count; ++step) {
      const T* const costs = cost_ + source * sources_.stride;
      const double so_far = nearest.distance - w_.u[source];
      nearest = {};
      for_own(targets_, [&](int j) {
        if (w_.state[j] != Workspace::kOpen) return;
        const double cost = widen(costs[j * targets_.stride]);
        const bool is_bad = !(std::abs(cost) <= kLargestCost) && cost != kInfinity;
        const double distance = is_bad ? -kInfinity : so_far + cost - w_.v[j];
        if (distance < w_.distance[j]) w_.distance[j] = distance, w_.reached_from[j] = source;
        const Nearest own{w_.distance[j], j | (w_.source_of[j] < 0 ? 0 : Nearest::kMatched)};
        if (own < nearest) nearest = own;
      });
      nearest = threads_.least(nearest);
      if (!is_finite(nearest.distance) || nearest.code < Nearest::kMatched) return nearest;
      if (threads_.owns(nearest.target())) w_.state[nearest.target()] = Workspace::kSettled;
      source = w_.source_of[nearest.target()];
    }
    return {};
  }

  // Moves the potentials so that the path has the reduced cost 0, and swaps the pairs along it.
  JAXOPS_HD void augment(int source, const Nearest& end) {
    for_own(targets_, [&](int j) {
      if (w_.state[j] == Workspace::kSettled) {
        const double slack = end.distance - w_.distance[j];
        w_.v[j] -= slack, w_.u[w_.source_of[j]] += slack;
        w_.state[j] = Workspace::kOpen;
      }
      w_.distance[j] = kInfinity;
    });
    threads_.sync();
    if (threads_.rank() == 0) {
      w_.u[source] = end.distance;
      // A target was reached from a source that was found before it, so the walk ends at `source`.
      for (int j = end.target(), step = 0; j >= 0 && step < sources_.count; ++step) {
        const int i = w_.source_of[j] = w_.reached_from[j], previous = w_.target_of[i];
        w_.target_of[i] = j;
        j = previous;
      }
    }
    threads_.sync();
  }

  Threads& threads_;
  const Workspace w_;
  const T* const cost_;
  Side sources_, targets_;
  bool is_square_;
  bool* const valid_;
};

}  // namespace jaxops::geometry

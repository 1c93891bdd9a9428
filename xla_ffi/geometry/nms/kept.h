// The shapes that NMS has kept so far, and a search among them for one that suppresses a candidate.
//
// Comparing each candidate with all of them would take quadratic time in a large scene. So they are
// also entered in a *hierarchical hash grid*. A shape's *level* has square cells whose side is the
// next power of two above the shape's own, and the shape is listed under the cell of its lower
// corner. It can then reach only that cell and the next ones up. A search visits those cells of
// each level that could reach the candidate, or all of a level's shapes if they are fewer. The
// lists' order varies between runs, but whether some shape suppresses does not depend on it.
#pragma once

#include "core/math/bits.h"
#include "core/parallel/atomic.h"
#include "geometry/nms/candidates.h"

namespace jaxops::geometry {

// Singly linked lists of ranks, each of which ends in -1.
struct RankLists {
  int *heads, *next;

  JAXOPS_HD void push(int list, int rank) const {
    next[rank] = atomic_exchange(heads + list, rank);
  }

  template <typename Test>
  JAXOPS_HD bool any(int list, const Test& test) const {
    for (int rank = heads[list]; rank >= 0; rank = next[rank]) {
      if (test(rank)) return true;
    }
    return false;
  }
};

class KeptShapes {
 public:
  // So many threads share a search, and each walks one of a level's lists.
  static constexpr int kLanes = kIsCuda ? 32 : 1;

  KeptShapes(const Device& device, const NmsParams& p, Call& call, bool is_searched)
      : size_(p.shapes.count),
        ranks_(call.scratch<int>("kept", p.items * size_)),
        uses_grid_(p.has_grid && is_searched && std::min(size_, p.max_kept) > kFew) {
    if (!p.has_grid || size_ <= kFew) return;
    heads_ = call.scratch<int>("list_heads", p.items * (size_ + kLevelLists));
    next_ = call.scratch<int>("list_links", p.items * 2 * size_);
    census_ = call.scratch<Census>("levels", p.items);
    if (!uses_grid_) return;
    device.fill(heads_, p.items * (size_ + kLevelLists) * sizeof(int), 0xff);
    device.zero(census_, p.items * sizeof(Census));
  }

  // In the order in which they were kept.
  JAXOPS_HD int* ranks(int64_t item) const { return ranks_ + item * size_; }
  JAXOPS_HD bool uses_grid() const { return uses_grid_; }

  // Enters a kept shape in the grid. Several threads may do so at once.
  template <typename Candidates>
  JAXOPS_HD void enter(const Candidates& ranked, int64_t item, int rank) const {
    const auto bounds = ranked.table.bounds[item * size_ + rank];
    if (bounds.masked()) return;
    const int level = level_of(bounds);
    by_level(item).push(level * kLanes + rank % kLanes, rank);
    atomic_add(census_[item].shapes + level, 1);
    atomic_or(census_[item].occupied + level / 32, 1u << level % 32);
    const Cells cells(level);
    by_cell(item).push(bucket(level, cells.of(bounds.low.x), cells.of(bounds.low.y),
                              ranked.labels[item * size_ + rank]),
                       rank);
  }

  // This lane's share of the search among the `count` kept shapes.
  template <typename Candidates>
  JAXOPS_HD bool suppress(const Candidates& ranked, int64_t item, int rank, int count,
                          int lane) const {
    const int64_t base = item * size_;
    const auto bounds = ranked.table.bounds[base + rank];
    const uint64_t label = ranked.labels[base + rank];
    if (bounds.masked()) return false;
    const auto test = [&](int other) {
      return ranked.labels[base + other] == label &&
             ranked.table.bounds[base + other].meets(bounds) &&
             ranked.suppresses(item, base + other, base + rank);
    };
    if (!uses_grid_ || count <= kFew) {
      for (int i = lane; i < count; i += kLanes) {
        if (test(ranks(item)[i])) return true;
      }
      return false;
    }
    for (int word = 0; word < kLevels / 32; ++word) {
      for (unsigned bits = census_[item].occupied[word]; bits; bits &= bits - 1) {
        if (search_level(item, 32 * word + lowest_bit(bits), bounds, label, lane, test))
          return true;
      }
    }
    return false;
  }

 private:
  static constexpr int kFew = 64;  // that are searched one by one; also in geometry/nms.py
  // One for each exponent of a float32. The last takes all larger shapes, and has no cells.
  static constexpr int kLevels = 256, kUnitLevel = 127, kLevelLists = kLevels * kLanes;

  struct Census {
    int shapes[kLevels];
    unsigned occupied[kLevels / 32];
  };

  // The cells of one level. The index is clamped, which only merges cells that are very far out.
  struct Cells {
    double scale;

    JAXOPS_HD explicit Cells(int level)
        : scale(bit_cast<double>(uint64_t(1023 + kUnitLevel - level) << 52)) {}
    JAXOPS_HD int64_t of(double coordinate) const {
      return int64_t(std::min(std::max(std::floor(coordinate * scale), -0x1p50), 0x1p50));
    }
  };

  template <typename Real>
  JAXOPS_HD static int level_of(const Bounds<Real>& b) {
    const double side = std::max(double{b.high.x} - b.low.x, double{b.high.y} - b.low.y);
    const int exponent = int(bit_cast<uint64_t>(side) >> 52 & 0x7ff) - 1023;
    return std::min(std::max(exponent + 1 + kUnitLevel, 0), kLevels - 1);
  }

  // Cells that are adjacent in x get adjacent buckets, which share a cache line.
  JAXOPS_HD int bucket(int level, int64_t x, int64_t y, uint64_t label) const {
    constexpr int kRun = 8;
    constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
    uint64_t hash = label + level;
    for (const uint64_t word : {uint64_t(y), uint64_t(x) / kRun, uint64_t{0}})
      hash = (hash * kGolden ^ hash >> 29) + word;
    return ((hash * kGolden >> 32) * (size_ - kRun) >> 32) + uint64_t(x) % kRun;
  }

  template <typename Real, typename Test>
  JAXOPS_HD bool search_level(int64_t item, int level, const Bounds<Real>& bounds, uint64_t label,
                              int lane, const Test& test) const {
    const Cells cells(level);
    const int64_t left = cells.of(bounds.low.x) - 1, top = cells.of(bounds.low.y) - 1;
    const int64_t width = cells.of(bounds.high.x) - left + 1,
                  height = cells.of(bounds.high.y) - top + 1;
    const bool walks_level =
        level == kLevels - 1 || double(width) * double(height) > census_[item].shapes[level];
    const RankLists lists = walks_level ? by_level(item) : by_cell(item);
    for (int i = lane; i < (walks_level ? kLanes : width * height); i += kLanes) {
      const int list = walks_level
                           ? level * kLanes + i
                           : bucket(level, left + i % int(width), top + i / int(width), label);
      if (lists.any(list, test)) return true;
    }
    return false;
  }

  JAXOPS_HD RankLists by_cell(int64_t item) const {
    return {heads_ + item * (size_ + kLevelLists), next_ + item * 2 * size_};
  }
  JAXOPS_HD RankLists by_level(int64_t item) const {
    return {by_cell(item).heads + size_, by_cell(item).next + size_};
  }

  int size_;  // candidates of an item, and so the buckets of its hash table
  int* ranks_;
  bool uses_grid_;
  int *heads_ = nullptr, *next_ = nullptr;
  Census* census_ = nullptr;
};

}  // namespace jaxops::geometry

// Sites, their order, and searches among them.
//
// A *site* is an active voxel: a batch index and three coordinates. A tensor is *canonical* if its
// live rows are sorted by site, with none repeated. Then a neighbour is found by a search, and no
// hash table is needed.
//
// A site's key is all its 128 bits, so no grid is too large. Searches end and stay in bounds on any
// list, though only on a sorted one do they mean something.
#pragma once

#include <algorithm>
#include <climits>

#include "core/ffi/batched.h"

namespace jaxops::sparse {

constexpr int kCoordinateLimit = 1 << 30;

using Key = __int128;

struct Site {
  int batch, at[3];

  JAXOPS_HD Key key() const {
    const auto word = [](int value) -> uint64_t { return static_cast<uint32_t>(value) ^ 1u << 31; };
    const uint64_t high = uint64_t{static_cast<uint32_t>(batch)} << 32 | word(at[0]);
    return static_cast<Key>(static_cast<unsigned __int128>(high) << 64 |
                            (word(at[1]) << 32 | word(at[2])));
  }

  JAXOPS_HD bool is_legal() const {
    const auto legal = [](int value) {
      return -kCoordinateLimit <= value && value < kCoordinateLimit;
    };
    return in_range(batch, kCoordinateLimit) && legal(at[0]) && legal(at[1]) && legal(at[2]);
  }

  JAXOPS_HD static Site padding() { return {-1, {-1, -1, -1}}; }

  JAXOPS_HD static Site load(const Site* address) {
#ifdef __CUDA_ARCH__
    return bit_cast<Site>(__ldg(reinterpret_cast<const int4*>(address)));
#else
    return *address;
#endif
  }

  JAXOPS_HD void store(Site* address) const {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<int4*>(address) = bit_cast<int4>(*this);
#else
    *address = *this;
#endif
  }
};

struct RowRange {
  unsigned begin, end;
};

// The live rows of one tensor.
struct SiteList {
  const Site* sites;
  int count;
  bool miscounted;  // the tensor's count was outside [0, capacity], and has been clamped

  JAXOPS_HD Site operator[](unsigned row) const { return Site::load(sites + row); }

  // For each key, the first row of a range that is not below it, or else the range's end.
  template <int N>
  JAXOPS_HD void lower_bounds(const Key (&keys)[N], RowRange range, unsigned (&rows)[N]) const {
    JAXOPS_UNROLL
    for (unsigned& row : rows) row = range.begin;
    JAXOPS_NO_UNROLL
    for (int length = range.end - range.begin; length > 0;) {
      // The answer is at most `length` rows further. Halving that takes the same steps for any key.
      const int step = (length + 1) / 2;
      JAXOPS_UNROLL
      for (int i = 0; i < N; ++i) rows[i] += (*this)[rows[i] + step - 1].key() < keys[i] ? step : 0;
      length -= step;
    }
  }

  // The same for one key, among all rows.
  JAXOPS_HD int lower_bound(Key key) const {
    unsigned rows[1];
    lower_bounds({key}, {0, unsigned(count)}, rows);
    return rows[0];
  }

  // The same for a row that is likely to be soon after `low`, or to be that one. One loop gallops
  // and bisects, so that a warp's lanes stay together.
  JAXOPS_HD int lower_bound(Key key, unsigned low) const {
    for (unsigned high = count, reach = 0; low < high;) {
      const unsigned probe = low + std::min(reach, (high - low) / 2);
      if ((*this)[probe].key() < key) {
        low = probe + 1, reach = 2 * reach + 3;
      } else {
        high = probe;
      }
    }
    return low;
  }

  // The last coordinate of a row if it has the others of `line`, and else INT_MAX.
  JAXOPS_HD int place_on(const Site& line, int row) const {
    if (row >= count) return INT_MAX;
    const Site site = (*this)[row];
    const bool is_on =
        site.batch == line.batch && site.at[0] == line.at[0] && site.at[1] == line.at[1];
    return is_on ? site.at[2] : INT_MAX;
  }

  // Whether all is well with a row, live or not.
  JAXOPS_HD bool is_canonical(int row) const {
    if (row >= count) return !miscounted;
    const Site site = (*this)[row];
    return !miscounted && site.is_legal() && (row == 0 || (*this)[row - 1].key() < site.key());
  }
};

// A tensor's coords and count, for each item.
struct Sites {
  Batched coords, count;
  int capacity;

  JAXOPS_HD SiteList of(int64_t item) const {
    const int claimed = read_only(count.item<const int>(item));
    const int live = std::min(std::max(claimed, 0), capacity);
    return {coords.item<const Site>(item), live, live != claimed};
  }
};

// The sites that a call makes. `required` is how many there are, which may exceed the capacity.
struct NewSites {
  Batched coords, count, required;
  int capacity;

  JAXOPS_HD void set_count(int64_t item, int found) const {
    *required.contiguous_item<int>(item) = found;
    *count.contiguous_item<int>(item) = std::min(found, capacity);
  }
};

}  // namespace jaxops::sparse

// Sites, their order, and searches among them.
//
// A site's key is all its 128 bits, so no grid is too large. Searches end and stay in bounds on any
// list; only on a sorted one do they mean something.
#pragma once

#include <algorithm>

#include "common/batched.h"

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

// The live rows of one tensor.
struct SiteList {
  const Site* sites;
  int count;
  bool miscounted;

  JAXOPS_HD Site operator[](unsigned row) const { return Site::load(sites + row); }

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

// Finds the first rows that are not below each of some ascending keys.
class Cursor {
 public:
  JAXOPS_HD explicit Cursor(const SiteList& list) : list_(list) {}

  JAXOPS_HD int row() const { return row_; }
  // Past the last row, it is above any key that is sought.
  JAXOPS_HD Key key() const { return key_; }

  // The first search bisects the list. Later ones gallop from the last row, which is near.
  JAXOPS_HD void seek(Key key) {
    if (key_ >= key) return;
    unsigned low = row_ + 1, high = list_.count;
    key_ = kEnd;
    if (row_ >= 0) {
      for (unsigned probe = low, step = 1; probe < high; probe += step, step *= 2) {
        if (!narrow(probe, key, low, high)) break;
      }
    }
    while (low < high) narrow((low + high) / 2, key, low, high);
    row_ = high;
  }

 private:
  static constexpr Key kEnd = static_cast<Key>(~static_cast<unsigned __int128>(0) >> 1);

  // Returns whether the row lies before the answer.
  JAXOPS_HD bool narrow(unsigned row, Key key, unsigned& low, unsigned& high) {
    const Key found = list_[row].key();
    if (found < key) {
      low = row + 1;
      return true;
    }
    high = row, key_ = found;
    return false;
  }

  SiteList list_;
  int row_ = -1;
  Key key_ = -kEnd - 1;
};

}  // namespace jaxops::sparse

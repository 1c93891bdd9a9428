// The relation between the sites of a convolution's output and their sources.
//
// On each axis, source = (out_step * out + dilation * tap - shift) / source_step, where one of the
// steps is 1. So a site's sources ascend with the taps, and for one tap, sources ascend with sites.
#pragma once

#include <climits>

#include "sparse/site.h"

namespace jaxops::sparse {

// A quotient, rounded up.
struct Quotient {
  int value;
  bool exact;
};

struct Axis {
  int taps, dilation, shift;
  Divisor out_step, source_step;
  int size;    // of the output's grid, or -1 if it is unbounded
  int period;  // of this many adjacent taps, at most one takes a source to a site

  JAXOPS_HD Quotient source(int out, int tap) const {
    return divide(int64_t{out} * out_step.value() + (dilation * tap - shift), source_step);
  }

  JAXOPS_HD Quotient image(int source, int tap) const {
    return divide(int64_t{source} * source_step.value() - (dilation * tap - shift), out_step);
  }

  JAXOPS_HD bool crops(int out) const { return size >= 0 && !in_range(out, size); }

 private:
  // A number to be divided has not been multiplied, so the clamp touches only what is far outside
  // the legal range, and leaves it outside.
  JAXOPS_HD static Quotient divide(int64_t number, const Divisor& divisor) {
    constexpr int64_t kFar = kCoordinateLimit + (1 << 20);
    const int n = number < -kFar ? -kFar : number > kFar ? kFar : number;
    if (divisor.value() == 1) return {n, true};
    const int value = n > 0 ? divisor.divide(n - 1) + 1 : -divisor.divide(-n);
    return {value, value * divisor.value() == n};
  }
};

struct Window {
  Axis axes[3];

  JAXOPS_HD int plane_taps() const { return axes[1].taps * axes[2].taps; }
  JAXOPS_HD int taps() const { return axes[0].taps * plane_taps(); }

  // Calls visit(tap, row, found) for the taps of planes [first_plane, end_plane), until it returns
  // false. `row` counts the sites of `list` below the tap's source, and `found` says that the
  // source is the next. With kFoundOnly, some taps that find nothing are left out.
  template <bool kFoundOnly = false, typename Visit>
  JAXOPS_HD void walk(const SiteList& list, const Site& out, int first_plane, int end_plane,
                      Visit&& visit) const {
    Cursor cursor(list);
    JAXOPS_ROLLED
    for (int i = first_plane; i < end_plane; ++i) {
      const Quotient x = axes[0].source(out.at[0], i);
      JAXOPS_ROLLED
      for (int j = 0; j < axes[1].taps; ++j) {
        const Quotient y = axes[1].source(out.at[1], j);
        const bool on_line = x.exact && y.exact;
        JAXOPS_ROLLED
        for (int k = 0; k < axes[2].taps; ++k) {
          const Quotient z = axes[2].source(out.at[2], k);
          // After a coordinate that was rounded up, the least key has the least of the others.
          const Key key =
              Site{out.batch, {x.value, x.exact ? y.value : INT_MIN, on_line ? z.value : INT_MIN}}
                  .key();
          cursor.seek(key);
          const bool found = on_line && z.exact && cursor.key() == key;
          if (!visit((i * axes[1].taps + j) * axes[2].taps + k, cursor.row(), found)) return;
          if (kFoundOnly && (!on_line || cursor.key() >> 32 != key >> 32)) break;
        }
      }
    }
  }
};

}  // namespace jaxops::sparse

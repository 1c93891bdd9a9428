// The window of a sparse convolution: which source site each tap of an output site reads.
//
// On each axis, source = (out_step * out + dilation * tap - shift) / source_step, where one of the
// two steps is 1, and the division must be exact. So a site's sources ascend with its taps, and for
// one tap the sources ascend with the sites. One search therefore serves a whole line of taps.
#pragma once

#include "sparse/site.h"

namespace jaxops::sparse {

// A quotient, rounded up.
struct Quotient {
  int value;
  bool exact;
};

struct Axis {
  int taps, dilation, shift;
  FastDivmod out_step, source_step;
  int size;    // of the output's grid, or -1 if it is unbounded
  int period;  // of this many adjacent taps, at most one takes a source to a site

  JAXOPS_HD int origin(int out) const { return near(int64_t{out} * out_step.value() - shift); }

  JAXOPS_HD Quotient source(int origin, int tap) const {
    return divide(origin + dilation * tap, source_step);
  }

  // The output coordinate whose `tap` reads this source.
  JAXOPS_HD Quotient image(int source, int tap) const {
    return divide(near(int64_t{source} * source_step.value() - (dilation * tap - shift)), out_step);
  }

  // Whether any tap of `out` reads this source.
  JAXOPS_HD bool reads(int out, int source) const {
    const int64_t reach = int64_t{source} * source_step.value() - origin(out);
    return 0 <= reach && reach < taps * dilation && (dilation == 1 || int(reach) % dilation == 0);
  }

  JAXOPS_HD bool crops(int out) const { return size >= 0 && !in_range(out, size); }

 private:
  // A number to be divided has not been multiplied, so the clamp touches only what is far outside
  // the legal range, and leaves it outside.
  JAXOPS_HD static int near(int64_t number) {
    constexpr int64_t kFar = kCoordinateLimit + (1 << 20);
    return number < -kFar ? -kFar : number > kFar ? kFar : number;
  }

  JAXOPS_HD static Quotient divide(int n, const FastDivmod& divisor) {
    if (divisor.value() == 1) return {n, true};
    const int value = n > 0 ? divisor.divide(n - 1) + 1 : -divisor.divide(-n);
    return {value, value * divisor.value() == n};
  }
};

struct Window {
  Axis axes[3];

  JAXOPS_HD int plane_taps() const { return axes[1].taps * axes[2].taps; }
  JAXOPS_HD int taps() const { return axes[0].taps * plane_taps(); }

  JAXOPS_HD bool reads(const Site& out, const Site& source) const {
    return out.batch == source.batch && axes[0].reads(out.at[0], source.at[0]) &&
           axes[1].reads(out.at[1], source.at[1]) && axes[2].reads(out.at[2], source.at[2]);
  }

  // Calls visit(tap, row, found) for the taps of planes [first_plane, end_plane), until it returns
  // false. `row` counts the sites of `list` below the tap's source, and `found` says that the
  // source is the next. With kFoundOnly, some taps that find nothing are left out.
  template <bool kFoundOnly = false, typename Visit>
  JAXOPS_HD void walk(const SiteList& list, const Site& out, int first_plane, int end_plane,
                      Visit&& visit) const {
    const int origins[] = {axes[0].origin(out.at[0]), axes[1].origin(out.at[1]),
                           axes[2].origin(out.at[2])};
    const int first_z = axes[2].source(origins[2], 0).value;
    int row = -1, tap = first_plane * plane_taps();
    JAXOPS_NO_UNROLL
    for (int i = first_plane; i < end_plane; ++i) {
      const Quotient x = axes[0].source(origins[0], i);
      JAXOPS_NO_UNROLL
      for (int j = 0; j < axes[1].taps; ++j, tap += axes[2].taps) {
        const Quotient y = axes[1].source(origins[1], j);
        const bool is_line = x.exact && y.exact;
        // After a coordinate that was rounded up, the least key has the least of the others.
        Site site{out.batch, {x.value, x.exact ? y.value : INT_MIN, is_line ? first_z : INT_MIN}};
        row = row < 0 ? list.lower_bound(site.key()) : list.lower_bound(site.key(), row);
        int next_z = is_line ? list.place_on(site, row) : INT_MAX;
        JAXOPS_NO_UNROLL
        for (int k = 0; k < axes[2].taps && !(kFoundOnly && next_z == INT_MAX); ++k) {
          const Quotient z = axes[2].source(origins[2], k);
          if (next_z < z.value) next_z = list.place_on(site, ++row);
          if (next_z < z.value) {  // the taps are dilated
            site.at[2] = z.value;
            next_z = list.place_on(site, row = list.lower_bound(site.key(), row));
          }
          if (!visit(tap + k, row, z.exact && next_z == z.value)) return;
        }
      }
    }
  }
};

}  // namespace jaxops::sparse

// Outlines that are traced once into scratch memory, for the ops that compare each shape with many
// others.
#pragma once

#include "core/ffi/call.h"
#include "geometry/outline.h"

namespace jaxops::geometry {

#ifdef __CUDACC__
// Through the read-only cache, so that the load need not wait for earlier stores.
template <typename Real>
__device__ Bounds<Real> load_bounds(const Bounds<Real>* bounds) {
  uint4 words[sizeof(Bounds<Real>) / sizeof(uint4)];
  for (int i = 0; i < sizeof(words) / sizeof(uint4); ++i)
    words[i] = __ldg(reinterpret_cast<const uint4*>(bounds) + i);
  return bit_cast<Bounds<Real>>(words);
}
#endif

// A structure of arrays, in which row `item * count + index` holds that shape.
template <typename V>
struct OutlineTable {
  using Real = typename V::Real;
  int count, points;
  Bounds<Real>* bounds;
  OutlineSummary<Real>* summaries;
  Point<Real>* corners;
  uint8_t* sources;

  OutlineTable(Call& call, const Shapes& shapes) : count(shapes.count), points(shapes.points) {
    const int64_t rows = call.items() * count;
    bounds = call.scratch<Bounds<Real>>("bounds", rows);
    summaries = call.scratch<OutlineSummary<Real>>("summaries", rows);
    corners = call.scratch<Point<Real>>("corners", rows * points);
    sources = call.scratch<uint8_t>("sources", rows * points);
  }

  JAXOPS_HD Outline<Real> outline(int64_t row) const {
    return {summaries[row], corners + row * points};
  }

  template <typename Tracer = V>
  JAXOPS_HD void trace(int64_t row, const Shapes& shapes, int64_t item, int index) const {
    const LocalOutline<Tracer> own(shapes, item, index);
    if (!Tracer::is_leader()) return;
    bounds[row] = bounds_of(own.view());
    summaries[row] = own.summary;
    for (int i = 0; i < outline_entries<V::kCapacity>(own.summary.count); ++i) {
      corners[row * points + i] = own.corners[i];
      if (!V::kHasHeight && !shapes.has_boxes()) sources[row * points + i] = own.sources[i];
    }
  }
};

}  // namespace jaxops::geometry

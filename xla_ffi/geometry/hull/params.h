// What each back end provides for convex hulls and containment. Neither is called without items.
#pragma once

#include "geometry/overlap/params.h"

namespace jaxops::geometry {

// `indices` is int32 (points): the hull's corners, and then -1. `count` is their number.
void find_hulls(const Device& device, int64_t items, const Shapes& point_sets,
                const Batched& indices, const Batched& count);

// Whether each point of p.a, which holds sets of one point, lies in each polygon of p.b.
void find_containment(const Device& device, const PairParams& p, const Batched& inside);

}  // namespace jaxops::geometry

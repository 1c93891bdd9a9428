// Convex hulls and point-in-polygon tests. A task takes one point set, or one pair of a point and a
// polygon.
#include "geometry/hull/params.h"
#include "geometry/shape_tasks.h"

namespace jaxops::geometry {
namespace {

template <typename V>
struct FindHull {
  Shapes shapes;
  Batched indices, count;

  JAXOPS_HD void operator()(int64_t item) const {
    const LocalOutline<V> hull(shapes, item);
    if (!V::is_leader()) return;
    int32_t* const out = indices.contiguous_item<int32_t>(item);
    for (int i = 0; i < shapes.points; ++i) out[i] = i < hull.summary.count ? hull.sources[i] : -1;
    *count.contiguous_item<int32_t>(item) = hull.summary.count;
  }
};

template <typename V>
struct Contains {
  using Real = typename V::Real;
  PairParams p;
  Batched result;

  JAXOPS_HD void operator()(int64_t pair) const {
    const int64_t query = pair / p.b.count, item = query / p.a.count;
    const int polygon = pair - query * p.b.count;
    const AnyFloats outline = p.b.at(item, polygon);
    const auto corner = [&](int i) { return load_point<Real>(outline, i); };
    const Point<Real> point = load_point<Real>(p.a.at(item, query - item * p.a.count), 0);
    result.data[pair] = !p.b.masked(item, polygon) && contains(corner, p.b.points, point);
  }
};

}  // namespace

void find_hulls(const Device& device, int64_t items, const Shapes& point_sets,
                const Batched& indices, const Batched& count) {
  for_each_shape<FindHull>(device, items, point_sets.data.dtype, point_sets.points, point_sets,
                           indices, count);
}

void find_containment(const Device& device, const PairParams& p, const Batched& inside) {
  dispatch_variant(p.a.data.dtype, p.points(), [&](auto variant) {
    for_each(device, p.size(), Contains<decltype(variant)>{p, inside});
  });
}

}  // namespace jaxops::geometry

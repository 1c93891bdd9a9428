// The ops in which a thread does one item from start to end. Both back ends compile this file.
#include "core/parallel/for_each.h"
#include "geometry/overlap/params.h"

namespace jaxops::geometry {
namespace {

template <typename Real>
JAXOPS_HD bool load_cotangent(const AnyFloats& numbers, int count, Real* cotangent) {
  bool live = false;
  for (int i = 0; i < count; ++i) {
    cotangent[i] = numbers.load<Real>(i);
    live |= cotangent[i] != 0;
  }
  return live;
}

template <typename Real>
JAXOPS_HD void store_nans(const AnyFloatsOut& out, int count) {
  for (int i = 0; i < count; ++i) out.store(i, kNaN<Real>);
}

template <typename V>
struct FindHull {
  Shapes shapes;
  Batched indices, count;

  JAXOPS_HD void operator()(int64_t item) const {
    const OwnOutline<typename V::Real, V::kCapacity> hull(shapes, item);
    int32_t* const out = indices.own_item<int32_t>(item);
    for (int i = 0; i < shapes.points; ++i) out[i] = i < hull.summary.count ? hull.sources[i] : -1;
    *count.own_item<int32_t>(item) = hull.summary.count;
  }
};

template <typename V>
struct FitRectangle {
  using Real = typename V::Real;
  Shapes shapes;
  Form form;
  Batched result;

  JAXOPS_HD void operator()(int64_t item) const {
    const OwnOutline<Real, V::kCapacity> hull(shapes, item);
    const AnyFloatsOut out = result.own_floats(item);
    if (hull.summary.count < 0)
      return store_nans<Real>(out, form == Form::kCorners ? 8 : kBoxNumbers);
    const Rectangle<Real> rectangle(hull.view(), form);
    if (form == Form::kCorners) {
      for (int k = 0; k < 4; ++k) store_point(out, k, rectangle.corner(k));
      return;
    }
    store_point(out, 0, rectangle.centre());
    store_point(out, 1, rectangle.size());
    out.store(4, rectangle.angle());
  }
};

template <typename V>
struct FitRectangleBackward {
  using Real = typename V::Real;
  Shapes shapes;
  Form form;
  Batched d_out, d_points;

  JAXOPS_HD void operator()(int64_t item) const {
    Real cotangent[8];
    const bool live =
        load_cotangent(d_out.floats(item), form == Form::kCorners ? 8 : kBoxNumbers, cotangent);
    const OwnOutline<Real, V::kCapacity> hull(shapes, item);
    const int corners = hull.summary.count;
    CornerGradient<Real, V::kCapacity> gradient(corners);
    gradient.spoilt = live && corners < 0;
    if (live && corners > 0)
      Rectangle<Real>(hull.view(), form).add_gradient(form, cotangent, gradient.at);
    gradient.write(shapes, item, 0, corners, hull.sources, d_points);
  }
};

template <typename Real>
struct BoxCorners {
  Shapes shapes;
  Batched result;

  JAXOPS_HD void operator()(int64_t item) const {
    const Box<Real> box(shapes.at(item, 0));
    if (!box.finite) return store_nans<Real>(result.own_floats(item), 8);
    for (int k = 0; k < 4; ++k) store_point(result.own_floats(item), k, box.centre + box.corner(k));
  }
};

template <typename Real>
struct BoxCornersBackward {
  Shapes shapes;
  Batched d_out, d_boxes;

  JAXOPS_HD void operator()(int64_t item) const {
    Real cotangent[8];
    const bool live = load_cotangent(d_out.floats(item), 8, cotangent);
    CornerGradient<Real, 4> gradient(0);
    for (int k = 0; k < 4; ++k) gradient.at[k] = {cotangent[2 * k], cotangent[2 * k + 1]};
    gradient.spoilt = live && !Box<Real>(shapes.at(item, 0)).finite;
    gradient.write(shapes, item, 0, live ? 4 : 0, nullptr, d_boxes);
  }
};

template <typename V>
struct Contains {
  using Real = typename V::Real;
  Pairs p;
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

template <typename V>
struct AlignedOverlap {
  using Real = typename V::Real;
  Pairs p;
  Batched result;

  JAXOPS_HD void operator()(int64_t item) const {
    Real value = p.masked_value;
    if (!p.a.masked(item, 0) && !p.b.masked(item, 0)) {
      const OwnOutline<Real, V::kCapacity> a(p.a, item), b(p.b, item);
      value = Overlap<Real, V::kCapacity>::of(p.measure, a.view(), b.view());
    }
    result.own_floats(item).store(0, value);
  }
};

template <typename V>
struct AlignedOverlapBackward {
  using Real = typename V::Real;
  Pairs p;
  Batched d_out, d_a, d_b;

  // One task for each gradient of each item, which shortens a small batch's wait.
  JAXOPS_HD void operator()(int64_t task) const {
    const bool second = !d_a || task >= p.items;
    const int64_t item = task < p.items ? task : task - p.items;
    const Real cotangent = d_out.floats(item).load<Real>(0);
    const OwnOutline<Real, V::kCapacity> a(p.a, item), b(p.b, item);
    const int corners = second ? b.summary.count : a.summary.count;
    CornerGradient<Real, V::kCapacity> gradient(corners);
    if (cotangent != 0 && !p.a.masked(item, 0) && !p.b.masked(item, 0)) {
      Overlap<Real, V::kCapacity>::add_gradient(p.measure, a.view(), b.view(), second, cotangent,
                                                gradient);
    }
    gradient.write(second ? p.b : p.a, item, 0, corners, second ? b.sources : a.sources,
                   second ? d_b : d_a);
  }
};

template <template <typename> class Task, typename... Fields>
void run(const Device& device, int64_t count, DType dtype, int points, const Fields&... fields) {
  dispatch_variant(dtype, points, [&](auto variant) {
    for_each(device, count, Task<decltype(variant)>{fields...});
  });
}

template <template <typename> class Task, typename... Fields>
void run(const Device& device, const Singles& p, const Fields&... fields) {
  run<Task>(device, p.items, p.shapes.data.dtype, p.shapes.points, p.shapes, fields...);
}

template <template <typename> class Task, typename... Fields>
void run_on_boxes(const Device& device, const Singles& p, const Fields&... fields) {
  dispatch_variant(p.shapes.data.dtype, p.shapes.points, [&](auto variant) {
    for_each(device, p.items, Task<typename decltype(variant)::Real>{p.shapes, fields...});
  });
}

template <template <typename> class Task, typename... Fields>
void run(const Device& device, const Pairs& p, const Fields&... fields) {
  run<Task>(device, p.size(), p.a.data.dtype, p.points(), p, fields...);
}

}  // namespace

void hulls(const Device& device, const Singles& p, const Batched& indices, const Batched& count) {
  run<FindHull>(device, p, indices, count);
}

void rectangles(const Device& device, const Singles& p, Form form, const Batched& out) {
  run<FitRectangle>(device, p, form, out);
}

void rectangles_backward(const Device& device, const Singles& p, Form form, const Batched& d_out,
                         const Batched& d_points) {
  run<FitRectangleBackward>(device, p, form, d_out, d_points);
}

void box_corners(const Device& device, const Singles& p, const Batched& out) {
  run_on_boxes<BoxCorners>(device, p, out);
}

void box_corners_backward(const Device& device, const Singles& p, const Batched& d_out,
                          const Batched& d_boxes) {
  run_on_boxes<BoxCornersBackward>(device, p, d_out, d_boxes);
}

void containment(const Device& device, const Pairs& p, const Batched& out) {
  run<Contains>(device, p, out);
}

void aligned_overlaps(const Device& device, const Pairs& p, const Batched& out) {
  run<AlignedOverlap>(device, p, out);
}

void aligned_overlaps_backward(const Device& device, const Pairs& p, const Batched& d_out,
                               const Batched& d_a, const Batched& d_b) {
  run<AlignedOverlapBackward>(device, p.items * (d_a && d_b ? 2 : 1), p.a.data.dtype, p.points(), p,
                              d_out, d_a, d_b);
}

}  // namespace jaxops::geometry

// Minimum-area rectangles of point sets, and the corners of rotated boxes. A task takes one shape.
#include "geometry/boxes/params.h"
#include "geometry/shape_tasks.h"

namespace jaxops::geometry {
namespace {

// Returns whether any of the cotangent is non-zero.
template <typename Real>
JAXOPS_HD bool load_cotangent(const AnyFloats& numbers, int count, Real* cotangent) {
  bool has_cotangent = false;
  for (int i = 0; i < count; ++i) {
    cotangent[i] = numbers.load<Real>(i);
    has_cotangent |= cotangent[i] != 0;
  }
  return has_cotangent;
}

template <typename Real>
JAXOPS_HD void store_nans(const AnyFloatsOut& out, int count) {
  for (int i = 0; i < count; ++i) out.store(i, kNaN<Real>);
}

template <typename V>
struct FitRectangle {
  using Real = typename V::Real;
  Shapes shapes;
  Form form;
  Batched result;

  JAXOPS_HD void operator()(int64_t item) const {
    const LocalOutline<V> hull(shapes, item);
    const AnyFloatsOut out = result.output_floats(item);
    if (hull.summary.count < 0) {
      if (V::is_leader()) store_nans<Real>(out, form == Form::kCorners ? 8 : kBoxNumbers);
      return;
    }
    const Rectangle<V> rectangle(hull.view(), form);
    if (!V::is_leader()) return;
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
    const bool has_cotangent =
        load_cotangent(d_out.floats(item), form == Form::kCorners ? 8 : kBoxNumbers, cotangent);
    const LocalOutline<V> hull(shapes, item);
    const int corners = hull.summary.count;
    CornerGradient<Real, V::kCapacity> gradient(corners);
    gradient.is_nan = has_cotangent && corners < 0;
    if (has_cotangent && corners > 0)
      Rectangle<V>(hull.view(), form).add_gradient(form, cotangent, gradient.at);
    if (V::is_leader()) gradient.write(shapes, item, 0, corners, hull.sources, d_points);
  }
};

template <typename Real>
struct BoxCorners {
  Shapes shapes;
  Batched result;

  JAXOPS_HD void operator()(int64_t item) const {
    const Box<Real> box(shapes.at(item, 0));
    if (!box.finite) return store_nans<Real>(result.output_floats(item), 8);
    for (int k = 0; k < 4; ++k)
      store_point(result.output_floats(item), k, box.centre + box.corner(k));
  }
};

template <typename Real>
struct BoxCornersBackward {
  Shapes shapes;
  Batched d_out, d_boxes;

  JAXOPS_HD void operator()(int64_t item) const {
    Real cotangent[8];
    const bool has_cotangent = load_cotangent(d_out.floats(item), 8, cotangent);
    const Box<Real> box(shapes.at(item, 0));
    Real* const gradient = d_boxes.contiguous_item<Real>(item);
    if (!has_cotangent || !box.finite) {
      for (int i = 0; i < kBoxNumbers; ++i) gradient[i] = has_cotangent ? kNaN<Real> : 0;
      return;
    }
    Point<Real> d_corners[4];
    for (int k = 0; k < 4; ++k) d_corners[k] = {cotangent[2 * k], cotangent[2 * k + 1]};
    box.backward(d_corners, gradient);
  }
};

template <template <typename> class Task, typename... Fields>
void for_each_box(const Device& device, int64_t items, const Shapes& boxes,
                  const Fields&... fields) {
  if (boxes.data.dtype == DType::kFloat64)
    return for_each(device, items, Task<double>{boxes, fields...});
  for_each(device, items, Task<float>{boxes, fields...});
}

}  // namespace

void fit_rectangles(const Device& device, int64_t items, const Shapes& point_sets, Form form,
                    const Batched& out) {
  for_each_shape<FitRectangle>(device, items, point_sets.data.dtype, point_sets.points, point_sets,
                               form, out);
}

void fit_rectangles_backward(const Device& device, int64_t items, const Shapes& point_sets,
                             Form form, const Batched& d_out, const Batched& d_points) {
  for_each_shape<FitRectangleBackward>(device, items, point_sets.data.dtype, point_sets.points,
                                       point_sets, form, d_out, d_points);
}

void box_corners(const Device& device, int64_t items, const Shapes& boxes, const Batched& out) {
  for_each_box<BoxCorners>(device, items, boxes, out);
}

void box_corners_backward(const Device& device, int64_t items, const Shapes& boxes,
                          const Batched& d_out, const Batched& d_boxes) {
  for_each_box<BoxCornersBackward>(device, items, boxes, d_out, d_boxes);
}

}  // namespace jaxops::geometry

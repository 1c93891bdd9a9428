// Aligned overlaps, in which each item is one pair of shapes. A task computes one pair from start
// to end.
#include "geometry/overlap/params.h"
#include "geometry/shape_tasks.h"

namespace jaxops::geometry {
namespace {

template <typename V>
struct AlignedOverlap {
  using Real = typename V::Real;
  PairParams p;
  Batched result;

  JAXOPS_HD void operator()(int64_t item) const {
    Real value = p.masked_value;
    if (!p.a.masked(item, 0) && !p.b.masked(item, 0)) {
      const LocalOutline<V> a(p.a, item), b(p.b, item);
      value = Overlap<V>::of(p.measure, a.view(), b.view());
    }
    if (V::is_leader()) result.output_floats(item).store(0, value);
  }
};

template <typename V>
struct AlignedOverlapBackward {
  using Real = typename V::Real;
  PairParams p;
  Batched d_out, d_a, d_b;

  // Each operand's gradient is a task of its own, which halves the latency of a small batch.
  JAXOPS_HD void operator()(int64_t task) const {
    const bool second = !d_a || task >= p.items;
    const int64_t item = task < p.items ? task : task - p.items;
    const Real cotangent = d_out.floats(item).load<Real>(0);
    const LocalOutline<V> a(p.a, item), b(p.b, item);
    const int corners = second ? b.summary.count : a.summary.count;
    CornerGradient<Real, V::kCapacity> gradient(corners);
    if (cotangent != 0 && !p.a.masked(item, 0) && !p.b.masked(item, 0)) {
      Overlap<V>::add_gradient(p.measure, a.view(), b.view(), second, cotangent, gradient);
    }
    if (!V::is_leader()) return;
    gradient.write(second ? p.b : p.a, item, 0, corners, second ? b.sources : a.sources,
                   second ? d_b : d_a);
  }
};

}  // namespace

void aligned_overlaps(const Device& device, const PairParams& p, const Batched& out) {
  p.dispatch([&](auto variant) {
    for_each_shape<decltype(variant)>(
        device, p.items, [&](auto own) { return AlignedOverlap<decltype(own)>{p, out}; });
  });
}

void aligned_overlaps_backward(const Device& device, const PairParams& p, const Batched& d_out,
                               const Batched& d_a, const Batched& d_b) {
  const int gradients = d_a && d_b ? 2 : 1;
  p.dispatch([&](auto variant) {
    for_each_shape<decltype(variant)>(device, p.items * gradients, [&](auto own) {
      return AlignedOverlapBackward<decltype(own)>{p, d_out, d_a, d_b};
    });
  });
}

}  // namespace jaxops::geometry

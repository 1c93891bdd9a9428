// The checked arguments of the overlap ops, and what each back end provides for them.
#pragma once

#include "core/ffi/device.h"
#include "geometry/arguments.h"
#include "geometry/overlap/math.h"

namespace jaxops::geometry {

// Every shape of `a` with every shape of `b`, in each item. An aligned call has one of each.
struct PairParams {
  int64_t items;
  DType dtype;
  Shapes a, b;
  Measure measure;
  double masked_value;  // the result for a pair in which either shape is masked

  int64_t size() const { return items * a.count * b.count; }
  int points() const { return std::max(a.points, b.points); }
  template <typename Body>
  void dispatch(Body&& body) const {
    dispatch_overlap_variant(dtype, a.kind, points(), body);
  }
  Shape result_shape(ShapeLayout layout) const {
    return layout.has_several() ? Shape{a.count, b.count} : Shape{};
  }
};

// None of these is called without pairs or gradients to compute. Gradients have the accumulator's
// dtype, and one that is not needed is absent.
void aligned_overlaps(const Device& device, const PairParams& p, const Batched& out);
void aligned_overlaps_backward(const Device& device, const PairParams& p, const Batched& d_out,
                               const Batched& d_a, const Batched& d_b);

void pairwise_overlaps(const Device& device, const PairParams& p, const Batched& out, Call& call);
// `out` is the forward IoU or IoF in the gradients' dtype, or absent. It saves intersecting each
// pair again.
void pairwise_overlaps_backward(const Device& device, const PairParams& p, const Batched& out,
                                const Batched& d_out, const Batched& d_a, const Batched& d_b,
                                Call& call);

}  // namespace jaxops::geometry

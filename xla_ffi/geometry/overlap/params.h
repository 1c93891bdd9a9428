// The checked arguments of the convex ops, and what each back end provides for them.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"
#include "geometry/boxes/min_area_rectangle.h"
#include "geometry/overlap/math.h"

namespace jaxops::geometry {

// One shape in each item.
struct Singles {
  int64_t items;
  Shapes shapes;
};

// Every shape of `a` with every shape of `b`, in each item. An aligned call has one of each.
struct Pairs {
  int64_t items;
  Shapes a, b;
  Measure measure;
  double masked_value;

  int64_t size() const { return items * a.count * b.count; }
  int points() const { return std::max(a.points, b.points); }
};

struct Suppression {
  int64_t items;
  Shapes shapes;   // a masked one neither suppresses nor is suppressed
  Batched order;   // int32 (count): the candidates as they are visited, and any other value
  Batched labels;  // int32 (count, label_words), or absent
  int label_words;
  double threshold;
  int most;                         // K
  Batched indices, kept, overflow;  // int32 (K), int32, bool

  // The candidate of this rank, or -1.
  JAXOPS_HD int candidate(int64_t item, int rank) const {
    const int index = order.item<const int32_t>(item)[rank];
    return index >= 0 && index < shapes.count ? index : -1;
  }
  JAXOPS_HD uint64_t label(int64_t item, int index) const {
    if (!labels) return 0;
    const uint32_t* words = labels.item<const uint32_t>(item) + int64_t{index} * label_words;
    return words[0] | uint64_t{words[label_words - 1]} << 32;
  }
};

// Gradients have the accumulator's dtype; one that nobody asked for is absent. No function here is
// called without items. The first group is written once, in itemwise.inl.
void hulls(const Device& device, const Singles& p, const Batched& indices, const Batched& count);
void rectangles(const Device& device, const Singles& p, Form form, const Batched& out);
void rectangles_backward(const Device& device, const Singles& p, Form form, const Batched& d_out,
                         const Batched& d_points);
void box_corners(const Device& device, const Singles& p, const Batched& out);
void box_corners_backward(const Device& device, const Singles& p, const Batched& d_out,
                          const Batched& d_boxes);
void containment(const Device& device, const Pairs& p, const Batched& out);
void aligned_overlaps(const Device& device, const Pairs& p, const Batched& out);
void aligned_overlaps_backward(const Device& device, const Pairs& p, const Batched& d_out,
                               const Batched& d_a, const Batched& d_b);

void pairwise_overlaps(const Device& device, const Pairs& p, const Batched& out, Call& call);
// `out` may be absent. If not, it has the gradients' dtype, and spares clipping the pairs again.
void pairwise_overlaps_backward(const Device& device, const Pairs& p, const Batched& out,
                                const Batched& d_out, const Batched& d_a, const Batched& d_b,
                                Call& call);
void suppress(const Device& device, const Suppression& p, Call& call);

}  // namespace jaxops::geometry

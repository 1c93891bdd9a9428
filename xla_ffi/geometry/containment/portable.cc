// The first 3-D box that holds each point. One loop prepares the boxes. In a second, a task takes a
// point through all of them, and rejects most by a square around their centre. On a GPU the lanes
// of a warp read the same box, which is one broadcast from L1.
#include "core/parallel/for_each.h"
#include "geometry/containment/params.h"

namespace jaxops::geometry {
namespace {

template <typename Real>
struct alignas(16) Square {
  Point<Real> centre;
  Real reach;  // half its side; negative for a box that holds nothing
};

template <typename Real>
struct Frame {
  Point<Real> axis, half_size;
  Real z, half_height;
};

template <typename Real>
struct BoxTable {
  Square<Real>* squares;
  Frame<Real>* frames;
};

template <typename Real>
struct PrepareBox {
  Shapes boxes;
  BoxTable<Real> table;

  JAXOPS_HD void operator()(int64_t item, int64_t index) const {
    const Box<Real, true> box(boxes.at(item, index));
    const Point<Real> half{std::abs(box.size.x) / 2, std::abs(box.size.y) / 2};
    const bool is_real = box.finite && !boxes.masked(item, index);
    const int64_t row = item * boxes.count + index;
    table.squares[row] = {box.centre, is_real ? half.x + half.y : -1};
    table.frames[row] = {box.axis, half, box.z, std::abs(box.height) / 2};
  }
};

template <typename Real>
struct FindBox {
  BoxContainmentParams p;
  BoxTable<Real> table;

  // A NaN fails every comparison, and an infinite coordinate fails the last ones.
  JAXOPS_HD void operator()(int64_t item, int64_t index) const {
    const AnyFloats numbers = p.points.floats(item);
    const Point<Real> point{numbers.load<Real>(3 * index), numbers.load<Real>(3 * index + 1)};
    const Real z = numbers.load<Real>(3 * index + 2);
    const Square<Real>* const squares = table.squares + item * p.boxes.count;
    int found = -1;
    // Downwards with no early exit, so that the loads of several boxes overlap.
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (int box = p.boxes.count - 1; box >= 0; --box) {
      const Square<Real> square = squares[box];
      const Point<Real> offset = point - square.centre;
      if (!((std::abs(offset.x) <= square.reach) & (std::abs(offset.y) <= square.reach))) continue;
      const Frame<Real>& frame = table.frames[item * p.boxes.count + box];
      if (std::abs(dot(offset, frame.axis)) <= frame.half_size.x &&
          std::abs(cross(frame.axis, offset)) <= frame.half_size.y &&
          std::abs(z - frame.z) <= frame.half_height)
        found = box;
    }
    p.indices.contiguous_item<int>(item)[index] = found;
  }
};

template <typename Real>
void find_in(const Device& device, const BoxContainmentParams& p, Call& call) {
  const int64_t rows = product({p.items, p.boxes.count});
  const BoxTable<Real> table{call.scratch<Square<Real>>("squares", rows),
                             call.scratch<Frame<Real>>("frames", rows)};
  for_each(device, p.items, p.boxes.count, PrepareBox<Real>{p.boxes, table});
  for_each(device, p.items, p.count, FindBox<Real>{p, table});
}

}  // namespace

void find_holding_boxes(const Device& device, const BoxContainmentParams& p, Call& call) {
  if (p.points.dtype == DType::kFloat64) return find_in<double>(device, p, call);
  find_in<float>(device, p, call);
}

}  // namespace jaxops::geometry

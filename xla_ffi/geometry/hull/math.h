// Exact convex hulls and containment. Every loop is bounded by the number of points.
#pragma once

#include "geometry/point.h"

namespace jaxops::geometry {

constexpr int kMaxPoints = 32;

// Andrew's monotone chain, for `find_hull` on one thread.
template <int capacity, typename Real>
JAXOPS_HD int monotone_chain(const Point<Real>* points, int count, uint8_t* corners) {
  // Sort the points by rank counting, whose loads do not wait for each other as an insertion sort's
  // do. Then drop repeated points.
  uint8_t order[capacity];
  Point<Real> sorted[capacity];
  for (int i = 0; i < count; ++i) {
    const Point<Real> own = points[i];
    int rank = 0;
    for (int j = 0; j < count; ++j) rank += (points[j] < own) | ((points[j] == own) & (j < i));
    order[rank] = i;
    sorted[rank] = own;
  }
  int distinct = 1;
  for (int i = 1; i < count; ++i) {
    if (sorted[i] == sorted[distinct - 1]) continue;
    order[distinct] = order[i];
    sorted[distinct++] = sorted[i];
  }

  // Go out along the lower chain and back along the upper one, popping points that make no left
  // turn.
  // The stack has room for every step, so even a wrong sign could not overrun it.
  uint8_t chain[2 * capacity];
  Point<Real> last{}, before{};  // the chain's end
  int size = 0, floor = 1;
  for (int step = 0; step < 2 * distinct - 1; ++step) {
    if (step == distinct) floor = size;
    const int next = step < distinct ? step : 2 * distinct - 2 - step;
    const Point<Real> point = sorted[next];
    while (size > floor && orientation(before, last, point) <= 0) {
      last = before;
      if (--size > 1) before = sorted[chain[size - 2]];
    }
    chain[size++] = next;
    before = last;
    last = point;
  }
  size = std::min(std::max(size - 1, 1), distinct);
  for (int i = 0; i < size; ++i) corners[i] = order[chain[i]];
  return size;
}

#ifdef __CUDACC__
// The mask of the group of adjacent lanes that this one belongs to.
template <int lanes>
__device__ __forceinline__ unsigned own_lanes() {
  return ((1u << lanes) - 1) << threadIdx.x % 32 / lanes * lanes;
}

// The search for the corner of the hull that follows `origin`, if that is a corner: the point with
// all others to its left, or of several such the farthest. Of repeated points it is the first.
template <typename Real>
struct NextCorner {
  Point<Real> origin, best;
  int index;

  // Returns false if the filter cannot tell whether the point is better. This has no branch, so
  // that a lane's searches overlap.
  __device__ __forceinline__ bool try_quickly(Point<Real> point, int i) {
    const FilteredCross<Real> turn(best - origin, point - origin);
    const bool is_new = !(point == origin) & !(point == best), is_first = best == origin;
    if (is_new & (is_first | (turn.is_certain & (turn.value < 0)))) best = point, index = i;
    return turn.is_certain | is_first | !is_new;
  }

  __device__ __forceinline__ void try_exactly(Point<Real> point, int i) {
    const int side = exact_orientation(origin, best, point);
    if (side < 0 || (side == 0 && (origin < best) == (best < point))) best = point, index = i;
  }
};

// Gift wrapping, for `find_hull` on several lanes. They share out the points, and find the next
// corner of each at once. Then all follow those links from the least point on.
template <int capacity, int lanes, typename Real>
__device__ __forceinline__ int wrap_together(const Point<Real>* points, int count,
                                             uint8_t* corners) {
  static_assert(capacity <= lanes * 6, "two rounds of links must fit a word");
  const unsigned lane = threadIdx.x % lanes;
  uint64_t links = 0;  // a byte for each of this lane's points
  constexpr int kAtOnce = 3;
#pragma unroll 1
  for (int round = 0; round * lanes < count; round += kAtOnce) {
    NextCorner<Real> searches[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int from = min((round + k) * lanes + int(lane), count - 1);
      searches[k] = {points[from], points[from], from};
    }
    Point<Real> next = points[0];  // each is loaded a turn ahead
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Point<Real> point = next;
      next = points[min(i + 1, count - 1)];
      bool is_decided[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) is_decided[k] = searches[k].try_quickly(point, i);
      if (is_decided[0] & is_decided[1] & is_decided[2]) continue;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (!is_decided[k]) searches[k].try_exactly(point, i);
      }
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) links |= uint64_t(searches[k].index) << (round + k) * 8;
  }
  int first = 0;
  Point<Real> least = points[0];
  for (int i = 1; i < count; ++i) {
    if (points[i] < least) least = points[i], first = i;
  }
  int size = 0, corner = first;
  do {
    corners[size++] = corner;
    corner = __shfl_sync(own_lanes<lanes>(), int(links >> corner / lanes * 8 & 0xff),
                         corner % lanes, lanes);
  } while (corner != first && size < count);
  return size;
}
#endif

// The hull of 1 to `capacity` finite points. Writes the indices of its strict corners, turning from
// +x towards +y from the least point on, and returns how many there are. Several adjacent `lanes`
// of a GPU may call it with the same points.
template <int capacity, int lanes, typename Real>
JAXOPS_HD int find_hull(const Point<Real>* points, int count, uint8_t* corners) {
#ifdef __CUDA_ARCH__
  if constexpr (lanes > 1) return wrap_together<capacity, lanes>(points, count, corners);
#endif
  return monotone_chain<capacity>(points, count, corners);
}

// Whether a polygon contains a point, by the even-odd rule. The boundary counts as inside.
// corner(i) gives the polygon's points.
template <typename Real, typename Corner>
JAXOPS_HD bool contains(const Corner& corner, int count, Point<Real> point) {
  bool odd = false, on_edge = false, finite = point.finite();
  Point<Real> a = corner(count - 1);
  for (int i = 0; i < count; ++i) {
    const Point<Real> b = corner(i);
    finite = finite && b.finite();
    const bool level = std::min(a.y, b.y) <= point.y && point.y <= std::max(a.y, b.y);
    if (finite && level && point.x <= std::max(a.x, b.x)) {
      // A ray towards +x crosses an edge that has exactly one end above the point.
      const bool spans = (a.y > point.y) != (b.y > point.y), rises = b.y > a.y;
      if (point.x < std::min(a.x, b.x)) {
        odd ^= spans;
      } else {
        const int side = orientation(a, b, point);
        on_edge |= side == 0;
        odd ^= spans && (side > 0) == rises;
      }
    }
    a = b;
  }
  return finite && (odd || on_edge);
}

}  // namespace jaxops::geometry

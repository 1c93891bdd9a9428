// Exact convex hulls and containment. Every loop is bounded by the number of points.
#pragma once

#include "geometry/point.h"

namespace jaxops::geometry {

constexpr int kMaxPoints = 32;

// Andrew's monotone chain over `count` <= capacity finite points. Writes the indices of the strict
// corners, turning from +x towards +y from the least point on, and returns how many there are.
template <int capacity, typename Real>
JAXOPS_HD int find_hull(const Point<Real>* points, int count, uint8_t* corners) {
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

// Sorts the points of each item, on the CPU.
#include <algorithm>

#include "points/tree/morton.h"

namespace jaxops::points {

// If there are more threads than items, each item is first split at medians, and its parts are
// sorted apart.
template <typename Real>
void sort_points(const Device& device, Call& call, SortRecord<Real>* records, int count) {
  constexpr MortonOrder order;
  constexpr int kLeastPart = 4096;
  const int64_t items = call.items();
  int64_t parts = 1;
  const auto place = [&](int64_t part, int64_t of) { return records + part * count / of; };
  for (; items * parts < device.threads() && count / parts >= 2 * kLeastPart; parts *= 2) {
    device.parallel_for(items * parts, [&](int64_t part) {
      std::nth_element(place(part, parts), place(2 * part + 1, 2 * parts), place(part + 1, parts),
                       order);
    });
  }
  device.parallel_for(items * parts, [&](int64_t part) {
    std::sort(place(part, parts), place(part + 1, parts), order);
  });
}

template void sort_points(const Device&, Call&, SortRecord<float>*, int);
template void sort_points(const Device&, Call&, SortRecord<double>*, int);

}  // namespace jaxops::points

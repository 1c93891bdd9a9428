// The search for origins on the CPU. A task takes one feature of one item.
#include "core/parallel/for_each.h"
#include "filtering/permutohedral/build/origins.h"

namespace jaxops::filtering {
namespace {

template <typename Real>
void find_origin(const OriginSearch& p, int64_t item, int feature) {
  const Real scale = p.scales.item<const Real>(item)[feature];
  Range<Real> range;
  for (int point = 0; is_colour(p, feature) && point < p.points; ++point) {
    range.add(p, item, feature, point);
    if (!range.is_empty() && range.origin(scale) == 0) break;
  }
  p.origins.contiguous_item<Real>(item)[feature] = range.origin(scale);
}

}  // namespace

void find_origins(const Device& device, const OriginSearch& p) {
  const auto find = p.scales.dtype == DType::kFloat64 ? find_origin<double> : find_origin<float>;
  for_each(device, p.items, p.dims, [&](int64_t item, int64_t feature) { find(p, item, feature); });
}

}  // namespace jaxops::filtering

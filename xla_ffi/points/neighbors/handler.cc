// The FFI targets of the search for neighbours, and of its distances' gradient.
#include "core/ffi/handler.h"

#include "points/neighbors/params.h"

namespace jaxops::points {
namespace {

int neighbors_of(const Buffer& indices) {
  return bounded("k", indices.item_shape(2)[1], 1, INT32_MAX);
}

void neighbors(const Device& device, Call& call) {
  call.declare({"queries", "query_mask", "points", "point_mask", "leaf_points", "leaf_indices",
                "boxes", "box_indices"},
               {"indices", "squared_distances", "overflow"});
  SearchParams p{};
  p.items = call.items();
  p.dtype = accumulator(call.operand("queries").float_dtype());
  p.queries = read_cloud(call.operand("queries"), call.operand("query_mask"), p.dtype);
  if (p.queries.dims <= kSpaceDims) {
    p.tree = read_tree(call, Buffer::kOperand, p.dtype);
  } else {
    p.points = read_cloud(call.operand("points"), call.operand("point_mask"), p.dtype);
    require(p.points.dims == p.queries.dims, "the two clouds must have as many coordinates");
  }
  p.k = neighbors_of(call.result("indices"));
  p.indices = call.result("indices").view(DType::kInt32, {p.queries.count, p.k});
  p.distances = call.result("squared_distances").view(p.dtype, {p.queries.count, p.k});
  p.excludes_self = call.attribute("exclude_self", 0, 1);
  // A search has a radius exactly if it reports overflow.
  p.has_radius = bool{call.result("overflow")};
  if (p.has_radius) {
    p.overflow = call.result("overflow").view(DType::kBool, {p.queries.count});
    p.by_index = call.attribute("by_index", 0, 1);
    const double radius = call.real_attribute("radius", 0, std::numeric_limits<double>::max());
    dispatch_real(p.dtype, [&](auto real) {
      using Real = decltype(real);
      const Real rounded = std::min<double>(radius, std::numeric_limits<Real>::max());
      p.squared_radius = Real{rounded * rounded};
    });
  }
  if (!p.indices) return;
  p.tree ? search_tree(device, call, p) : search_by_brute_force(device, p);
}

void neighbors_bwd(const Device& device, Call& call) {
  call.declare({"queries", "points", "indices", "squared_distances", "cotangent"},
               {"d_queries", "d_points"});
  GradientParams p{};
  p.items = call.items();
  p.dtype = accumulator(call.operand("queries").float_dtype());
  p.queries = read_cloud(call.operand("queries"), p.dtype);
  p.points = read_cloud(call.operand("points"), p.dtype);
  require(p.points.dims == p.queries.dims, "the two clouds must have as many coordinates");
  p.k = neighbors_of(call.operand("indices"));
  const Shape slots{p.queries.count, p.k};
  p.indices = call.operand("indices").view(DType::kInt32, slots);
  p.distances = call.operand("squared_distances").view(p.dtype, slots);
  p.cotangent = call.operand("cotangent").view(p.dtype, slots);
  p.d_queries = call.result("d_queries").optional_view(p.dtype, {p.queries.count, p.queries.dims});
  const Buffer d_points = call.result("d_points");
  p.d_points = d_points.optional_sum(p.dtype, {p.points.count, p.points.dims});
  if (p.items == 0) return device.zero(p.d_points.data, d_points.bytes());
  p.items_per_sum = d_points ? call.op_batch_size() / d_points.op_batch_size() : 1;
  distance_gradients(device, call, p);
}

JAXOPS_TARGET("jaxops_neighbors_v1", neighbors);
JAXOPS_TARGET("jaxops_neighbors_bwd_v1", neighbors_bwd);

}  // namespace
}  // namespace jaxops::points

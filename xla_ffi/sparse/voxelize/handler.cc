// The FFI targets behind voxelize, hard_voxelize and sparse_tensor.
#include "core/ffi/handler.h"

#include "sparse/arguments.h"
#include "sparse/voxelize/params.h"

namespace jaxops::sparse {
namespace {

void cells(const Device& device, Call& call) {
  call.declare({"points"}, {"cells"});
  const Buffer points = call.operand("points");
  CellParams p{};
  p.points = checked("points", points.item_shape(2)[0]);
  p.coordinates = points.view(accumulator(points.float_dtype()), {p.points, 3});
  p.cells = call.result("cells").view(DType::kInt32, {p.points, 3});
  for (int a = 0; a < 3; ++a) {
    p.origin[a] = bit_cast<double>(axis_attribute(call, "origin", a, INT64_MIN, INT64_MAX));
    p.size[a] = bit_cast<double>(axis_attribute(call, "size", a, INT64_MIN, INT64_MAX));
  }
  find_cells(device, call.items(), p);
}

void merge(const Device& device, Call& call) {
  call.declare({"coords"}, {"coords", "count", "required", "index", "rows", "segments"});
  const Buffer coords = call.operand("coords");
  const int points = checked("rows", coords.item_shape(2)[0]);
  const auto list = [&](const char* name) {
    return call.result(name).view(DType::kInt32, {points});
  };
  const MergeParams p{points,           aligned_view(coords, {points, 4}),
                      list("index"),    list("rows"),
                      list("segments"), read_new_sites(call)};
  if (checked("items", call.items()) > 0) merge_sites(device, call, p);
}

void hard_voxels(const Device& device, Call& call) {
  call.declare({"cells"}, {"sources", "coords", "counts", "index", "required"});
  const Buffer cells = call.operand("cells"), sources = call.result("sources");
  HardVoxelParams p{};
  p.points = checked("points", cells.item_shape(2)[0]);
  checked("points in the batch", product({call.items(), p.points}));
  p.clouds = bounded("the clouds", call.result("required").item_shape(1)[0], 1, kCoordinateLimit);
  p.max_voxels = call.attribute("max_voxels", 1, INT32_MAX / p.clouds);
  p.max_points = bounded("max_points", sources.item_shape(2)[1], 1, INT32_MAX / p.rows());
  for (int a = 0; a < 3; ++a) p.sides[a] = axis_attribute(call, "side", a, 0, kCoordinateLimit);
  require(product({p.clouds, p.sides[0], p.sides[1], p.sides[2]}) < int64_t{1} << 62,
          "the grids must have under 2^62 cells in all");
  p.cells = aligned_view(cells, {p.points, 4});
  p.sources = sources.view(DType::kInt32, {p.rows(), p.max_points});
  p.coords = aligned_view(call.result("coords"), {p.rows(), 4});
  p.counts = call.result("counts").view(DType::kInt32, {p.rows()});
  p.index = call.result("index").view(DType::kInt32, {p.points});
  p.required = call.result("required").view(DType::kInt32, {p.clouds});
  if (call.items() > 0) fill_hard_voxels(device, call, p);
}

JAXOPS_TARGET("jaxops_sparse_cells_v1", cells);
JAXOPS_TARGET("jaxops_sparse_hard_voxels_v1", hard_voxels);
JAXOPS_TARGET("jaxops_sparse_merge_v1", merge);

}  // namespace
}  // namespace jaxops::sparse

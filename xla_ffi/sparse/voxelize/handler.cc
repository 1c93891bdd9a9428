// The FFI targets behind voxelize and sparse_tensor.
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

JAXOPS_TARGET("jaxops_sparse_cells_v1", cells);
JAXOPS_TARGET("jaxops_sparse_merge_v1", merge);

}  // namespace
}  // namespace jaxops::sparse

// The FFI target of linear sum assignment.
#include "core/ffi/handler.h"

#include "core/ffi/limits.h"
#include "geometry/assignment/params.h"

namespace jaxops::geometry {
namespace {

void assignment(const Device& device, Call& call) {
  call.declare({"cost", "row_mask", "column_mask"}, {"row_to_column", "column_to_row", "valid"});
  const Buffer cost = call.operand("cost");
  const Shape shape = cost.item_shape(2);
  AssignmentParams p{};
  p.items = call.items();
  p.rows = checked_side("the number of rows", shape[0], 0);
  p.columns = checked_side("the number of columns", shape[1], 0);
  p.cost = cost.view(cost.float_dtype(), shape);
  p.cost.dtype = cost.dtype();
  p.row_mask = call.operand("row_mask").optional_view(DType::kBool, {p.rows});
  p.column_mask = call.operand("column_mask").optional_view(DType::kBool, {p.columns});
  p.row_to_column = call.result("row_to_column").view(DType::kInt32, {p.rows});
  p.column_to_row = call.result("column_to_row").view(DType::kInt32, {p.columns});
  p.valid = call.result("valid").view(DType::kBool, {});
  p.workspace = call.scratch<char>("workspace", product({p.items, p.workspace_bytes()}));
  if (p.items > 0) assign(device, p);
}

JAXOPS_TARGET("jaxops_assignment_v1", assignment);

}  // namespace
}  // namespace jaxops::geometry

// Linear sum assignment: the checked arguments, and what each back end provides.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::geometry {

// Each item is one problem.
struct AssignmentParams {
  int64_t items;
  int rows, columns;
  Batched cost;                          // (rows, columns)
  Batched row_mask, column_mask;         // each may be absent
  Batched row_to_column, column_to_row;  // int32
  Batched valid;
  char* workspace;  // scratch memory, of `workspace_bytes` for each item

  // For a `Workspace` of math.h; also in geometry/assignment.py.
  JAXOPS_HD int64_t workspace_bytes() const { return int64_t{40} * std::max(rows, columns); }
};

// Not called without items.
void assign(const Device& device, const AssignmentParams& p);

}  // namespace jaxops::geometry

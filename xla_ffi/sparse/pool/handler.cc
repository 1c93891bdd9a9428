// The FFI target of the segmented reduction over rows.
#include "core/ffi/handler.h"

#include "sparse/arguments.h"
#include "sparse/pool/params.h"

namespace jaxops::sparse {
namespace {

void reduce(const Device& device, Call& call) {
  call.declare({"x", "rows", "segments", "weights", "chosen"}, {"y", "residuals"});
  const Buffer x = call.operand("x"), rows = call.operand("rows"), y = call.result("y");
  const Buffer segments = call.operand("segments"), residuals = call.result("residuals");
  const Buffer weights = call.operand("weights"), chosen = call.operand("chosen");
  ReduceParams p{};
  p.reducer = static_cast<Reducer>(call.attribute("reducer", 0, int(Reducer::kFirst)));
  require(p.reducer == Reducer::kSum ? !residuals : !weights && !chosen,
          "only a sum has weights and choices, and it has no residuals");
  p.sources = checked("rows", x.item_shape(2)[0]);
  p.channels = checked("channels", x.item_shape(2)[1]);
  p.outputs = checked("rows", y.item_shape(2)[0]);
  const Shape entries = segments ? rows.item_shape(1) : Shape{p.outputs, rows.item_shape(2)[1]};
  p.entries = checked("entries", product(entries));
  p.width = segments ? 0 : checked("entries", entries[1]);
  p.x = x.view(x.float_dtype(), {p.sources, p.channels});
  p.rows = rows.view(DType::kInt32, entries);
  p.segments = segments.optional_view(DType::kInt32, entries);
  p.weights = weights.optional_view(accumulator(x.dtype()), entries);
  p.chosen = chosen.optional_view(DType::kInt32, {p.sources, p.channels});
  p.y = y.view(x.dtype(), {p.outputs, p.channels});
  if (p.reducer != Reducer::kSum) {
    p.residuals = residuals.view(DType::kInt32, {p.outputs, p.picks() ? p.channels : 1});
  }
  if (call.items() > 0) reduce_rows(device, call, p);
}

JAXOPS_TARGET("jaxops_sparse_reduce_v1", reduce);

}  // namespace
}  // namespace jaxops::sparse

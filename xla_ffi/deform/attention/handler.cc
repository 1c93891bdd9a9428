// The FFI targets of multi-scale deformable attention.
#include "core/ffi/handler.h"

#include "core/ffi/limits.h"
#include "deform/attention/params.h"

namespace jaxops::deform {
namespace {

AttentionParams read_params(const Call& call) {
  const Buffer value = call.operand("value"), locations = call.operand("locations"),
               weights = call.operand("weights");
  const Shape values = value.item_shape(3), points = weights.item_shape(3);
  AttentionParams p{};
  p.items = call.items();
  p.pixels = checked_side("the number of pixels", values[0]);
  p.heads = checked_side("the number of heads", values[1]);
  p.channels = checked_side("the number of channels", values[2]);
  checked_count("channels in all heads", {p.heads, p.channels});
  p.queries = checked_count("queries", {points[0]});
  p.points = checked_side("the number of points", points[2]);
  const DType working = accumulator(value.float_dtype());
  require(accumulator(locations.float_dtype()) == working &&
              accumulator(weights.float_dtype()) == working,
          "either all arrays are float64, or none");
  p.value = value.view(value.dtype(), values);
  p.locations = locations.view(locations.dtype(), {p.queries, p.heads, p.points, 2});
  require(!kIsCuda || p.locations.aligned(2 * byte_width(locations.dtype())),
          "the locations are not aligned");
  p.weights = weights.view(weights.dtype(), {p.queries, p.heads, p.points});
  p.mask = call.operand("mask").optional_view(DType::kBool, {p.pixels});
  p.levels = call.operand("levels").view(DType::kInt32, {p.points, 3});
  return p;
}

void attention_fwd(const Device& device, Call& call) {
  call.declare({"value", "locations", "weights", "mask", "levels"}, {"y"});
  AttentionParams p = read_params(call);
  p.y = call.result("y").view(call.operand("value").dtype(), {p.queries, p.heads, p.channels});
  if (p.items > 0 && p.queries > 0) attend(device, p);
}

void attention_bwd(const Device& device, Call& call) {
  call.declare({"value", "locations", "weights", "mask", "levels", "cotangent"},
               {"d_value", "d_locations", "d_weights"});
  AttentionParams p = read_params(call);
  const DType dtype = call.operand("value").dtype();
  const Buffer d_value = call.result("d_value"), locations = call.operand("locations"),
               weights = call.operand("weights");
  p.y = call.operand("cotangent").view(dtype, {p.queries, p.heads, p.channels});
  p.d_value = d_value.optional_view(accumulator(dtype), {p.pixels, p.heads, p.channels});
  p.d_locations =
      call.result("d_locations").optional_view(locations.dtype(), locations.item_shape());
  p.d_weights = call.result("d_weights").optional_view(weights.dtype(), weights.item_shape());
  const bool resum = call.attribute("resum", 0, 1);
  require(!resum || (d_value && dtype != DType::kFloat64),
          "only a float32 d_value can be summed again in float64");
  // This comes first, while the cache may still hold `value`.
  const bool has_rows = p.items > 0 && p.queries > 0;
  if (has_rows && (p.d_locations || p.d_weights)) point_gradients(device, p);
  device.zero(p.d_value.data, d_value.bytes());
  if (!has_rows || !p.d_value) return;
  resum ? scatter_value_gradient_with_resum(device, p, call) : scatter_value_gradient(device, p);
}

JAXOPS_TARGET("jaxops_deform_attention_fwd_v1", attention_fwd);
JAXOPS_TARGET("jaxops_deform_attention_bwd_v1", attention_bwd);

}  // namespace
}  // namespace jaxops::deform

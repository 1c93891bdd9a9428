// The FFI targets of the CRF's pointwise update.
#include "core/ffi/handler.h"

#include "filtering/checks.h"
#include "filtering/crf/update/params.h"

namespace jaxops::filtering {
namespace {

constexpr const char* kFilters[] = {"bilateral", "gaussian"};
constexpr const char* kFilterGradients[] = {"d_bilateral", "d_gaussian"};

// The logits may be absent. The two filters and their weights are either all present or all absent.
UpdateParams read_update(const Call& call, const Buffer& out) {
  const Shape shape = out.item_shape(2);
  const DType dtype = real_dtype(out);
  const Buffer weights = call.operand("weights");
  UpdateParams p{};
  p.items = call.items();
  p.classes = positive("the number of classes", shape[0], kMaxChannels);
  p.points = positive("the number of points", shape[1], 1 << 30);
  // A part has about 256 numbers, in whole warps of points. In the backward pass, the shape of
  // d_weights decides instead.
  p.parts = ceil_div(p.points, std::max(32, 256 / p.classes / 32 * 32));
  p.by_mass = call.attribute("by_mass", 0, 1);
  p.softmax = call.attribute("softmax", 0, 1);
  p.logits = call.operand("logits").optional_view(dtype, shape);
  for (int l = 0; l < 2 && weights; ++l)
    p.filtered[l] = call.operand(kFilters[l]).view(dtype, shape);
  p.weights = weights.optional_view(dtype, {2, p.classes});
  p.out = out.view(dtype, shape);
  return p;
}

void update_fwd(const Device& device, Call& call) {
  call.declare({"logits", "bilateral", "gaussian", "weights"}, {"out"});
  UpdateParams p = read_update(call, call.result("out"));
  if (p.items > 0) update(device, p);
}

void update_bwd(const Device& device, Call& call) {
  call.declare({"logits", "bilateral", "gaussian", "weights", "cotangent"},
               {"d_logits", "d_bilateral", "d_gaussian", "d_weights"});
  const bool weighted = bool(call.operand("weights"));
  for (const char* name : {"d_bilateral", "d_gaussian", "d_weights"})
    require(weighted || !call.result(name), name, " is asked for, but there are no weights");
  const Buffer cotangent = call.operand("cotangent"), d_weights = call.result("d_weights");
  UpdateParams p = read_update(call, cotangent);
  const Shape shape = cotangent.item_shape(2);
  p.d_logits = call.result("d_logits").optional_view(cotangent.dtype(), shape);
  if (weighted) p.parts = positive("the number of parts", d_weights.item_shape(3)[0], 1 << 24);
  for (int l = 0; l < 2 && weighted; ++l)
    p.d_filtered[l] = call.result(kFilterGradients[l]).view(cotangent.dtype(), shape);
  p.d_weights = d_weights.optional_view(cotangent.dtype(), {p.parts, 2, p.classes});
  device.zero(p.d_weights.data, d_weights.bytes());
  if (p.items > 0) update_backward(device, p);
}

JAXOPS_TARGET("jaxops_lattice_update_fwd_v1", update_fwd);
JAXOPS_TARGET("jaxops_lattice_update_bwd_v1", update_bwd);

}  // namespace
}  // namespace jaxops::filtering

// The FFI targets of cross_entropy.
#include "core/ffi/handler.h"

#include "core/ffi/limits.h"
#include "losses/cross_entropy/params.h"

namespace jaxops::losses {
namespace {

CrossEntropyParams read_params(const Call& call) {
  const Buffer logits = call.operand("logits"), labels = call.operand("labels"),
               weights = call.operand("weights");
  const Shape shape = logits.item_shape();
  CrossEntropyParams p{};
  p.items_per_group = call.op_batch_size();
  p.groups = call.items() / std::max<int64_t>(p.items_per_group, 1);
  p.rows = product(with_last(without_last(shape), p.items_per_group));
  p.classes = checked_side("the number of classes", shape.back());
  p.logits = logits.view(logits.float_dtype(), shape);
  require(is_integer(labels.dtype()), "labels must be integers, got ", labels.dtype());
  p.labels = labels.view(labels.dtype(), without_last(shape));
  p.weights = weights.optional_view(accumulator(logits.dtype()), {p.classes});
  require(
      logits.op_batch_size() == p.items_per_group && labels.op_batch_size() == p.items_per_group,
      "logits and labels must have the whole batch");
  require(!weights || weights.op_batch_size() == 1, "the batch must share its weights");
  p.reduced = call.attribute("reduced", 0, 1);
  p.has_ignored = call.attribute("has_ignored", 0, 1);
  p.ignored = call.attribute("ignored", INT64_MIN, INT64_MAX);
  p.invalid_is_nan = call.attribute("invalid_is_nan", 0, 1);
  p.smoothing = call.real_attribute("smoothing", 0, 1);
  return p;
}

// Checks the buffer of the rows' losses or of their totals, or its cotangent.
Batched loss_view(const Call& call, const CrossEntropyParams& p, const Buffer& buffer) {
  const Buffer logits = call.operand("logits");
  require(buffer.op_batch_size() == (p.reduced ? 1 : p.items_per_group), "a loss must have ",
          p.reduced ? "one item" : "the whole batch");
  return buffer.optional_sum(accumulator(logits.dtype()),
                             p.reduced ? Shape{kTotals} : without_last(logits.item_shape()));
}

void cross_entropy_fwd(const Device& device, Call& call) {
  call.declare({"logits", "labels", "weights"}, {"loss"});
  CrossEntropyParams p = read_params(call);
  const Buffer loss = call.result("loss");
  p.out = loss_view(call, p, loss);
  if (!p.labels || !p.out) return device.zero(p.out.data, loss.bytes());
  cross_entropy(device, p, call);
}

void cross_entropy_bwd(const Device& device, Call& call) {
  call.declare({"logits", "labels", "weights", "cotangent"}, {"d_logits"});
  CrossEntropyParams p = read_params(call);
  const Buffer logits = call.operand("logits");
  p.d_out = loss_view(call, p, call.operand("cotangent"));
  p.out = call.result("d_logits").view(logits.dtype(), logits.item_shape());
  if (p.out) cross_entropy_backward(device, p);
}

JAXOPS_TARGET("jaxops_depth_cross_entropy_fwd_v1", cross_entropy_fwd);
JAXOPS_TARGET("jaxops_depth_cross_entropy_bwd_v1", cross_entropy_bwd);

}  // namespace
}  // namespace jaxops::losses

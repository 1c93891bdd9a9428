"""Softmax cross-entropy for segmentation."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, item_type, real_attribute
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.reductions import two_stage_sum_scratch
from jaxops._src.core.scratch import ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.losses import arguments, reference


@standard_promotion
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    class_weights: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    invalid_labels: Literal["nan", "ignore"] = "nan",
    axis_name: Hashable = None,
) -> jax.Array:
    """Softmax cross-entropy over the last axis, with a gradient for the logits.

    Args:
        logits: `(..., C)`. -inf is allowed.
        labels: Integers of any dtype, `(...)`.
        class_weights: `(C,)`, constants.
        ignore_index: A label whose loss and gradient are 0, whatever the logits hold.
        label_smoothing: The share of the target that is spread over all classes, in [0, 1].
        reduction: "none", "sum", or "mean", which divides by the summed weights of the labels
            that count, and gives 0 if there are none.
        invalid_labels: What any other label outside `[0, C)` gives: "nan" as its loss and gradient,
            or "ignore". `count_invalid_labels` counts them.
        axis_name: A mapped axis over which the sum and the divisor are each added first.

    Returns:
        A scalar, or `(...)` for "none"; float64 for float64 logits, and else float32.

    Results and gradients repeat bit for bit.

    Examples:
        >>> loss = jaxops.cross_entropy(jnp.zeros((2, 4)), jnp.array([3, 255]), ignore_index=255)
        >>> round(loss.item(), 3)
        1.386
    """
    logits, (labels, ignored), weights, smoothing = arguments.check_entropy(
        logits,
        labels,
        class_weights,
        ignore_index,
        label_smoothing,
        reduction,
        invalid_labels,
        axis_name,
    )
    op = _CrossEntropy(
        "cross_entropy",
        reduced=reduction != "none",
        ignored=ignored,
        invalid_is_nan=invalid_labels == "nan",
        smoothing=smoothing,
    )
    batch = (logits, labels) if labels.ndim else (logits[None], labels[None])
    result = _differentiable_loss(op, _Operands(*batch, None if weights is None else weights[None]))
    if not op.reduced:
        return result if labels.ndim else result[0]
    loss, divisor, invalid = result[0] if axis_name is None else jax.lax.psum(result[0], axis_name)
    if reduction == "mean":
        divisor = jax.lax.stop_gradient(divisor)
        loss /= jnp.where(divisor == 0, jnp.inf, divisor)
    return loss + invalid


@standard_promotion
def count_invalid_labels(
    labels: ArrayLike, *, num_classes: int, ignore_index: int | None = None
) -> jax.Array:
    """How many labels are neither in `[0, num_classes)` nor `ignore_index`: an int32 scalar.

    Examples:
        >>> labels = jnp.array([0, 20, 255])
        >>> jaxops.count_invalid_labels(labels, num_classes=20, ignore_index=255).item()
        1
    """
    op = "count_invalid_labels"
    labels, ignored = arguments.check_labels(op, labels, ignore_index)
    last = min(checks.positive_int(op, "num_classes", num_classes) - 1, jnp.iinfo(labels.dtype).max)
    invalid = (labels < 0) | (labels > labels.dtype.type(last))
    if ignored is not None:
        invalid &= labels != labels.dtype.type(ignored)
    count = invalid.sum(dtype=jnp.int32)
    if isinstance(invalid.size, int) and invalid.size > 2**31 - 1:  # it stops at the greatest int32
        wrapped = (count < 0) | (invalid.sum(dtype=jnp.float32) > 3 * 2.0**30)
        count = jnp.where(wrapped, 2**31 - 1, count)
    return count


class _Operands(NamedTuple):
    logits: jax.Array
    labels: jax.Array
    weights: jax.Array | None


class _Loss(NamedTuple):
    # Each row's loss, or if it is reduced, the three sums that `Total` names in
    # xla_ffi/losses/cross_entropy/params.h.
    loss: jax.Array


@dataclasses.dataclass(frozen=True)
class _CrossEntropy(NativeOp[_Operands, _Loss]):
    target = "jaxops_depth_cross_entropy_fwd_v1"
    reduced: bool
    ignored: int | None
    invalid_is_nan: bool
    smoothing: float

    def attributes(self) -> dict[str, int]:
        ignored = self.ignored or 0
        return {
            "reduced": self.reduced,
            "has_ignored": self.ignored is not None,
            "ignored": ignored - 2**64 if ignored >= 2**63 else ignored,  # a uint64's bits
            "invalid_is_nan": self.invalid_is_nan,
            "smoothing": real_attribute(self.smoothing),
        }

    def result_types(self, operands: _Operands) -> _Loss:
        shape = (3,) if self.reduced else operands.labels.shape
        return _Loss(item_type(shape, accumulator(operands.logits.dtype), summed=self.reduced))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        if not self.reduced:
            return {}
        rows = batch[-1] * math.prod(operands.labels.shape)
        return two_stage_sum_scratch(math.prod(batch[:-1]), rows, self.result_types(operands).loss)


class _BackwardOperands(NamedTuple):
    forward: _Operands
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_logits: jax.Array


@dataclasses.dataclass(frozen=True)
class _CrossEntropyBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_depth_cross_entropy_bwd_v1"
    forward: _CrossEntropy

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes()

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        return _Gradients(d_logits=operands.forward.logits)


def _forward(op: _CrossEntropy, operands: _Operands) -> jax.Array:
    return call(op, operands).loss


def _backward(
    op: _CrossEntropy, _: NeedsGrad, cotangent: jax.Array, operands: _Operands
) -> Gradients:
    return gradients_of(
        call(_CrossEntropyBackward(op.name, op), _BackwardOperands(operands, cotangent))
    )


def _loss_by_reference(op: _CrossEntropy, operands: _Operands) -> jax.Array:
    """Of the three sums of a reduced loss, only the first has a derivative."""
    loss = reference.cross_entropy(
        operands.logits,
        operands.labels,
        None if operands.weights is None else operands.weights[0],
        ignore_index=op.ignored,
        label_smoothing=op.smoothing,
        reduction="sum" if op.reduced else "none",
        invalid_labels="nan" if op.invalid_is_nan else "ignore",
    )
    return jnp.pad(loss[None, None], ((0, 0), (0, 2))) if op.reduced else loss


_differentiable_loss = with_all_derivatives(_loss_by_reference)(differentiable(_forward, _backward))

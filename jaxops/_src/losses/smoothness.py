"""The edge-aware smoothness loss of a disparity map."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.reductions import two_stage_sum_scratch
from jaxops._src.core.scratch import ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.losses import arguments, reference


@with_any_batch_axes("image", "disparity")
@with_all_derivatives(reference.smoothness_loss)
@standard_promotion
def smoothness_loss(disparity: ArrayLike, image: ArrayLike, *, normalize: bool = True) -> jax.Array:
    """How rough each disparity map is away from its image's edges. Both have gradients.

    It is the mean of |Δdisparity| exp(-channel mean of |Δimage|) over horizontal neighbours, plus
    that over vertical ones.

    The batch axis N may be absent, or be several axes.

    Args:
        disparity: `(N, H, W)`.
        image: `(N, H, W, C)`.
        normalize: Divide each map by its mean + 1e-7 first.

    Returns:
        `(N,)`, in the working dtype.

    Results and gradients repeat bit for bit.

    Examples:
        >>> disparity = jnp.array([[[1.0, 3], [1, 3]]])
        >>> jaxops.smoothness_loss(disparity, jnp.zeros((1, 2, 2, 3)), normalize=False).tolist()
        [2.0]
    """
    disparity, image = arguments.check_smoothness(disparity, image, normalize=normalize)
    operands = _Operands(disparity, checks.float64_beside(image, disparity))
    summary = _differentiable_summary(_Smoothness("smoothness_loss"), operands)
    loss, mean = summary[:, 0], summary[:, 1]
    return loss / jnp.abs(mean + 1e-7) if normalize and disparity.shape[1:] != (1, 1) else loss


class _Operands(NamedTuple):
    disparity: jax.Array
    image: jax.Array


class _Summary(NamedTuple):
    summary: jax.Array  # (2,): the loss before it is normalised, and the mean disparity


@dataclasses.dataclass(frozen=True)
class _Smoothness(NativeOp[_Operands, _Summary]):
    target = "jaxops_depth_smoothness_fwd_v1"

    def result_types(self, operands: _Operands) -> _Summary:
        return _Summary(item_type((2,), operands.disparity.dtype))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        pixels = math.prod(operands.disparity.shape)
        return two_stage_sum_scratch(math.prod(batch), pixels, self.result_types(operands).summary)


class _BackwardOperands(NamedTuple):
    forward: _Operands
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_disparity: jax.Array | None
    d_image: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _SmoothnessBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_depth_smoothness_bwd_v1"
    needs_grad: NeedsGrad

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        return _Gradients(**gradient_types(self.needs_grad, **operands.forward._asdict()))


def _forward(op: _Smoothness, operands: _Operands) -> jax.Array:
    return call(op, operands).summary


def _backward(
    op: _Smoothness, needs_grad: NeedsGrad, cotangent: jax.Array, operands: _Operands
) -> Gradients:
    backward = _SmoothnessBackward(op.name, needs_grad)
    return gradients_of(call(backward, _BackwardOperands(operands, cotangent)))


_differentiable_summary = differentiable(_forward, _backward)

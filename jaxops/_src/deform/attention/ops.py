"""Multi-scale deformable attention. xla_ffi/deform/attention/params.h has the formulas."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core.autodiff import differentiable, gradients_of, named_for_checkpoints
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type, widened
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.reductions import Scatter
from jaxops._src.core.scratch import ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.deform.attention import arguments, reference
from jaxops._src.deform.attention.arguments import OP, Arrays, Levels, NumPoints, SpatialShapes


@with_any_batch_axes("value", "locations", "weights", "mask")
@standard_promotion
def deform_attention2d(
    value: ArrayLike,
    locations: ArrayLike,
    weights: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    spatial_shapes: SpatialShapes,
    num_points: NumPoints,
) -> jax.Array:
    """For each query and head, a weighted sum of bilinear samples from a feature pyramid.

    There are Q queries, M heads of D channels, S pixels on all levels, and P points on all levels.
    The batch axis N may be absent, or be several axes.

    Args:
        value: `(N, S, M, D)`: the levels one after another, each row by row. It is 0 outside them.
        locations: `(N, Q, M, P, 2)`, as (x, y). (0, 0) is the outer corner of a level's first
            pixel, and (1, 1) that of its last. The points of level 0 come first.
        weights: `(N, Q, M, P)`. No softmax is applied.
        mask: bool `(N, S)`, true for real pixels. The others count as 0, whatever they hold.
        spatial_shapes: The static `(H, W)` of each level.
        num_points: The static number of points on each level, such as `(4, 4, 4, 4)`.

    Returns:
        `(N, Q, M, D)`, in the dtype of `value`. A NaN location or a non-finite weight makes its
        query's head NaN.

    All three float arrays have gradients. It repeats bit for bit, but for the gradient of `value`
    on a GPU.

    Examples:
        >>> value = jnp.array([2.0, 4]).reshape(1, 2, 1, 1)
        >>> middle, one = jnp.full((1, 1, 1, 1, 2), 0.5), jnp.ones((1, 1, 1, 1))
        >>> levels = {"spatial_shapes": [(1, 2)], "num_points": [1]}
        >>> jaxops.deform_attention2d(value, middle, one, **levels).item()
        3.0
    """
    arrays, levels = arguments.check(value, locations, weights, mask, spatial_shapes, num_points)
    return named_for_checkpoints(OP, _attend(arrays, levels))


@with_all_derivatives(reference.attend, linear_in=("value", "weights"))
def _attend(arrays: Arrays, levels: Levels) -> jax.Array:
    return _differentiable_attention(levels, arrays)


class _Operands(NamedTuple):
    arrays: Arrays
    levels: jax.Array

    @classmethod
    def of(cls, levels: Levels, arrays: Arrays) -> "_Operands":
        return cls(arrays, jnp.asarray(levels.table()[None]))


class _Results(NamedTuple):
    y: jax.Array


@dataclasses.dataclass(frozen=True)
class _Attend(NativeOp[_Operands, _Results]):
    target = "jaxops_deform_attention_fwd_v1"

    def result_types(self, operands: _Operands) -> _Results:
        value, _, weights, _ = operands.arrays
        return _Results(item_type((weights.shape[0], *value.shape[1:]), value.dtype))


class _BackwardOperands(NamedTuple):
    forward: _Operands
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_value: jax.Array | None
    d_locations: jax.Array | None
    d_weights: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _AttendBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_deform_attention_bwd_v1"
    needs_grad: NeedsGrad
    resum: Scatter | None  # that of d_value, if its contended pixels are summed again in float64

    def attributes(self) -> dict[str, int]:
        return {"resum": self.resum is not None}

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        value, locations, weights, _ = operands.forward.arrays
        types = {"value": widened(value), "locations": locations, "weights": weights}
        return _Gradients(**gradient_types(self.needs_grad, **types))

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        return {} if self.resum is None else self.resum.resum_scratch(math.prod(batch))


def _forward(levels: Levels, arrays: Arrays) -> jax.Array:
    return call(_Attend(OP), _Operands.of(levels, arrays)).y


def _backward(
    levels: Levels, needs_grad: NeedsGrad, cotangent: jax.Array, arrays: Arrays
) -> Gradients:
    value, points = arrays.value, math.prod(arrays.weights.shape[1:])
    scatter = Scatter(value.shape[1:], accumulator(value.dtype), points, pixels_per_point=4)
    resum = scatter if "value" in needs_grad and scatter.needs_resum else None
    operands = _BackwardOperands(_Operands.of(levels, arrays), cotangent)
    return gradients_of(call(_AttendBackward(OP, needs_grad, resum), operands))


_differentiable_attention = differentiable(_forward, _backward)

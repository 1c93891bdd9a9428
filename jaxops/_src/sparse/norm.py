"""Batch norm over the live rows. xla_ffi/sparse/norm/params.h has the formulas.

It takes two native calls, for the moments and for the normalisation, so that sums over named axes
can happen between them.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core.autodiff import differentiable, differentiable_with_residuals, gradients_of
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type, real_attribute
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.sparse import arguments
from jaxops._src.sparse.records import SparseTensor, live_mask
from jaxops._src.sparse.unbatched import call_unbatched


@standard_promotion
def sparse_batch_norm(
    x: SparseTensor,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    axis_name: Hashable = None,
    residual: ArrayLike | None = None,
    relu: bool = False,
) -> tuple[SparseTensor, jax.Array, jax.Array]:
    """Normalises each channel over the live rows.

    Args:
        x: The tensor.
        scale: `(C,)`, or `None` for 1.
        bias: `(C,)`, or `None` for 0.
        mean: `(C,)`, to be used in place of the rows' own.
        var: The same. Give both or neither.
        epsilon: Added to the variance.
        axis_name: Axes of `vmap` or `shard_map` whose rows count too.
        residual: Features like those of `x`, to add to the live rows of the result.
        relu: Whether a ReLU comes last. Both steps are faster here than after the call.

    Returns:
        The tensor, with the dtype of `x`, and the mean and the biased variance that were used, in
        float32 at least. With no live row both are 0.

    Every float argument has a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> y, mean, var = jaxops.sparse_batch_norm(x)
        >>> round(mean.item(), 3), round(var.item(), 3)
        (2.5, 1.25)
    """
    op = "sparse_batch_norm"
    x = arguments.tensor(op, x)
    n = arguments.normalisation(
        op, x.features, scale, bias, mean, var, epsilon=epsilon, residual=residual, relu=relu
    )
    # Then the backward kernels follow the moments back to x themselves, which saves a pass.
    has_own_moments = n.moments is None and axis_name is None
    if n.moments is not None:
        used = moments = list(n.moments)
    else:
        stacked, own = _moments(op, LiveRows(x.features, x.count))
        moments = (
            list(stacked) if has_own_moments else _pooled(x, stacked[0], stacked[1], axis_name)
        )
        used = jax.lax.stop_gradient(list(own)) if has_own_moments else moments
    y = normalise(
        Normalise(op, n.epsilon, relu=n.relu, has_own_moments=has_own_moments),
        NormaliseOperands(
            LiveRows(x.features, x.count), NormOperands.of(n, used, x.features.dtype)
        ),
    )
    return x.replace(features=y), moments[0], moments[1]


def live_rows(
    x: SparseTensor, axis_name: Hashable = None, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    rows = jnp.clip(x.count, 0, x.capacity).astype(dtype)
    return rows if axis_name is None else jax.lax.psum(rows, axis_name)


def _pooled(
    x: SparseTensor, mean: jax.Array, var: jax.Array, axis_name: Hashable
) -> list[jax.Array]:
    share = live_rows(x, None, mean.dtype) / jnp.maximum(live_rows(x, axis_name, mean.dtype), 1)
    centre = jax.lax.psum(share * mean, axis_name)
    apart = jnp.where(share > 0, mean - centre, 0)
    return [centre, jax.lax.psum(share * (var + jnp.square(apart)), axis_name)]


class NormOperands(NamedTuple):
    mean: jax.Array
    var: jax.Array
    scale: jax.Array | None
    norm_bias: jax.Array | None
    residual: jax.Array | None

    @classmethod
    def of(
        cls, given: arguments.Normalisation, moments: Sequence[jax.Array], dtype: np.dtype
    ) -> "NormOperands":
        """The kernels take the last three in the features' `dtype`, or in its accumulator."""

        def converted(value: jax.Array | None) -> jax.Array | None:
            return (
                value if value is None or value.dtype == dtype else value.astype(accumulator(dtype))
            )

        mean, var = moments
        return cls(
            mean, var, converted(given.scale), converted(given.bias), converted(given.residual)
        )


class LiveRows(NamedTuple):
    x: jax.Array
    count: jax.Array  # type: ignore[assignment]


def _reduction_scratch(batch: Shape, x: jax.Array) -> ScratchParts:
    """For a reduction of xla_ffi/core/parallel/columns.h, with up to three numbers in a partial."""
    parts = jax.core.min_dim(x.shape[0] // 8 + 1, 256)
    return {
        "partials": Part(math.prod(batch), parts * x.shape[1] * 3 * accumulator(x.dtype).itemsize)
    }


class _Moments(NamedTuple):
    mean: jax.Array
    var: jax.Array  # biased


@dataclasses.dataclass(frozen=True)
class _FindMoments(NativeOp[LiveRows, _Moments]):
    target = "jaxops_sparse_moments_v1"

    def result_types(self, operands: LiveRows) -> _Moments:
        each = item_type(operands.x.shape[1:], accumulator(operands.x.dtype))
        return _Moments(each, each)

    def scratch_parts(self, platform: Platform, batch: Shape, operands: LiveRows) -> ScratchParts:
        return _reduction_scratch(batch, operands.x)


def _moments_forward(op: str, rows: LiveRows) -> tuple[jax.Array, _Moments]:
    """Returns both stacked, for their cotangent, and apart, for the calls that follow."""
    moments = call_unbatched(_FindMoments(op), rows)
    return jnp.stack(moments), moments


def _moments_with_residuals(
    op: str, rows: LiveRows
) -> tuple[tuple[jax.Array, _Moments], jax.Array]:
    stacked, moments = _moments_forward(op, rows)
    return (stacked, moments), moments.mean


def _moments_backward(
    op: str, _: NeedsGrad, cotangent: jax.Array, rows: LiveRows, mean: jax.Array
) -> Gradients:
    """d x = (d_mean + 2 d_var (x - mean)) / n, in the n live rows."""
    x, count = rows
    d_mean, d_var = cotangent / jnp.clip(count, 1, x.shape[0])
    return {
        "x": jnp.where(live_mask(x.shape[0], count)[:, None], d_mean + 2 * d_var * (x - mean), 0)
    }


def _plain_moments(op: str, rows: LiveRows) -> jax.Array:
    """The stacked moments in plain JAX, for their higher derivatives."""
    live, dtype = live_mask(rows.x.shape[0], rows.count)[:, None], accumulator(rows.x.dtype)
    x, size = jnp.where(live, rows.x, 0).astype(dtype), jnp.maximum(live.sum(dtype=dtype), 1)
    mean = x.sum(0) / size
    return jnp.stack([mean, jnp.square(jnp.where(live, x - mean, 0)).sum(0) / size])


_moments = with_all_derivatives(_plain_moments)(
    differentiable_with_residuals(_moments_forward, _moments_with_residuals, _moments_backward)
)


class NormaliseOperands(NamedTuple):
    rows: LiveRows
    norm: NormOperands


class _Results(NamedTuple):
    y: jax.Array


@dataclasses.dataclass(frozen=True)
class Normalise(NativeOp[NormaliseOperands, _Results]):
    target = "jaxops_sparse_norm_fwd_v1"
    epsilon: float
    relu: bool
    has_own_moments: bool  # so that d_x includes what reaches x through the mean and the variance

    def attributes(self) -> dict[str, int]:
        return {"epsilon": real_attribute(self.epsilon), "relu": self.relu}

    def result_types(self, operands: NormaliseOperands) -> _Results:
        return _Results(y=operands.rows.x)


class _BackwardOperands(NamedTuple):
    forward: NormaliseOperands
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_x: jax.Array | None
    d_mean: jax.Array | None  # this and the next are always computed
    d_var: jax.Array | None
    d_scale: jax.Array | None
    d_norm_bias: jax.Array | None
    d_residual: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _NormaliseBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_sparse_norm_bwd_v1"
    forward: Normalise
    needs_grad: NeedsGrad

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes() | {"has_own_moments": self.forward.has_own_moments}

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        rows, norm = operands.forward
        return _Gradients(
            **gradient_types((*self.needs_grad, "mean", "var"), x=rows.x, **norm._asdict())
        )

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        return _reduction_scratch(batch, operands.forward.rows.x)


def forward(op: Normalise, operands: NormaliseOperands) -> jax.Array:
    return call_unbatched(op, operands).y


def backward(
    op: Normalise, needs_grad: NeedsGrad, cotangent: jax.Array, operands: NormaliseOperands
) -> Gradients:
    given = _BackwardOperands(operands, cotangent)
    return gradients_of(call_unbatched(_NormaliseBackward(op.name, op, needs_grad), given))


def _plain_normalise(op: Normalise, operands: NormaliseOperands) -> jax.Array:
    """`forward` in plain JAX, for its higher derivatives."""
    rows, (mean, var, scale, bias, residual) = operands
    if op.has_own_moments:
        mean, var = _plain_moments(op.name, rows)
    live = live_mask(rows.x.shape[0], rows.count)[:, None]
    y = (jnp.where(live, rows.x, 0).astype(mean.dtype) - mean) * jax.lax.rsqrt(var + op.epsilon)
    y = y if scale is None else y * scale
    y += sum(term for term in (bias, residual) if term is not None)
    return jnp.where(live, jax.nn.relu(y) if op.relu else y, 0)


normalise = with_all_derivatives(_plain_normalise)(differentiable(forward, backward))

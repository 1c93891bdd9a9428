"""Batch norm over the live rows. Sums over named axes happen between its two native calls."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.autodiff import differentiable
from jaxops._core.primitive import Arrays
from jaxops._core.promotion import standard_promotion
from jaxops.sparse import calls, shapes
from jaxops.sparse.records import SparseTensor


def live_rows(x: SparseTensor, axis_name: Any = None, dtype: Any = jnp.float32) -> jax.Array:
    rows = jnp.clip(x.count, 0, x.capacity).astype(dtype)
    return rows if axis_name is None else jax.lax.psum(rows, axis_name)


def _moments_forward(op: str, x: jax.Array, count: jax.Array) -> Any:
    """Both are stacked for their cotangent, and apart for the calls that follow."""
    moments = calls.call(calls.Moments(op), x, count)
    return jnp.stack(moments), *moments


def _moments_backward(op: str, wanted: Any, cotangent: jax.Array, *saved: Any) -> Arrays:
    x, count, mean, _ = saved
    d_mean, d_var = cotangent / jnp.clip(count, 1, x.shape[0])
    is_live = jnp.arange(x.shape[0], dtype=jnp.int32)[:, None] < count
    return jnp.where(is_live, d_mean + 2 * d_var * (x - mean), 0), None


def backward(op: calls.Normalise, wanted: Any, dy: jax.Array, *operands: Any) -> Arrays:
    op = calls.NormaliseBackward(**vars(op), wanted=wanted)
    d_x, *rest = calls.call(op, *operands, dy)
    return d_x, None, *rest


_moments = differentiable(_moments_forward, _moments_backward, saves=True)
_normalise = differentiable(lambda op, *operands: calls.call(op, *operands)[0], backward)


def _pooled(x: SparseTensor, mean: jax.Array, var: jax.Array, axis_name: Any) -> list[jax.Array]:
    share = live_rows(x, None, mean.dtype) / jnp.maximum(live_rows(x, axis_name, mean.dtype), 1)
    centre = jax.lax.psum(share * mean, axis_name)
    apart = jnp.where(share > 0, mean - centre, 0)
    return [centre, jax.lax.psum(share * (var + jnp.square(apart)), axis_name)]


def last_operands(n: shapes.Normalisation, dtype: Any) -> list[Any]:
    """Scale, bias and residual. Kernels take them in the features' dtype or its accumulator."""
    return [
        value if value is None or value.dtype == dtype else value.astype(checks.accumulator(dtype))
        for value in (n.scale, n.bias, n.residual)
    ]


@standard_promotion
def sparse_batch_norm(
    x: SparseTensor,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    mean: jax.Array | None = None,
    var: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    axis_name: Any = None,
    residual: jax.Array | None = None,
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
    x = shapes.tensor(op, x)
    n = shapes.normalisation(op, x.features, scale, bias, mean, var, epsilon, residual, relu)
    # Then the backward kernels follow the moments back to x themselves, which saves a pass.
    has_own_moments = n.moments is None and axis_name is None
    if n.moments is not None:
        used = moments = list(n.moments)
    else:
        stacked, *own = _moments(op, x.features, x.count)
        moments = (
            list(stacked) if has_own_moments else _pooled(x, stacked[0], stacked[1], axis_name)
        )
        used = jax.lax.stop_gradient(own) if has_own_moments else moments
    y = _normalise(
        calls.Normalise(op, n.epsilon, n.relu, has_own_moments),
        x.features,
        x.count,
        *used,
        *last_operands(n, x.features.dtype),
    )
    return x.replace(features=y), moments[0], moments[1]

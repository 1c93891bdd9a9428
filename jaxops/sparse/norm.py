"""Batch norm over the live rows, in plain JAX: XLA fuses it with the activations around it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops.sparse import shapes
from jaxops.sparse.records import SparseTensor


def _total(value: jax.Array, axis_name: Any) -> jax.Array:
    return value if axis_name is None else jax.lax.psum(value, axis_name)


def live_rows(x: SparseTensor, axis_name: Any) -> jax.Array:
    return _total(jnp.clip(x.count, 0, x.capacity).astype(jnp.float32), axis_name)


def _statistics(x: SparseTensor, values: jax.Array, axis_name: Any) -> tuple[jax.Array, jax.Array]:
    rows = jnp.maximum(_total(jnp.clip(x.count, 0, x.capacity).astype(values.dtype), axis_name), 1)
    mean = _total(values.sum(0), axis_name) / rows
    # Squares about a fixed centre, less that of the mean's distance from it: the variance with all
    # its derivatives, but with one pass fewer in the gradient.
    centre = jax.lax.stop_gradient(mean)
    squares = jnp.square(jnp.where(x.mask[:, None], values - centre, 0)).sum(0)
    return mean, _total(squares, axis_name) / rows - jnp.square(mean - centre)


def sparse_batch_norm(
    x: SparseTensor,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    mean: jax.Array | None = None,
    var: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    axis_name: Any = None,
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

    Returns:
        The tensor, with the dtype of `x`, and the mean and the biased variance that were used, in
        float32 at least. With no live row both are 0.
    """
    op = "sparse_batch_norm"
    x = shapes.tensor(op, x)
    epsilon = checks.real_number(op, "epsilon", epsilon, 0, 1e30)
    if (mean is None) != (var is None):
        raise ValueError(f"{op}: give both mean and var, or neither.")
    dtype, given = checks.accumulator(x.features.dtype), []
    for name, value in {"scale": scale, "bias": bias, "mean": mean, "var": var}.items():
        value = shapes.per_channel(op, name, value, x.features.shape[1])
        given.append(None if value is None else value.astype(dtype))
    factor, shift, centre, spread = given

    is_live = x.mask[:, None]
    values = jnp.where(is_live, x.features, 0).astype(dtype)
    if centre is None or spread is None:
        centre, spread = _statistics(x, values, axis_name)
    gain = jax.lax.rsqrt(spread + epsilon) * (1 if factor is None else factor)
    y = (values - centre) * gain + (0 if shift is None else shift)
    return x.replace(features=jnp.where(is_live, y, 0).astype(x.features.dtype)), centre, spread

"""Reductions over rows. Their gradients gather too, so they repeat bit for bit."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.autodiff import differentiable
from jaxops._core.checks import accumulator
from jaxops._core.primitive import Arrays
from jaxops._core.rows import take_rows
from jaxops.sparse import calls


def _sum(op: str, outputs: Any, x: jax.Array, rows: jax.Array, **more: Any) -> jax.Array:
    operands = (more.get(name) for name in ("segments", "weights", "chosen"))
    return calls.call(calls.Reduce(op, "sum", outputs), x, rows, *operands)[0]


def _forward(op: calls.Reduce, x: jax.Array, rows: jax.Array, segments: Any, _: Any) -> Any:
    return tuple(calls.call(op, x, rows, segments, None, None))


def _backward(op: calls.Reduce, wanted: Any, dy: jax.Array, *saved: Any) -> Arrays:
    x, _, _, reverse, notes = saved
    if op.reducer == "mean":
        dy, notes = dy.astype(accumulator(dy.dtype)) / jnp.maximum(notes, 1), None
    return _sum(op.name, x.shape[0], dy, reverse, chosen=notes), None, None, None


_reduce = differentiable(_forward, _backward, saves=True)


def over_table(op: str, reducer: str, x: jax.Array, table: Any, reverse: Any) -> jax.Array:
    """`reverse` is the table from the outputs back to the rows of `x`."""
    return _reduce(calls.Reduce(op, reducer, table.shape[0]), x, table, None, reverse)[0]


def over_segments(
    op: str, reducer: str, outputs: Any, x: jax.Array, rows: Any, segments: Any, index: jax.Array
) -> jax.Array:
    """Row `rows[i]` of `x` goes to output `segments[i]`, which ascend; row j goes to `index[j]`."""
    return _reduce(calls.Reduce(op, reducer, outputs), x, rows, segments, index[:, None])[0]


def moved(op: str, x: jax.Array, index: jax.Array, outputs: Any) -> tuple[jax.Array, jax.Array]:
    """Moves row i of `x` to `index[i]`, unless that is -1. Also returns where each came from."""
    (table,) = calls.call(calls.Reverse(op, outputs), index[:, None])
    return over_table(op, "sum", x, table, index[:, None]), table[:, 0]


def _blend_forward(op: str, x: jax.Array, weights: jax.Array, table: jax.Array) -> jax.Array:
    return _sum(op, table.shape[0], x, table, weights=weights)


def _blend_backward(op: str, wanted: Any, dy: jax.Array, *operands: Any) -> Arrays:
    x, weights, table = operands
    d_x = d_weights = None
    if wanted[0]:
        outputs = jnp.zeros_like(table) + jnp.arange(table.shape[0], dtype=jnp.int32)[:, None]
        segments, rows, factors = jax.lax.sort((table.ravel(), outputs.ravel(), weights.ravel()))
        d_x = _sum(op, x.shape[0], dy, rows, segments=segments, weights=factors)
    if wanted[1]:
        corners = take_rows(x, table.ravel()).reshape(*table.shape, x.shape[1])
        d_weights = (corners.astype(weights.dtype) * dy[:, None]).sum(-1)
    return d_x, d_weights, None


blend = differentiable(_blend_forward, _blend_backward)
"""`(op, x, weights, table)`: weighted sums of rows of `x`, which outputs may share in any way."""

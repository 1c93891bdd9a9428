"""Segmented reductions over rows. Their gradients gather too, so they repeat bit for bit.

xla_ffi/sparse/pool/params.h describes the one native call behind them.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.core.autodiff import differentiable, differentiable_with_residuals
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.rows import take_rows
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.sparse import maps
from jaxops._src.sparse.unbatched import call_unbatched, int32

_REDUCERS = ("sum", "mean", "max", "first")  # in the order of `Reducer` there
_CHUNK_ENTRIES = 128  # as `kChunk` in portable.cc there


def over_table(
    op: str, reducer: str, x: jax.Array, table: jax.Array, reverse: jax.Array
) -> jax.Array:
    """Reduces the rows that each row of `table` names. `reverse` is the reversed table."""
    return _reduce(_Reduce(op, reducer, table.shape[0]), _Arguments(_Operands(x, table), reverse))


def over_segments(
    op: str,
    reducer: str,
    outputs: int,
    x: jax.Array,
    rows: jax.Array,
    segments: jax.Array,
    index: jax.Array,
) -> jax.Array:
    """Row `rows[i]` of `x` goes to output `segments[i]`, which ascend; row j goes to `index[j]`."""
    return _reduce(
        _Reduce(op, reducer, outputs), _Arguments(_Operands(x, rows, segments), index[:, None])
    )


def moved(op: str, x: jax.Array, index: jax.Array, outputs: int) -> tuple[jax.Array, jax.Array]:
    """Moves row i of `x` to `index[i]`, unless that is -1. Also returns where each came from."""
    table = maps.reverse(op, index[:, None], outputs)
    return over_table(op, "sum", x, table, index[:, None]), table[:, 0]


def blend(op: str, x: jax.Array, weights: jax.Array, table: jax.Array) -> jax.Array:
    """Weighted sums of the rows of `x` that `table` names, which outputs may share in any way."""
    return _blend(op, _Operands(x, table, weights=weights))


class _Operands(NamedTuple):
    x: jax.Array
    rows: jax.Array
    segments: jax.Array | None = None
    weights: jax.Array | None = None
    chosen: jax.Array | None = None


class _Results(NamedTuple):
    y: jax.Array
    residuals: jax.Array | None  # a mean's count, or the row that each element came from


@dataclasses.dataclass(frozen=True)
class _Reduce(NativeOp[_Operands, _Results]):
    target = "jaxops_sparse_reduce_v1"
    reducer: str
    outputs: int

    def attributes(self) -> dict[str, int]:
        return {"reducer": _REDUCERS.index(self.reducer)}

    def result_types(self, operands: _Operands) -> _Results:
        channels = operands.x.shape[1]
        residuals = int32(self.outputs, 1 if self.reducer == "mean" else channels)
        y = item_type((self.outputs, channels), operands.x.dtype)
        return _Results(y, None if self.reducer == "sum" else residuals)

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        if operands.segments is None:
            return {}
        x, items, chunks = (
            operands.x,
            math.prod(batch),
            operands.segments.shape[0] // _CHUNK_ENTRIES,
        )
        return {
            "segment_starts": Part(items, 4 * (self.outputs + 1)),
            "chunk_partials": Part(items, chunks * x.shape[1] * 2 * accumulator(x.dtype).itemsize),
        }


def _sum(op: str, outputs: int, operands: _Operands) -> jax.Array:
    return call_unbatched(_Reduce(op, "sum", outputs), operands).y


class _Arguments(NamedTuple):
    operands: _Operands
    reverse: jax.Array  # for each row of x, the outputs that it goes to


def _forward_with_residuals(op: _Reduce, given: _Arguments) -> _Results:
    return call_unbatched(op, given.operands)


def _forward(op: _Reduce, given: _Arguments) -> jax.Array:
    return call_unbatched(op, given.operands).y


def _backward(
    op: _Reduce, _: NeedsGrad, dy: jax.Array, given: _Arguments, residuals: jax.Array | None
) -> Gradients:
    """A row gets the cotangents of its outputs: over their counts, or where it was chosen."""
    if op.reducer == "mean" and residuals is not None:
        dy, residuals = dy.astype(accumulator(dy.dtype)) / jnp.maximum(residuals, 1), None
    return {
        "x": _sum(
            op.name, given.operands.x.shape[0], _Operands(dy, given.reverse, chosen=residuals)
        )
    }


def _linear_arguments(op: _Reduce, given: _Arguments) -> tuple[str, ...]:
    return () if op.reducer == "max" else ("x",)


def _take_maxima(op: _Reduce, given: _Arguments) -> jax.Array:
    """A maximum as a gather of the elements that the kernel chooses, for its higher derivatives."""
    chosen = call_unbatched(op, jax.lax.stop_gradient(given.operands)).residuals
    assert chosen is not None
    return take_rows(given.operands.x.T, chosen.T).T


_reduce = with_all_derivatives(_take_maxima, linear_in=_linear_arguments)(
    differentiable_with_residuals(_forward, _forward_with_residuals, _backward)
)


def _blend_forward(op: str, operands: _Operands) -> jax.Array:
    return _sum(op, operands.rows.shape[0], operands)


def _blend_backward(
    op: str, needs_grad: NeedsGrad, dy: jax.Array, operands: _Operands
) -> Gradients:
    """d x[row] is the sum of weight * dy over its uses, and d weight = dot(x[row], dy)."""
    x, table, weights = operands.x, operands.rows, operands.weights
    assert weights is not None
    gradients = {}
    if "x" in needs_grad:
        outputs = jnp.zeros_like(table) + jnp.arange(table.shape[0], dtype=jnp.int32)[:, None]
        segments, rows, factors = jax.lax.sort((table.ravel(), outputs.ravel(), weights.ravel()))
        gradients["x"] = _sum(op, x.shape[0], _Operands(dy, rows, segments, factors))
    if "weights" in needs_grad:
        corners = take_rows(x, table.ravel()).reshape(*table.shape, x.shape[1])
        gradients["weights"] = (corners.astype(weights.dtype) * dy[:, None]).sum(-1)
    return gradients


_blend = with_all_derivatives(None, linear_in=("x", "weights"))(
    differentiable(_blend_forward, _blend_backward)
)

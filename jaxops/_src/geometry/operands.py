"""Prepares geometry arguments for a native call, whose batch is their leading axes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._src.core.batch_axes import with_rank
from jaxops._src.core.checks import accumulator
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Shape, Tree
from jaxops._src.geometry.arguments import Pair
from jaxops._src.geometry.kinds import UPRIGHT_BOXES, Kind


def with_batch_axis(function: Callable[[jax.Array], Tree], array: jax.Array, kind: Kind) -> Tree:
    """Applies `function` to an array with at least one leading axis, as a native call needs."""
    if array.ndim > kind.axes:
        return function(array)
    return jax.tree.map(lambda result: result[0], function(array[None]))


def batched_pair(pair: Pair, leading: Shape, kind: Kind, *, aligned: bool) -> Pair:
    """Gives all four arrays as many leading axes, and the masks an entry for each shape."""
    rank = max(len(leading), 1) + (not aligned)

    def batched_mask(mask: jax.Array | None, shapes: jax.Array) -> jax.Array | None:
        if mask is None:
            return None
        mask = with_rank(mask, rank)
        return (
            mask if aligned else jnp.broadcast_to(mask, (*mask.shape[:-1], shapes.shape[rank - 1]))
        )

    first = with_rank(pair.first, rank + kind.axes)
    second = with_rank(pair.second, rank + kind.axes)
    return Pair(
        first, second, batched_mask(pair.first_mask, first), batched_mask(pair.second_mask, second)
    )


def outline_table_scratch(items: int, kind: Kind, *operands: jax.Array) -> ScratchParts:
    """An `OutlineTable` of xla_ffi/geometry/outline_table.h for the shapes of each operand."""
    real = accumulator(operands[0].dtype).itemsize
    shapes = sum(operand.shape[0] for operand in operands)
    bounds = {"bounds": Part(items, 4 * real * shapes, pieces=len(operands))}
    if kind is UPRIGHT_BOXES:  # which are their own bounds
        return bounds
    corners = sum(o.shape[0] * (kind.outline_entries or o.shape[1]) for o in operands)
    return bounds | {
        "summaries": Part(items, 4 * real * shapes, pieces=len(operands)),
        "corners": Part(items, 2 * real * corners, pieces=len(operands)),
        "sources": Part(items, corners, pieces=len(operands)),
    }

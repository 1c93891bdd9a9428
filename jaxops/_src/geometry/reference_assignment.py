"""Linear sum assignment in plain JAX, by the Hungarian method with potentials.

It sums in float32 unless x64 is on, and among ties it may choose otherwise than the native op.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.promotion import standard_promotion
from jaxops._src.geometry import arguments
from jaxops._src.geometry.records import Assignment


@standard_promotion
def linear_sum_assignment(
    cost: ArrayLike, row_mask: ArrayLike | None = None, column_mask: ArrayLike | None = None
) -> Assignment:
    """`jaxops.linear_sum_assignment` in plain JAX."""
    cost, row_mask, column_mask = arguments.check_assignment(cost, row_mask, column_mask)
    *leading, rows, columns = cost.shape
    masks = [
        jnp.broadcast_to(True if mask is None else mask, (*leading, size))
        for mask, size in ((row_mask, rows), (column_mask, columns))
    ]
    if not rows or not columns:
        none = [jnp.full(mask.shape, -1, jnp.int32) for mask in masks]
        return Assignment(none[0], none[1], jnp.ones(leading, bool))
    cost = jax.lax.stop_gradient(cost).astype(jax.dtypes.canonicalize_dtype(np.float64))
    solve = jnp.vectorize(_solve, signature="(n,m),(n),(m)->(n),(m),()")
    return Assignment._make(solve(cost, *masks))


def _solve(cost: jax.Array, rows: jax.Array, columns: jax.Array) -> tuple[jax.Array, ...]:
    is_real = rows[:, None] & columns[None]
    is_sane = ~(is_real & ~(cost > -np.inf)).any()
    cost = jnp.where(is_real & is_sane, cost, np.inf)
    # Every entry of the shorter side is matched, so only that side's search has anything to do.
    is_wide = rows.sum() <= columns.sum()
    wide, tall = _match(cost, rows & is_wide), _match(cost.T, columns & ~is_wide)
    is_valid = is_sane & wide.is_valid & tall.is_valid
    row_to_column = jnp.where(is_wide, wide.column_of, tall.row_of)
    column_to_row = jnp.where(is_wide, wide.row_of, tall.column_of)
    return jnp.where(is_valid, row_to_column, -1), jnp.where(is_valid, column_to_row, -1), is_valid


class _Matching(NamedTuple):
    column_of: jax.Array
    row_of: jax.Array
    u: jax.Array  # the potentials of the rows
    v: jax.Array  # and of the columns
    is_valid: jax.Array


class _Tree(NamedTuple):
    """An alternating tree of tight edges, which grows from a free row."""

    matching: _Matching
    has_row: jax.Array
    has_column: jax.Array
    slack: jax.Array  # each column's least reduced cost from a row of the tree
    parent: jax.Array  # and that row
    row: jax.Array  # the newest, or -1 once a free column is reached
    column: jax.Array


def _match(cost: jax.Array, wanted: jax.Array) -> _Matching:
    """Matches all the `wanted` rows."""
    u, v = jnp.zeros_like(cost[:, 0]), jnp.zeros_like(cost[0])
    column_of, row_of = (jnp.full_like(side, -1, jnp.int32) for side in (u, v))
    order = jnp.argsort(~wanted).astype(jnp.int32)

    def grow(tree: _Tree) -> _Tree:
        m, has_row = tree.matching, tree.has_row.at[tree.row].set(True)
        reduced = cost[tree.row] - m.u[tree.row] - m.v
        is_better = ~tree.has_column & (reduced < tree.slack)
        slack = jnp.where(is_better, reduced, tree.slack)
        outside = jnp.where(tree.has_column, np.inf, slack)
        column, delta = outside.argmin().astype(jnp.int32), outside.min()
        m = m._replace(
            u=jnp.where(has_row, m.u + delta, m.u),
            v=jnp.where(tree.has_column, m.v - delta, m.v),
            is_valid=jnp.isfinite(delta),
        )
        parent = jnp.where(is_better, tree.row, tree.parent)
        has_column = tree.has_column.at[column].set(True)
        return _Tree(m, has_row, has_column, slack - delta, parent, m.row_of[column], column)

    def flip(tree: _Tree) -> _Tree:
        m, row = tree.matching, tree.parent[tree.column]
        flipped = m._replace(
            column_of=m.column_of.at[row].set(tree.column), row_of=m.row_of.at[tree.column].set(row)
        )
        return tree._replace(matching=flipped, column=m.column_of[row])

    def add_row(index: jax.Array, m: _Matching) -> _Matching:
        root = order[index]
        tree = _Tree(m, u != 0, v != 0, v + np.inf, row_of, root, root)
        tree = jax.lax.while_loop(lambda t: t.matching.is_valid & (t.row >= 0), grow, tree)
        return jax.lax.while_loop(
            lambda t: t.matching.is_valid & (t.column >= 0), flip, tree
        ).matching

    start = _Matching(column_of, row_of, u, v, (u == 0).all())
    matching: _Matching = jax.lax.fori_loop(0, wanted.sum(), add_row, start)
    return matching

"""Gathers the rows that a search has chosen."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.rows import take_rows
from jaxops._src.core.sharding import whole_items


@standard_promotion
def take_neighbors(x: ArrayLike, indices: ArrayLike, *, fill_value: ArrayLike = 0) -> jax.Array:
    """Gathers a row of `x` for each slot of `knn` or `ball_query`, and fills the empty slots.

    Args:
        x: `(..., N, *row)`, of any dtype. Its leading axes may have size 1.
        indices: Integers, `(..., M, k)`. Any index outside `[0, N)` fills.
        fill_value: A scalar.

    Returns:
        `(..., M, k, *row)`, with the dtype of `x`.

    Examples:
        >>> jaxops.take_neighbors(jnp.array([5, 6, 7]), jnp.array([[2, 0], [1, -1]])).tolist()
        [[7, 5], [6, 0]]
    """
    op = "take_neighbors"
    x, indices = checks.array(op, "x", x), checks.int_array(op, "indices", indices)
    rank = indices.ndim - 2
    leading = zip(x.shape[:rank], indices.shape, strict=False)
    if rank < 0 or x.ndim <= rank or any(ours not in (theirs, 1) for ours, theirs in leading):
        raise ValueError(
            f"{op}: indices must be (..., M, k) and x (..., N, ...), with the same leading axes; "
            f"got indices {indices.shape} and x {x.shape}. For rows that a whole batch shares, "
            "give x leading axes of size 1, as in x[None]."
        )
    slots = whole_items(indices, rank).reshape(
        *indices.shape[:rank], indices.shape[-2] * indices.shape[-1]
    )
    rows = take_rows(whole_items(x, rank), slots, fill_value=fill_value)
    return jnp.reshape(rows, (*indices.shape, *x.shape[rank + 1 :]))

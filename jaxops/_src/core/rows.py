"""Gathering by indices that are padded with -1."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.promotion import standard_promotion


@standard_promotion
def take_rows(x: ArrayLike, index: ArrayLike, *, fill_value: ArrayLike = 0) -> jax.Array:
    """Gathers rows of `x`, and fills where the index is -1, which JAX's own indexing would wrap.

    Args:
        x: `(..., N, *row)`, of any dtype.
        index: Integers, `(..., K)`. Its other axes lead `x` too, where they may have size 1
            for rows that the batch shares. Any index outside `[0, N)` fills.
        fill_value: A scalar.

    Returns:
        `(..., K, *row)`, with the dtype of `x`.

    Examples:
        >>> jaxops.take_rows(jnp.array([5, 6, 7]), jnp.array([2, -1])).tolist()
        [7, 0]
    """
    x, index = checks.array("take_rows", "x", x), checks.int_array("take_rows", "index", index)
    axis = index.ndim - 1
    if 0 < x.ndim <= axis:  # it has too few axes for those of a batch
        x = jnp.expand_dims(x, range(axis))
    leading = zip(x.shape[:axis], index.shape[:axis], strict=False)
    if axis < 0 or x.ndim == 0 or any(ours not in (theirs, 1) for ours, theirs in leading):
        raise ValueError(
            f"take_rows: index must be (..., K) and x (..., N, ...), with the same leading axes; "
            f"got index {index.shape} and x {x.shape}. For rows that a whole batch shares, give x "
            "leading axes of size 1, as in x[None]."
        )
    rows, fill = x.shape[axis], jnp.asarray(fill_value, x.dtype)
    if rows == 0:
        return jnp.broadcast_to(fill, (*index.shape, *x.shape[index.ndim :]))
    if index.dtype.itemsize < 4:  # or N might not fit it
        index = index.astype(jnp.int32)
    index = jnp.expand_dims(index, range(index.ndim, x.ndim))
    found = (index >= 0) & (index < rows)
    # The gradient drops an index past the end. With 0 there, all padding would contend for one row.
    taken = jnp.take_along_axis(x, jnp.where(found, index, rows), axis, mode="fill", fill_value=0)
    return jnp.where(found, taken, fill)

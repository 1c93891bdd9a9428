"""Gathering by indices that are padded with -1."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.buffers import as_jax_arrays
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import ceil_div

# A float32 sum of so many like terms drifts by less than 10⁻⁴.
_BLOCK_INDICES = 4096
# Each block copies all rows. With so many indices for each, the copies are small beside the result.
_LEAST_INDICES_PER_ROW = 32


@standard_promotion
def take_rows(x: ArrayLike, index: ArrayLike, *, fill_value: ArrayLike = 0) -> jax.Array:
    """Gathers rows of `x`, and fills where the index is -1, which JAX's own indexing would wrap.

    Args:
        x: `(..., N, *row)`, of any dtype.
        index: Integers, `(..., K)`. Its other axes lead `x` too, where they may have size 1
            for rows that the batch shares. Any index outside `[0, N)` fills.
        fill_value: A scalar.

    Returns:
        `(..., K, *row)`, with the dtype of `x`. Its gradient is summed in float32 or better.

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
    found = (index >= 0) & (index < rows)
    taken = _gather_rows(*as_jax_arrays((x, index, found)))
    return jnp.where(jnp.expand_dims(found, range(index.ndim, x.ndim)), taken, fill)


def _gather(x: jax.Array, index: jax.Array, found: jax.Array) -> jax.Array:
    axis = index.ndim - 1
    # The gradient drops an index past the end. With 0 there, all padding would contend for one row.
    index = jnp.expand_dims(jnp.where(found, index, x.shape[axis]), range(index.ndim, x.ndim))
    return jnp.take_along_axis(x, index, axis, mode="fill", fill_value=0)


_gather_rows = jax.custom_jvp(_gather)


@_gather_rows.defjvp
def _gather_rows_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """y[k] = x[index[k]], so the transpose of this rule is d_x[n] = Σ dy[k] over index[k] = n.

    The tangent is widened so that this sum is float32 or better. The values are not, since a
    conversion could change the bits of a NaN.
    """
    (x, index, found), tangent = primals, tangents[0]
    if jnp.issubdtype(x.dtype, jnp.floating):
        tangent = tangent.astype(checks.accumulator(x.dtype))
    taken = _gather(*_copied_for_blocks(tangent, index), found)
    return _gather_rows(x, index, found), taken.astype(x.dtype)


def _copied_for_blocks(x: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """If few rows are read very often, gives each block of the indices a copy of them to read.

    The gradient then sums each block apart, and adds those sums, so that no sum is long.
    """
    axis = index.ndim - 1
    rows, count = x.shape[axis], index.shape[axis]
    if not (isinstance(rows, int) and isinstance(count, int)):
        return x, index
    blocks = min(count // _BLOCK_INDICES, count // (_LEAST_INDICES_PER_ROW * rows))
    if blocks < 2:
        return x, index
    copies = jnp.tile(x, (blocks, *[1] * (x.ndim - axis - 1)))
    first_rows = jnp.arange(count, dtype=index.dtype) // ceil_div(count, blocks) * rows
    return copies, index + jnp.expand_dims(first_rows, range(axis))

"""Moving rows: pruning a tensor, and converting it to and from a dense array."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core.per_axis import Ints
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.rows import take_rows
from jaxops._src.sparse import arguments, grid, reduction
from jaxops._src.sparse.records import SparseTensor, StrideLike


@standard_promotion
def sparse_prune(x: SparseTensor, keep: ArrayLike, *, capacity: int | None = None) -> SparseTensor:
    """Keeps the live rows where `keep`, bool `(N,)`, is true. The capacity is by default N.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_prune(x, x.features[:, 0] > 2).features.ravel().tolist()
        [3.0, 4.0, 0.0, 0.0]
    """
    op = "sparse_prune"
    x = arguments.tensor(op, x)
    keep = arguments.flags(op, "keep", keep, (x.capacity,)) & x.mask
    capacity = arguments.size(op, "capacity", capacity, x.capacity)
    features, rows, count, required = _compact(op, x.features, keep, capacity)
    coords, overflow = take_rows(x.coords, rows, fill_value=-1), x.overflow | (required > count)
    return SparseTensor(features, coords, count, overflow, x.stride, x.spatial_shape, required)


@standard_promotion
def sparse_to_dense(
    x: SparseTensor,
    *,
    batch_size: int,
    spatial_shape: Ints | None = None,
    allow_overflow: bool = False,
) -> jax.Array:
    """`(batch_size, X, Y, Z, C)`, with zeros in the absent cells.

    The shape is by default the tensor's. The axes are the reverse of `grid_sample`'s coordinates.
    The result and its gradient are NaN if `x.overflow` is set, or if a row lies outside, as one
    with a negative coordinate does. With `allow_overflow=True` such rows are ignored.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_to_dense(x, batch_size=2).shape
        (2, 4, 1, 1, 1)
    """
    op = "sparse_to_dense"
    x = arguments.tensor(op, x)
    cells = arguments.dense_cells(op, x, batch_size, spatial_shape)
    y, _ = reduction.moved(op, x.features, grid.cell_index(x, cells), math.prod(cells))
    overflow = x.overflow | grid.has_rows_outside(x, cells)
    return grid.mark_overflow(
        op, y.reshape(*cells, y.shape[1]), overflow, allow_overflow=allow_overflow
    )


@standard_promotion
def sparse_from_dense(
    dense: ArrayLike, mask: ArrayLike | None = None, *, capacity: int, stride: StrideLike = 1
) -> SparseTensor:
    """The cells of `(B, X, Y, Z, C)` where `mask` is true; by default, where a channel is not 0.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.eye(2).reshape(1, 2, 2, 1, 1), capacity=3)
        >>> x.coords.tolist()
        [[0, 0, 0, 0], [0, 1, 1, 0], [-1, -1, -1, -1]]
    """
    op = "sparse_from_dense"
    dense, mask = arguments.dense(op, dense, mask)
    capacity, stride = (
        arguments.size(op, "capacity", capacity),
        arguments.tensor_stride(op, "stride", stride),
    )
    flat = dense.reshape(mask.size, dense.shape[4])
    features, rows, count, required = _compact(op, flat, mask.ravel(), capacity)
    coords = grid.cell_coords(rows, mask.shape)
    return SparseTensor(features, coords, count, required > count, stride, mask.shape[1:], required)


def _compact(op: str, features: jax.Array, keep: jax.Array, capacity: int) -> tuple[jax.Array, ...]:
    """Returns the kept rows, where each came from, their count, and their count before the cut."""
    index = jnp.where(keep, jnp.cumsum(keep, dtype=jnp.int32) - 1, -1)
    required = keep.sum(dtype=jnp.int32)
    return (
        *reduction.moved(op, features, index, capacity),
        jnp.minimum(required, capacity),
        required,
    )

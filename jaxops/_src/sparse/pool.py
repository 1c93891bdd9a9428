"""Pooling over windows, and over whole batch items."""

import jax
import jax.numpy as jnp

from jaxops._src.core import checks
from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.sparse import arguments, grid, map_builder, map_plan, maps, reduction
from jaxops._src.sparse.records import KernelMap, SparseTensor


@standard_promotion
def sparse_pool3d(
    x: SparseTensor,
    kmap: KernelMap | None = None,
    *,
    window_shape: Ints | None = None,
    reduce: str = "max",
    strides: Ints = 1,
    padding: PaddingLike | None = None,
    kernel_dilation: Ints = 1,
    sites: str = "floor",
    capacity: int | None = None,
) -> SparseTensor:
    """The "max", "mean" or "sum" of the inputs that are present in each window; 0 if none is.

    `window_shape` is required without a map, and `kmap=down.T` unpools. The other options are as in
    `sparse_conv3d`. A maximum passes NaN on, and its gradient goes to the lowest winning row.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_pool3d(x, window_shape=(3, 1, 1)).features.ravel().tolist()
        [2.0, 3.0, 4.0, 4.0]
    """
    op = "sparse_pool3d"
    x, reduce = arguments.tensor(op, x), checks.choice(op, "reduce", reduce, arguments.POOLS)
    options = map_plan.Options(strides, padding, kernel_dilation, sites, capacity)
    kmap = maps.builder.resolve(op, x, kmap, window_shape, options)
    tables = (maps.table_of(op, way) for way in (kmap, kmap.T))
    return map_builder.output(x, kmap, reduction.over_table(op, reduce, x.features, *tables))


@standard_promotion
def sparse_global_pool(
    x: SparseTensor, *, batch_size: int, reduce: str = "mean", allow_overflow: bool = False
) -> jax.Array:
    """`(batch_size, C)`: the "max", "mean" or "sum" of the rows of each batch index.

    The result and its gradient are NaN if `x.overflow` is set, or if a row has a higher index than
    `batch_size` allows. With `allow_overflow=True` they are numbers, and such rows are ignored.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_global_pool(x, batch_size=1).item()
        2.5
    """
    op = "sparse_global_pool"
    x, reduce = arguments.tensor(op, x), checks.choice(op, "reduce", reduce, arguments.POOLS)
    outputs = arguments.size(op, "batch_size", batch_size)
    batch, rows = (
        jnp.where(x.mask, jnp.minimum(x.coords[:, 0], outputs), outputs),
        jnp.arange(x.capacity, dtype=jnp.int32),
    )
    y = reduction.over_segments(op, reduce, outputs, x.features, rows, batch, batch)
    is_unsorted = (batch[1:] < batch[:-1]).any()
    return grid.mark_overflow(
        op,
        y,
        x.overflow | grid.has_rows_outside(x, (outputs,)) | is_unsorted,
        allow_overflow=allow_overflow,
    )

"""The public sparse ops. Their values and gradients repeat bit for bit on one device."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.invalid import mark_invalid
from jaxops._core.promotion import standard_promotion
from jaxops._core.rows import take_rows
from jaxops.sparse import calls, convolution, geometry, grid, maps, reduction, shapes
from jaxops.sparse.records import Geometry, KernelMap, SparseTensor


def _merge(op: str, m: shapes.Merge) -> tuple[SparseTensor, jax.Array]:
    coords, lost = grid.admitted(m.coords, m.mask, m.spatial_shape)
    coords, count, required, index, rows, segments = calls.call(calls.Merge(op, m.capacity), coords)
    features = reduction.over_segments(op, m.reduce, m.capacity, m.features, rows, segments, index)
    overflow = lost | (required > count)
    return SparseTensor(
        features, coords, count, overflow, m.stride, m.spatial_shape, required
    ), index


def _cells(op: str, cloud: shapes.Cloud) -> jax.Array:
    """The coords of each point's cell."""
    native = calls.Cells(op, tuple(cloud.origin.tolist()), tuple(cloud.cell_size.tolist()))
    return grid.with_batch(cloud, calls.call(native, jax.lax.stop_gradient(cloud.points))[0])


def _bare(op: str, array: jax.Array, overflow: jax.Array, allow_overflow: Any) -> jax.Array:
    """A result that cannot carry the flag shows it as NaN, and so does its gradient."""
    is_allowed = checks.choice(op, "allow_overflow", allow_overflow, (True, False))
    return array if is_allowed else mark_invalid(op, array, overflow)


@standard_promotion
def sparse_tensor(
    features: jax.Array,
    coords: jax.Array,
    mask: jax.Array | None = None,
    *,
    capacity: int | None = None,
    spatial_shape: Any = None,
    stride: Any = 1,
    reduce: str = "mean",
) -> tuple[SparseTensor, jax.Array]:
    """Sorts rows by their sites, and merges those that share one.

    Args:
        features: `(P, C)`.
        coords: Signed integers `(P, 4)`, as (batch, x, y, z). A negative batch index drops its row.
            An index of 2³⁰ or more, or a coordinate outside [-2³⁰, 2³⁰), also sets `overflow`.
        mask: bool `(P,)`: the rows to use.
        capacity: The rows of the result; by default P.
        spatial_shape: The sides of the grid. Sites outside it are cropped, with no flag.
        stride: The original voxels that a cell spans.
        reduce: "mean", "sum", "max", or "first" for the lowest input row.

    Returns:
        The tensor, and int32 `(P,)`: the row of each input, or -1 if it was dropped. JAX's own
        indexing wraps -1 to the last row, and `take_rows` gives zeros there, so check `overflow`.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> coords = jnp.array([[0, 5, 0, 0], [0, 1, 0, 0], [0, 5, 0, 0]])
        >>> x, index = jaxops.sparse_tensor(jnp.array([[1.0], [7], [3]]), coords)
        >>> x.features.tolist(), index.tolist()
        ([[7.0], [2.0], [0.0]], [1, 0, 1])
    """
    op = "sparse_tensor"
    return _merge(
        op, shapes.merge(op, features, coords, mask, capacity, spatial_shape, stride, reduce)
    )


@standard_promotion
def voxelize(
    points: jax.Array,
    features: jax.Array,
    batch_index: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    voxel_size: Any,
    origin: Any = 0.0,
    capacity: int | None = None,
    spatial_shape: Any = None,
    reduce: str = "mean",
) -> tuple[SparseTensor, jax.Array]:
    """`sparse_tensor` on the cells `floor((points - origin) / voxel_size)`, as NumPy rounds them.

    `points` is `(P, 3)`, and `batch_index` `(P,)`. An unmasked point that is not finite, or lies
    over 2³⁰ cells away, is dropped and sets `overflow`. Only `features` has a gradient. To take
    a result back to the points, use `devoxelize` with `method="nearest"`, which shows an overflow.

    For map coordinates, pass a NumPy float64 array and an `origin` near it: the origin is
    subtracted before the points become float32. One too large for their dtype is refused.

    The features keep their dtype. Results and gradients repeat bit for bit.

    Examples:
        >>> points = jnp.array([[0.1, 0, 0], [0.4, 0, 0], [0.6, 0, 0]])
        >>> x, index = jaxops.voxelize(points, jnp.ones((3, 1)), voxel_size=0.5)
        >>> int(x.count), index.tolist()
        (2, [0, 0, 1])
    """
    op = "voxelize"
    cloud = shapes.cloud(op, points, batch_index, mask, voxel_size, origin, (1, 1, 1))
    coords = _cells(op, cloud)
    return _merge(op, shapes.merge(op, features, coords, mask, capacity, spatial_shape, 1, reduce))


@standard_promotion
def devoxelize(
    x: SparseTensor,
    points: jax.Array,
    batch_index: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    voxel_size: Any,
    origin: Any = 0.0,
    method: str = "linear",
    normalize: bool = True,
    allow_overflow: bool = False,
) -> jax.Array:
    """Reads a tensor at points, with gradients for its features and for the points.

    Args:
        x: The tensor. Its cells have the size `voxel_size * x.stride`, and values at their centres.
        points: `(P, 3)`.
        batch_index: Integers `(P,)`.
        mask: bool `(P,)`: the points to read. The others give 0.
        voxel_size: As in `voxelize`.
        origin: As in `voxelize`. A strided layer with an odd kernel moves the centres of the cells,
            which a lower origin undoes.
        method: "linear" blends the eight cells around a point, and "nearest" reads its own.
        normalize: Whether to divide by the weight of the cells that are present.
        allow_overflow: Whether to return numbers if `x.overflow` is set. Otherwise the result is
            all NaN then, and so is its gradient.

    Returns:
        `(P, C)`: 0 where no cell is present, and NaN for an unmasked point that is not finite.

    The result has the features' dtype. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.devoxelize(x, jnp.array([[1.0, 0.5, 0.5]]), voxel_size=1).item()
        1.5
    """
    op = "devoxelize"
    x = shapes.tensor(op, x)
    cloud = shapes.cloud(op, points, batch_index, mask, voxel_size, origin, x.stride)
    is_linear, normalize = shapes.interpolation(op, cloud.points, method, normalize)
    cells, weights = grid.first_corners(cloud) if is_linear else (_cells(op, cloud), None)
    side, ones = 2 if is_linear else 1, (1, 1, 1)
    corners = Geometry((side, side, side), ones, ((0, 0),) * 3, ones, "target")
    cells, count = jnp.where(cloud.mask[:, None], cells, -1), jnp.int32(cells.shape[0])
    table, disorder = calls.call(calls.Table(op, corners, False), x.coords, x.count, cells, count)
    weights = jnp.ones(table.shape) if weights is None else weights
    weights = grid.corner_weights(weights, table >= 0, normalize and is_linear)
    y = reduction.blend(op, x.features, weights.astype(checks.accumulator(x.features.dtype)), table)
    return _bare(op, grid.mark_bad_points(cloud, y), x.overflow | disorder, allow_overflow)


@standard_promotion
def sparse_kernel_map(
    x: SparseTensor,
    target: SparseTensor | None = None,
    *,
    kernel_size: Any,
    strides: Any = 1,
    padding: Any = None,
    kernel_dilation: Any = 1,
    sites: str = "floor",
    transpose: bool = False,
    capacity: int | None = None,
    output_shape: Any = None,
) -> KernelMap:
    """Finds the pairs of rows that a convolution or a pooling joins, for several layers to share.

    The options are those of `sparse_conv3d`, or with `transpose` those of
    `sparse_conv3d_transpose`. In either direction the output may take the sites of a `target`. The
    tensors' features are not used.

    It has no gradient, and repeats bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_kernel_map(x, kernel_size=(3, 1, 1)).neighbors[:2].tolist()
        [[-1, 0, 1], [0, 1, 2]]
    """
    options = geometry.Options(strides, padding, kernel_dilation, sites, capacity, output_shape)
    return convolution.builder.record(x, target, kernel_size, transpose, options)


@standard_promotion
def sparse_conv3d(
    x: SparseTensor,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    kmap: KernelMap | None = None,
    *,
    strides: Any = 1,
    padding: Any = None,
    kernel_dilation: Any = 1,
    sites: str = "floor",
    capacity: int | None = None,
    feature_group_count: int = 1,
    precision: Any = None,
) -> SparseTensor:
    """`lax.conv_general_dilated` on the zero-filled grid, read at the output sites.

    Args:
        x: The tensor.
        kernel: `(Kx, Ky, Kz, Cin // groups, Cout)`, with the dtype of the features.
        bias: `(Cout,)`, likewise.
        kmap: From `sparse_kernel_map`. It sets the next five options, which must be left alone.
        strides: One int or three.
        padding: `None` centres the kernel as far as it can while it covers its own stride. Or
            "VALID", "SAME", an int, three, or three (lo, hi).
        kernel_dilation: One int or three.
        sites: "floor" makes the sites `coords // strides`, and so at stride 1 keeps those of `x`: a
            submanifold convolution. "window" makes every site that the kernel reaches.
        capacity: The rows of the result; by default those of `x`. It is required with "window" if
            windows overlap. If it is too small, the result's `overflow` is set.
        feature_group_count: As in `lax`.
        precision: As in `lax.dot`: on a GPU, float32 is multiplied as TF32 unless it is "highest".

    The result has the features' dtype. Features, kernel and bias have gradients. Results and
    gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_conv3d(x, jnp.ones((3, 1, 1, 1, 1))).features.ravel().tolist()
        [3.0, 6.0, 9.0, 7.0]
    """
    op = "sparse_conv3d"
    x = shapes.tensor(op, x)
    weights = shapes.weights(op, x, kernel, bias, feature_group_count)
    options = geometry.Options(strides, padding, kernel_dilation, sites, capacity)
    kmap = convolution.builder.resolve(op, x, kmap, weights.size, options)
    return convolution.convolve(op, x, weights, kmap, precision)


@standard_promotion
def sparse_conv3d_transpose(
    x: SparseTensor,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    target: SparseTensor | None = None,
    kmap: KernelMap | None = None,
    *,
    strides: Any = 1,
    padding: Any = None,
    kernel_dilation: Any = 1,
    capacity: int | None = None,
    output_shape: Any = None,
    feature_group_count: int = 1,
    precision: Any = None,
) -> SparseTensor:
    """The pairs of `sparse_conv3d` in reverse, from coarse sites to fine. Taps are not flipped.

    With a `target`, or with `kmap=down.T`, the result has the sites of a finer tensor: the inverse
    convolution of a U-Net. Otherwise it is generative: it makes every site that has a pair, inside
    `output_shape` (by default `x.spatial_shape * strides`), and `capacity` is required. The other
    arguments are as in `sparse_conv3d`.

    The result has the features' dtype. Features, kernel and bias have gradients. Results and
    gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> y = jaxops.sparse_conv3d_transpose(x, jnp.ones((2, 1, 1, 1, 1)), strides=2, capacity=8)
        >>> y.features.ravel().tolist()
        [1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0]
    """
    op = "sparse_conv3d_transpose"
    x = shapes.tensor(op, x)
    weights = shapes.weights(op, x, kernel, bias, feature_group_count)
    options = geometry.Options(strides, padding, kernel_dilation, "floor", capacity, output_shape)
    kmap = convolution.builder.resolve(op, x, kmap, weights.size, options, target, upwards=True)
    return convolution.convolve(op, x, weights, kmap, precision)


@standard_promotion
def sparse_pool3d(
    x: SparseTensor,
    kmap: KernelMap | None = None,
    *,
    window_shape: Any = None,
    reduce: str = "max",
    strides: Any = 1,
    padding: Any = None,
    kernel_dilation: Any = 1,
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
    x, reduce = shapes.tensor(op, x), checks.choice(op, "reduce", reduce, shapes.POOLS)
    options = geometry.Options(strides, padding, kernel_dilation, sites, capacity)
    kmap = convolution.builder.resolve(op, x, kmap, window_shape, options)
    tables = (convolution.table_of(op, way) for way in (kmap, kmap.T))
    return maps.output(x, kmap, reduction.over_table(op, reduce, x.features, *tables))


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
    x, reduce = shapes.tensor(op, x), checks.choice(op, "reduce", reduce, shapes.POOLS)
    outputs = shapes.size(op, "batch_size", batch_size)
    batch, rows = (
        jnp.where(x.mask, jnp.minimum(x.coords[:, 0], outputs), outputs),
        jnp.arange(x.capacity, dtype=jnp.int32),
    )
    y = reduction.over_segments(op, reduce, outputs, x.features, rows, batch, batch)
    is_unsorted = (batch[1:] < batch[:-1]).any()
    return _bare(op, y, x.overflow | grid.loses_rows(x, (outputs,)) | is_unsorted, allow_overflow)


def _compact(op: str, features: jax.Array, keep: jax.Array, capacity: Any) -> tuple[Any, ...]:
    """The rows to keep, where each came from, their count, and their number before the cut."""
    index = jnp.where(keep, jnp.cumsum(keep, dtype=jnp.int32) - 1, -1)
    required = keep.sum(dtype=jnp.int32)
    return (
        *reduction.moved(op, features, index, capacity),
        jnp.minimum(required, capacity),
        required,
    )


@standard_promotion
def sparse_prune(x: SparseTensor, keep: jax.Array, *, capacity: int | None = None) -> SparseTensor:
    """Keeps the live rows where `keep`, bool `(N,)`, is true. The capacity is by default N.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_prune(x, x.features[:, 0] > 2).features.ravel().tolist()
        [3.0, 4.0, 0.0, 0.0]
    """
    op = "sparse_prune"
    x = shapes.tensor(op, x)
    keep = shapes.flags(op, "keep", keep, (x.capacity,)) & x.mask
    capacity = shapes.size(op, "capacity", capacity, x.capacity)
    features, rows, count, required = _compact(op, x.features, keep, capacity)
    coords, overflow = take_rows(x.coords, rows, fill_value=-1), x.overflow | (required > count)
    return SparseTensor(features, coords, count, overflow, x.stride, x.spatial_shape, required)


@standard_promotion
def sparse_add(a: SparseTensor, b: SparseTensor, *, capacity: int | None = None) -> SparseTensor:
    """Adds two tensors over the union of their sites. The capacity is by default the sum of theirs.

    For tensors with the same sites, `a.replace(features=a.features + b.features)` is faster.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_add(x, x, capacity=4).features.ravel().tolist()
        [2.0, 4.0, 6.0, 8.0]
    """
    op = "sparse_add"
    rows, overflow = shapes.summands(op, a, b, capacity)
    y, _ = _merge(op, rows)
    return y.replace(overflow=y.overflow | overflow)


@standard_promotion
def sparse_to_dense(
    x: SparseTensor, *, batch_size: int, spatial_shape: Any = None, allow_overflow: bool = False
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
    x = shapes.tensor(op, x)
    cells = shapes.dense_cells(op, x, batch_size, spatial_shape)
    y, _ = reduction.moved(op, x.features, grid.cell_index(x, cells), math.prod(cells))
    overflow = x.overflow | grid.loses_rows(x, cells)
    return _bare(op, y.reshape(*cells, y.shape[1]), overflow, allow_overflow)


@standard_promotion
def sparse_from_dense(
    dense: jax.Array, mask: jax.Array | None = None, *, capacity: int, stride: Any = 1
) -> SparseTensor:
    """The cells of `(B, X, Y, Z, C)` where `mask` is true; by default, where a channel is not 0.

    The features keep their dtype, and have a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.eye(2).reshape(1, 2, 2, 1, 1), capacity=3)
        >>> x.coords.tolist()
        [[0, 0, 0, 0], [0, 1, 1, 0], [-1, -1, -1, -1]]
    """
    op = "sparse_from_dense"
    dense, mask = shapes.dense(op, dense, mask)
    capacity, stride = (
        shapes.size(op, "capacity", capacity),
        shapes.tensor_stride(op, "stride", stride),
    )
    flat = dense.reshape(mask.size, dense.shape[4])
    features, rows, count, required = _compact(op, flat, mask.ravel(), capacity)
    coords = grid.cell_coords(rows, mask.shape)
    return SparseTensor(features, coords, count, required > count, stride, mask.shape[1:], required)

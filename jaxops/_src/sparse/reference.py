"""The sparse ops in plain JAX: sorts, bisections, gathers and segment sums.

These leave out some extremes. They compute sites in int32, so a coordinate times a stride must fit
in it. On a GPU they need not repeat bit for bit, since they add with scatters, and a point on a
face may fall into the next cell, since XLA's division is not exact there. The NaN of an overflow
goes back even through a cotangent of 0. And they keep a copy of the features for each pooled tap.
"""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks, nans
from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.precision import resolved_precision
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.rows import take_rows
from jaxops._src.core.types import PrecisionLike
from jaxops._src.sparse import arguments, grid, map_builder, map_plan
from jaxops._src.sparse.records import (
    Geometry,
    KernelMap,
    Lengths,
    Rulebook,
    SparseTensor,
    StrideLike,
)

_LAST = np.iinfo(np.int32).max


def _precedes(a: jax.Array, b: jax.Array) -> jax.Array:
    less = a[..., 3] < b[..., 3]
    for axis in (2, 1, 0):
        less = jnp.where(a[..., axis] == b[..., axis], less, a[..., axis] < b[..., axis])
    return less


def _find(x: SparseTensor, coords: jax.Array) -> jax.Array:
    """The row of `x` that has each of these sites, or -1."""
    padded = jnp.where(x.mask[:, None], x.coords, _LAST)
    padded = jnp.pad(padded, ((0, 1), (0, 0)), constant_values=_LAST)
    row = jnp.zeros_like(coords[..., 0])
    for bit in reversed(range(x.capacity.bit_length())):
        probe = jnp.minimum(row + (1 << bit), x.capacity + 1)
        row = jnp.where(_precedes(padded[probe - 1], coords), probe, row)
    return jnp.where((padded[row] == coords).all(-1) & (row < x.count), row, -1)


def _is_disordered(x: SparseTensor) -> jax.Array:
    unsorted = (x.mask[1:] & ~_precedes(x.coords[:-1], x.coords[1:])).any()
    illegal = (x.mask & ~grid.is_legal(x.coords)).any()
    return unsorted | illegal | (x.count < 0) | (x.count > x.capacity)


def _unique(coords: jax.Array, capacity: int) -> tuple[jax.Array, ...]:
    """The distinct rows with a batch index of 0 or more: coords, count, required and index."""
    coords = jnp.where(coords[:, :1] >= 0, coords, _LAST)
    *columns, order = jax.lax.sort(
        (*coords.T, jnp.zeros_like(coords[:, 0]) + jnp.arange(len(coords))), num_keys=4
    )
    coords = jnp.stack(columns, 1)
    is_live = coords[:, 0] != _LAST
    is_new = (coords != jnp.roll(coords, 1, 0)).any(1).at[:1].set(True) & is_live
    row, required = jnp.cumsum(is_new, dtype=jnp.int32) - 1, is_new.sum(dtype=jnp.int32)
    row = jnp.where(is_live & (row < capacity), row, -1)
    index = jnp.zeros_like(row).at[order].set(row)
    return _placed(coords, row, capacity, -1), jnp.minimum(required, capacity), required, index


def _placed(rows: jax.Array, index: jax.Array, size: int, fill: int = 0) -> jax.Array:
    empty = jnp.full((size + 1, *rows.shape[1:]), fill, rows.dtype)
    return empty.at[jnp.where(index < size, index, -1)].set(rows)[:size]


def _offsets(g: Geometry) -> np.ndarray:
    """p - strides * q for each tap, with a column of zeros for the batch."""
    taps = np.array(list(itertools.product(*map(range, g.size))))
    return np.pad(taps * g.dilation - g.lows, ((0, 0), (1, 0))).astype(np.int32)


def _sites(plan: map_plan.Plan, x: SparseTensor) -> map_builder.NewSites:
    g, sites, wanted = plan.geometry, x.coords[:, None], x.mask[:, None]
    strides = np.array([1, *g.strides], np.int32)
    if g.sites == "floor":
        made = sites // strides
    elif plan.upwards:
        made = sites * strides + _offsets(g)
    else:
        made, rest = jnp.divmod(sites - _offsets(g), strides)
        wanted &= (rest == 0).all(-1)
    if plan.shape is not None:
        wanted &= grid.is_inside(made, plan.shape)
    wanted = jnp.broadcast_to(wanted, made.shape[:2])
    made, lost = grid.admitted(made.reshape(-1, 4), wanted.ravel(), None)
    coords, count, required, _ = _unique(made, plan.capacity)
    return map_builder.NewSites(coords, count, required, lost | (required > count))


def _table(
    op: str, g: Geometry, fine: SparseTensor, coarse: SparseTensor
) -> map_builder.NeighbourMap:
    table = _find(fine, coarse.coords[:, None] * np.array([1, *g.strides], np.int32) + _offsets(g))
    disorder = _is_disordered(fine) | _is_disordered(coarse)
    return map_builder.NeighbourMap(jnp.where(coarse.mask[:, None], table, -1), disorder)


def _row_order(op: str, kmap: KernelMap) -> jax.Array:
    return jnp.arange(kmap._output.capacity, dtype=jnp.int32)


def _rulebook(op: str, table: jax.Array, g: Geometry) -> Rulebook:
    sources = table[:, : g.listed_taps].T
    pairs = jnp.stack([sources, jnp.indices(sources.shape, jnp.int32)[1]], -1).reshape(-1, 2)
    exists = pairs[:, 0] >= 0
    places = jnp.where(exists, jnp.cumsum(exists, dtype=jnp.int32) - 1, -1)
    ends = jnp.cumsum((sources >= 0).sum(1), dtype=jnp.int32)
    return Rulebook(_placed(pairs, places, len(pairs), -1), jnp.pad(ends, (1, 0)))


_builder = map_builder.Builder(_sites, _table, _row_order, _rulebook)


def _reduce(reduce: str, x: jax.Array, rows: jax.Array, index: jax.Array, size: int) -> jax.Array:
    """Row `rows[i]` of `x` goes to output `index[i]`, if both exist."""
    index = jnp.where((rows >= 0) & (index >= 0) & (index < size), index, size)
    values = take_rows(x, rows).astype(checks.accumulator(x.dtype))
    if reduce in ("sum", "mean"):
        y = jax.ops.segment_sum(values, index, size + 1)
        if reduce == "mean":
            y /= jnp.maximum(jax.ops.segment_sum(jnp.ones_like(index), index, size + 1), 1)[:, None]
        return y[:size].astype(x.dtype)
    wins = jnp.ones(values.shape, bool)
    if reduce == "max":
        values = jax.lax.stop_gradient(values)
        has_nan = jax.ops.segment_sum(jnp.isnan(values).astype(jnp.int32), index, size + 1) > 0
        best = jax.ops.segment_max(values, index, size + 1)
        wins = jnp.where(has_nan[index], jnp.isnan(values), values == best[index])
    winner = jax.ops.segment_min(jnp.where(wins, rows[:, None], _LAST), index, size + 1)[:size]
    return take_rows(x.T, winner.T).T


def _cells(cloud: arguments.Cloud) -> jax.Array:
    return grid.as_coords(cloud, jnp.floor(jax.lax.stop_gradient(grid.in_cells(cloud))))


def _bare(op: str, array: jax.Array, overflow: jax.Array, *, allow_overflow: bool) -> jax.Array:
    if checks.choice(op, "allow_overflow", allow_overflow, (True, False)):
        return array
    return array * nans.where(op, overflow, jnp.ones((), array.dtype))


def _merge(m: arguments.Merge) -> tuple[SparseTensor, jax.Array]:
    coords, lost = grid.admitted(m.coords, m.mask, m.spatial_shape)
    coords, count, required, index = _unique(coords, m.capacity)
    features = _reduce(m.reduce, m.features, jnp.arange(len(index)), index, m.capacity)
    overflow = lost | (required > count)
    return SparseTensor(
        features, coords, count, overflow, m.stride, m.spatial_shape, required
    ), index


def _convolve(
    op: str, x: SparseTensor, weights: arguments.Weights, kmap: KernelMap, precision: PrecisionLike
) -> SparseTensor:
    kernel, bias, _, groups = weights
    (taps, ins, outs), rows = kernel.shape, kmap._output.capacity
    dtype = checks.accumulator(kernel.dtype)
    multiply = functools.partial(
        jnp.einsum, precision=resolved_precision(op, precision), preferred_element_type=dtype
    )

    def product(features: jax.Array, sources: jax.Array, matrix: jax.Array) -> jax.Array:
        gathered = take_rows(features, sources).astype(kernel.dtype).reshape(rows, groups, ins)
        matrix = matrix.reshape(ins, groups, outs // groups)
        return multiply("ngi,igo->ngo", gathered, matrix).reshape(rows, outs)

    features, neighbors = x.features.astype(dtype), kmap.neighbors.T
    y = product(features, neighbors[0], kernel[0])
    if taps > 1:
        y, _ = jax.lax.scan(
            lambda y, tap: (y + jax.checkpoint(product)(features, *tap), None),
            y,
            (neighbors[1:], kernel[1:]),
        )
    y = jnp.where(kmap._output.mask[:, None], y if bias is None else y + bias, 0)
    return map_builder.output(x, kmap, y.astype(kernel.dtype))


@standard_promotion
def sparse_tensor(
    features: ArrayLike,
    coords: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    capacity: int | None = None,
    spatial_shape: Ints | None = None,
    stride: StrideLike = 1,
    reduce: str = "mean",
) -> tuple[SparseTensor, jax.Array]:
    """`jaxops.sparse_tensor` in plain JAX."""
    op = "sparse_tensor"
    return _merge(
        arguments.merge(op, features, coords, mask, capacity, spatial_shape, stride, reduce)
    )


@standard_promotion
def voxelize(
    points: ArrayLike,
    features: ArrayLike,
    batch_index: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    voxel_size: Lengths,
    origin: Lengths = 0.0,
    capacity: int | None = None,
    spatial_shape: Ints | None = None,
    reduce: str = "mean",
) -> tuple[SparseTensor, jax.Array]:
    """`jaxops.voxelize` in plain JAX."""
    op = "voxelize"
    coords = _cells(arguments.cloud(op, points, batch_index, mask, voxel_size, origin, (1, 1, 1)))
    return _merge(arguments.merge(op, features, coords, mask, capacity, spatial_shape, 1, reduce))


@standard_promotion
def devoxelize(
    x: SparseTensor,
    points: ArrayLike,
    batch_index: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    voxel_size: Lengths,
    origin: Lengths = 0.0,
    method: str = "linear",
    normalize: bool = True,
    allow_overflow: bool = False,
) -> jax.Array:
    """`jaxops.devoxelize` in plain JAX."""
    op = "devoxelize"
    x = arguments.tensor(op, x)
    cloud = arguments.cloud(op, points, batch_index, mask, voxel_size, origin, x.stride)
    is_linear, normalize = arguments.interpolation(op, cloud.points, method, normalize=normalize)
    if is_linear:
        first, weights = grid.first_corners(cloud)
        corners = [(0, *corner) for corner in itertools.product((0, 1), repeat=3)]
        cells = first[:, None] + np.array(corners, np.int32)
    else:
        cells, weights = _cells(cloud)[:, None], jnp.ones_like(cloud.points[:, :1])
    rows = jnp.where(cloud.mask[:, None], _find(x, cells), -1)
    values = take_rows(x.features.astype(checks.accumulator(x.features.dtype)), rows.ravel())
    weights = grid.corner_weights(weights, rows >= 0, normalize=normalize)
    y = (weights[..., None] * values.reshape(*rows.shape, values.shape[1])).sum(1)
    y = grid.mark_invalid_points(cloud, y.astype(x.features.dtype))
    return grid.mark_overflow(op, y, x.overflow | _is_disordered(x), allow_overflow=allow_overflow)


@standard_promotion
def sparse_kernel_map(
    x: SparseTensor,
    target: SparseTensor | None = None,
    *,
    kernel_size: Ints,
    strides: Ints = 1,
    padding: PaddingLike | None = None,
    kernel_dilation: Ints = 1,
    sites: str = "floor",
    transpose: bool = False,
    capacity: int | None = None,
    output_shape: Ints | None = None,
) -> KernelMap:
    """`jaxops.sparse_kernel_map` in plain JAX."""
    options = map_plan.Options(strides, padding, kernel_dilation, sites, capacity, output_shape)
    return _builder.record(x, target, kernel_size, options, transpose=transpose)


@standard_promotion
def sparse_conv3d(
    x: SparseTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    kmap: KernelMap | None = None,
    *,
    strides: Ints = 1,
    padding: PaddingLike | None = None,
    kernel_dilation: Ints = 1,
    sites: str = "floor",
    capacity: int | None = None,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
) -> SparseTensor:
    """`jaxops.sparse_conv3d` in plain JAX."""
    op = "sparse_conv3d"
    x = arguments.tensor(op, x)
    weights = arguments.weights(op, x, kernel, bias, feature_group_count)
    options = map_plan.Options(strides, padding, kernel_dilation, sites, capacity)
    return _convolve(
        op, x, weights, _builder.resolve(op, x, kmap, weights.size, options), precision
    )


@standard_promotion
def sparse_conv3d_transpose(
    x: SparseTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    target: SparseTensor | None = None,
    kmap: KernelMap | None = None,
    *,
    strides: Ints = 1,
    padding: PaddingLike | None = None,
    kernel_dilation: Ints = 1,
    capacity: int | None = None,
    output_shape: Ints | None = None,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
) -> SparseTensor:
    """`jaxops.sparse_conv3d_transpose` in plain JAX."""
    op = "sparse_conv3d_transpose"
    x = arguments.tensor(op, x)
    weights = arguments.weights(op, x, kernel, bias, feature_group_count)
    options = map_plan.Options(strides, padding, kernel_dilation, "floor", capacity, output_shape)
    kmap = _builder.resolve(op, x, kmap, weights.size, options, target, upwards=True)
    return _convolve(op, x, weights, kmap, precision)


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
    """`jaxops.sparse_pool3d` in plain JAX."""
    op = "sparse_pool3d"
    x, reduce = arguments.tensor(op, x), checks.choice(op, "reduce", reduce, arguments.POOLS)
    options = map_plan.Options(strides, padding, kernel_dilation, sites, capacity)
    kmap = _builder.resolve(op, x, kmap, window_shape, options)
    rows, taps = kmap.neighbors.shape
    index = jnp.repeat(jnp.arange(rows), taps)
    return map_builder.output(
        x, kmap, _reduce(reduce, x.features, kmap.neighbors.ravel(), index, rows)
    )


@standard_promotion
def sparse_global_pool(
    x: SparseTensor, *, batch_size: int, reduce: str = "mean", allow_overflow: bool = False
) -> jax.Array:
    """`jaxops.sparse_global_pool` in plain JAX."""
    op = "sparse_global_pool"
    x, reduce = arguments.tensor(op, x), checks.choice(op, "reduce", reduce, arguments.POOLS)
    batch, size = (
        jnp.where(x.mask, x.coords[:, 0], -1),
        arguments.size(op, "batch_size", batch_size),
    )
    y = _reduce(reduce, x.features, jnp.arange(x.capacity), batch, size)
    return grid.mark_overflow(
        op, y, x.overflow | grid.has_rows_outside(x, (size,)), allow_overflow=allow_overflow
    )


def _kept(keep: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    required = keep.sum(dtype=jnp.int32)
    (rows,) = jnp.nonzero(keep, size=capacity, fill_value=-1)
    return rows.astype(jnp.int32), jnp.minimum(required, capacity), required


@standard_promotion
def sparse_batch_norm(
    x: SparseTensor,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    axis_name: Hashable = None,
    residual: ArrayLike | None = None,
    relu: bool = False,
) -> tuple[SparseTensor, jax.Array, jax.Array]:
    """`jaxops.sparse_batch_norm` in plain JAX."""
    op = "sparse_batch_norm"
    x = arguments.tensor(op, x)
    n = arguments.normalisation(
        op, x.features, scale, bias, mean, var, epsilon=epsilon, residual=residual, relu=relu
    )
    is_live, dtype = x.mask[:, None], checks.accumulator(x.features.dtype)

    def total(terms: jax.Array) -> jax.Array:
        own = jnp.where(is_live, terms, 0).sum(0, dtype)
        return own if axis_name is None else jax.lax.psum(own, axis_name)

    values = jnp.where(is_live, x.features, 0).astype(dtype)
    if n.moments is None:
        rows = jnp.maximum(total(is_live), 1)
        centre = total(values) / rows
        spread = total(jnp.square(jnp.where(is_live, values - centre, 0))) / rows
    else:
        centre, spread = n.moments
    gain = jax.lax.rsqrt(spread + n.epsilon) * (1 if n.scale is None else n.scale.astype(dtype))
    y = (values - centre) * gain + sum(
        a.astype(dtype) for a in (n.bias, n.residual) if a is not None
    )
    y = jnp.where(is_live, jax.nn.relu(y) if n.relu else y, 0)
    return x.replace(features=y.astype(x.features.dtype)), centre, spread


@standard_promotion
def sparse_conv3d_norm(
    x: SparseTensor,
    kernel: ArrayLike,
    kmap: KernelMap,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    relu: bool = False,
) -> SparseTensor:
    """`jaxops.sparse_conv3d_norm` in plain JAX."""
    op = "sparse_conv3d_norm"
    x = arguments.tensor(op, x)
    weights = arguments.weights(op, x, kernel, None, feature_group_count)
    kmap = map_plan.given_map(op, x, kmap, None, weights.size, map_plan.Options())
    arguments.after_convolution(
        op, weights, kmap, scale, bias, mean, var, epsilon=epsilon, residual=residual, relu=relu
    )
    y = _convolve(op, x, weights, kmap, precision)
    after: dict[str, Any] = {"epsilon": epsilon, "residual": residual, "relu": relu}
    return sparse_batch_norm(y, scale, bias, mean, var, **after)[0]


@standard_promotion
def sparse_prune(x: SparseTensor, keep: ArrayLike, *, capacity: int | None = None) -> SparseTensor:
    """`jaxops.sparse_prune` in plain JAX."""
    op = "sparse_prune"
    x = arguments.tensor(op, x)
    keep = arguments.flags(op, "keep", keep, (x.capacity,)) & x.mask
    rows, count, required = _kept(keep, arguments.size(op, "capacity", capacity, x.capacity))
    features, coords = take_rows(x.features, rows), take_rows(x.coords, rows, fill_value=-1)
    overflow = x.overflow | (required > count)
    return SparseTensor(features, coords, count, overflow, x.stride, x.spatial_shape, required)


@standard_promotion
def sparse_add(a: SparseTensor, b: SparseTensor, *, capacity: int | None = None) -> SparseTensor:
    """`jaxops.sparse_add` in plain JAX."""
    rows, overflow = arguments.summands("sparse_add", a, b, capacity)
    y, _ = _merge(rows)
    return y.replace(overflow=y.overflow | overflow)


@standard_promotion
def sparse_to_dense(
    x: SparseTensor,
    *,
    batch_size: int,
    spatial_shape: Ints | None = None,
    allow_overflow: bool = False,
) -> jax.Array:
    """`jaxops.sparse_to_dense` in plain JAX."""
    op = "sparse_to_dense"
    x = arguments.tensor(op, x)
    cells = arguments.dense_cells(op, x, batch_size, spatial_shape)
    y = _placed(x.features, grid.cell_index(x, cells), math.prod(cells))
    overflow = x.overflow | grid.has_rows_outside(x, cells)
    return grid.mark_overflow(
        op, y.reshape(*cells, y.shape[1]), overflow, allow_overflow=allow_overflow
    )


@standard_promotion
def sparse_from_dense(
    dense: ArrayLike, mask: ArrayLike | None = None, *, capacity: int, stride: StrideLike = 1
) -> SparseTensor:
    """`jaxops.sparse_from_dense` in plain JAX."""
    op = "sparse_from_dense"
    dense, mask = arguments.dense(op, dense, mask)
    rows, count, required = _kept(mask.ravel(), arguments.size(op, "capacity", capacity))
    features = take_rows(dense.reshape(mask.size, dense.shape[4]), rows)
    coords, stride = (
        grid.cell_coords(rows, mask.shape),
        arguments.tensor_stride(op, "stride", stride),
    )
    return SparseTensor(features, coords, count, required > count, stride, mask.shape[1:], required)

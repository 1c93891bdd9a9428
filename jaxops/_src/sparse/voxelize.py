"""From points or unordered rows to a sparse tensor, and from a tensor back to points."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.op import NativeOp, by_axis, real_attribute
from jaxops._src.core.per_axis import Ints
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.sparse import arguments, grid, maps, reduction
from jaxops._src.sparse.merge import merge_sites
from jaxops._src.sparse.records import Geometry, Lengths, SparseTensor, StrideLike
from jaxops._src.sparse.unbatched import call_unbatched, int32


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
        op, arguments.merge(op, features, coords, mask, capacity, spatial_shape, stride, reduce)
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
    cloud = arguments.cloud(op, points, batch_index, mask, voxel_size, origin, (1, 1, 1))
    coords = find_cells(op, cloud)
    return _merge(
        op, arguments.merge(op, features, coords, mask, capacity, spatial_shape, 1, reduce)
    )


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
    rows, overflow = arguments.summands(op, a, b, capacity)
    y, _ = _merge(op, rows)
    return y.replace(overflow=y.overflow | overflow)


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
    x = arguments.tensor(op, x)
    cloud = arguments.cloud(op, points, batch_index, mask, voxel_size, origin, x.stride)
    is_linear, normalize = arguments.interpolation(op, cloud.points, method, normalize=normalize)
    cells, weights = grid.first_corners(cloud) if is_linear else (find_cells(op, cloud), None)
    side, ones = 2 if is_linear else 1, (1, 1, 1)
    corners = Geometry((side, side, side), ones, ((0, 0),) * 3, ones, "target")
    cells, count = jnp.where(cloud.mask[:, None], cells, -1), jnp.int32(cells.shape[0])
    table, disorder = call_unbatched(
        maps.Lookup(op, corners, target_is_tensor=False),
        maps.LookupOperands(x.coords, x.count, cells, count),
    )
    weights = jnp.ones(table.shape) if weights is None else weights
    weights = grid.corner_weights(weights, table >= 0, normalize=normalize and is_linear)
    y = reduction.blend(op, x.features, weights.astype(checks.accumulator(x.features.dtype)), table)
    return grid.mark_overflow(
        op, grid.mark_invalid_points(cloud, y), x.overflow | disorder, allow_overflow=allow_overflow
    )


def _merge(op: str, given: arguments.Merge) -> tuple[SparseTensor, jax.Array]:
    coords, is_illegal = grid.admitted(given.coords, given.mask, given.spatial_shape)
    coords, count, required, index, rows, segments = merge_sites(op, coords, given.capacity)
    features = reduction.over_segments(
        op, given.reduce, given.capacity, given.features, rows, segments, index
    )
    overflow = is_illegal | (required > count)
    return SparseTensor(
        features, coords, count, overflow, given.stride, given.spatial_shape, required
    ), index


class _Points(NamedTuple):
    points: jax.Array


class _Cells(NamedTuple):
    cells: jax.Array


@dataclasses.dataclass(frozen=True)
class _FindCells(NativeOp[_Points, _Cells]):
    """floor((points - origin) / size), with each step correctly rounded."""

    target = "jaxops_sparse_cells_v1"
    origin: tuple[float, ...]
    size: tuple[float, ...]

    def attributes(self) -> dict[str, int]:
        return by_axis(
            "xyz",
            origin=[*map(real_attribute, self.origin)],
            size=[*map(real_attribute, self.size)],
        )

    def result_types(self, operands: _Points) -> _Cells:
        return _Cells(int32(*operands.points.shape))


def find_cells(op: str, cloud: arguments.Cloud) -> jax.Array:
    """The coords of each point's cell. Those of a point that is not finite are not legal."""
    native = _FindCells(op, tuple(cloud.origin.tolist()), tuple(cloud.cell_size.tolist()))
    return grid.with_batch(
        cloud, call_unbatched(native, _Points(jax.lax.stop_gradient(cloud.points))).cells
    )

"""Where points and rows lie in a grid: plain JAX that the ops and their references share."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import checks, nans
from jaxops._src.core.invalid import mark_invalid
from jaxops._src.core.types import Shape
from jaxops._src.sparse import arguments
from jaxops._src.sparse.arguments import LIMIT
from jaxops._src.sparse.records import SparseTensor

_CORNERS = np.array(list(itertools.product((False, True), repeat=3)))


def is_legal(coords: jax.Array) -> jax.Array:
    return jnp.all((coords >= -LIMIT) & (coords < LIMIT), -1) & (coords[..., 0] >= 0)


def is_inside(coords: jax.Array, shape: Shape) -> jax.Array:
    """For as many of the last columns as `shape` has sides."""
    coords = coords[..., -len(shape) :]
    return ((coords >= 0) & (coords < jnp.asarray(shape, jnp.int32))).all(-1)


def admitted(
    coords: jax.Array, mask: jax.Array, shape: Shape | None
) -> tuple[jax.Array, jax.Array]:
    """`coords` with -1 in the rows to drop, and whether that loses any."""
    is_given, legal = mask & (coords[:, 0] >= 0), is_legal(coords)
    keep = is_given & legal & (True if shape is None else is_inside(coords, shape))
    return jnp.where(keep[:, None], coords, -1), (is_given & ~legal).any()


def admitted_to_clouds(
    coords: jax.Array, mask: jax.Array, grid: arguments.HardGrid
) -> tuple[jax.Array, jax.Array]:
    """As `admitted`, where a point of a cloud beyond the last is lost too."""
    is_beyond = mask & (coords[:, 0] >= grid.clouds)
    coords, is_illegal = admitted(coords, mask & ~is_beyond, grid.spatial_shape)
    return coords, is_illegal | is_beyond.any()


def with_batch(cloud: arguments.Cloud, cells: jax.Array) -> jax.Array:
    return jnp.concatenate([cloud.batch_index[:, None], cells], 1)


def as_coords(cloud: arguments.Cloud, cells: jax.Array) -> jax.Array:
    """A cell that is far away, or not a number, gets a coordinate outside the legal range."""
    cells = jnp.where(jnp.abs(cells) <= LIMIT + 1, cells, LIMIT + 256)
    return with_batch(cloud, cells.astype(jnp.int32))


def in_cells(cloud: arguments.Cloud) -> jax.Array:
    """Each point's place. The barrier keeps XLA from multiplying by a rounded reciprocal."""
    size = jax.lax.optimization_barrier(jnp.broadcast_to(cloud.cell_size, cloud.points.shape))
    return (cloud.points - cloud.origin) / size


def first_corners(cloud: arguments.Cloud) -> tuple[jax.Array, jax.Array]:
    """The coords of the first of the eight cells around each point, and the weights of all."""
    place = in_cells(cloud)
    # Or XLA might round the next subtraction differently for the cell and for the weights.
    place = jax.lax.optimization_barrier(jnp.where(jnp.isfinite(place), place, 2.0 * LIMIT)) - 0.5
    first = jnp.floor(place)
    fraction = (place - first)[:, None]
    x, y, z = jnp.unstack(jnp.where(_CORNERS, fraction, 1 - fraction), axis=-1)
    return as_coords(cloud, first), x * y * z


def corner_weights(weights: jax.Array, present: jax.Array, *, normalize: bool) -> jax.Array:
    weights = jnp.where(present, weights, 0)
    if not normalize:
        return weights
    total = jax.lax.stop_gradient(weights.sum(-1, keepdims=True))
    # Scaled first, or the gradient would hold the square of a tiny total.
    weights = jnp.where(total > 0, weights / jnp.where(total > 0, total, 1), 0)
    return weights / jnp.where(total > 0, weights.sum(-1, keepdims=True), 1)


def mark_invalid_points(cloud: arguments.Cloud, y: jax.Array) -> jax.Array:
    is_invalid = cloud.mask & ~jnp.isfinite(cloud.points).all(-1)
    return nans.where("devoxelize", is_invalid[:, None], y)


def cell_index(x: SparseTensor, cells: Shape) -> jax.Array:
    """Where each row lies in a flattened array of `cells`, or -1."""
    index = x.coords[:, 0]
    for axis in (1, 2, 3):
        index = index * cells[axis] + x.coords[:, axis]
    return jnp.where(x.mask & is_inside(x.coords, cells), index, -1)


def has_rows_outside(x: SparseTensor, cells: Shape) -> jax.Array:
    """Whether a live row lies outside these sides, of the first columns."""
    return (x.mask & ~is_inside(x.coords[:, : len(cells)], cells)).any()


def cell_coords(index: jax.Array, cells: Shape) -> jax.Array:
    """The inverse of `cell_index`."""
    columns, rest = [], index
    for side in cells[:0:-1]:
        rest, column = jnp.divmod(rest, jax.core.max_dim(side, 1))
        columns.append(column)
    return jnp.where(index[:, None] >= 0, jnp.stack([rest, *columns[::-1]], 1), -1)


def mark_overflow(
    op: str, array: jax.Array, overflow: jax.Array, *, allow_overflow: bool
) -> jax.Array:
    """A plain array has no flag to carry an overflow, so it becomes NaN, unless that is allowed."""
    is_allowed = checks.choice(op, "allow_overflow", allow_overflow, (True, False))
    return array if is_allowed else mark_invalid(op, array, overflow)

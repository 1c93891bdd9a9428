"""Checks the arguments of the point ops, and gives their clouds one rank and one dtype."""

import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.batch_axes import with_rank
from jaxops._src.core.sharding import whole_items
from jaxops._src.core.types import Shape

# A float64 cloud is moved to 0 if it lies this many times its spread away. Nearer than that,
# float32 loses only six bits.
_FAR_FROM_ZERO = 64


class Cloud(NamedTuple):
    """Both arrays have the leading axes of the call, of which there is at least one."""

    points: jax.Array  # (..., N, D), in float32 or float64
    mask: jax.Array | None  # (..., N)

    @property
    def unmasked(self) -> jax.Array:
        return jnp.ones_like(self.points[..., 0], bool) if self.mask is None else self.mask

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(self.points).all(-1)


class Given(NamedTuple):
    """A cloud as the caller passed it, with the names of its two arguments."""

    name: str
    points: ArrayLike
    mask_name: str
    mask: ArrayLike | None


class Search(NamedTuple):
    """The static options of a search. Without a radius it is `knn`."""

    op: str
    k: int
    exclude_self: bool = False
    radius: float | None = None
    by_index: bool = False


def _check_cloud(op: str, given: Given) -> Cloud:
    points = checks.float_array(op, given.name, given.points)
    if points.ndim < 2 or points.shape[-1] == 0:
        checks.refuse_shape(op, given.name, "(..., N, D), with D of at least 1", points.shape)
    checks.sides(op, f"the last axis of {given.name}", points.shape[-1:])
    if isinstance(points.shape[-2], int) and points.shape[-2] > checks.MAX_POINTS:
        raise ValueError(f"{op}: {given.name} must have under 2**31 points, got {points.shape}.")
    if given.mask is None:
        return Cloud(points, None)
    mask = checks.bool_array(op, given.mask_name, given.mask)
    if mask.shape != points.shape[:-1]:
        remedy = " For lengths, pass arange(N) < lengths[..., None]." * (
            mask.ndim < points.ndim - 1
        )
        expected = f"{points.shape[:-1]}, like {given.name} without its last axis"
        checks.refuse_shape(op, given.mask_name, expected, mask.shape, remedy)
    return Cloud(points, mask)


def _origin(given: Given) -> np.ndarray | None:
    """A point amid each NumPy float64 cloud that float32 would blur, as it does map coordinates."""
    if not checks.would_narrow(given.points) or given.points.size == 0:
        return None
    points = given.points
    # Rows of zeros are the usual padding.
    is_real = np.isfinite(points).all(-1) & points.any(-1)
    if given.mask is not None and checks.is_concrete(given.mask):
        is_real &= np.asarray(given.mask)
    origin = np.zeros((*points.shape[:-2], 1, points.shape[-1]), np.float32)
    for item in np.ndindex(points.shape[:-2]):
        if len(real := points[item][is_real[item]]):
            middle = np.median(real, 0)
            spread = np.median(np.abs(real - middle).max(1))
            is_far = np.abs(middle) > _FAR_FROM_ZERO * spread
            origin[item] = np.where(is_far & (np.abs(middle) < np.finfo(np.float32).max), middle, 0)
    return origin if origin.any() else None


def check_clouds(op: str, *given: Given) -> tuple[list[Cloud], Shape]:
    """Returns the clouds, and the broadcast of their leading axes."""
    clouds = [_check_cloud(op, cloud) for cloud in given]
    shapes = [cloud.points.shape for cloud in clouds]
    described = " and ".join(f"{g.name} {shape}" for g, shape in zip(given, shapes, strict=True))
    if len({shape[-1] for shape in shapes}) > 1:
        is_first = len({shape[-2] for shape in shapes}) == 1
        remedy = " They look channels-first: use swapaxes(-1, -2) on both." * is_first
        raise ValueError(f"{op}: the clouds must have the same last axis, got {described}.{remedy}")
    try:
        leading = jnp.broadcast_shapes(*(shape[:-2] for shape in shapes))
    except (TypeError, ValueError):
        raise ValueError(f"{op}: the leading axes of {described} do not broadcast.") from None

    dtype, rank = checks.working_dtype(*(cloud.points for cloud in clouds)), max(len(leading), 1)
    # Distances do not depend on where the clouds lie, so both may be moved alike.
    origin = next((o for o in map(_origin, reversed(given)) if o is not None), None)

    def prepared(cloud: Cloud, given: Given) -> Cloud:
        points, mask = cloud.points.astype(dtype), cloud.mask
        if origin is not None:
            is_wide = checks.would_narrow(given.points)
            points = jnp.asarray(np.subtract(given.points, origin)) if is_wide else points - origin
        return Cloud(
            whole_items(with_rank(points, rank + 2), rank),
            None if mask is None else whole_items(with_rank(mask, rank + 1), rank),
        )

    return [*map(prepared, clouds, given)], leading


def check_pair(
    op: str,
    queries: ArrayLike,
    points: ArrayLike,
    query_mask: ArrayLike | None,
    point_mask: ArrayLike | None,
) -> tuple[list[Cloud], Shape]:
    return check_clouds(
        op,
        Given("queries", queries, "query_mask", query_mask),
        Given("points", points, "point_mask", point_mask),
    )


def positive_number(op: str, name: str, value: object) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < (number := float(np.asarray(value))) < math.inf:
        raise ValueError(f"{op}: {name} must be a static, finite, positive number, got {value!r}.")
    return number


def check_search(op: str, queries: Cloud, points: Cloud, k: int, *, exclude_self: bool) -> Search:
    if checks.positive_int(op, "k", k) > checks.MAX_POINTS:
        raise ValueError(f"{op}: k must be under 2**31, got {k}.")
    exclude_self = bool(checks.choice(op, "exclude_self", exclude_self, (True, False)))
    if exclude_self and queries.points.shape[-2] != points.points.shape[-2]:
        raise ValueError(
            f"{op}: exclude_self needs as many queries as points, got {queries.points.shape[-2]} "
            f"and {points.points.shape[-2]}."
        )
    return Search(op, int(k), exclude_self)


def with_ball(search: Search, radius: float, keep: str) -> Search:
    return search._replace(
        radius=positive_number(search.op, "radius", radius),
        by_index=checks.choice(search.op, "keep", keep, ("first", "nearest")) == "first",
    )


def check_features(op: str, features: ArrayLike, points: ArrayLike, rank: int) -> jax.Array:
    """`rank` is the number of leading axes of the checked clouds."""
    features, rows = checks.float_array(op, "features", features), np.shape(points)[:-1]
    if features.shape[:-1] != rows:
        is_first = features.ndim > 1 and (*features.shape[:-2], features.shape[-1]) == rows
        remedy = " It looks channels-first: use features.swapaxes(-1, -2)." * is_first
        checks.refuse_shape(op, "features", f"{rows} + (C,), like points", features.shape, remedy)
    return whole_items(with_rank(features, rank + 2), rank)


class Sampling(NamedTuple):
    cloud: Cloud
    start: jax.Array | None  # int32, and -1 if it is out of range
    samples: int
    leading: Shape


def check_sampling(
    points: ArrayLike, mask: ArrayLike | None, start: ArrayLike | None, num_samples: int
) -> Sampling:
    op = "farthest_point_sample"
    (cloud,), leading = check_clouds(op, Given("points", points, "mask", mask))
    if not checks.is_int(num_samples) or not 0 <= num_samples <= checks.MAX_POINTS:
        raise ValueError(
            f"{op}: num_samples must be a static int from 0 to 2**31 - 1, got {num_samples!r}."
        )
    if start is None:
        return Sampling(cloud, None, int(num_samples), leading)
    start = checks.int_array(op, "start", start)
    sizes = zip(start.shape[::-1], leading[::-1], strict=False)
    if start.ndim > len(leading) or any(ours not in (1, theirs) for ours, theirs in sizes):
        checks.refuse_shape(op, "start", f"an array that broadcasts to {leading}", start.shape)
    narrowed = start.astype(np.int32)
    start = jnp.where(narrowed.astype(start.dtype) == start, narrowed, -1)
    return Sampling(cloud, with_rank(start, cloud.points.ndim - 2), int(num_samples), leading)

"""The point ops in plain JAX. They measure every pair, a batch of queries at a time.

XLA may fuse a product with a sum, so points whose distances differ only by rounding may change
places. A distance of exactly the largest float ties with one that overflows.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import nans
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.points import arguments, pipeline
from jaxops._src.points.arguments import Cloud, Search
from jaxops._src.points.pipeline import Found
from jaxops._src.points.records import BallNeighbors, Neighbors

_PAIRS_AT_ONCE = 2**24  # for each cloud


def _distances(point: jax.Array, points: jax.Array) -> jax.Array:
    return jnp.square(point - points).sum(-1)


def _search_cloud(
    search: Search, queries: jax.Array, asks: jax.Array, points: jax.Array, is_live: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The indices, distances and overflow for one pair of clouds."""
    spare = max(search.k - len(points), 0)
    points, is_live = jnp.pad(points, ((0, spare), (0, 0))), jnp.pad(is_live, (0, spare))
    numbers, largest = jnp.arange(len(points), dtype=np.int32), np.finfo(points.dtype).max

    def search_one(query: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
        number, point, is_asking = query
        distances, is_candidate = _distances(point, points), is_asking & is_live
        if search.exclude_self:
            is_candidate &= numbers != number
        if search.radius is not None:
            is_candidate &= distances < jnp.square(jnp.minimum(largest, search.radius))
        ranks = jnp.zeros_like(distances) if search.by_index else jnp.minimum(distances, largest)
        _, chosen = jax.lax.top_k(jnp.where(is_candidate, -ranks, -jnp.inf), search.k)
        return (
            jnp.where(is_candidate[chosen], chosen, -1),
            jnp.where(is_candidate[chosen], distances[chosen], jnp.inf),
            is_candidate.sum() > search.k,
        )

    each, size = (jnp.arange(len(queries)), queries, asks), max(_PAIRS_AT_ONCE // len(points), 1)
    if len(queries) <= size:
        return jax.vmap(search_one)(each)
    return jax.lax.map(search_one, each, batch_size=size)


def _find(search: Search, queries: Cloud, points: Cloud) -> Found:
    over_clouds = jnp.vectorize(
        functools.partial(_search_cloud, search), signature="(m,d),(m),(n,d),(n)->(m,k),(m,k),(m)"
    )
    indices, distances, overflow = over_clouds(
        jax.lax.stop_gradient(queries.points),
        queries.unmasked & queries.is_finite,
        jax.lax.stop_gradient(points.points),
        points.unmasked & points.is_finite,
    )
    is_invalid = pipeline.invalid_queries(queries, points)[..., None]
    distances = nans.where(search.op, is_invalid, distances)
    # Measuring the chosen pairs again gives them their derivatives.
    is_finite = jnp.isfinite(distances)
    again = pipeline.distances_to(queries.points, points.points, jnp.where(is_finite, indices, -1))
    return Found(indices, jnp.where(is_finite, again, distances), overflow)


@standard_promotion
def knn(
    queries: ArrayLike,
    points: ArrayLike,
    query_mask: ArrayLike | None = None,
    point_mask: ArrayLike | None = None,
    *,
    k: int,
    exclude_self: bool = False,
) -> Neighbors:
    """`jaxops.knn` in plain JAX."""
    return pipeline.knn(
        _find, queries, points, query_mask, point_mask, k=k, exclude_self=exclude_self
    )


@standard_promotion
def ball_query(
    queries: ArrayLike,
    points: ArrayLike,
    query_mask: ArrayLike | None = None,
    point_mask: ArrayLike | None = None,
    *,
    radius: float,
    k: int,
    keep: str = "first",
    exclude_self: bool = False,
) -> BallNeighbors:
    """`jaxops.ball_query` in plain JAX."""
    return pipeline.ball_query(
        _find, queries, points, query_mask, point_mask,
        radius=radius, k=k, keep=keep, exclude_self=exclude_self,
    )  # fmt: skip


@standard_promotion
def chamfer_distance(
    points1: ArrayLike,
    points2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    squared: bool = True,
) -> jax.Array:
    """`jaxops.chamfer_distance` in plain JAX."""
    return pipeline.chamfer_distance(_find, points1, points2, mask1, mask2, squared=squared)


@standard_promotion
def knn_interpolate(
    queries: ArrayLike,
    points: ArrayLike,
    features: ArrayLike,
    query_mask: ArrayLike | None = None,
    point_mask: ArrayLike | None = None,
    *,
    k: int = 3,
    squared: bool = True,
    epsilon: float = 1e-8,
) -> jax.Array:
    """`jaxops.knn_interpolate` in plain JAX."""
    return pipeline.knn_interpolate(
        _find, queries, points, features, query_mask, point_mask,
        k=k, squared=squared, epsilon=epsilon,
    )  # fmt: skip


def _sample_cloud(
    samples: int, points: jax.Array, is_live: jax.Array, start: jax.Array
) -> jax.Array:
    # One more point, which is not live, stands for "none".
    points, is_live = jnp.pad(points, ((0, 1), (0, 0))), jnp.pad(is_live, (0, 1))
    is_start = is_live & (jnp.arange(len(points)) == start)
    first = jnp.argmax(jnp.where(is_start.any(), is_start, is_live))

    def step(
        state: tuple[jax.Array, jax.Array], _: None
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        nearest, pick = state  # `nearest` is -1 for a point that cannot be picked
        result = jnp.where(nearest[pick] >= 0, pick, -1).astype(np.int32)
        distances = _distances(points[pick], points)
        nearest = jnp.where(distances < nearest, distances, nearest).at[pick].set(-1)
        return (nearest, jnp.argmax(nearest)), result

    nearest = jnp.where(is_live, jnp.inf, -1).astype(points.dtype)
    return jax.lax.scan(step, (nearest, first), length=samples)[1]


@standard_promotion
def farthest_point_sample(
    points: ArrayLike,
    mask: ArrayLike | None = None,
    start: ArrayLike | None = None,
    *,
    num_samples: int,
) -> jax.Array:
    """`jaxops.farthest_point_sample` in plain JAX."""
    cloud, start, samples, leading = arguments.check_sampling(points, mask, start, num_samples)
    over_clouds = jnp.vectorize(
        functools.partial(_sample_cloud, samples), signature="(n,d),(n),()->(s)"
    )
    picks = over_clouds(
        jax.lax.stop_gradient(cloud.points),
        cloud.unmasked & cloud.is_finite,
        -1 if start is None else start,
    )
    return pipeline.without_added_axis(picks, leading)

"""What each op does around its search. The native ops and their references pass their own."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks, nans
from jaxops._src.core.types import Shape, Tree
from jaxops._src.points import arguments
from jaxops._src.points.arguments import Cloud, Given, Search
from jaxops._src.points.grouping import take_neighbors
from jaxops._src.points.records import BallNeighbors, Neighbors


class Found(NamedTuple):
    indices: jax.Array
    squared_distances: jax.Array
    overflow: jax.Array | None  # if the search has a radius


Finder: TypeAlias = Callable[[Search, Cloud, Cloud], Found]


def without_added_axis(results: Tree, leading: Shape) -> Tree:
    """Clouds with no leading axis were given one."""
    return results if leading else jax.tree.map(lambda result: result[0], results)


def invalid_queries(queries: Cloud, points: Cloud) -> jax.Array:
    """bool `(..., M)`: the unmasked queries that are not finite, or whose cloud is not."""
    is_spoilt = (points.unmasked & ~points.is_finite).any(-1, keepdims=True)
    return queries.unmasked & (~queries.is_finite | is_spoilt)


def distances_to(queries: jax.Array, points: jax.Array, indices: jax.Array) -> jax.Array:
    """The squared distance of each slot, or 0 for an index of -1, whatever the query holds."""
    differences = queries[..., None, :] - take_neighbors(points, indices)
    return jnp.square(jnp.where(indices[..., None] >= 0, differences, 0)).sum(-1)


def knn(
    find: Finder,
    queries: ArrayLike,
    points: ArrayLike,
    query_mask: ArrayLike | None,
    point_mask: ArrayLike | None,
    *,
    k: int,
    exclude_self: bool,
) -> Neighbors:
    (near, among), leading = arguments.check_pair("knn", queries, points, query_mask, point_mask)
    search = arguments.check_search("knn", near, among, k, exclude_self=exclude_self)
    indices, distances, _ = find(search, near, among)
    return without_added_axis(Neighbors(indices, distances), leading)


def ball_query(
    find: Finder,
    queries: ArrayLike,
    points: ArrayLike,
    query_mask: ArrayLike | None,
    point_mask: ArrayLike | None,
    *,
    radius: float,
    k: int,
    keep: str,
    exclude_self: bool,
) -> BallNeighbors:
    op = "ball_query"
    (near, among), leading = arguments.check_pair(op, queries, points, query_mask, point_mask)
    search = arguments.check_search(op, near, among, k, exclude_self=exclude_self)
    indices, distances, overflow = find(arguments.with_ball(search, radius, keep), near, among)
    assert overflow is not None
    return without_added_axis(BallNeighbors(indices, distances, overflow), leading)


def _lengths(distances: jax.Array, *, squared: bool) -> jax.Array:
    """The slope of the root at 0 counts as 0."""
    if squared:
        return distances
    return jnp.where(distances == 0, 0, jnp.sqrt(jnp.where(distances == 0, 1, distances)))


def chamfer_distance(
    find: Finder,
    points1: ArrayLike,
    points2: ArrayLike,
    mask1: ArrayLike | None,
    mask2: ArrayLike | None,
    *,
    squared: bool,
) -> jax.Array:
    op = "chamfer_distance"
    (first, second), leading = arguments.check_clouds(
        op, Given("points1", points1, "mask1", mask1), Given("points2", points2, "mask2", mask2)
    )
    squared = checks.choice(op, "squared", squared, (True, False))

    def mean_length(near: Cloud, among: Cloud) -> jax.Array:
        distances = find(Search(op, k=1), near, among).squared_distances[..., 0]
        is_counted = near.unmasked & among.unmasked.any(-1, keepdims=True)
        lengths = _lengths(jnp.where(is_counted, distances, 0), squared=squared)
        # Each is divided first, so that the sum of finite lengths is finite.
        return (lengths / jnp.maximum(is_counted.sum(-1, lengths.dtype, keepdims=True), 1)).sum(-1)

    return without_added_axis(mean_length(first, second) + mean_length(second, first), leading)


def knn_interpolate(
    find: Finder,
    queries: ArrayLike,
    points: ArrayLike,
    features: ArrayLike,
    query_mask: ArrayLike | None,
    point_mask: ArrayLike | None,
    *,
    k: int,
    squared: bool,
    epsilon: float,
) -> jax.Array:
    op = "knn_interpolate"
    (near, among), leading = arguments.check_pair(op, queries, points, query_mask, point_mask)
    features = arguments.check_features(op, features, points, near.points.ndim - 2)
    squared = checks.choice(op, "squared", squared, (True, False))
    limits = np.finfo(near.points.dtype)
    epsilon = arguments.positive_number(op, "epsilon", epsilon)
    epsilon = min(max(epsilon, float(limits.tiny)), float(limits.max))
    search = arguments.check_search(op, near, among, k, exclude_self=False)
    indices, distances, _ = find(search, near, among)

    # The weights are taken relative to the nearest point's, which is then 1. The slope of
    # 1 / (e + epsilon) itself would overflow for a query on a point.
    has_weight = jnp.isfinite(distances)
    divisors = _lengths(jnp.where(has_weight, distances, 0), squared=squared) + epsilon
    ratios = jnp.where(has_weight, divisors / jax.lax.stop_gradient(divisors[..., :1]), 1)
    weights = jnp.where(has_weight, 1 / ratios, 0)
    weights /= jnp.where(has_weight[..., :1], weights.sum(-1, keepdims=True), 1)
    wide = features.astype(checks.accumulator(features.dtype))
    rows = take_neighbors(wide, jnp.where(has_weight, indices, -1))
    y = (weights[..., None] * rows).sum(-2).astype(features.dtype)
    return without_added_axis(nans.where(op, jnp.isnan(distances[..., :1]), y), leading)

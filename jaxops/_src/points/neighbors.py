"""The public ops that search for neighbours."""

import jax
from jax.typing import ArrayLike

from jaxops._src.core.promotion import standard_promotion
from jaxops._src.points import pipeline
from jaxops._src.points.records import BallNeighbors, Neighbors
from jaxops._src.points.search import find_neighbors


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
    """The k nearest points of each query, nearest first. Ties go to the lowest index.

    The search is exact. In up to three dimensions it takes near-linear time, and beyond that it
    measures every pair. It never holds an M by N array.

    Args:
        queries: `(..., M, D)`, of any floating dtype.
        points: `(..., N, D)`. The leading axes of the two broadcast, and may be absent.
        query_mask: bool `(..., M)`, true for real queries. The others get empty slots.
        point_mask: bool `(..., N)`, true for real points. The others may hold anything.
        k: How many to find. Up to 64 are fast.
        exclude_self: Whether to pass over point i for query i. It needs M = N.

    An unmasked query that is not finite gets NaN distances. An unmasked point that is not finite is
    no neighbour, and makes all its cloud's distances NaN: mask it with `isfinite(points).all(-1)`.

    The distances have gradients for both clouds, with the choice of neighbours held fixed. Results
    repeat bit for bit; on a GPU, gradients may differ in summation order.

    Examples:
        >>> points = jnp.array([[0.0, 0], [3, 4], [1, 0]])
        >>> found = jaxops.knn(points[:1], points, k=4)
        >>> found.indices.tolist(), found.squared_distances.tolist()
        ([[0, 2, 1, -1]], [[0.0, 1.0, 25.0, inf]])
    """
    return pipeline.knn(
        find_neighbors, queries, points, query_mask, point_mask, k=k, exclude_self=exclude_self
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
    """Up to k of the points that lie strictly within `radius` of each query.

    Arguments not listed here, bad values and gradients are as in `knn`.

    Args:
        radius: A static, positive number.
        keep: "first" keeps the lowest indices, in ascending order, as PointNet++ does. "nearest"
            chooses and orders them as `knn` does.

    Examples:
        >>> points = jnp.array([[0.9], [5.0], [0.5], [0.1]])
        >>> ball = jaxops.ball_query(jnp.zeros((1, 1)), points, radius=1, k=2)
        >>> ball.indices.tolist(), ball.overflow.tolist()
        ([[0, 2]], [True])
    """
    return pipeline.ball_query(
        find_neighbors, queries, points, query_mask, point_mask,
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
    """The mean distance from each cloud's points to the nearest of the other's, summed both ways.

    Args:
        points1: `(..., M, D)`.
        points2: `(..., N, D)`. Leading axes broadcast.
        mask1: bool `(..., M)`, true for real points.
        mask2: bool `(..., N)`.
        squared: Whether the distances are squared.

    Returns:
        `(...)`, in float32, or in float64 if either cloud is. It is 0 if either cloud has no
        unmasked point, and otherwise NaN if an unmasked point is not finite.

    Examples:
        >>> jaxops.chamfer_distance(jnp.array([[0.0], [3]]), jnp.array([[1.0]])).item()
        3.5
    """
    return pipeline.chamfer_distance(
        find_neighbors, points1, points2, mask1, mask2, squared=squared
    )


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
    """Averages the features of each query's k nearest points, weighted by inverse distance.

    Arguments not listed here are as in `knn`. The features and both clouds get gradients.

    Args:
        features: `(..., N, C)`, with the leading axes of `points`.
        squared: Whether the weight is `1 / (distance**2 + epsilon)`, or `1 / (distance + epsilon)`.
        epsilon: A static, positive number.

    Returns:
        `(..., M, C)`, with the dtype of `features`. A row is 0 for a masked query or one with no
        neighbour, and NaN where `knn` gives NaN.

    Examples:
        >>> points, features = jnp.array([[0.0], [2]]), jnp.array([[10.0], [20]])
        >>> jaxops.knn_interpolate(jnp.array([[1.0], [2]]), points, features).round().tolist()
        [[15.0], [20.0]]
    """
    return pipeline.knn_interpolate(
        find_neighbors, queries, points, features, query_mask, point_mask,
        k=k, squared=squared, epsilon=epsilon,
    )  # fmt: skip

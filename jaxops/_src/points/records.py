"""The pytrees that the searches return."""

from typing import NamedTuple

import jax


class Neighbors(NamedTuple):
    """The result of `knn`. A slot that is left over has the index -1 and the distance +inf.

    Attributes:
        indices: int32 `(..., M, k)`. Gather with `take_neighbors`.
        squared_distances: `(..., M, k)`, in float32, or in float64 if either cloud is.
    """

    indices: jax.Array
    squared_distances: jax.Array


class BallNeighbors(NamedTuple):
    """The result of `ball_query`. Its first two fields are as in `Neighbors`.

    Attributes:
        indices: int32 `(..., M, k)`.
        squared_distances: `(..., M, k)`.
        overflow: bool `(..., M)`: whether the ball holds more than k points.
    """

    indices: jax.Array
    squared_distances: jax.Array
    overflow: jax.Array


jax.export.register_namedtuple_serialization(Neighbors, serialized_name="jaxops.Neighbors")
jax.export.register_namedtuple_serialization(BallNeighbors, serialized_name="jaxops.BallNeighbors")

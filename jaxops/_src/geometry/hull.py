"""Convex hulls of point sets, and whether points lie in polygons."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.geometry import arguments
from jaxops._src.geometry.kinds import SETS
from jaxops._src.geometry.operands import batched_pair, with_batch_axis


@standard_promotion
def convex_hull(points: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The strict corners of each set's hull, exactly.

    They turn from +x towards +y, from the least (x, then y) on. Of equal points the first is used.

    Args:
        points: `(..., P, 2)`.

    Returns:
        int32 indices `(..., P)`, padded with -1 (gather with `take_rows`), and their count `(...)`,
        which is -1 for a set with a NaN or an infinity.

    It has no gradient, and repeats bit for bit.

    Examples:
        >>> indices, count = jaxops.convex_hull(jnp.array([[0.0, 0], [1, 1], [3, 0], [0, 3]]))
        >>> indices.tolist(), int(count)
        ([0, 2, 3, -1], 3)
    """
    points = jax.lax.stop_gradient(arguments.check_hull(points))
    indices, count = with_batch_axis(_find_hulls, points, SETS)
    return indices, count


@standard_promotion
def points_in_polygons(
    points: ArrayLike, polygons: ArrayLike, mask: ArrayLike | None = None, *, aligned: bool = False
) -> jax.Array:
    """Which points lie in which outlines, exactly, by the even-odd rule. The boundary is inside.

    Args:
        points: `(..., N, 2)`, or if aligned `(..., 2)`.
        polygons: Ordered outlines, which may be concave: `(..., M, P, 2)` or `(..., P, 2)`.
        mask: bool, true for real polygons.

    Returns:
        bool `(..., N, M)`, or if aligned `(...)`; false for masked and non-finite shapes.

    It has no gradient, and repeats bit for bit.

    Examples:
        >>> square = jnp.array([[0.0, 0], [2, 0], [2, 2], [0, 2]])
        >>> jaxops.points_in_polygons(jnp.array([[2.0, 1], [3, 1]]), square[None]).tolist()
        [[True], [False]]
    """
    pair, leading = arguments.check_containment(points, polygons, mask, aligned=aligned)
    pair = pair._replace(first=pair.first[..., None, :])
    points, polygons, _, mask = batched_pair(pair, leading, SETS, aligned=aligned)
    operands = _ContainsOperands(*jax.lax.stop_gradient((points, polygons)), mask)
    op = _Contains("points_in_polygons", pairwise=not aligned)
    inside = call(op, operands, rank=polygons.ndim - op.pairwise - SETS.axes).inside
    return inside if leading else inside[0]


class _HullOperands(NamedTuple):
    points: jax.Array


class _HullResults(NamedTuple):
    indices: jax.Array
    count: jax.Array  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class _Hull(NativeOp[_HullOperands, _HullResults]):
    target = "jaxops_convex_hull_v1"

    def result_types(self, operands: _HullOperands) -> _HullResults:
        return _HullResults(item_type(operands.points.shape[:1], np.int32), item_type((), np.int32))


def _find_hulls(points: jax.Array) -> _HullResults:
    return call(_Hull("convex_hull"), _HullOperands(points), rank=points.ndim - 2)


class _ContainsOperands(NamedTuple):
    points: jax.Array  # as sets of one point
    polygons: jax.Array
    mask: jax.Array | None


class _ContainsResults(NamedTuple):
    inside: jax.Array


@dataclasses.dataclass(frozen=True)
class _Contains(NativeOp[_ContainsOperands, _ContainsResults]):
    target = "jaxops_convex_contains_v1"
    pairwise: bool

    def attributes(self) -> dict[str, int]:
        return {"boxes": False, "pairwise": self.pairwise}

    def result_types(self, operands: _ContainsOperands) -> _ContainsResults:
        shape = (operands.points.shape[0], operands.polygons.shape[0]) if self.pairwise else ()
        return _ContainsResults(item_type(shape, np.bool_))

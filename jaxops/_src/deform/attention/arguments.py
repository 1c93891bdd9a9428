"""Checks the arguments of deformable attention, for the native op and the reference alike."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.types import Shape

OP = "deform_attention2d"

SpatialShapes: TypeAlias = Sequence[Sequence[int]] | np.ndarray
NumPoints: TypeAlias = Sequence[int] | np.ndarray


class Levels(NamedTuple):
    shapes: tuple[Shape, ...]  # (H, W) of each
    points: Shape  # that are sampled on each

    def table(self) -> np.ndarray:
        """int32 `(P, 3)`: the first pixel, the height and the width of each point's level."""
        areas = np.prod(self.shapes, 1)
        rows = np.column_stack([areas.cumsum() - areas, self.shapes])
        return rows.repeat(self.points, 0).astype(np.int32)


class Arrays(NamedTuple):
    """The locations and weights are float64 if and only if `value` is."""

    value: jax.Array
    locations: jax.Array
    weights: jax.Array
    mask: jax.Array | None


def _is_size(value: object) -> bool:
    return checks.is_int(value) and 1 <= value <= checks.MAX_SIDE


def check_num_points(op: str, num_points: NumPoints) -> Shape:
    if checks.is_int(num_points):
        raise ValueError(
            f"{op}: num_points must have an entry for each level, got {num_points}. For L levels, "
            f"pass ({num_points},) * L."
        )
    counts = per_axis.spread(num_points, 0)
    if not counts or not all(map(_is_size, counts)) or sum(counts) > checks.MAX_SIDE:
        raise ValueError(
            f"{op}: num_points must be a static sequence of positive ints, got {num_points!r}."
        )
    return tuple(map(int, counts))


def check_levels(op: str, spatial_shapes: SpatialShapes, num_points: NumPoints) -> Levels:
    if not checks.is_concrete(spatial_shapes):
        raise ValueError(
            f"{op}: spatial_shapes must be static, but is traced. Build it from the levels' "
            "shapes, or pass a tuple of pairs as a static argument of jax.jit."
        )
    given = np.asarray(spatial_shapes) if hasattr(spatial_shapes, "shape") else spatial_shapes
    shapes = [per_axis.spread(shape, 0) for shape in per_axis.spread(given, 0)]
    if not shapes or not all(len(shape) == 2 and all(map(_is_size, shape)) for shape in shapes):
        raise ValueError(
            f"{op}: spatial_shapes must be a sequence of pairs (H, W) of positive ints, got "
            f"{spatial_shapes!r}."
        )
    points = check_num_points(op, num_points)
    if len(points) != len(shapes):
        raise ValueError(
            f"{op}: spatial_shapes has {len(shapes)} levels, but num_points has {len(points)}."
        )
    return Levels(tuple(tuple(map(int, shape)) for shape in shapes), points)


def check_mask(op: str, mask: ArrayLike | None, value: jax.Array) -> jax.Array | None:
    mask = None if mask is None else checks.bool_array(op, "mask", mask)
    if mask is not None and mask.shape != value.shape[:2]:
        checks.refuse_shape(op, "mask", f"(N, S) = {value.shape[:2]}", mask.shape)
    return mask


def check_pixels(op: str, value: jax.Array, levels: Levels) -> None:
    pixels = sum(height * width for height, width in levels.shapes)
    if value.shape[1] != pixels:
        raise ValueError(
            f"{op}: spatial_shapes {levels.shapes} add up to {pixels} pixels, but value has shape "
            f"{value.shape}. Its second axis holds the levels one after another."
        )


def check(
    value: ArrayLike,
    locations: ArrayLike,
    weights: ArrayLike,
    mask: ArrayLike | None,
    spatial_shapes: SpatialShapes,
    num_points: NumPoints,
) -> tuple[Arrays, Levels]:
    levels = check_levels(OP, spatial_shapes, num_points)
    value = checks.float_array(OP, "value", value)
    locations = checks.float_array(OP, "locations", locations)
    weights = checks.float_array(OP, "weights", weights)
    if value.ndim != 4:
        checks.refuse_shape(OP, "value", "(N, S, M, D)", value.shape)
    checks.sides(OP, "every axis of value but the first", value.shape[1:])
    batch, _, heads, channels = value.shape
    if heads * channels > checks.MAX_POINTS:
        checks.refuse_shape(OP, "value", "under 2**31 channels wide in all heads", value.shape)
    check_pixels(OP, value, levels)

    points = sum(levels.points)
    if locations.shape[:1] + locations.shape[2:] != (batch, heads, points, 2):
        remedy = (
            " Merge the axes of levels and points, as with jax.lax.collapse(locations, 3, 5), and "
            "those of the weights too."
        ) * (locations.ndim == 6)
        expected = f"({batch}, Q, {heads}, {points}, 2)"
        checks.refuse_shape(OP, "locations", expected, locations.shape, remedy)
    if weights.shape != locations.shape[:-1]:
        checks.refuse_shape(OP, "weights", str(locations.shape[:-1]), weights.shape)
    checks.point_count(OP, "locations", locations.shape[1:2])

    working = checks.accumulator(value.dtype)
    locations, weights = (
        array if checks.accumulator(array.dtype) == working else array.astype(working)
        for array in (locations, weights)
    )
    return Arrays(value, locations, weights, check_mask(OP, mask, value)), levels

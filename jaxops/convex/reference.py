"""The convex ops in plain JAX. They share only their argument checks with the native ops.

They leave out the native ops' extremes. Signs are not exact, so a point within rounding of an edge
may fall on either side; areas must fit the dtype; equal hulls give 1 only within rounding, and some
gradient; and a non-finite shape, though it gives NaN, sends back no gradient.

On a GPU, compile the overlaps with `compiler_options={"xla_gpu_autotune_level": 0}`: XLA's fusion
autotuner takes very long over them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.promotion import standard_promotion
from jaxops.convex import angles, geometry, shapes
from jaxops.convex.records import NMSResult
from jaxops.convex.shapes import BOXES, SETS, Candidates, Kind, Pair


@standard_promotion
def convex_hull(points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`jaxops.convex_hull` in plain JAX."""
    points, finite = _cleaned(shapes.check_hull(points), SETS)
    hull = geometry.hull(points)
    count = jnp.where(finite, hull.size, -1)
    return jnp.where(jnp.arange(points.shape[-2]) < count[..., None], hull.indices, -1), count


@standard_promotion
def convex_iou(
    points1: jax.Array,
    points2: jax.Array,
    mask1: jax.Array | None = None,
    mask2: jax.Array | None = None,
    *,
    aligned: bool = False,
    mode: str = "iou",
    masked_value: float = 0.0,
) -> jax.Array:
    """`jaxops.convex_iou` in plain JAX."""
    pair = Pair(points1, points2, mask1, mask2)
    pair, _, mode, masked = shapes.check_iou("convex_iou", SETS, pair, aligned, mode, masked_value)
    return _overlap(SETS, pair, aligned, mode, masked)


@standard_promotion
def convex_giou(
    points1: jax.Array,
    points2: jax.Array,
    mask1: jax.Array | None = None,
    mask2: jax.Array | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """`jaxops.convex_giou` in plain JAX."""
    pair, _ = shapes.check_overlap(
        "convex_giou", SETS, Pair(points1, points2, mask1, mask2), aligned
    )
    return _overlap(SETS, pair, aligned, "giou", -1.0)


@standard_promotion
def convex_giou_loss(
    points: jax.Array, targets: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """`jaxops.convex_giou_loss` in plain JAX."""
    return 1 - _overlap(SETS, shapes.check_loss(points, targets, mask)[0], True, "giou", 1.0)


@standard_promotion
def min_area_polygons(points: jax.Array) -> jax.Array:
    """`jaxops.min_area_polygons` in plain JAX."""
    points = shapes.check_in_place("min_area_polygons", "points", points, SETS)
    return _polygons(_boxes(points, "le90")).astype(points.dtype)


@standard_promotion
def polygons_to_rotated_boxes(points: jax.Array, *, angle_range: str = "le90") -> jax.Array:
    """`jaxops.polygons_to_rotated_boxes` in plain JAX."""
    op = "polygons_to_rotated_boxes"
    checks.choice(op, "angle_range", angle_range, angles.ANGLE_RANGES)
    points = shapes.check_in_place(op, "points", points, SETS)
    return angles.within_range(_boxes(points, angle_range).astype(points.dtype), angle_range)


@standard_promotion
def rotated_boxes_to_polygons(boxes: jax.Array) -> jax.Array:
    """`jaxops.rotated_boxes_to_polygons` in plain JAX."""
    boxes = shapes.check_in_place("rotated_boxes_to_polygons", "boxes", boxes, BOXES)
    return _polygons(boxes).astype(boxes.dtype)


@standard_promotion
def rotated_box_iou(
    boxes1: jax.Array,
    boxes2: jax.Array,
    mask1: jax.Array | None = None,
    mask2: jax.Array | None = None,
    *,
    aligned: bool = False,
    mode: str = "iou",
    masked_value: float = 0.0,
) -> jax.Array:
    """`jaxops.rotated_box_iou` in plain JAX."""
    op, pair = "rotated_box_iou", Pair(boxes1, boxes2, mask1, mask2)
    pair, _, mode, masked = shapes.check_iou(op, BOXES, pair, aligned, mode, masked_value)
    return _overlap(BOXES, pair, aligned, mode, masked)


@standard_promotion
def points_in_polygons(
    points: jax.Array, polygons: jax.Array, mask: jax.Array | None = None, *, aligned: bool = False
) -> jax.Array:
    """`jaxops.points_in_polygons` in plain JAX."""
    pair, _ = shapes.check_containment(points, polygons, mask, aligned)
    point, real_point = _cleaned(pair.first, shapes.POINTS)
    a, real = _cleaned(pair.second, SETS)
    real = real if pair.mask2 is None else real & pair.mask2
    if not aligned:
        point, real_point = point[..., :, None, :], real_point[..., :, None]
        a, real = a[..., None, :, :, :], real[..., None, :]
    point, b = point[..., None, :], geometry.following(a)
    side = geometry.cross(b - a, point - a)
    between = ((jnp.minimum(a, b) <= point) & (point <= jnp.maximum(a, b))).all(-1)
    on_edge = (between & (side == 0)) | (point == b).all(-1)
    a_above, b_above = a[..., 1] > point[..., 1], b[..., 1] > point[..., 1]
    crossings = ((a_above != b_above) & ((side > 0) == b_above)).sum(-1)
    return ((crossings % 2 == 1) | on_edge.any(-1)) & real & real_point


@standard_promotion
def polygon_nms(
    polygons: jax.Array,
    scores: jax.Array,
    labels: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    iou_threshold: float,
    max_output_size: int,
    score_threshold: float | None = None,
) -> NMSResult:
    """`jaxops.polygon_nms` in plain JAX."""
    options = iou_threshold, max_output_size, score_threshold
    return _nms(
        SETS, shapes.check_nms("polygon_nms", SETS, polygons, scores, labels, mask, *options)
    )


@standard_promotion
def rotated_box_nms(
    boxes: jax.Array,
    scores: jax.Array,
    labels: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    iou_threshold: float,
    max_output_size: int,
    score_threshold: float | None = None,
) -> NMSResult:
    """`jaxops.rotated_box_nms` in plain JAX."""
    options = iou_threshold, max_output_size, score_threshold
    return _nms(
        BOXES, shapes.check_nms("rotated_box_nms", BOXES, boxes, scores, labels, mask, *options)
    )


def _cleaned(array: jax.Array, kind: Kind) -> tuple[jax.Array, jax.Array]:
    """The shapes in float32 or better, with zeros for non-finite ones, and which are finite."""
    axes = tuple(range(-kind.axes, 0))
    finite = jnp.isfinite(array).all(axes, keepdims=True)
    return jnp.where(finite, array, 0).astype(checks.accumulator(array.dtype)), finite.squeeze(axes)


def _boxes(points: jax.Array, angle_range: str) -> jax.Array:
    points, finite = _cleaned(points, SETS)
    return jnp.where(finite[..., None], geometry.least_rectangle(points, angle_range), jnp.nan)


def _polygons(boxes: jax.Array) -> jax.Array:
    boxes, finite = _cleaned(boxes, BOXES)
    corners = boxes[..., None, :2] + geometry.box_corners(boxes)
    return jnp.where(finite[..., None, None], corners, jnp.nan)


class _Outline(NamedTuple):
    given: jax.Array  # (..., P, 2): the points of a set
    origin: jax.Array  # (..., 1, 2)
    corners: jax.Array  # (..., P, 2), from the origin
    solid: jax.Array
    finite: jax.Array
    real: jax.Array

    def at(self, axis: int) -> "_Outline":
        """With a new leading axis, `axis` places from the last."""
        place = self.solid.ndim - axis
        return _Outline._make(jnp.expand_dims(field, place) for field in self)


def _outline(kind: Kind, array: jax.Array, mask: jax.Array | None = None) -> _Outline:
    array, finite = _cleaned(array, kind)
    real = jnp.ones_like(finite) if mask is None else jnp.ones_like(finite) & mask
    if kind is BOXES:
        corners, solid = geometry.box_corners(array), (array[..., 2:4] != 0).all(-1)
        return _Outline(corners, array[..., None, :2], corners, solid, finite, real)
    hull = geometry.hull(array)
    origin = jax.lax.stop_gradient(hull.corners[..., :1, :])
    return _Outline(array, origin, hull.corners - origin, hull.size > 2, finite, real)


def _measure(a: _Outline, b: _Outline, measure: str) -> jax.Array:
    area_a, area_b = geometry.area(a.corners, a.solid), geometry.area(b.corners, b.solid)
    shared = geometry.intersection(a.corners, b.corners + (b.origin - a.origin))
    shared = jnp.where(a.solid & b.solid, shared, 0)
    either = area_a + area_b - shared
    value = geometry.ratio(shared, area_a if measure == "iof" else either)
    value -= jax.lax.stop_gradient(jnp.maximum(value - 1, 0))
    if measure == "giou":
        both = [jnp.broadcast_to(o.given, (*value.shape, *o.given.shape[-2:])) for o in (a, b)]
        joint = geometry.hull(jnp.concatenate(both, -2))
        value += geometry.ratio(either, geometry.area(joint.corners, joint.size > 2)) - 1
    return jnp.where(a.finite & b.finite, value, jnp.nan)


def _overlap(kind: Kind, pair: Pair, aligned: bool, measure: str, masked: float) -> jax.Array:
    a, b = _outline(kind, pair.first, pair.mask1), _outline(kind, pair.second, pair.mask2)
    if not aligned:
        a, b = a.at(0), b.at(1)
    return jnp.where(a.real & b.real, _measure(a, b, measure), masked).astype(pair.first.dtype)


def _nms_one(
    kind: Kind, threshold: float, size: int, array: Any, scores: Any, labels: Any, present: Any
) -> tuple[jax.Array, ...]:
    indices, count = jnp.full(size + 1, -1, jnp.int32), jnp.int32(0)
    unscored = jnp.isnan(scores)
    order = jnp.lexsort((-scores, ~unscored)).astype(jnp.int32)
    outlines, labels, unscored = _outline(kind, array[order]), labels[order], unscored[order]

    def keep_best(state: Any) -> Any:
        waiting, indices, count = state
        best = waiting.argmax()
        overlap = _measure(jax.tree.map(lambda field: field[best], outlines), outlines, "iou")
        beaten = (overlap > threshold) & (labels == labels[best]) & ~unscored & ~unscored[best]
        return (
            (waiting & ~beaten).at[best].set(False),
            indices.at[count].set(order[best]),
            count + 1,
        )

    if scores.size:
        _, indices, count = jax.lax.while_loop(
            lambda state: state[0].any() & (state[2] <= size),
            keep_best,
            (present[order], indices, count),
        )
    return indices[:size], jnp.minimum(count, size), count > size


def _nms(kind: Kind, candidates: Candidates) -> NMSResult:
    array, scores, labels, present, threshold, size = candidates
    labels = jnp.broadcast_to(0 if labels is None else labels, scores.shape)
    one = functools.partial(_nms_one, kind, threshold, size)
    signature = f"(n,{'p,c' if kind is SETS else 'c'}),(n),(n),(n)->(k),(),()"
    arrays = jax.lax.stop_gradient((array, scores, labels, present))
    return NMSResult._make(jnp.vectorize(one, signature=signature)(*arrays))

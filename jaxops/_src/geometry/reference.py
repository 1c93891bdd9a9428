"""The geometry ops in plain JAX. They share only their argument checks with the native ops.

They leave out the native ops' extremes. Signs are not exact, so a point within rounding of an edge
may fall on either side; areas must fit the dtype; equal hulls give 1 only within rounding, and some
gradient; and a non-finite shape, though it gives NaN, sends back no gradient.

On a GPU, compile the overlaps with `compiler_options={"xla_gpu_autotune_level": 0}`: XLA's fusion
autotuner takes very long over them.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.geometry import angles, arguments, reference_polygons
from jaxops._src.geometry.angles import AngleRange
from jaxops._src.geometry.arguments import Candidates, GivenPair, Pair
from jaxops._src.geometry.kinds import BOXES, BOXES_3D, POINTS, POINTS_3D, SETS, UPRIGHT_BOXES, Kind
from jaxops._src.geometry.records import NMSResult


@standard_promotion
def convex_hull(points: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """`jaxops.convex_hull` in plain JAX."""
    points, finite = _cleaned(arguments.check_hull(points), SETS)
    hull = reference_polygons.hull(points)
    count = jnp.where(finite, hull.size, -1)
    return jnp.where(jnp.arange(points.shape[-2]) < count[..., None], hull.indices, -1), count


@standard_promotion
def convex_iou(
    points1: ArrayLike,
    points2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = False,
    mode: Literal["iou", "iof"] = "iou",
    masked_value: float = 0.0,
) -> jax.Array:
    """`jaxops.convex_iou` in plain JAX."""
    given = GivenPair(points1, points2, mask1, mask2)
    pair, _, _, masked = arguments.check_iou(
        "convex_iou", SETS, given, aligned=aligned, mode=mode, masked_value=masked_value
    )
    return _overlap(SETS, pair, aligned=aligned, measure=mode, masked=masked)


@standard_promotion
def convex_giou(
    points1: ArrayLike,
    points2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """`jaxops.convex_giou` in plain JAX."""
    pair, _ = arguments.check_overlap(
        "convex_giou", SETS, GivenPair(points1, points2, mask1, mask2), aligned=aligned
    )
    return _overlap(SETS, pair, aligned=aligned, measure="giou", masked=-1.0)


@standard_promotion
def convex_giou_loss(
    points: ArrayLike, targets: ArrayLike, mask: ArrayLike | None = None
) -> jax.Array:
    """`jaxops.convex_giou_loss` in plain JAX."""
    return 1 - _overlap(
        SETS,
        arguments.check_loss(points, targets, mask)[0],
        aligned=True,
        measure="giou",
        masked=1.0,
    )


@standard_promotion
def min_area_polygons(points: ArrayLike) -> jax.Array:
    """`jaxops.min_area_polygons` in plain JAX."""
    points = arguments.check_in_place("min_area_polygons", "points", points, SETS)
    return _polygons(_boxes(points, "le90")).astype(points.dtype)


@standard_promotion
def polygons_to_rotated_boxes(points: ArrayLike, *, angle_range: AngleRange = "le90") -> jax.Array:
    """`jaxops.polygons_to_rotated_boxes` in plain JAX."""
    op = "polygons_to_rotated_boxes"
    checks.choice(op, "angle_range", angle_range, angles.ANGLE_RANGES)
    points = arguments.check_in_place(op, "points", points, SETS)
    return angles.within_range(_boxes(points, angle_range).astype(points.dtype), angle_range)


@standard_promotion
def rotated_boxes_to_polygons(boxes: ArrayLike) -> jax.Array:
    """`jaxops.rotated_boxes_to_polygons` in plain JAX."""
    boxes = arguments.check_in_place("rotated_boxes_to_polygons", "boxes", boxes, BOXES)
    return _polygons(boxes).astype(boxes.dtype)


@standard_promotion
def rotated_box_iou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = False,
    mode: Literal["iou", "iof"] = "iou",
    masked_value: float = 0.0,
) -> jax.Array:
    """`jaxops.rotated_box_iou` in plain JAX."""
    op, given = "rotated_box_iou", GivenPair(boxes1, boxes2, mask1, mask2)
    pair, _, _, masked = arguments.check_iou(
        op, BOXES, given, aligned=aligned, mode=mode, masked_value=masked_value
    )
    return _overlap(BOXES, pair, aligned=aligned, measure=mode, masked=masked)


@standard_promotion
def rotated_box_giou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """`jaxops.rotated_box_giou` in plain JAX."""
    given = GivenPair(boxes1, boxes2, mask1, mask2)
    pair, _ = arguments.check_overlap("rotated_box_giou", BOXES, given, aligned=aligned)
    return _overlap(BOXES, pair, aligned=aligned, measure="giou", masked=-1.0)


@standard_promotion
def box3d_iou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = False,
    mode: Literal["iou", "iof"] = "iou",
    masked_value: float = 0.0,
) -> jax.Array:
    """`jaxops.box3d_iou` in plain JAX."""
    given = GivenPair(boxes1, boxes2, mask1, mask2)
    pair, _, _, masked = arguments.check_iou(
        "box3d_iou", BOXES_3D, given, aligned=aligned, mode=mode, masked_value=masked_value
    )
    return _overlap(BOXES_3D, pair, aligned=aligned, measure=mode, masked=masked)


@standard_promotion
def box3d_giou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """`jaxops.box3d_giou` in plain JAX."""
    given = GivenPair(boxes1, boxes2, mask1, mask2)
    pair, _ = arguments.check_overlap("box3d_giou", BOXES_3D, given, aligned=aligned)
    return _overlap(BOXES_3D, pair, aligned=aligned, measure="giou", masked=-1.0)


@standard_promotion
def points_in_boxes3d(
    points: ArrayLike, boxes: ArrayLike, mask: ArrayLike | None = None
) -> jax.Array:
    """`jaxops.points_in_boxes3d` in plain JAX."""
    pair, _ = arguments.check_box_containment(points, boxes, mask)
    points, is_point = _cleaned(pair.first, POINTS_3D)
    boxes, is_box = _cleaned(pair.second, BOXES_3D)
    is_box = is_box if pair.second_mask is None else is_box & pair.second_mask
    boxes = boxes[..., None, :, :]
    x, y, z = jnp.unstack(points[..., None, :] - boxes[..., :3], axis=-1)
    cos, sin = jnp.cos(boxes[..., 6]), jnp.sin(boxes[..., 6])
    inside = is_point[..., None] & is_box[..., None, :]
    for axis, along in enumerate((cos * x + sin * y, cos * y - sin * x, z)):
        inside &= jnp.abs(along) <= jnp.abs(boxes[..., 3 + axis]) / 2
    count = inside.shape[-1]
    indices = jax.lax.broadcasted_iota(jnp.int32, inside.shape, inside.ndim - 1)
    first = indices.min(-1, where=inside, initial=count)
    return jnp.where(first < count, first, -1)


@standard_promotion
def points_in_polygons(
    points: ArrayLike, polygons: ArrayLike, mask: ArrayLike | None = None, *, aligned: bool = False
) -> jax.Array:
    """`jaxops.points_in_polygons` in plain JAX."""
    pair, _ = arguments.check_containment(points, polygons, mask, aligned=aligned)
    point, real_point = _cleaned(pair.first, POINTS)
    a, real = _cleaned(pair.second, SETS)
    real = real if pair.second_mask is None else real & pair.second_mask
    if not aligned:
        point, real_point = point[..., :, None, :], real_point[..., :, None]
        a, real = a[..., None, :, :, :], real[..., None, :]
    point, b = point[..., None, :], reference_polygons.following(a)
    side = reference_polygons.cross(b - a, point - a)
    between = ((jnp.minimum(a, b) <= point) & (point <= jnp.maximum(a, b))).all(-1)
    on_edge = (between & (side == 0)) | (point == b).all(-1)
    a_above, b_above = a[..., 1] > point[..., 1], b[..., 1] > point[..., 1]
    crossings = ((a_above != b_above) & ((side > 0) == b_above)).sum(-1)
    return ((crossings % 2 == 1) | on_edge.any(-1)) & real & real_point


@standard_promotion
def polygon_nms(
    polygons: ArrayLike,
    scores: ArrayLike,
    labels: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    iou_threshold: ArrayLike,
    max_output_size: int,
    score_threshold: ArrayLike | None = None,
) -> NMSResult:
    """`jaxops.polygon_nms` in plain JAX."""
    options = iou_threshold, max_output_size, score_threshold
    return _nms(
        SETS, arguments.check_nms("polygon_nms", SETS, polygons, scores, labels, mask, *options)
    )


@standard_promotion
def rotated_box_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    labels: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    iou_threshold: ArrayLike,
    max_output_size: int,
    score_threshold: ArrayLike | None = None,
) -> NMSResult:
    """`jaxops.rotated_box_nms` in plain JAX."""
    options = iou_threshold, max_output_size, score_threshold
    return _nms(
        BOXES, arguments.check_nms("rotated_box_nms", BOXES, boxes, scores, labels, mask, *options)
    )


@standard_promotion
def box_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    labels: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    iou_threshold: ArrayLike,
    max_output_size: int,
    score_threshold: ArrayLike | None = None,
) -> NMSResult:
    """`jaxops.box_nms` in plain JAX."""
    kind, options = UPRIGHT_BOXES, (iou_threshold, max_output_size, score_threshold)
    return _nms(kind, arguments.check_nms("box_nms", kind, boxes, scores, labels, mask, *options))


@standard_promotion
def box3d_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    labels: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    iou_threshold: ArrayLike,
    max_output_size: int,
    score_threshold: ArrayLike | None = None,
) -> NMSResult:
    """`jaxops.box3d_nms` in plain JAX."""
    kind, options = BOXES_3D, (iou_threshold, max_output_size, score_threshold)
    return _nms(kind, arguments.check_nms("box3d_nms", kind, boxes, scores, labels, mask, *options))


def _cleaned(array: jax.Array, kind: Kind) -> tuple[jax.Array, jax.Array]:
    """The shapes in float32 or better, with zeros for non-finite ones, and which are finite."""
    axes = tuple(range(-kind.axes, 0))
    finite = jnp.isfinite(array).all(axes, keepdims=True)
    return jnp.where(finite, array, 0).astype(checks.accumulator(array.dtype)), finite.squeeze(axes)


def _boxes(points: jax.Array, angle_range: str) -> jax.Array:
    points, finite = _cleaned(points, SETS)
    return jnp.where(
        finite[..., None], reference_polygons.least_rectangle(points, angle_range), jnp.nan
    )


def _polygons(boxes: jax.Array) -> jax.Array:
    boxes, finite = _cleaned(boxes, BOXES)
    corners = boxes[..., None, :2] + reference_polygons.box_corners(boxes)
    return jnp.where(finite[..., None, None], corners, jnp.nan)


class _Outline(NamedTuple):
    given: jax.Array  # (..., P, 2): the points of a set, or a box's corners
    origin: jax.Array  # (..., 1, 2)
    corners: jax.Array  # (..., P, 2), from the origin
    solid: jax.Array
    finite: jax.Array
    real: jax.Array
    z: jax.Array | None = None  # of a 3-D box's centre
    height: jax.Array | None = None

    def at(self, axis: int) -> "_Outline":
        """With a new leading axis, `axis` places from the last."""
        place = self.solid.ndim - axis
        return _Outline._make(jax.tree.map(lambda field: jnp.expand_dims(field, place), self))


def _outline(kind: Kind, array: jax.Array, mask: jax.Array | None = None) -> _Outline:
    array, finite = _cleaned(array, kind)
    real = jnp.ones_like(finite) if mask is None else jnp.ones_like(finite) & mask
    if kind is BOXES_3D:
        footprint = _outline(BOXES, array[..., [0, 1, 3, 4, 6]])
        return footprint._replace(
            finite=finite, real=real, z=array[..., 2], height=abs(array[..., 5])
        )
    if kind is BOXES:
        corners, solid = reference_polygons.box_corners(array), (array[..., 2:4] != 0).all(-1)
        return _Outline(corners, array[..., None, :2], corners, solid, finite, real)
    hull = reference_polygons.hull(array)
    origin = jax.lax.stop_gradient(hull.corners[..., :1, :])
    return _Outline(array, origin, hull.corners - origin, hull.size > 2, finite, real)


def _heights(a: _Outline, b: _Outline) -> tuple[jax.Array | int, ...]:
    """Of each, of their intersection, and of their joint hull. Flat shapes have 1 for all."""
    if a.z is None or a.height is None or b.z is None or b.height is None:
        return 1, 1, 1, 1
    top, bottom = b.z - a.z + b.height / 2, b.z - a.z - b.height / 2
    shared = jnp.minimum(a.height / 2, top) - jnp.maximum(-a.height / 2, bottom)
    joint = jnp.maximum(a.height / 2, top) - jnp.minimum(-a.height / 2, bottom)
    return a.height, b.height, jax.nn.relu(shared), joint


def _measure(kind: Kind, a: _Outline, b: _Outline, measure: str) -> jax.Array:
    height_a, height_b, shared_height, joint_height = _heights(a, b)
    size_a = reference_polygons.area(a.corners, a.solid) * height_a
    size_b = reference_polygons.area(b.corners, b.solid) * height_b
    apart = b.origin - a.origin
    shared = reference_polygons.intersection(a.corners, b.corners + apart)
    shared = jnp.where(a.solid & b.solid, shared, 0) * shared_height
    either = size_a + size_b - shared
    value = reference_polygons.ratio(shared, size_a if measure == "iof" else either)
    value -= jax.lax.stop_gradient(jnp.maximum(value - 1, 0))
    if measure == "giou":
        given = a.given, b.given if kind is SETS else b.given + apart
        both = [jnp.broadcast_to(p, (*value.shape, *p.shape[-2:])) for p in given]
        joint = reference_polygons.hull(jnp.concatenate(both, -2))
        enclosing = reference_polygons.area(joint.corners, joint.size > 2) * joint_height
        value += reference_polygons.ratio(either, enclosing) - 1
    return jnp.where(a.finite & b.finite, value, jnp.nan)


def _overlap(kind: Kind, pair: Pair, *, aligned: bool, measure: str, masked: float) -> jax.Array:
    a, b = (
        _outline(kind, pair.first, pair.first_mask),
        _outline(kind, pair.second, pair.second_mask),
    )
    if not aligned:
        a, b = a.at(0), b.at(1)
    return jnp.where(a.real & b.real, _measure(kind, a, b, measure), masked).astype(
        pair.first.dtype
    )


def _iou_with_all(kind: Kind, array: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """From the index of one shape to its IoU with each."""
    if kind is not UPRIGHT_BOXES:
        outlines = _outline(kind, array)
        return lambda i: _measure(
            kind, jax.tree.map(lambda field: field[i], outlines), outlines, "iou"
        )
    corners = _cleaned(array, kind)[0].reshape(-1, 2, 2)
    low, high = corners.min(1), corners.max(1)
    areas = (high - low).prod(-1)

    def iou(i: jax.Array) -> jax.Array:
        shared = jax.nn.relu(
            jnp.minimum(high[i][None], high) - jnp.maximum(low[i][None], low)
        ).prod(-1)
        return reference_polygons.ratio(shared, areas[i] + areas - shared)

    return iou


# Which candidates are still waiting, the indices kept so far, and how many those are.
_NmsState = tuple[jax.Array, jax.Array, jax.Array]


def _nms_one(
    kind: Kind,
    threshold: jax.Array,
    size: int,
    array: jax.Array,
    scores: jax.Array,
    labels: jax.Array,
    present: jax.Array,
) -> tuple[jax.Array, ...]:
    indices, count = jnp.full(size + 1, -1, jnp.int32), jnp.int32(0)
    unscored = jnp.isnan(scores)
    order = jnp.lexsort((-scores, ~unscored)).astype(jnp.int32)
    iou_with_all, labels, unscored = (
        _iou_with_all(kind, array[order]),
        labels[order],
        unscored[order],
    )

    def keep_best(state: _NmsState) -> _NmsState:
        waiting, indices, count = state
        best = waiting.argmax()
        overlap = iou_with_all(best)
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
    array, scores, labels, mask, least, threshold, size = candidates
    scores, present = arguments.scores_and_presence(kind, array, scores, mask, least)
    labels = jnp.broadcast_to(0 if labels is None else labels, scores.shape)
    threshold = jnp.maximum(jnp.asarray(threshold).astype(checks.accumulator(array.dtype)), 0)
    one = functools.partial(_nms_one, kind, threshold, size)
    signature = f"(n,{'p,c' if kind is SETS else 'c'}),(n),(n),(n)->(k),(),()"
    arrays = jax.lax.stop_gradient((array, scores, labels, present))
    return NMSResult._make(jnp.vectorize(one, signature=signature)(*arrays))

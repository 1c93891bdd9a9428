"""The public convex ops.

A point is (x, y). A set of 1 to 32 points stands for its convex hull, so order and repeats do not
matter. A box is (cx, cy, w, h, angle), with the angle in radians from +x towards +y. Coordinates
may be float32, bfloat16, float16 or float64. Results and gradients repeat bit for bit.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.primitive import Shape, call, real_attribute
from jaxops._core.promotion import standard_promotion
from jaxops.convex import angles, calls, shapes
from jaxops.convex.records import NMSResult
from jaxops.convex.shapes import BOXES, SETS, Candidates, Kind, Pair


@standard_promotion
def convex_hull(points: jax.Array) -> tuple[jax.Array, jax.Array]:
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
    op = calls.Hull("convex_hull")
    points = jax.lax.stop_gradient(shapes.check_hull(points))
    indices, count = _each(lambda sets: call(op, sets, rank=sets.ndim - 2), points, SETS)
    return indices, count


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
    """The overlap of convex hulls, in [0, 1], with gradients for both sets.

    Args:
        points1: `(..., N, P, 2)`, or if aligned `(..., P, 2)`.
        points2: `(..., M, Q, 2)`, or if aligned `(..., Q, 2)`. Leading axes broadcast.
        mask1: bool, true for real shapes; it broadcasts to `points1.shape[:-2]`.
        mask2: The same for `points2`.
        aligned: Compare shape with shape, instead of each with all.
        mode: "iou" divides the intersection by the union, and "iof" by the area of `points1`.
        masked_value: The result for a masked pair, which has no gradient. Assigners want -1.

    Returns:
        `(..., N, M)`, or if aligned `(...)`. A non-finite shape makes its own pairs NaN.

    The result has the coordinates' dtype. Results and gradients repeat bit for bit.

    Examples:
        >>> square = jnp.array([[0.0, 0], [2, 0], [2, 2], [0, 2]])
        >>> jaxops.convex_iou(square, square + 1, aligned=True, mode="iof").item()
        0.25
    """
    return _iou(
        "convex_iou", SETS, Pair(points1, points2, mask1, mask2), aligned, mode, masked_value
    )


@standard_promotion
def convex_giou(
    points1: jax.Array,
    points2: jax.Array,
    mask1: jax.Array | None = None,
    mask2: jax.Array | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """Generalised IoU, in [-1, 1]: IoU, less the part of the joint hull that neither hull covers.

    Arguments are as for `convex_iou`, but `aligned` is true by default. A masked pair gives -1.

    The result has the coordinates' dtype. Both sets have gradients. Results and gradients repeat
    bit for bit.

    Examples:
        >>> square = jnp.array([[0.0, 0], [2, 0], [2, 2], [0, 2]])
        >>> round(jaxops.convex_giou(square, square.at[:, 0].add(6)).item(), 3)
        -0.5
    """
    op = "convex_giou"
    pair, leading = shapes.check_overlap(op, SETS, Pair(points1, points2, mask1, mask2), aligned)
    return _overlap(op, SETS, pair, leading, aligned, "giou", -1.0)


@standard_promotion
def convex_giou_loss(
    points: jax.Array, targets: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """1 - GIoU of `(..., P, 2)` and `(..., Q, 2)`, not reduced, and 0 where `mask` is false.

    The result has the coordinates' dtype. Both sets have gradients. Results and gradients repeat
    bit for bit.

    Examples:
        >>> square = jnp.array([[0.0, 0], [2, 0], [2, 2], [0, 2]])
        >>> jaxops.convex_giou_loss(square / 2, square).item()
        0.75
    """
    pair, leading = shapes.check_loss(points, targets, mask)
    return _overlap("convex_giou_loss", SETS, pair, leading, True, "giou_loss", 0.0)


@standard_promotion
def min_area_polygons(points: jax.Array) -> jax.Array:
    """The corners `(..., 4, 2)` of the least rectangle round each set `(..., P, 2)`.

    They are those of the "le90" box of `polygons_to_rotated_boxes`.

    The result has the coordinates' dtype. The points have a gradient. Results and gradients repeat
    bit for bit.

    Examples:
        >>> points = jnp.array([[0.0, 0], [4, 0], [4, 2], [0, 2], [1, 1]])
        >>> jaxops.min_area_polygons(points).tolist()
        [[0.0, 0.0], [4.0, 0.0], [4.0, 2.0], [0.0, 2.0]]
    """
    return _rectangle("min_area_polygons", points, "corners")


@standard_promotion
def polygons_to_rotated_boxes(points: jax.Array, *, angle_range: str = "le90") -> jax.Array:
    """The least rectangle round each set `(..., P, 2)`, as a box `(..., 5)`.

    The gradient keeps the rectangle on the same edge and the same extreme points.

    Args:
        angle_range: "le90" for w >= h and angles in [-pi/2, pi/2); "le135" for w >= h and
            [-pi/4, 3 pi/4); "oc" for [0, pi/2), with the sides in either order.

    The result has the coordinates' dtype. Results and gradients repeat bit for bit.

    Examples:
        >>> jaxops.polygons_to_rotated_boxes(jnp.array([[0.0, 0], [4, 0], [4, 2], [0, 2]])).tolist()
        [2.0, 1.0, 4.0, 2.0, 0.0]
    """
    op = "polygons_to_rotated_boxes"
    checks.choice(op, "angle_range", angle_range, angles.ANGLE_RANGES)
    return angles.within_range(_rectangle(op, points, angle_range), angle_range)


@standard_promotion
def rotated_boxes_to_polygons(boxes: jax.Array) -> jax.Array:
    """The corners `(..., 4, 2)` of boxes `(..., 5)`, from (-w, -h) / 2 to (w, -h) / 2 and on.

    The result has the boxes' dtype, and they have a gradient. Results and gradients repeat bit for
    bit.

    Examples:
        >>> jaxops.rotated_boxes_to_polygons(jnp.array([2.0, 1, 4, 2, 0])).tolist()
        [[0.0, 0.0], [4.0, 0.0], [4.0, 2.0], [0.0, 2.0]]
    """
    op = calls.Corners("rotated_boxes_to_polygons")
    boxes = shapes.check_in_place(op.name, "boxes", boxes, BOXES)
    return _each(functools.partial(calls.corners, op), boxes, BOXES)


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
    """`convex_iou` for boxes `(..., N, 5)` and `(..., M, 5)`. Negative sizes count as positive.

    The result is `(..., N, M)`, in the boxes' dtype. Both have gradients. Results and gradients
    repeat bit for bit.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 4, 2, 0], [2, 0, 4, 2, 0]])
        >>> jaxops.rotated_box_iou(boxes, boxes, mode="iof").tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    return _iou(
        "rotated_box_iou", BOXES, Pair(boxes1, boxes2, mask1, mask2), aligned, mode, masked_value
    )


@standard_promotion
def points_in_polygons(
    points: jax.Array, polygons: jax.Array, mask: jax.Array | None = None, *, aligned: bool = False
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
    pair, leading = shapes.check_containment(points, polygons, mask, aligned)
    op = calls.Contains("points_in_polygons", boxes=False, pairwise=not aligned)
    pair = _batched(pair._replace(first=pair.first[..., None, :]), SETS, leading, aligned)
    (inside,) = op.apply(*jax.lax.stop_gradient((pair.first, pair.second)), pair.mask2)
    return inside if leading else inside[0]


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
    """Greedy non-maximum suppression of convex hulls, on the device, with a static result size.

    Candidates are visited by falling score, ties by rising index. One with a NaN score ranks first,
    and like one with a non-finite shape it neither suppresses nor is suppressed.

    Args:
        polygons: `(..., N, P, 2)`, with P at least 3.
        scores: Floats, `(..., N)`.
        labels: Integers that broadcast to `scores`. Only equal labels suppress each other.
        mask: bool, true for real entries.
        iou_threshold: A kept shape suppresses those that it overlaps by more than this.
        max_output_size: K. If more survive, the result's `overflow` says so.
        score_threshold: Entries with a score at or below it are no candidates.

    It has no gradient, and repeats bit for bit.

    Examples:
        >>> square = jnp.array([[0.0, 0], [2, 0], [2, 2], [0, 2]])
        >>> shapes, scores = jnp.stack([square, square + 0.1]), jnp.array([0.6, 0.9])
        >>> kept = jaxops.polygon_nms(shapes, scores, iou_threshold=0.5, max_output_size=2)
        >>> kept.indices.tolist()
        [1, -1]
    """
    op = "polygon_nms"
    options = iou_threshold, max_output_size, score_threshold
    return _nms(op, SETS, shapes.check_nms(op, SETS, polygons, scores, labels, mask, *options))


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
    """`polygon_nms` for boxes `(..., N, 5)`.

    It has no gradient, and repeats bit for bit.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 4, 2, 0], [2, 0, 4, 2, 0]])
        >>> kept = jaxops.rotated_box_nms(boxes, jnp.ones(2), iou_threshold=0.5, max_output_size=1)
        >>> kept.indices.tolist(), bool(kept.overflow)
        ([0], True)
    """
    op = "rotated_box_nms"
    options = iou_threshold, max_output_size, score_threshold
    return _nms(op, BOXES, shapes.check_nms(op, BOXES, boxes, scores, labels, mask, *options))


def _each(function: Callable[[jax.Array], Any], array: jax.Array, kind: Kind) -> Any:
    """A native call needs at least one leading axis."""
    if array.ndim > kind.axes:
        return function(array)
    return jax.tree.map(lambda result: result[0], function(array[None]))


def _rectangle(op: str, points: Any, form: str) -> jax.Array:
    points = shapes.check_in_place(op, "points", points, SETS)
    return _each(functools.partial(calls.rectangle, calls.Rectangle(op, form)), points, SETS)


def _batched(pair: Pair, kind: Kind, leading: Shape, aligned: bool) -> Pair:
    """Gives all four arrays as many leading axes, and masks an entry for each shape of an item."""
    rank = max(len(leading), 1) + (not aligned)
    arrays = [calls.with_rank(array, rank + kind.axes) for array in pair[:2]]
    masks = [calls.with_rank(mask, rank) for mask in pair[2:]]
    for i, mask in enumerate(masks):
        if mask is not None and not aligned:
            masks[i] = jnp.broadcast_to(mask, (*mask.shape[:-1], arrays[i].shape[rank - 1]))
    return Pair._make(arrays + masks)


def _overlap(
    op: str, kind: Kind, pair: Pair, leading: Shape, aligned: bool, measure: str, masked: float
) -> jax.Array:
    native = calls.Overlap(op, kind is BOXES, not aligned, measure, real_attribute(masked))
    result, _ = calls.overlap(native, *_batched(pair, kind, leading, aligned))
    return result if leading else result[0]


def _iou(op: str, kind: Kind, pair: Pair, aligned: bool, mode: str, masked_value: Any) -> jax.Array:
    pair, leading, mode, masked = shapes.check_iou(op, kind, pair, aligned, mode, masked_value)
    return _overlap(op, kind, pair, leading, aligned, mode, masked)


def _visiting_order(scores: jax.Array, present: jax.Array) -> jax.Array:
    """Indices by falling score, with NaN first; -1 in place of those that are not present."""
    scores = scores.astype(checks.accumulator(scores.dtype))
    # As integers, every score lies strictly between the keys for NaN and for the absent.
    limits = jnp.iinfo(f"int{8 * scores.dtype.itemsize}")
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(scores), limits.dtype)
    keys = jnp.where(
        jnp.isnan(scores), limits.min, jnp.where(jnp.signbit(scores), magnitude, -magnitude)
    )
    indices = calls.with_rank(jnp.arange(scores.shape[-1], dtype=jnp.int32), scores.ndim)
    indices = jnp.where(present, indices, -1)
    return jax.lax.sort((jnp.where(present, keys, limits.max), indices), num_keys=1)[1]


def _label_words(labels: jax.Array, scores: jax.Array) -> jax.Array:
    if labels.dtype.itemsize < 4:
        labels = labels.astype(jnp.int32)
    labels = calls.with_rank(labels, scores.ndim)
    labels = jnp.broadcast_to(labels, (*labels.shape[:-1], scores.shape[-1]))
    words = jax.lax.bitcast_convert_type(labels, jnp.int32)
    return words if words.ndim > labels.ndim else words[..., None]


def _nms(op: str, kind: Kind, candidates: Candidates) -> NMSResult:
    outlines, scores, labels, present, threshold, size = candidates
    rank = max(scores.ndim - 1, 1)
    outlines, scores = jax.lax.stop_gradient((outlines, scores))
    results = call(
        calls.Suppress(op, kind is BOXES, threshold, size),
        calls.with_rank(outlines, rank + 1 + kind.axes),
        calls.with_rank(_visiting_order(scores, present), rank + 1),
        calls.with_rank(~jnp.isnan(scores), rank + 1),
        None if labels is None else calls.with_rank(_label_words(labels, scores), rank + 2),
        rank=rank,
    )
    return NMSResult._make(results if scores.ndim > 1 else (result[0] for result in results))

"""Non-maximum suppression of polygons and of all kinds of box. XLA sorts, and a kernel selects."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.batch_axes import with_rank
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import Part, ScratchParts, ceil_div
from jaxops._src.core.types import Platform, Shape
from jaxops._src.geometry import arguments
from jaxops._src.geometry.arguments import Candidates, Threshold
from jaxops._src.geometry.kinds import BOXES, BOXES_3D, SETS, UPRIGHT_BOXES, Kind
from jaxops._src.geometry.operands import outline_table_scratch
from jaxops._src.geometry.records import NMSResult

_STRIP_RANKS = 8192  # as in xla_ffi/geometry/nms/forward.cu
_FEW, _LEVELS = 64, 256  # as in xla_ffi/geometry/nms/kept.h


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
    """Greedy non-maximum suppression of convex hulls, on the device, with a static result size.

    Candidates are visited by falling score, ties by rising index. One with a NaN score ranks first,
    and like one with a non-finite shape it neither suppresses nor is suppressed.

    Args:
        polygons: `(..., N, P, 2)`, with P at least 3.
        scores: Floats, `(..., N)`.
        labels: Integers that broadcast to `scores`. Only equal labels suppress each other.
        mask: bool, true for real entries.
        iou_threshold: A kept shape suppresses those that it overlaps by more than this. It is a
            scalar from 0 to 1, and may be traced.
        max_output_size: K. If more survive, the result's `overflow` says so.
        score_threshold: Entries with a score at or below it are no candidates. It may be traced.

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
    return _nms(op, SETS, arguments.check_nms(op, SETS, polygons, scores, labels, mask, *options))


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
    return _nms(op, BOXES, arguments.check_nms(op, BOXES, boxes, scores, labels, mask, *options))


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
    """`polygon_nms` for axis-aligned boxes `(..., N, 4)`, as (x1, y1, x2, y2).

    Examples:
        >>> boxes, scores = jnp.array([[0.0, 0, 4, 2], [0, 0, 4, 3]]), jnp.array([0.6, 0.9])
        >>> jaxops.box_nms(boxes, scores, iou_threshold=0.5, max_output_size=2).indices.tolist()
        [1, -1]
    """
    op, kind = "box_nms", UPRIGHT_BOXES
    options = iou_threshold, max_output_size, score_threshold
    return _nms(op, kind, arguments.check_nms(op, kind, boxes, scores, labels, mask, *options))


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
    """`polygon_nms` for boxes `(..., N, 7)`, by the IoU of their volumes, as in `box3d_iou`.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 0, 4, 2, 2, 0], [0, 0, 3, 4, 2, 2, 0]])
        >>> kept = jaxops.box3d_nms(boxes, jnp.ones(2), iou_threshold=0.1, max_output_size=2)
        >>> kept.indices.tolist()
        [0, 1]
    """
    op, kind = "box3d_nms", BOXES_3D
    options = iou_threshold, max_output_size, score_threshold
    return _nms(op, kind, arguments.check_nms(op, kind, boxes, scores, labels, mask, *options))


def _nms(op: str, kind: Kind, candidates: Candidates) -> NMSResult:
    shapes, scores, labels, mask, score_threshold, threshold, size = candidates
    suppress = _Suppress(op, kind, size)
    return _sort_and_suppress(suppress, shapes, scores, labels, mask, score_threshold, threshold)


# Jitted, so that an eager call compiles one program.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def _sort_and_suppress(
    op: "_Suppress",
    shapes: jax.Array,
    scores: jax.Array,
    labels: jax.Array | None,
    mask: jax.Array | None,
    score_threshold: Threshold | None,
    threshold: Threshold,
) -> NMSResult:
    threshold = jnp.asarray(threshold).astype(checks.accumulator(shapes.dtype))
    shapes, scores, threshold = jax.lax.stop_gradient((shapes, scores, threshold))
    scores, present = arguments.scores_and_presence(op.kind, shapes, scores, mask, score_threshold)
    rank = max(scores.ndim - 1, 1)
    operands = _Operands(
        shapes=with_rank(shapes, rank + 1 + op.kind.axes),
        order=with_rank(_visiting_order(scores, present), rank + 1),
        mask=with_rank(~jnp.isnan(scores), rank + 1),
        labels=None if labels is None else with_rank(_label_words(labels, scores), rank + 2),
        threshold=with_rank(threshold, rank),
    )
    results = call(op, operands, rank=rank)
    return results if scores.ndim > 1 else NMSResult._make(result[0] for result in results)


def _visiting_order(scores: jax.Array, present: jax.Array) -> jax.Array:
    """Indices by falling score, with NaN first; -1 in place of those that are not present."""
    scores = scores.astype(checks.accumulator(scores.dtype))
    # As integers, every score lies strictly between the keys for NaN and for the absent.
    limits = jnp.iinfo(f"int{8 * scores.dtype.itemsize}")
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(scores), limits.dtype)
    keys = jnp.where(
        jnp.isnan(scores), limits.min, jnp.where(jnp.signbit(scores), magnitude, -magnitude)
    )
    indices = with_rank(jnp.arange(scores.shape[-1], dtype=jnp.int32), scores.ndim)
    indices = jnp.where(present, indices, -1)
    return jax.lax.sort((jnp.where(present, keys, limits.max), indices), num_keys=1)[1]


def _label_words(labels: jax.Array, scores: jax.Array) -> jax.Array:
    if labels.dtype.itemsize < 4:
        labels = labels.astype(jnp.int32)
    labels = with_rank(labels, scores.ndim)
    labels = jnp.broadcast_to(labels, (*labels.shape[:-1], scores.shape[-1]))
    words = jax.lax.bitcast_convert_type(labels, jnp.int32)
    return words if words.ndim > labels.ndim else words[..., None]


class _Operands(NamedTuple):
    shapes: jax.Array
    order: jax.Array
    mask: jax.Array  # false for a shape that is kept, but neither suppresses nor is suppressed
    labels: jax.Array | None  # one or two int32 words for each shape
    threshold: jax.Array


@dataclasses.dataclass(frozen=True)
class _Suppress(NativeOp[_Operands, NMSResult]):
    target = "jaxops_convex_nms_v2"
    kind: Kind
    max_kept: int

    def attributes(self) -> dict[str, int]:
        return {"boxes": self.kind.code}

    def result_types(self, operands: _Operands) -> NMSResult:
        return NMSResult(
            item_type((self.max_kept,), np.int32), item_type((), np.int32), item_type((), np.bool_)
        )

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        items, count = math.prod(batch), operands.shapes.shape[0]
        parts = outline_table_scratch(items, self.kind, operands.shapes)
        parts |= {"labels": Part(items, 8 * count), "kept": Part(items, 4 * count)}
        if not isinstance(count, int) or count > _FEW:
            level_lists = _LEVELS * (32 if platform == "cuda" else 1)
            parts |= {
                "list_heads": Part(items, 4 * (count + level_lists)),
                "list_links": Part(items, 8 * count),
                "levels": Part(items, 4 * _LEVELS + _LEVELS // 8),
            }
        if platform == "cuda":
            words = ceil_div(jax.core.min_dim(count, _STRIP_RANKS), 32)
            parts |= {
                "kept_count": Part(items, 4),
                "suppressed": Part(items, 4 * 32 * words),
                "suppressors": Part(items, 4 * 32 * words * words),
            }
        return parts

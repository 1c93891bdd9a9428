"""IoU, IoF and generalised IoU, of point sets and of rotated and 3-D boxes."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
from jax.typing import ArrayLike

from jaxops._src.core.autodiff import differentiable_with_residuals, gradients_of
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type, real_attribute, widened
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.geometry import arguments, reference
from jaxops._src.geometry.arguments import GivenPair, Pair
from jaxops._src.geometry.kinds import BOXES, BOXES_3D, SETS, Kind
from jaxops._src.geometry.operands import batched_pair, outline_table_scratch


@with_all_derivatives(reference.convex_iou)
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
        "convex_iou",
        SETS,
        GivenPair(points1, points2, mask1, mask2),
        aligned=aligned,
        mode=mode,
        masked_value=masked_value,
    )


@with_all_derivatives(reference.convex_giou)
@standard_promotion
def convex_giou(
    points1: ArrayLike,
    points2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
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
    return _giou("convex_giou", SETS, GivenPair(points1, points2, mask1, mask2), aligned=aligned)


@with_all_derivatives(reference.convex_giou_loss)
@standard_promotion
def convex_giou_loss(
    points: ArrayLike, targets: ArrayLike, mask: ArrayLike | None = None
) -> jax.Array:
    """1 - GIoU of `(..., P, 2)` and `(..., Q, 2)`, not reduced, and 0 where `mask` is false.

    The result has the coordinates' dtype. Both sets have gradients. Results and gradients repeat
    bit for bit.

    Examples:
        >>> square = jnp.array([[0.0, 0], [2, 0], [2, 2], [0, 2]])
        >>> jaxops.convex_giou_loss(square / 2, square).item()
        0.75
    """
    pair, leading = arguments.check_loss(points, targets, mask)
    return _overlap(
        "convex_giou_loss", SETS, pair, leading, aligned=True, measure="giou_loss", masked_value=0.0
    )


@with_all_derivatives(reference.rotated_box_iou)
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
    """`convex_iou` for boxes `(..., N, 5)` and `(..., M, 5)`. Negative sizes count as positive.

    The result is `(..., N, M)`, in the boxes' dtype. Both have gradients. Results and gradients
    repeat bit for bit.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 4, 2, 0], [2, 0, 4, 2, 0]])
        >>> jaxops.rotated_box_iou(boxes, boxes, mode="iof").tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    return _iou(
        "rotated_box_iou",
        BOXES,
        GivenPair(boxes1, boxes2, mask1, mask2),
        aligned=aligned,
        mode=mode,
        masked_value=masked_value,
    )


@with_all_derivatives(reference.rotated_box_giou)
@standard_promotion
def rotated_box_giou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """`convex_giou` for boxes `(..., 5)`. The enclosing shape is the hull of all eight corners.

    Examples:
        >>> box = jnp.array([0.0, 0, 2, 2, 0])
        >>> round(jaxops.rotated_box_giou(box, box.at[0].add(6)).item(), 3)
        -0.5
    """
    return _giou(
        "rotated_box_giou", BOXES, GivenPair(boxes1, boxes2, mask1, mask2), aligned=aligned
    )


@with_all_derivatives(reference.box3d_iou)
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
    """`convex_iou` for the volumes of boxes `(..., N, 7)` and `(..., M, 7)`.

    A box is (x, y, z, dx, dy, dz, yaw): its centre, its sides, and its turn about the z axis, from
    +x towards +y. Negative sizes count as positive.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 0, 4, 2, 2, 0], [0, 0, 1, 4, 2, 2, 0]])
        >>> jaxops.box3d_iou(boxes, boxes, mode="iof").tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    given = GivenPair(boxes1, boxes2, mask1, mask2)
    return _iou("box3d_iou", BOXES_3D, given, aligned=aligned, mode=mode, masked_value=masked_value)


@with_all_derivatives(reference.box3d_giou)
@standard_promotion
def box3d_giou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """`convex_giou` for the volumes of boxes `(..., 7)`, which are as for `box3d_iou`.

    The enclosing shape is the hull of both footprints, from the lower bottom to the higher top.

    Examples:
        >>> box = jnp.array([0.0, 0, 0, 2, 2, 2, 0])
        >>> round(jaxops.box3d_giou(box, box.at[2].add(6)).item(), 3)
        -0.5
    """
    return _giou("box3d_giou", BOXES_3D, GivenPair(boxes1, boxes2, mask1, mask2), aligned=aligned)


def _giou(op: str, kind: Kind, given: GivenPair, *, aligned: bool) -> jax.Array:
    pair, leading = arguments.check_overlap(op, kind, given, aligned=aligned)
    return _overlap(op, kind, pair, leading, aligned=aligned, measure="giou", masked_value=-1.0)


def _iou(
    op: str, kind: Kind, given: GivenPair, *, aligned: bool, mode: str, masked_value: float
) -> jax.Array:
    pair, leading, mode, masked = arguments.check_iou(
        op, kind, given, aligned=aligned, mode=mode, masked_value=masked_value
    )
    return _overlap(op, kind, pair, leading, aligned=aligned, measure=mode, masked_value=masked)


def _overlap(
    op: str,
    kind: Kind,
    pair: Pair,
    leading: Shape,
    *,
    aligned: bool,
    measure: str,
    masked_value: float,
) -> jax.Array:
    native = _Overlap(
        op, kind, pairwise=not aligned, measure=measure, masked_value=real_attribute(masked_value)
    )
    result = _differentiable_overlap(native, batched_pair(pair, leading, kind, aligned=aligned))
    return result if leading else result[0]


# In the order of `Measure` in xla_ffi/geometry/overlap/math.h.
_MEASURES = ("iou", "iof", "giou", "giou_loss")


class _Overlaps(NamedTuple):
    overlaps: jax.Array


@dataclasses.dataclass(frozen=True)
class _Overlap(NativeOp[Pair, _Overlaps]):
    target = "jaxops_convex_overlap_fwd_v2"
    kind: Kind
    pairwise: bool
    measure: str
    masked_value: int  # as `real_attribute` gives it, since a NaN would not equal itself

    def attributes(self) -> dict[str, int]:
        return {
            "boxes": self.kind.code,
            "pairwise": self.pairwise,
            "measure": _MEASURES.index(self.measure),
            "masked_value": self.masked_value,
        }

    def result_types(self, operands: Pair) -> _Overlaps:
        shape = (operands.first.shape[0], operands.second.shape[0]) if self.pairwise else ()
        return _Overlaps(item_type(shape, operands.first.dtype))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: Pair) -> ScratchParts:
        if not self.pairwise:
            return {}
        return outline_table_scratch(math.prod(batch), self.kind, operands.first, operands.second)

    def rank(self, pair: Pair) -> int:
        return pair.first.ndim - self.pairwise - self.kind.axes


class _BackwardOperands(NamedTuple):
    pair: Pair
    cotangent: jax.Array
    overlaps: jax.Array | None


class _Gradients(NamedTuple):
    d_first: jax.Array | None
    d_second: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _OverlapBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_convex_overlap_bwd_v2"
    forward: _Overlap
    needs_grad: NeedsGrad

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes()

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        first, second = widened(operands.pair.first), widened(operands.pair.second)
        return _Gradients(**gradient_types(self.needs_grad, first=first, second=second))

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        return self.forward.scratch_parts(platform, batch, operands.pair)


def _forward(op: _Overlap, pair: Pair) -> jax.Array:
    return call(op, pair, rank=op.rank(pair)).overlaps


def _forward_with_residuals(op: _Overlap, pair: Pair) -> tuple[jax.Array, jax.Array | None]:
    """A pairwise IoU or IoF tells the backward pass each intersection, unless it was rounded."""
    overlaps = _forward(op, pair)
    is_exact = overlaps.dtype == accumulator(overlaps.dtype)
    return overlaps, overlaps if op.pairwise and op.measure in ("iou", "iof") and is_exact else None


def _backward(
    op: _Overlap,
    needs_grad: NeedsGrad,
    cotangent: jax.Array,
    pair: Pair,
    overlaps: jax.Array | None,
) -> Gradients:
    operands = _BackwardOperands(pair, cotangent, overlaps)
    return gradients_of(
        call(_OverlapBackward(op.name, op, needs_grad), operands, rank=op.rank(pair))
    )


_differentiable_overlap = differentiable_with_residuals(
    _forward, _forward_with_residuals, _backward
)

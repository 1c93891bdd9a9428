"""Conversions between point sets, rotated boxes and the corners of boxes."""

import dataclasses
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, item_type, widened
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import Gradients, NeedsGrad
from jaxops._src.geometry import angles, arguments, reference
from jaxops._src.geometry.angles import ANGLE_RANGES, AngleRange
from jaxops._src.geometry.kinds import BOXES, SETS
from jaxops._src.geometry.operands import with_batch_axis


@with_all_derivatives(reference.min_area_polygons)
@standard_promotion
def min_area_polygons(points: ArrayLike) -> jax.Array:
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


@with_all_derivatives(reference.polygons_to_rotated_boxes)
@standard_promotion
def polygons_to_rotated_boxes(points: ArrayLike, *, angle_range: AngleRange = "le90") -> jax.Array:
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


@with_all_derivatives(reference.rotated_boxes_to_polygons)
@standard_promotion
def rotated_boxes_to_polygons(boxes: ArrayLike) -> jax.Array:
    """The corners `(..., 4, 2)` of boxes `(..., 5)`, from (-w, -h) / 2 to (w, -h) / 2 and on.

    The result has the boxes' dtype, and they have a gradient. Results and gradients repeat bit for
    bit.

    Examples:
        >>> jaxops.rotated_boxes_to_polygons(jnp.array([2.0, 1, 4, 2, 0])).tolist()
        [[0.0, 0.0], [4.0, 0.0], [4.0, 2.0], [0.0, 2.0]]
    """
    op = _Corners("rotated_boxes_to_polygons")
    boxes = arguments.check_in_place(op.name, "boxes", boxes, BOXES)
    return with_batch_axis(lambda boxes: _corners(op, _Boxes(boxes)), boxes, BOXES)


# The forms of a rectangle, in the order of `Form` in xla_ffi/geometry/boxes/min_area_rectangle.h.
_FORMS = (*ANGLE_RANGES, "corners")


class _Points(NamedTuple):
    points: jax.Array


class _Rectangles(NamedTuple):
    rectangles: jax.Array


class _RectangleBackwardOperands(NamedTuple):
    points: jax.Array
    cotangent: jax.Array


class _PointGradients(NamedTuple):
    d_points: jax.Array


@dataclasses.dataclass(frozen=True)
class _Rectangle(NativeOp[_Points, _Rectangles]):
    target = "jaxops_convex_rectangle_fwd_v1"
    form: str

    def attributes(self) -> dict[str, int]:
        return {"form": _FORMS.index(self.form)}

    def result_types(self, operands: _Points) -> _Rectangles:
        return _Rectangles(
            item_type((4, 2) if self.form == "corners" else (5,), operands.points.dtype)
        )


@dataclasses.dataclass(frozen=True)
class _RectangleBackward(NativeOp[_RectangleBackwardOperands, _PointGradients]):
    target = "jaxops_convex_rectangle_bwd_v1"
    forward: _Rectangle

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes()

    def result_types(self, operands: _RectangleBackwardOperands) -> _PointGradients:
        return _PointGradients(widened(operands.points))


def _rectangle_forward(op: _Rectangle, operands: _Points) -> jax.Array:
    return call(op, operands, rank=operands.points.ndim - 2).rectangles


def _rectangle_backward(
    op: _Rectangle, _: NeedsGrad, cotangent: jax.Array, operands: _Points
) -> Gradients:
    given = _RectangleBackwardOperands(operands.points, cotangent)
    return gradients_of(call(_RectangleBackward(op.name, op), given, rank=operands.points.ndim - 2))


_fit_rectangles = differentiable(_rectangle_forward, _rectangle_backward)


def _rectangle(op: str, points: ArrayLike, form: str) -> jax.Array:
    points = arguments.check_in_place(op, "points", points, SETS)
    return with_batch_axis(
        lambda sets: _fit_rectangles(_Rectangle(op, form), _Points(sets)), points, SETS
    )


class _Boxes(NamedTuple):
    boxes: jax.Array


class _BoxCorners(NamedTuple):
    corners: jax.Array


class _CornersBackwardOperands(NamedTuple):
    boxes: jax.Array
    cotangent: jax.Array


class _BoxGradients(NamedTuple):
    d_boxes: jax.Array


@dataclasses.dataclass(frozen=True)
class _Corners(NativeOp[_Boxes, _BoxCorners]):
    target = "jaxops_convex_corners_fwd_v1"

    def result_types(self, operands: _Boxes) -> _BoxCorners:
        return _BoxCorners(item_type((4, 2), operands.boxes.dtype))


@dataclasses.dataclass(frozen=True)
class _CornersBackward(NativeOp[_CornersBackwardOperands, _BoxGradients]):
    target = "jaxops_convex_corners_bwd_v1"

    def result_types(self, operands: _CornersBackwardOperands) -> _BoxGradients:
        return _BoxGradients(widened(operands.boxes))


def _corners_forward(op: _Corners, operands: _Boxes) -> jax.Array:
    return call(op, operands, rank=operands.boxes.ndim - 1).corners


def _corners_backward(
    op: _Corners, _: NeedsGrad, cotangent: jax.Array, operands: _Boxes
) -> Gradients:
    given = _CornersBackwardOperands(operands.boxes, cotangent)
    return gradients_of(call(_CornersBackward(op.name), given, rank=operands.boxes.ndim - 1))


_corners = differentiable(_corners_forward, _corners_backward)

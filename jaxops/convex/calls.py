"""The native calls of the convex ops. The leading axes of the arguments are the calls' batch."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.autodiff import differentiable
from jaxops._core.checks import accumulator
from jaxops._core.primitive import (
    SCRATCH_ALIGNMENT,
    Arrays,
    Item,
    Items,
    NativeOp,
    Shape,
    Size,
    call,
    if_wanted,
    real_attribute,
)
from jaxops.convex.angles import ANGLE_RANGES

MEASURES = ("iou", "iof", "giou", "giou_loss")
FORMS = (*ANGLE_RANGES, "corners")
_STRIP = 8192  # candidates of NMS at a time: see xla_ffi/convex/nms.cu


def with_rank(array: jax.Array | None, rank: int) -> Any:
    return None if array is None else jnp.expand_dims(array, range(rank - array.ndim))


def _table_bytes(items: Size, shapes: Item) -> Size:
    """The scratch of `Table` in xla_ffi/convex/table.h."""
    real = accumulator(shapes.dtype).itemsize
    points = 4 if len(shapes.shape) == 2 else shapes.shape[1]
    return items * shapes.shape[0] * (8 * real + points * (2 * real + 1)) + 4 * SCRATCH_ALIGNMENT


@dataclasses.dataclass(frozen=True)
class Hull(NativeOp):
    target = "jaxops_convex_hull_v1"

    def results(self, *operands: Any) -> Items:
        return [Item(operands[0].shape[:1], np.int32), Item((), np.int32)]


@dataclasses.dataclass(frozen=True)
class Rectangle(NativeOp):
    target = "jaxops_convex_rectangle_fwd_v1"
    form: str

    def attributes(self) -> dict[str, int]:
        return {"form": FORMS.index(self.form)}

    def results(self, *operands: Any) -> Items:
        return [Item((4, 2) if self.form == "corners" else (5,), operands[0].dtype)]


@dataclasses.dataclass(frozen=True)
class _RectangleBackward(Rectangle):
    target = "jaxops_convex_rectangle_bwd_v1"

    def results(self, *operands: Any) -> Items:
        return [operands[0].widened()]


def _rectangle_backward(op: Rectangle, _: Any, dy: jax.Array, points: jax.Array) -> Arrays:
    return call(_RectangleBackward(op.name, op.form), points, dy, rank=points.ndim - 2)


rectangle = differentiable(
    lambda op, points: call(op, points, rank=points.ndim - 2)[0], _rectangle_backward
)


@dataclasses.dataclass(frozen=True)
class Corners(NativeOp):
    target = "jaxops_convex_corners_fwd_v1"

    def results(self, *operands: Any) -> Items:
        return [Item((4, 2), operands[0].dtype)]


@dataclasses.dataclass(frozen=True)
class _CornersBackward(NativeOp):
    target = "jaxops_convex_corners_bwd_v1"

    def results(self, *operands: Any) -> Items:
        return [operands[0].widened()]


def _corners_backward(op: Corners, _: Any, dy: jax.Array, boxes: jax.Array) -> Arrays:
    return call(_CornersBackward(op.name), boxes, dy, rank=boxes.ndim - 1)


corners = differentiable(
    lambda op, boxes: call(op, boxes, rank=boxes.ndim - 1)[0], _corners_backward
)


@dataclasses.dataclass(frozen=True)
class _OnPairs(NativeOp):
    boxes: bool
    pairwise: bool

    def attributes(self) -> dict[str, int]:
        return {"boxes": self.boxes, "pairwise": self.pairwise}

    def result_shape(self, operands: Any) -> Shape:
        return (operands[0].shape[0], operands[1].shape[0]) if self.pairwise else ()

    def apply(self, *operands: Any) -> list[Any]:
        return call(
            self, *operands, rank=operands[0].ndim - self.pairwise - (1 if self.boxes else 2)
        )


@dataclasses.dataclass(frozen=True)
class Contains(_OnPairs):
    target = "jaxops_convex_contains_v1"

    def results(self, *operands: Any) -> Items:
        return [Item(self.result_shape(operands), np.bool_)]


@dataclasses.dataclass(frozen=True)
class Overlap(_OnPairs):
    target = "jaxops_convex_overlap_fwd_v1"
    measure: str
    masked_value: int  # as `real_attribute` gives it, since a NaN would not equal itself

    def attributes(self) -> dict[str, int]:
        options = {"measure": MEASURES.index(self.measure), "masked_value": self.masked_value}
        return super().attributes() | options

    def results(self, *operands: Any) -> Items:
        return [Item(self.result_shape(operands), operands[0].dtype)]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        if not self.pairwise:
            return None
        return sum(_table_bytes(math.prod(batch), shapes) for shapes in operands[:2])


@dataclasses.dataclass(frozen=True)
class _OverlapBackward(Overlap):
    target = "jaxops_convex_overlap_bwd_v1"
    wanted: tuple[bool, ...]

    def results(self, *operands: Any) -> Items:
        return if_wanted([shapes.widened() for shapes in operands[:2]], self.wanted[:2])


def _overlap_forward(op: Overlap, *pair: Any) -> tuple[jax.Array, jax.Array | None]:
    """The result, and that again if it tells the backward pass what the intersections are."""
    (y,) = op.apply(*pair)
    tells = op.pairwise and op.measure in ("iou", "iof") and y.dtype == accumulator(y.dtype)
    return y, y if tells else None


def _overlap_backward(op: Overlap, wanted: tuple[bool, ...], dy: jax.Array, *saved: Any) -> Arrays:
    *pair, y = saved
    return [*_OverlapBackward(**vars(op), wanted=wanted).apply(*pair, dy, y), None, None]


overlap = differentiable(_overlap_forward, _overlap_backward, saves=True)


@dataclasses.dataclass(frozen=True)
class Suppress(NativeOp):
    target = "jaxops_convex_nms_v1"
    boxes: bool
    threshold: float
    size: int

    def attributes(self) -> dict[str, int]:
        return {"boxes": self.boxes, "threshold": real_attribute(self.threshold)}

    def results(self, *operands: Any) -> Items:
        return [Item((self.size,), np.int32), Item((), np.int32), Item((), np.bool_)]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        items, count = math.prod(batch), operands[0].shape[0]
        per_item = 12 * count  # labels, and the ranks kept
        if platform == "cuda":
            words = (jax.core.min_dim(count, _STRIP) + 31) // 32
            per_item += 4 + 4 * 32 * words * (1 + words)  # the count, and a strip's bits
        return _table_bytes(items, operands[0]) + items * per_item + 5 * SCRATCH_ALIGNMENT

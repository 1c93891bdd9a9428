"""The overlaps of axis-aligned boxes. They are plain JAX, which XLA fuses into one kernel."""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.invalid import mark_invalid
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.geometry import arguments
from jaxops._src.geometry.arguments import GivenPair, Pair
from jaxops._src.geometry.kinds import UPRIGHT_BOXES

# A denominator under this, in a frame where the pair is about 1 across, counts as zero. Its square
# is still a normal float32, which the derivative of a quotient needs.
_NEGLIGIBLE = 2.0**-60


@standard_promotion
def box_iou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = False,
    mode: Literal["iou", "iof"] = "iou",
    masked_value: float = 0.0,
) -> jax.Array:
    """`convex_iou` for axis-aligned boxes `(..., N, 4)` and `(..., M, 4)`, as (x1, y1, x2, y2).

    The width is |x2 - x1|, with no "+ 1". The result is `(..., N, M)`, in the boxes' dtype. Both
    have gradients.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 4, 2], [0, 0, 2, 2]])
        >>> jaxops.box_iou(boxes, boxes).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    op, given = "box_iou", GivenPair(boxes1, boxes2, mask1, mask2)
    pair, _, measure, masked = arguments.check_iou(
        op, UPRIGHT_BOXES, given, aligned=aligned, mode=mode, masked_value=masked_value
    )
    return _overlap(op, pair, masked, aligned=bool(aligned), measure=measure)


def box_giou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """Generalised IoU: IoU, less the part of the joint bounding box that neither box covers.

    Arguments are as for `box_iou`, but `aligned` is true by default. A masked pair gives -1. The
    usual loss is 1 minus this.

    Examples:
        >>> jaxops.box_giou(jnp.array([0.0, 0, 2, 2]), jnp.array([6.0, 0, 8, 2])).item()
        -0.5
    """
    return _penalised("giou", GivenPair(boxes1, boxes2, mask1, mask2), aligned=aligned)


def box_diou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """Distance IoU: IoU - d² / c². Arguments are as for `box_giou`.

    d is the distance between the centres, and c the diagonal of the joint bounding box.

    Examples:
        >>> round(jaxops.box_diou(jnp.array([0.0, 0, 2, 3]), jnp.array([2.0, 0, 4, 3])).item(), 3)
        -0.16
    """
    return _penalised("diou", GivenPair(boxes1, boxes2, mask1, mask2), aligned=aligned)


def box_ciou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    mask1: ArrayLike | None = None,
    mask2: ArrayLike | None = None,
    *,
    aligned: bool = True,
) -> jax.Array:
    """Complete IoU: DIoU - a v, which also compares the shapes. Arguments are as for `box_giou`.

    v = (4 / π²) (atan2(w₁, h₁) - atan2(w₂, h₂))², and a = v / (1 - IoU + v). As in its paper, the
    gradient holds `a` constant.

    Examples:
        >>> wide, tall = jnp.array([[-2.0, -1, 2, 1], [-1, -2, 1, 2]])
        >>> round(jaxops.box_ciou(wide, tall).item(), 2)
        0.3
    """
    return _penalised("ciou", GivenPair(boxes1, boxes2, mask1, mask2), aligned=aligned)


@standard_promotion
def _penalised(measure: str, given: GivenPair, *, aligned: bool) -> jax.Array:
    op = f"box_{measure}"
    pair, _ = arguments.check_overlap(op, UPRIGHT_BOXES, given, aligned=aligned)
    return _overlap(op, pair, -1.0, aligned=bool(aligned), measure=measure)


class _Interval(NamedTuple):
    """A box along one axis. Coordinates are quartered, so that their differences stay finite."""

    low: jax.Array
    high: jax.Array

    @property
    def length(self) -> jax.Array:
        return self.high - self.low


class _Boxes(NamedTuple):
    x: _Interval
    y: _Interval
    is_real: jax.Array
    is_finite: jax.Array
    total: jax.Array  # of the coordinates, through which a NaN cotangent reaches all of them

    @classmethod
    def of(cls, boxes: jax.Array, mask: jax.Array | None) -> "_Boxes":
        boxes = boxes.astype(checks.accumulator(boxes.dtype))
        is_finite = jnp.isfinite(boxes).all(-1)
        x1, y1, x2, y2 = jnp.unstack(jnp.where(is_finite[..., None], boxes / 4, 0), axis=-1)
        x, y = (
            _Interval(jnp.where(a <= b, a, b), jnp.where(a <= b, b, a))
            for a, b in ((x1, x2), (y1, y2))
        )
        is_real = jnp.broadcast_to(True if mask is None else mask, is_finite.shape)
        return cls(x, y, is_real, is_finite, boxes.sum(-1))


@functools.partial(jax.jit, static_argnums=0, static_argnames=("aligned", "measure"), inline=True)
def _overlap(op: str, pair: Pair, masked_value: float, *, aligned: bool, measure: str) -> jax.Array:
    a, b = _Boxes.of(pair.first, pair.first_mask), _Boxes.of(pair.second, pair.second_mask)
    if not aligned:
        a = jax.tree.map(lambda field: field[..., :, None], a)
        b = jax.tree.map(lambda field: field[..., None, :], b)
    # Equal boxes are at a kink, where the gradient is defined as 0.
    is_equal = (a.x.length > 0) & (a.y.length > 0)
    for one, other in zip((*a.x, *a.y), (*b.x, *b.y), strict=True):
        is_equal &= one == other
    value = jnp.where(is_equal, 1, _measure(a, b, measure))

    is_real = a.is_real & b.is_real
    is_invalid = is_real & ~(a.is_finite & b.is_finite)
    value = mark_invalid(op, jnp.where(is_invalid, a.total + b.total, value), is_invalid)
    return jnp.where(is_real, value, masked_value).astype(pair.first.dtype)


def _measure(a: _Boxes, b: _Boxes, measure: str) -> jax.Array:
    x, y = _AxisLengths.of(a.x, b.x), _AxisLengths.of(a.y, b.y)
    # Ratios of areas allow each axis a scale of its own.
    unit_x, unit_y = x.scaled(_unit_scale(x.joint)), y.scaled(_unit_scale(y.joint))
    first, shared = unit_x.first * unit_y.first, unit_x.shared * unit_y.shared
    if measure == "iof":
        return _share(shared, first)
    union = first + unit_x.second * unit_y.second - shared
    iou = _share(shared, union)
    if measure == "iou":
        return iou
    if measure == "giou":
        return iou + (_share(union, unit_x.joint * unit_y.joint) - 1)

    scale = _unit_scale(jnp.maximum(x.joint, y.joint))
    x, y = x.scaled(scale), y.scaled(scale)
    diou = iou - _share(x.apart**2 + y.apart**2, x.joint**2 + y.joint**2)
    if measure == "diou":
        return diou
    v = jnp.square((_aspect_angle(a) - _aspect_angle(b)) * (2 / math.pi))
    return diou - jax.lax.stop_gradient(_share(v, 1 - iou + v)) * v


class _AxisLengths(NamedTuple):
    """What a pair of boxes measures along one axis."""

    first: jax.Array
    second: jax.Array
    shared: jax.Array
    joint: jax.Array
    apart: jax.Array  # their centres

    @classmethod
    def of(cls, a: _Interval, b: _Interval) -> "_AxisLengths":
        shared = jnp.minimum(a.high, b.high) - jnp.maximum(a.low, b.low)
        joint = jnp.maximum(a.high, b.high) - jnp.minimum(a.low, b.low)
        apart = ((a.low - b.low) + (a.high - b.high)) / 2
        return cls(a.length, b.length, jnp.where(shared > 0, shared, 0), joint, apart)

    def scaled(self, scale: jax.Array) -> "_AxisLengths":
        return _AxisLengths._make(length * scale for length in self)


def _unit_scale(length: jax.Array) -> jax.Array:
    """The power of two that brings a length into [1, 2), made from the bits of its exponent."""
    info = jnp.finfo(length.dtype)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(length), f"int{info.bits}")
    exponent = jnp.maximum(2 * (info.maxexp - 1) - (jnp.abs(bits) >> info.nmant), 1)
    return jax.lax.bitcast_convert_type(exponent << info.nmant, length.dtype)


def _share(part: jax.Array, whole: jax.Array) -> jax.Array:
    """part / whole, which is at most 1. It is 0, with no gradient, if the whole is negligible."""
    has_whole = whole > _NEGLIGIBLE
    quotient = jnp.where(has_whole, part / jnp.where(has_whole, whole, 1), 0)
    # XLA's division on a GPU may be off in the last bit, which matters at a threshold.
    exact = jnp.where(part >= whole, 1, jnp.where(2 * part == whole, 0.5, jnp.minimum(quotient, 1)))
    return quotient + jax.lax.stop_gradient(jnp.where(has_whole, exact - quotient, 0))


def _aspect_angle(boxes: _Boxes) -> jax.Array:
    """atan2(width, height). For a point it is 0, with no gradient."""
    longer = jnp.maximum(boxes.x.length, boxes.y.length)
    width, height = (side.length * _unit_scale(longer) for side in (boxes.x, boxes.y))
    return jnp.arctan2(jnp.where(longer > 0, width, 0), jnp.where(longer > 0, height, 1))

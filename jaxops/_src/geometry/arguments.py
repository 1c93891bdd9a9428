"""Checks the arguments of the geometry ops, for the native ops and the reference alike."""

import numbers
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.types import Shape
from jaxops._src.geometry import narrowing
from jaxops._src.geometry.kinds import BOXES, BOXES_3D, POINTS, POINTS_3D, SETS, UPRIGHT_BOXES, Kind

MAX_POINTS = 32
MAX_SHAPES = 2**30 - 1


_USE_BOX_OPS = "If these are (x1, y1, x2, y2) boxes, use jaxops.box_iou, box_giou or box_nms."
_OPS_OF_BOXES = {
    BOXES.last: "If these are rotated boxes, use the rotated_box ops.",
    BOXES_3D.last: "If these are 3-D boxes, use the box3d ops.",
    UPRIGHT_BOXES.last: _USE_BOX_OPS,
}


class GivenPair(NamedTuple):
    """Two geometry arguments and their masks, as the caller gave them."""

    first: ArrayLike
    second: ArrayLike
    first_mask: ArrayLike | None
    second_mask: ArrayLike | None


class Pair(NamedTuple):
    """The same once they are checked, with one dtype."""

    first: jax.Array
    second: jax.Array
    first_mask: jax.Array | None
    second_mask: jax.Array | None


def _remedy(name: str, shape: Shape, kind: Kind) -> str:
    """For an array of the wrong shape."""
    last = shape[-1] if shape and isinstance(shape[-1], int) else 0
    if last == kind.last:
        return f" For a single shape use {name}[None]." * (len(shape) == kind.axes)
    if kind is POINTS or kind is POINTS_3D:
        return f" If the other columns are features, use {name}[..., :{kind.last}]." * (
            last > kind.last
        )
    remedy = f" {_OPS_OF_BOXES[last]}" if last in _OPS_OF_BOXES else ""
    if kind is SETS and last > 4 and last % 2 == 0:
        sizes = ", ".join(map(str, (*shape[:-1], last // 2, 2)))
        return f" Its points look flattened: use {name}.reshape({sizes})."
    if kind is not SETS and last == kind.last + 1:
        return f" If the last column is a score, use {name}[..., :{kind.last}].{remedy}"
    return remedy


def check_shapes(
    op: str, name: str, value: ArrayLike, kind: Kind, *, several: bool = False
) -> jax.Array:
    array = checks.float_array(op, name, value)
    shape = array.shape
    if array.ndim < kind.axes + several or shape[-1] != kind.last:
        raise ValueError(
            f"{op}: {name} must have shape (..., {'N, ' * several}{kind.shape_text}), "
            f"got {shape}.{_remedy(name, shape, kind)}"
        )
    if kind is SETS and not (isinstance(shape[-2], int) and 1 <= shape[-2] <= MAX_POINTS):
        raise ValueError(
            f"{op}: {name} must have from 1 to {MAX_POINTS} points in a set, got shape {shape}. "
            "Pad a short set by repeating a point, and thin out a long one."
        )
    count = shape[-kind.axes - 1] if several else 1
    if isinstance(count, int) and count > MAX_SHAPES:
        raise ValueError(f"{op}: {name} must have under 2**30 shapes an item, got shape {shape}.")
    return array


def check_in_place(op: str, name: str, value: ArrayLike, kind: Kind) -> jax.Array:
    """For an op whose result has coordinates, and so cannot be worked out anywhere else."""
    array = check_shapes(op, name, value, kind)
    narrowing.refuse_if_ruined(op, narrowing.Operand(name, value, array, kind))
    return array


def check_hull(points: ArrayLike) -> jax.Array:
    op = "convex_hull"
    operand = narrowing.Operand("points", points, check_shapes(op, "points", points, SETS), SETS)
    return narrowing.recentred(op, [operand], several=False)[0]


def _broadcast(op: str, shapes: dict[str, Shape]) -> Shape:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except (TypeError, ValueError):
        found = " and ".join(f"{shape} of {name}" for name, shape in shapes.items())
        raise ValueError(
            f"{op}: the leading axes {found} do not broadcast. To compare every shape with every "
            "other, pass aligned=False, with the shapes along the last leading axis."
        ) from None


def _check_fits(op: str, name: str, array: jax.Array, shape: Shape) -> jax.Array:
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(own != 1 and own != size for own, size in pairs):
        raise ValueError(f"{op}: {name} must broadcast to {shape}, got shape {array.shape}.")
    return array


def check_mask(op: str, name: str, mask: ArrayLike | None, shape: Shape) -> jax.Array | None:
    return None if mask is None else _check_fits(op, name, checks.bool_array(op, name, mask), shape)


def check_pair(
    op: str, names: tuple[str, ...], given: GivenPair, kinds: tuple[Kind, Kind], *, aligned: bool
) -> tuple[Pair, Shape]:
    """Returns the pair, checked, and its leading shape. `names` are those of its fields."""
    several = not checks.choice(op, "aligned", aligned, (False, True))

    def check_operand(name: str, value: ArrayLike, kind: Kind) -> narrowing.Operand:
        return narrowing.Operand(
            name, value, check_shapes(op, name, value, kind, several=several), kind
        )

    operands = [
        check_operand(names[0], given.first, kinds[0]),
        check_operand(names[1], given.second, kinds[1]),
    ]
    # The axes before each shape. Where an item has several shapes, the last of them counts those.
    outer = [operand.narrowed.shape[: -operand.kind.axes] for operand in operands]
    leading = _broadcast(op, {names[i]: outer[i][:-1] if several else outer[i] for i in range(2)})
    first_mask = check_mask(op, names[2], given.first_mask, outer[0])
    second_mask = check_mask(op, names[3], given.second_mask, outer[1])
    first, second = narrowing.recentred(op, operands, several=several)
    dtype = jnp.result_type(first, second)
    return Pair(first.astype(dtype), second.astype(dtype), first_mask, second_mask), leading


def check_overlap(op: str, kind: Kind, pair: GivenPair, *, aligned: bool) -> tuple[Pair, Shape]:
    stem = "points" if kind is SETS else "boxes"
    names = (f"{stem}1", f"{stem}2", "mask1", "mask2")
    return check_pair(op, names, pair, (kind, kind), aligned=aligned)


def check_iou(
    op: str, kind: Kind, pair: GivenPair, *, aligned: bool, mode: str, masked_value: float
) -> tuple[Pair, Shape, str, float]:
    mode = checks.choice(op, "mode", mode, ("iou", "iof"))
    masked_value = check_number(op, "masked_value", masked_value)
    return *check_overlap(op, kind, pair, aligned=aligned), mode, masked_value


def check_loss(points: ArrayLike, targets: ArrayLike, mask: ArrayLike | None) -> tuple[Pair, Shape]:
    op, names = "convex_giou_loss", ("points", "targets", "mask", "mask")
    pair, leading = check_pair(
        op, names, GivenPair(points, targets, None, None), (SETS, SETS), aligned=True
    )
    return pair._replace(first_mask=check_mask(op, "mask", mask, leading)), leading


def check_containment(
    points: ArrayLike, polygons: ArrayLike, mask: ArrayLike | None, *, aligned: bool
) -> tuple[Pair, Shape]:
    names, values = ("points", "polygons", "mask", "mask"), GivenPair(points, polygons, None, mask)
    return check_pair("points_in_polygons", names, values, (POINTS, SETS), aligned=aligned)


def check_box_containment(
    points: ArrayLike, boxes: ArrayLike, mask: ArrayLike | None
) -> tuple[Pair, Shape]:
    names, values = ("points", "boxes", "mask", "mask"), GivenPair(points, boxes, None, mask)
    return check_pair("points_in_boxes3d", names, values, (POINTS_3D, BOXES_3D), aligned=False)


def check_assignment(
    cost: ArrayLike, row_mask: ArrayLike | None, column_mask: ArrayLike | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    op = "linear_sum_assignment"
    cost = checks.float_array(op, "cost", cost)
    if cost.ndim < 2 or any(isinstance(n, int) and n > MAX_SHAPES for n in cost.shape[-2:]):
        checks.refuse_shape(op, "cost", "(..., N, M), with N and M under 2**30", cost.shape)
    *leading, rows, columns = cost.shape
    return (
        cost,
        check_mask(op, "row_mask", row_mask, (*leading, rows)),
        check_mask(op, "column_mask", column_mask, (*leading, columns)),
    )


def check_number(op: str, name: str, value: float) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be a static Python number, got {value!r}.")
    return float(value)


Threshold: TypeAlias = float | jax.Array


def _check_threshold(op: str, name: str, value: ArrayLike) -> Threshold:
    """A Python float if the value is known, or else a traced scalar."""
    dtype = getattr(value, "dtype", None) if not isinstance(value, int | float) else type(value)
    is_real = dtype and any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer))
    if not is_real or np.shape(value) != ():
        raise TypeError(f"{op}: {name} must be a real scalar, got {value!r}.")
    return value if isinstance(value, jax.core.Tracer) else float(np.asarray(value))


class Candidates(NamedTuple):
    """The checked arguments of NMS. The leading axes of `shapes` and `scores` broadcast."""

    shapes: jax.Array
    scores: jax.Array
    labels: jax.Array | None
    mask: jax.Array | None
    score_threshold: Threshold | None
    threshold: Threshold
    size: int


def scores_and_presence(
    kind: Kind,
    shapes: jax.Array,
    scores: jax.Array,
    mask: jax.Array | None,
    least: Threshold | None,
) -> tuple[jax.Array, jax.Array]:
    """The scores with all the leading axes, and which of them belong to candidates."""
    scores = jnp.broadcast_to(
        scores, jnp.broadcast_shapes(shapes.shape[: -kind.axes], scores.shape)
    )
    present = jnp.ones_like(scores, bool)
    if mask is not None:
        present &= jax.lax.broadcast_to_rank(mask, scores.ndim)
    if least is not None:  # rounded as the scores are, whether it is traced or not
        present &= ~(scores <= jnp.asarray(least).astype(scores.dtype))
    return scores, present


def check_nms(
    op: str,
    kind: Kind,
    shapes: ArrayLike,
    scores: ArrayLike,
    labels: ArrayLike | None,
    mask: ArrayLike | None,
    iou_threshold: ArrayLike,
    max_output_size: int,
    score_threshold: ArrayLike | None,
) -> Candidates:
    name = "polygons" if kind is SETS else "boxes"
    array = check_shapes(op, name, shapes, kind, several=True)
    if kind is SETS and array.shape[-2] < 3:
        raise ValueError(
            f"{op}: polygons must have at least three corners, or they have no area and suppress "
            f"nothing; got shape {array.shape}. {_USE_BOX_OPS}"
        )
    (shapes,) = narrowing.recentred(
        op, [narrowing.Operand(name, shapes, array, kind)], several=True
    )
    scores = checks.float_array(op, "scores", scores)
    *leading, count = shapes.shape[: shapes.ndim - kind.axes]
    if scores.shape[-1:] != (count,):
        raise ValueError(
            f"{op}: scores must have shape (..., {count}), one for each of the {name}, got "
            f"{scores.shape}. With a score for each class, pass the best one and its label."
        )
    _broadcast(op, {name: tuple(leading), "scores": scores.shape[:-1]})
    if labels is not None:
        labels = _check_fits(op, "labels", checks.int_array(op, "labels", labels), scores.shape)
    mask = check_mask(op, "mask", mask, scores.shape)
    threshold = _check_threshold(op, "iou_threshold", iou_threshold)
    if isinstance(threshold, float) and not 0 <= threshold <= 1:
        raise ValueError(f"{op}: iou_threshold must lie in [0, 1], got {iou_threshold!r}.")
    if not checks.is_int(max_output_size) or not 0 <= max_output_size <= MAX_SHAPES:
        raise ValueError(
            f"{op}: max_output_size must be a static int from 0 to 2**30 - 1, got "
            f"{max_output_size!r}."
        )
    least = None
    if score_threshold is not None:
        least = _check_threshold(op, "score_threshold", score_threshold)
        if isinstance(least, float) and least != least:
            raise ValueError(f"{op}: score_threshold must not be NaN; pass None for no threshold.")
    return Candidates(shapes, scores, labels, mask, least, threshold, int(max_output_size))

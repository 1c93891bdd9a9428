"""Checks the arguments of the convex ops."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.primitive import Shape
from jaxops.convex import narrowing

MAX_POINTS = 32
MAX_SHAPES = 2**30 - 1


class Kind(NamedTuple):
    """What an argument holds."""

    axes: int  # of one shape
    spelt: str


SETS, BOXES, POINTS = Kind(2, "P, 2"), Kind(1, "5"), Kind(1, "2")


class Pair(NamedTuple):
    """Two geometry arguments with one dtype, and their masks."""

    first: jax.Array
    second: jax.Array
    mask1: Any
    mask2: Any


def check_shapes(op: str, name: str, value: Any, kind: Kind, several: bool = False) -> jax.Array:
    array = checks.float_array(op, name, value)
    shape, last = array.shape, 5 if kind is BOXES else 2
    if array.ndim < kind.axes + several or shape[-1] != last:
        remedy = ""
        if kind is SETS and array.ndim and shape[-1] != 2 and shape[-1] % 2 == 0 and shape[-1]:
            sizes = ", ".join(map(str, (*shape[:-1], shape[-1] // 2, 2)))
            remedy = f" Its points look flattened: use {name}.reshape({sizes})."
            if shape[-1] == 4:
                remedy = " If these are (x1, y1, x2, y2) boxes, give all four corners of each."
        elif kind is BOXES and shape[-1:] == (6,):
            remedy = f" If the last column is a score, use {name}[..., :5]."
        elif several and array.ndim == kind.axes and shape[-1] == last:
            remedy = f" For a single shape use {name}[None]."
        raise ValueError(
            f"{op}: {name} must have shape (..., {'N, ' * several}{kind.spelt}), "
            f"got {shape}.{remedy}"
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


def check_in_place(op: str, name: str, value: Any, kind: Kind) -> jax.Array:
    """For an op whose result has coordinates, and so cannot be worked out anywhere else."""
    array = check_shapes(op, name, value, kind)
    narrowing.refuse_if_ruined(op, narrowing.Operand(name, value, array, kind.axes))
    return array


def check_hull(points: Any) -> jax.Array:
    op = "convex_hull"
    operand = narrowing.Operand("points", points, check_shapes(op, "points", points, SETS), 2)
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


def check_mask(op: str, name: str, mask: Any, shape: Shape) -> jax.Array | None:
    return None if mask is None else _check_fits(op, name, checks.bool_array(op, name, mask), shape)


def check_pair(
    op: str, names: tuple[str, ...], values: Pair, kinds: tuple[Kind, Kind], aligned: Any
) -> tuple[Pair, Shape]:
    """Returns the pair, checked, and its leading shape. `names` are those of its fields."""
    several = not checks.choice(op, "aligned", aligned, (False, True))
    arrays = [check_shapes(op, names[i], values[i], kinds[i], several) for i in range(2)]
    own = [array.shape[: array.ndim - kind.axes] for array, kind in zip(arrays, kinds, strict=True)]
    leading = _broadcast(op, {names[i]: own[i][: len(own[i]) - several] for i in range(2)})
    masks = [check_mask(op, names[2 + i], values[2 + i], own[i]) for i in range(2)]
    operands = [narrowing.Operand(names[i], values[i], arrays[i], kinds[i].axes) for i in range(2)]
    arrays = narrowing.recentred(op, operands, several)
    dtype = jnp.result_type(*arrays)
    return Pair(arrays[0].astype(dtype), arrays[1].astype(dtype), *masks), leading


def check_overlap(op: str, kind: Kind, pair: Pair, aligned: Any) -> tuple[Pair, Shape]:
    stem = "boxes" if kind is BOXES else "points"
    names = (f"{stem}1", f"{stem}2", "mask1", "mask2")
    return check_pair(op, names, pair, (kind, kind), aligned)


def check_iou(
    op: str, kind: Kind, pair: Pair, aligned: Any, mode: Any, masked_value: Any
) -> tuple[Pair, Shape, str, float]:
    mode = checks.choice(op, "mode", mode, ("iou", "iof"))
    masked_value = check_number(op, "masked_value", masked_value)
    return *check_overlap(op, kind, pair, aligned), mode, masked_value


def check_loss(points: Any, targets: Any, mask: Any) -> tuple[Pair, Shape]:
    op, names = "convex_giou_loss", ("points", "targets", "mask", "mask")
    pair, leading = check_pair(op, names, Pair(points, targets, None, None), (SETS, SETS), True)
    return pair._replace(mask1=check_mask(op, "mask", mask, leading)), leading


def check_containment(points: Any, polygons: Any, mask: Any, aligned: Any) -> tuple[Pair, Shape]:
    names, values = ("points", "polygons", "mask", "mask"), Pair(points, polygons, None, mask)
    return check_pair("points_in_polygons", names, values, (POINTS, SETS), aligned)


def check_number(op: str, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be a static Python number, got {value!r}.")
    return float(value)


class Candidates(NamedTuple):
    """The checked arguments of NMS. `present` has the shape of `scores`."""

    shapes: jax.Array
    scores: jax.Array
    labels: Any
    present: jax.Array
    threshold: float
    size: int


def check_nms(
    op: str,
    kind: Kind,
    shapes: Any,
    scores: Any,
    labels: Any,
    mask: Any,
    iou_threshold: Any,
    max_output_size: Any,
    score_threshold: Any,
) -> Candidates:
    name = "boxes" if kind is BOXES else "polygons"
    array = check_shapes(op, name, shapes, kind, several=True)
    if kind is SETS and array.shape[-2] < 3:
        raise ValueError(
            f"{op}: polygons must have at least three corners, or they have no area and suppress "
            f"nothing; got shape {array.shape}. If these are (x1, y1, x2, y2) boxes, give all four "
            "corners: boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].reshape(*boxes.shape[:-1], 4, 2)."
        )
    (shapes,) = narrowing.recentred(op, [narrowing.Operand(name, shapes, array, kind.axes)], True)
    scores = checks.float_array(op, "scores", scores)
    *leading, count = shapes.shape[: shapes.ndim - kind.axes]
    if scores.shape[-1:] != (count,):
        raise ValueError(
            f"{op}: scores must have shape (..., {count}), one for each of the {name}, got "
            f"{scores.shape}. With a score for each class, pass the best one and its label."
        )
    full = (*_broadcast(op, {name: tuple(leading), "scores": scores.shape[:-1]}), count)
    if labels is not None:
        labels = _check_fits(op, "labels", checks.int_array(op, "labels", labels), scores.shape)
    mask = check_mask(op, "mask", mask, scores.shape)
    threshold = check_number(op, "iou_threshold", iou_threshold)
    if not 0 <= threshold <= 1:
        raise ValueError(f"{op}: iou_threshold must lie in [0, 1], got {iou_threshold!r}.")
    if not checks.is_int(max_output_size) or not 0 <= max_output_size <= MAX_SHAPES:
        raise ValueError(
            f"{op}: max_output_size must be a static int from 0 to 2**30 - 1, got "
            f"{max_output_size!r}."
        )
    scores = jnp.broadcast_to(scores, full)
    present = jnp.ones_like(scores, bool)
    if mask is not None:
        present &= jax.lax.broadcast_to_rank(mask, scores.ndim)
    if score_threshold is not None:
        least = check_number(op, "score_threshold", score_threshold)
        if least != least:
            raise ValueError(f"{op}: score_threshold must not be NaN; pass None for no threshold.")
        present &= ~(scores <= least)
    return Candidates(shapes, scores, labels, present, threshold, int(max_output_size))

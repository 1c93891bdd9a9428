import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.geometry.angles import ANGLE_RANGES
from tests.fuzz.draw import INTEGERS, NOT_FINITE, Array, Draw, calling, integers, mask, uniform
from tests.geometry import cases


def _sets(dice, lead, dtype, least=1):
    points = dice.pick(4, 9, dice.between(least, 12), dice.between(least, 32))
    spread = dice.pick(0, 0, 10)

    def calm(rng, shape):
        return cases.sets(rng, *shape[:-1]) + spread * rng.random((*shape[:-2], 1, 2))

    return Array((*lead, points, 2), dtype, calm, NOT_FINITE)


def _oblongs(dice, lead, dtype):
    """Other sets often have several least rectangles. Points beyond the seventh are repeats.

    They taper, since two sides that are almost parallel tie in a way that no nudge undoes.
    """
    order = np.arange(dice.pick(7, 9, dice.between(7, 32))) % 7

    def calm(rng, shape):
        return cases.oblongs(rng, *shape[:-2], taper=0.2)[..., order, :]

    return Array((*lead, len(order), 2), dtype, calm, NOT_FINITE)


def _any_boxes(draw, numbers, dice, lead, dtype):
    spread = dice.pick(1, 1, 5)
    return Array(
        (*lead, numbers),
        dtype,
        lambda rng, shape: draw(rng, *shape[:-1], spread=spread),
        NOT_FINITE,
    )


_boxes = functools.partial(_any_boxes, cases.boxes, 5)
_boxes3d = functools.partial(_any_boxes, cases.boxes3d, 7)
_upright_boxes = functools.partial(_any_boxes, cases.upright_boxes, 4)


def _leads(dice, aligned):
    """The leading axes of two operands."""
    lead = dice.pick((), (), (dice.count(3),), (2, 3))
    if aligned:
        lead = (*lead, dice.count(100))
        return lead, dice.pick(lead, lead, lead[-1:], ())
    first, second = dice.sides(2, dice.pick(30, 30, 3000))
    return (*lead, first), (*dice.pick(lead, ()), second)


def _overlap(name, shapes, options, dice):
    dtype, aligned = dice.dtype(), dice.chance(0.4)
    first, second = _leads(dice, aligned)
    arrays = {
        f"{name}1": shapes(dice, first, dtype),
        f"{name}2": shapes(dice, second, dice.beside(dtype)),
        "mask1": mask(dice, first),
        "mask2": mask(dice, second),
    }
    chosen = {name: dice.pick(*choices) for name, choices in options.items()}
    return Draw(arrays, {"aligned": aligned, **chosen})


def _loss(dice):
    dtype, (first, second) = dice.dtype(), _leads(dice, True)
    points, targets = (_sets(dice, lead, dtype) for lead in (first, second))
    return Draw({"points": points, "targets": targets, "mask": mask(dice, first)})


def _each(name, shapes, options, dice):
    lead = dice.pick((), (dice.count(200),), (dice.count(10), 3))
    chosen = {name: dice.pick(*choices) for name, choices in options.items()}
    return Draw({name: shapes(dice, lead, dice.dtype())}, chosen)


def _least_box(dice):
    if dice.chance():
        return _each("points", _oblongs, {"angle_range": ANGLE_RANGES}, dice)

    def area(module, points):
        return module.polygons_to_rotated_boxes(points)[..., 2:4].prod(-1)

    return Draw(_each("points", _sets, {}, dice).arrays, call=area, constant=("points",))


def _containment(dice):
    dtype, aligned = dice.dtype(), dice.chance(0.4)
    first, second = _leads(dice, aligned)
    arrays = {
        "points": uniform((*first, 2), dtype, -2, 2, NOT_FINITE),
        "polygons": _sets(dice, second, dice.beside(dtype)),
        "mask": mask(dice, second),
    }
    return Draw(arrays, {"aligned": aligned})


def _nms(name, shapes, dice):
    lead = (*dice.pick((), (), (2,)), dice.count(dice.pick(12, 12, 150)))
    arrays = {
        name: shapes(dice, lead, dice.dtype()),
        "scores": uniform(lead, dice.dtype(), defined=(*NOT_FINITE, 0, -0.0, 1)),
        "labels": dice.chance() and integers(lead, dice.pick(*INTEGERS), 3, (-1, 255, 2**32)),
        "mask": mask(dice, lead),
    }
    options = {
        "iou_threshold": dice.pick(0.05, 0.3, 0.7),
        "max_output_size": dice.size(200),
        "score_threshold": dice.pick(None, 0.25),
    }
    return Draw(arrays, options)


def _large_nms(dice):
    """More candidates than a GPU's strip holds. A few dozen boxes recur, so that few are kept."""
    op = dice.pick("box_nms", "rotated_box_nms", "polygon_nms", "box3d_nms")
    count, dtype = dice.between(8200, 8400), dice.pick("float32", "float64")
    kinds = {"box_nms": _upright_boxes, "rotated_box_nms": _boxes, "box3d_nms": _boxes3d}
    one = kinds.get(op, functools.partial(_sets, least=3))(dice, (count,), dtype)

    def recurring(rng, shape):
        return one.calm(rng, (shape[0], 30, *shape[2:]))[:, rng.integers(30, size=count)]

    arrays = {
        "polygons" if op == "polygon_nms" else "boxes": Array(one.shape, dtype, recurring),
        "scores": uniform((count,), "float32"),
        "labels": integers((count,), "int32", 4),
    }
    return Draw(arrays, {"iou_threshold": 0.7, "max_output_size": 130}, calling(op))


def _box_containment(dice):
    dtype, (first, second) = dice.dtype(), _leads(dice, False)
    arrays = {
        "points": uniform((*first, 3), dtype, -2, 2, NOT_FINITE),
        "boxes": _boxes3d(dice, second, dice.beside(dtype)),
        "mask": mask(dice, second),
    }
    return Draw(arrays)


def _assignment(dice):
    """Ties may fall either way, so the result is the total cost, and which side is left over."""
    lead = dice.pick((), (dice.count(3),))
    rows, columns = dice.pick(*[(dice.count(40), dice.count(40))] * 3, (dice.between(1, 7000), 3))
    arrays = {
        "cost": uniform((*lead, rows, columns), dice.dtype(), -1, 1, (*NOT_FINITE, 0, 1)),
        "row_mask": mask(dice, (*lead, rows)),
        "column_mask": mask(dice, (*lead, columns)),
    }

    def total(module, cost, **masks):
        match = module.linear_sum_assignment(cost, **masks)
        is_paired = match.row_to_column[..., None] == jax.lax.broadcasted_iota(
            np.int32, cost.shape, cost.ndim - 1
        )
        paired = jnp.where(is_paired, cost.astype(np.float64), 0)
        return paired.sum((-2, -1)), (match.column_to_row >= 0).sum(-1), match.valid

    return Draw(arrays, call=total, constant=("cost",))


def _many(dice):
    """So many small sets that a GPU gives each one thread, and not several lanes."""
    op = dice.pick("convex_hull", "min_area_polygons", "convex_giou", "convex_iou")
    count = dice.between(50_000, 51_000)

    def repeated(lead):
        def calm(rng, shape):
            return np.resize(cases.oblongs(rng, 5, taper=0.2), shape)

        return Array((lead, 7, 2), "float32", calm, NOT_FINITE)

    if "iou" not in op:
        return Draw({"points": repeated(count)}, call=calling(op))
    aligned = op == "convex_giou"
    arrays = {"points1": repeated(count), "points2": repeated(count if aligned else 1)}
    return Draw(arrays, {"aligned": aligned}, calling(op), constant=("points2",) * (not aligned))


_IOU = {"mode": ("iou", "iof"), "masked_value": (0.0, -1.0, np.nan)}
OPS = {
    "convex_hull": functools.partial(_each, "points", _sets, {}),
    "convex_iou": functools.partial(_overlap, "points", _sets, _IOU),
    "convex_giou": functools.partial(_overlap, "points", _sets, {}),
    "convex_giou_loss": _loss,
    "rotated_box_iou": functools.partial(_overlap, "boxes", _boxes, _IOU),
    "many_small_sets": _many,
    "min_area_polygons": functools.partial(_each, "points", _oblongs, {}),
    "polygons_to_rotated_boxes": _least_box,
    "rotated_boxes_to_polygons": functools.partial(_each, "boxes", _boxes, {}),
    "points_in_polygons": _containment,
    "polygon_nms": functools.partial(_nms, "polygons", functools.partial(_sets, least=3)),
    "rotated_box_nms": functools.partial(_nms, "boxes", _boxes),
    "rotated_box_giou": functools.partial(_overlap, "boxes", _boxes, {}),
    "box3d_iou": functools.partial(_overlap, "boxes", _boxes3d, _IOU),
    "box3d_giou": functools.partial(_overlap, "boxes", _boxes3d, {}),
    "box_nms": functools.partial(_nms, "boxes", _upright_boxes),
    "box3d_nms": functools.partial(_nms, "boxes", _boxes3d),
    "large_nms": _large_nms,
    "points_in_boxes3d": _box_containment,
    "linear_sum_assignment": _assignment,
}

import functools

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


def _boxes(dice, lead, dtype):
    spread = dice.pick(1, 1, 5)
    return Array(
        (*lead, 5),
        dtype,
        lambda rng, shape: cases.boxes(rng, *shape[:-1], spread=spread),
        NOT_FINITE,
    )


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
}

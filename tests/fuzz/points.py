import functools

import numpy as np

from tests.fuzz.draw import NOT_FINITE, Array, Draw, calling, integers, mask, normal


def _dims(dice):
    return dice.pick(1, 2, 3, 3, 3, 4, dice.size(70))


def _cloud(dice, shape, dtype):
    """On a grid of eighths, where every distance is exact, and so is every tie."""
    side, defined = dice.pick(2, 8, 24), (*NOT_FINITE, 0, 1)
    return Array(shape, dtype, lambda rng, shape: rng.integers(-side, side, shape) / 8, defined)


def _pair(dice, names=("queries", "points", "query_mask", "point_mask"), is_square=False):
    batch, dims, dtype = dice.count(3), _dims(dice), dice.dtype()
    count = dice.count(dice.pick(40, 300, 300 if is_square else 2500))
    shapes = (batch, count if is_square else dice.count(40)), (dice.pick(batch, 1), count)
    clouds = [_cloud(dice, (*shape, dims), dice.beside(dtype)) for shape in shapes]
    return dict(zip(names, [*clouds, *(mask(dice, shape) for shape in shapes)], strict=True))


def _search(op, dice):
    options = {"k": dice.pick(1, 3, 16, 33, 64, 70), "exclude_self": dice.chance(0.3)}
    if op == "ball_query":
        options |= {"radius": dice.pick(0.25, 1, 8), "keep": dice.pick("first", "nearest")}

    def distances_first(module, **arguments):
        indices, distances, *flags = getattr(module, op)(**arguments)
        return distances, indices, *flags

    arrays = _pair(dice, is_square=options["exclude_self"])
    return Draw(arrays, options, distances_first, atomic=["d_points"])


def _chamfer(dice):
    arrays = _pair(dice, ("points1", "points2", "mask1", "mask2"))
    return Draw(arrays, {"squared": dice.chance()}, atomic=["d_points1", "d_points2"])


def _interpolate(dice):
    arrays = _pair(dice)
    arrays["features"] = normal((*arrays["points"].shape[:-1], dice.size(9)), dice.dtype())
    options = {"k": dice.size(5), "squared": dice.chance(), "epsilon": 0.1}
    return Draw(arrays, options, atomic=["d_points", "d_features"])


def _farthest(dice):
    shape = dice.count(3), dice.pick(dice.count(40), dice.count(2000), dice.between(4097, 9000))
    starts = (-1, 2**31 - 1, np.iinfo(np.int64).max)
    arrays = {
        "points": _cloud(dice, (*shape, _dims(dice)), dice.dtype()),
        "mask": mask(dice, shape),
        "start": dice.chance() and integers(shape[:1], "int64", shape[1], starts),
    }
    return Draw(arrays, {"num_samples": dice.count(30)})


def _farthest_of_many(dice):
    """So many points that a GPU may give them a cluster of blocks."""
    points = _cloud(dice, (1, dice.between(100_000, 220_000), 3), "float32")
    return Draw(
        {"points": points}, {"num_samples": dice.between(3, 6)}, calling("farthest_point_sample")
    )


OPS = {op: functools.partial(_search, op) for op in ("knn", "ball_query")} | {
    "chamfer_distance": _chamfer,
    "knn_interpolate": _interpolate,
    "farthest_point_sample": _farthest,
    "farthest_point_sample_of_many": _farthest_of_many,
}

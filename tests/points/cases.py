"""Random calls of the point ops, and NumPy loops that give their exact results."""

import dataclasses

import jax
import numpy as np

import jaxops
from tests.helpers import Case


def cloud(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def on_grid(*shape, side=4, seed=0):
    """With many ties and repeated points."""
    return np.float32(np.random.default_rng([seed, *shape]).integers(-side, side, shape))


def some(*shape, share=0.8):
    return np.random.default_rng(shape).random(shape) < share


@dataclasses.dataclass
class SearchCase(Case):
    """The distances come first, since the shared tests differentiate the first result."""

    def function(self, module=jaxops):
        def distances_first(arrays):
            indices, distances, *flags = Case.function(self, module)(arrays)
            return jax.numpy.where(distances == np.inf, 0, distances), indices, *flags

        return distances_first


def calls(batch):
    """One call of each op, by name. The ball's search has four dimensions, and so no tree."""
    pair = {"queries": cloud(batch, 4, 3), "points": cloud(batch, 6, 3)}
    wide = {"queries": cloud(batch, 4, 4), "points": cloud(batch, 6, 4)}
    both = {"points1": pair["queries"], "points2": pair["points"]}
    return {
        "knn": SearchCase("knn", pair | {"point_mask": some(batch, 6)}, {"k": 2}),
        "ball_query": SearchCase("ball_query", wide, {"radius": 2.5, "k": 2}),
        "chamfer_distance": Case("chamfer_distance", both, {"squared": False}),
        "knn_interpolate": Case("knn_interpolate", pair | {"features": cloud(batch, 6, 2)}),
        "farthest_point_sample": Case(
            "farthest_point_sample", {"points": pair["points"]}, {"num_samples": 3}
        ),
    }


def distances(point, points):
    """Each difference, product and sum is rounded on its own, in axis order."""
    total = np.zeros(len(points), points.dtype)
    with np.errstate(all="ignore"):
        for axis in range(points.shape[1]):
            total += np.square(point[axis] - points[:, axis])
    return total


def is_live(points, mask=None):
    return np.isfinite(points).all(-1) & (True if mask is None else mask)


def search(queries, points, query_mask=None, point_mask=None, *, k, **options):
    """`knn`, or with a radius `ball_query`, of one pair of clouds, without the rule for NaN."""
    indices = np.full((len(queries), k), -1, np.int32)
    found, overflow = np.full(indices.shape, np.inf, points.dtype), np.zeros(len(queries), bool)
    for number in np.flatnonzero(is_live(queries, query_mask)):
        own, is_candidate = distances(queries[number], points), is_live(points, point_mask)
        if options.get("exclude_self"):
            is_candidate[number] = False
        if "radius" in options:
            is_candidate &= own < np.square(points.dtype.type(options["radius"]))
        chosen = np.flatnonzero(is_candidate)
        if "radius" not in options or options.get("keep") == "nearest":
            chosen = chosen[np.argsort(own[chosen], kind="stable")]
        overflow[number], chosen = len(chosen) > k, chosen[:k]
        indices[number, : len(chosen)], found[number, : len(chosen)] = chosen, own[chosen]
    return (indices, found, overflow) if "radius" in options else (indices, found)


def farthest(points, mask=None, start=None, *, num_samples):
    is_free, picks = is_live(points, mask), []
    nearest = np.full(len(points), np.inf, points.dtype)
    while len(picks) < num_samples and is_free.any():
        may_start = not picks and start is not None and 0 <= start < len(points) and is_free[start]
        picks.append(start if may_start else np.where(is_free, nearest, -1).argmax())
        is_free[picks[-1]] = False
        nearest = np.fmin(nearest, distances(points[picks[-1]], points))
    return np.int32(picks + [-1] * (num_samples - len(picks)))


def _scales(count):
    rng = np.random.default_rng(0)
    scales = 10.0 ** rng.integers(-6, 7, (count, 1))
    return np.float32(scales * (3 + rng.standard_normal((count, 3))))


def _with_outliers(count):
    points = cloud(count, 3)
    points[::97] *= np.float32(1e32)
    return points


# Clouds that defeat grids and trees, by their number of points.
HARD_CLOUDS = {
    "random": lambda count: cloud(count, 3),
    "ties": lambda count: on_grid(count, 3),
    "two places": lambda count: np.repeat(on_grid(count, 1, side=1), 3, 1),
    "collinear": lambda count: cloud(count, 1) * np.float32([1, 2, -0.5]),
    "coplanar": lambda count: cloud(count, 3) * np.float32([1, 1, 0]),
    "outliers": _with_outliers,
    "scales": _scales,
}

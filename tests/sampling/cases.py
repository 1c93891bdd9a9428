"""Random calls of `grid_sample` and `warp_by_depth`."""

import jax
import numpy as np

from tests.helpers import Case, uniform

MODES = ["bilinear", "nearest", "bicubic"]
PADDINGS = ["zeros", "border", "reflection"]


def sampling(shape, box, seed=0, reach=1.6, **options):
    rng = np.random.default_rng(seed)
    grid = reach * (2 * uniform(rng, shape[0], *box, len(shape) - 2) - 1)
    return Case("grid_sample", {"x": uniform(rng, *shape), "grid": grid}, options)


def tangent(module, x, grid, velocity, **options):
    """Of the samples, when the grid moves."""
    return jax.jvp(lambda grid: module.grid_sample(x, grid, **options), (grid,), (velocity,))[1]


def camera(batch, height, width):
    matrix = [[0.8 * width, 0.1, width / 2], [0, 1.1 * height, height / 2], [0, 0, 1]]
    return np.tile(np.float32(matrix), (batch, 1, 1))


def warp(shape, plane=None, seed=0, **options):
    """With a source camera of its own if the depth's `plane` is given."""
    rng, batch = np.random.default_rng(seed), shape[0]
    arrays = {
        "source": uniform(rng, *shape),
        "depth": 1 + 3 * uniform(rng, batch, *(plane or shape[1:3])),
        "pose": np.eye(4, dtype=np.float32) + 0.2 * (uniform(rng, batch, 4, 4) - 0.5),
        "intrinsics": camera(batch, *(plane or shape[1:3])),
    }
    if plane:
        arrays["source_intrinsics"] = camera(batch, *shape[1:3])
    return Case("warp_by_depth", arrays, options)


def calls(batch):
    """One call of each native op, by name."""
    image = (batch, 4, 5, 3)
    table = [
        sampling(image, (6,)),
        warp(image),
    ]
    return {case.op: case for case in table}

"""Random calls of the samplers."""

import jax
import numpy as np

import jaxops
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


def crop_levels(module, boxes, levels=None, mask=None, **others):
    """`roi_align`, with the features named features0, features1 and so on."""
    features = [others.pop(name) for name in sorted(others) if name.startswith("features")]
    return module.roi_align(
        features[0] if levels is None else features, boxes, levels, mask, **others
    )


class RoiCase(Case):
    def function(self, module=jaxops):
        return lambda arrays: crop_levels(module, **arrays, **self.options)


def regions(rng, *shape, size=(8, 6), rotated=False):
    """Boxes of which some reach outside an image of this width and height."""
    centres, sides = rng.uniform(0, size, (*shape, 2)), rng.uniform(0.05, 0.9, (*shape, 2)) * size
    upright = centres - sides / 2, centres + sides / 2
    parts = (centres, sides, rng.uniform(-4, 4, (*shape, 1))) if rotated else upright
    return np.concatenate(parts, -1).astype(np.float32)


def cropping(batch=2, rois=3, channels=4, sides=((6, 8),), output_size=(2, 3), **options):
    rng, size = np.random.default_rng(0), sides[0][::-1]
    arrays = {f"features{i}": uniform(rng, batch, *side, channels) for i, side in enumerate(sides)}
    arrays["boxes"] = regions(rng, batch, rois, size=size, rotated=options.get("rotated", False))
    if len(sides) > 1:
        arrays["levels"] = rng.integers(len(sides), size=(batch, rois), dtype=np.int32)
        options["spatial_scale"] = tuple(side[1] / size[0] for side in sides)
    return RoiCase("roi_align", arrays, {"output_size": output_size, **options})


def calls(batch):
    """One call of each native op, by name."""
    image = (batch, 4, 5, 3)
    table = [
        sampling(image, (6,)),
        warp(image),
        cropping(batch, sides=((4, 6), (2, 3)), rotated=True, sampling_ratio=1),
    ]
    return {case.op: case for case in table}

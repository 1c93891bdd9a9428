import dataclasses

import numpy as np

from tests.fuzz.draw import (
    FAR,
    INTEGERS,
    NOT_FINITE,
    Array,
    Draw,
    calling,
    image_channels,
    image_sides,
    integers,
    mask,
    normal,
    uniform,
)
from tests.sampling.cases import MODES, PADDINGS, camera, crop_levels, regions, tangent


def _image(dice, batch, axes, mode):
    # Over four rows, or a small image might look channels-first.
    first, *others = image_sides(dice, axes)
    shape = (batch, first + 4 * dice.chance(0.9), *others, image_channels(dice))
    if mode == "nearest" and dice.chance():
        return integers(shape, dice.pick("bool", *INTEGERS), 100)
    return uniform(shape, dice.dtype(), defined=(0,))


def _points(dice, image, axes):
    sides = image_sides(dice, axes)
    return (*sides[:-1], sides[-1] + 1) if sides == image.shape[2:] else sides


def _sampler(dice, image, arrays, options):
    """RGB images without a gradient have kernels of their own."""
    is_constant = arrays[image].shape[-1] == 3 and dice.chance(0.4)
    return Draw(arrays, options, atomic=[f"d_{image}"], constant=[image] * is_constant)


def _grid_sample(dice):
    axes, batch, normalized = dice.pick(2, 2, 3), dice.count(3), dice.chance()
    mode = dice.pick(*MODES, "bilinear")
    x, padding = _image(dice, batch, axes, mode), dice.pick(*PADDINGS)
    # Where a far point folds to is a matter of rounding.
    places = (*NOT_FINITE, *FAR * (padding != "reflection"), *(0, 1, -1, 0.5) * (not normalized))
    reach = dice.pick(0.5, 1.6) * (1 if normalized else max(x.shape[1:-1]))
    shape = (batch, *_points(dice, x, dice.between(1, axes)), axes)
    grid = uniform(shape, dice.pick("float32", dice.dtype()), -reach, reach, places)
    options = {"mode": mode, "padding_mode": padding, "normalized": normalized}
    return _sampler(dice, "x", {"x": x, "grid": grid}, {**options, "align_corners": dice.chance()})


def _warp(dice):
    batch, mode, dtype = dice.count(3), dice.pick(*MODES), dice.pick("float32", dice.dtype())
    source, has_own_camera = _image(dice, batch, 2, mode), dice.chance()
    plane = _points(dice, source, 2) if has_own_camera else source.shape[1:3]
    return _warp_onto(dice, source, plane, has_own_camera, mode, dtype)


def _contended_warp(dice):
    """Like `_contended_sample`."""
    source = uniform((1, 5, dice.between(1, 2), dice.pick(1, 3, 4)), "float32")
    plain = _warp_onto(dice, source, dice.several(2, 200, 250), True, dice.pick(*MODES), "float32")
    constant = [name for name in plain.arrays if name != "source"]
    return Draw(plain.arrays, plain.options, calling("warp_by_depth"), ["d_source"], constant)


def _warp_onto(dice, source, plane, has_own_camera, mode, dtype):
    batch = source.shape[0]

    def pose(rng, shape):
        return np.eye(4)[: shape[-2]] + rng.uniform(-0.1, 0.1, shape)

    def intrinsics(plane):
        matrix = camera(1, *plane)[0]
        return Array((batch, 3, 3), dtype, lambda rng, shape: matrix + rng.uniform(0, 1e-3, shape))

    arrays = {
        "source": source,
        "depth": uniform((batch, *plane), dice.beside(dtype), 1, 4, (*NOT_FINITE, 0, -1, 1e-8)),
        "pose": Array((batch, dice.pick(3, 4), 4), dtype, pose),
        "intrinsics": intrinsics(plane),
        "source_intrinsics": has_own_camera and intrinsics(source.shape[1:3]),
    }
    return _sampler(dice, "source", arrays, {"mode": mode, "padding_mode": dice.pick(*PADDINGS)})


def _contended_sample(dice):
    """So many points on so few pixels that their sums are taken again, in float64."""

    axes, batch = dice.pick(2, 2, 3), dice.between(1, 2)
    options = {"mode": dice.pick(*MODES), "padding_mode": dice.pick(*PADDINGS)}
    arrays = {
        "x": uniform((batch, 5, *dice.several(axes - 1, 1, 2), dice.pick(1, 3, 4, 21)), "float32"),
        "grid": uniform((batch, dice.between(20_000, 40_000), axes), "float32", 0.2, 1.1),
    }
    return Draw(arrays, options, calling("grid_sample"), atomic=["d_x"], constant=["grid"])


def _moving(draw_still):
    """The tangent of such a draw, when its grid has a velocity."""

    def draw_tangent(dice):
        still = draw_still(dice)
        while still.options["mode"] == "nearest":
            still = draw_still(dice)
        x, grid = still.arrays.values()
        # On a pixel's centre the cubic's curvature jumps, and the reference picks its own side.
        grid = dataclasses.replace(grid, defined=())
        # A normalised velocity would make the tangent as large as the image is wide.
        scale = 1 / max(x.shape[1:-1]) if still.options.get("normalized", True) else 1
        arrays = {"x": x, "grid": grid, "velocity": normal(grid.shape, grid.dtype, scale)}
        return dataclasses.replace(still, arrays=arrays, call=tangent)

    return draw_tangent


def _roi_align(dice):
    batch, rois, dtype, rotated = dice.count(3), dice.count(12), dice.dtype(), dice.chance()
    sides = [dice.sides(2, dice.pick(30, 400)) for _ in range(dice.pick(1, 1, 2, 4))]
    channels = image_channels(dice)
    arrays = {f"features{i}": uniform((batch, *s, channels), dtype) for i, s in enumerate(sides)}
    arrays["boxes"] = Array(
        (batch, rois, 4 + rotated),
        dice.pick("float32", dice.beside(dtype)),
        lambda rng, shape: regions(rng, *shape[:-1], size=sides[0][::-1], rotated=rotated),
        NOT_FINITE,
    )
    scales = [dice.pick(1, 0.7, 0.31) for _ in sides]
    if len(sides) > 1:
        arrays["levels"] = integers((batch, rois), dice.pick(*INTEGERS), len(sides), (-1, 99))
    options = {
        "output_size": dice.sides(2, dice.pick(9, 9, 200)),
        "spatial_scale": tuple(scales) if len(sides) > 1 else scales[0],
        "sampling_ratio": dice.pick(None, None, 1, 2, 3),
        "aligned": dice.chance(),
        "rotated": rotated,
    }
    atomic = [f"d_features{i}" for i in range(len(sides))]
    return Draw(arrays | {"mask": mask(dice, (batch, rois))}, options, crop_levels, atomic)


def _contended_roi_align(dice):
    """So many boxes on so few pixels that their sums are taken again, in float64."""
    rois, rotated, channels = dice.between(1000, 1500), dice.chance(), dice.pick(1, 3, 4)
    arrays = {f"features{i}": uniform((1, 2, 2 - i, channels), "float32") for i in range(2)}
    arrays["boxes"] = Array(
        (1, rois, 4 + rotated),
        "float32",
        lambda rng, shape: regions(rng, *shape[:-1], size=(2, 2), rotated=rotated),
        NOT_FINITE,
    )
    arrays["levels"] = integers((1, rois), "int32", 2, (-1, 99))
    ratio = dice.pick(None, 3)
    options = {
        "output_size": 2 if ratio else 5,
        "spatial_scale": (1, 0.3),
        "sampling_ratio": ratio,
        "rotated": rotated,
    }
    return Draw(arrays, options, crop_levels, ["d_features0", "d_features1"], constant=["boxes"])


OPS = {
    "roi_align": _roi_align,
    "roi_align_contended": _contended_roi_align,
    "grid_sample": _grid_sample,
    "warp_by_depth": _warp,
    "grid_sample_contended": _contended_sample,
    "warp_by_depth_contended": _contended_warp,
    "grid_sample_tangent": _moving(_grid_sample),
    "grid_sample_tangent_contended": _moving(_contended_sample),
}

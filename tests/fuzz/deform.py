import dataclasses
import functools

import numpy as np

from tests.deform.cases import make
from tests.fuzz.draw import FAR, NOT_FINITE, Array, Draw, calling, mask, normal, precision, uniform

_PLACES = (*NOT_FINITE, *FAR, -1, 0, 1, 0.5)


def _deformable(op, dice):
    dtype, run = dice.dtype(), dice.pick(1, 3, 4, 8, 8, 8, 16, 32, 40, 64)
    channels = run * dice.pick(1, 1, 2, 3, 4)

    def groups():
        return dice.divisor(channels // run if dice.chance(0.8) else channels)

    feature_groups = channels if dice.chance(0.45) else dice.pick(1, groups())
    is_depthwise = feature_groups == channels and dice.chance(0.9)
    widths = (1, 3) if feature_groups > 4 else (1, 5, 8, 24, 64, 96, 136, 264)
    features = feature_groups * (1 if is_depthwise else dice.pick(*widths))
    shape = (dice.count(3), *dice.sides(2, dice.pick(40, 40, 20_000 // channels)), channels)
    if feature_groups == 1 and channels <= 32 and features > 64 and dice.chance():
        shape = (3, *dice.several(2, 50, 70), channels)  # wide tiles wait for a full GPU
    has_offsets = op != "kernel" or dice.chance()
    case = make(
        op,
        shape,
        window=dice.pick((3, 3), dice.several(2, 1, 2), dice.several(2, 1, 5)),
        scope=dice.pick((4, 4), (4, 4), dice.several(2, 1, 12)),
        groups=feature_groups,
        features=features,
        offset_groups=groups(),
        scope_groups=groups(),
        offsets=has_offsets,
        mask=op == "aggregate" or dice.chance(),
        local=dice.chance(0.7),
        strides=dice.pick(1, 1, dice.several(2, 1, 3)),
        kernel_dilation=dice.pick(1, dice.several(2, 1, 3)),
        padding=dice.pick("SAME", "SAME", "VALID", (dice.several(2, 0, 4), dice.several(2, 0, 4))),
    )
    return _with_values(dice, op, case, dtype)


def _volume(op, dice):
    dtype, channels = dice.dtype(), dice.pick(1, 3, 4, 8, 16, 40) * dice.between(1, 2)
    is_depthwise = dice.chance()
    feature_groups = channels if is_depthwise else dice.pick(1, dice.divisor(channels))
    case = make(
        op,
        (dice.count(3), *dice.sides(3, dice.pick(30, 3000 // channels)), channels),
        window=dice.pick((3, 3, 3), dice.several(3, 1, 2), dice.several(3, 1, 4)),
        groups=feature_groups,
        features=feature_groups * (1 if is_depthwise else dice.size(9)),
        offset_groups=dice.pick(1, dice.divisor(channels)),
        mask=op == "aggregate" or dice.chance(),
        strides=dice.pick(1, 1, dice.several(3, 1, 3)),
        kernel_dilation=dice.pick(1, dice.several(3, 1, 3)),
        padding=dice.pick("SAME", "SAME", "VALID", tuple(dice.several(2, 0, 3) for _ in "zyx")),
    )
    return _with_values(dice, op, case, dtype)


def _dense_volume(dice):
    """One for the tensor cores, whose wide tiles wait for a full GPU."""
    features = dice.pick(8, 72)
    sides = dice.several(3, 15, 17) if features > 64 else dice.sides(3, 200)
    shape, window = (3, *sides, dice.pick(8, 40)), dice.several(3, 1, 2)
    case = make("conv", shape, window=window, groups=1, features=features, mask=dice.chance())
    draw = _with_values(dice, "conv", case, dice.pick("float32", "float16", "bfloat16"))
    return dataclasses.replace(draw, call=calling("deform_conv3d"))


def _with_values(dice, op, case, dtype):
    rounding, reach = dtype, dice.pick(0.3, 2, 2, 10)
    if op != "aggregate":
        case.options["precision"], rounding = precision(dice, dtype)
    fills = {
        "x": (dtype,),
        "kernel": (dtype, 0.3),
        "mask": (dice.beside(dtype), 1, (np.nan, 0)),
        "offsets": (dice.beside(dtype), reach, _PLACES),
        "kernel_offsets": (dice.beside(dtype), 0.8, _PLACES),
    }
    arrays = {name: normal(array.shape, *fills[name]) for name, array in case.arrays.items()}
    atomic = [f"d_{name}" for name in arrays]
    return Draw(arrays, case.options, atomic=atomic, rounding=rounding)


def _contended(axes, dice):
    """So many taps land on a few pixels that their sums are taken again, in float64."""
    channels = dice.pick(1, 4, 6)
    sides = dice.several(axes, *((130, 150) if axes == 2 else (26, 28)))
    to_corner = -np.moveaxis(np.indices(sides), 0, -1)

    def offsets(rng, shape):
        return to_corner + rng.uniform(0.1, 0.9, shape)

    groups = dice.pick(1, channels)
    arrays = {
        "x": normal((1, *sides, channels), "float32"),
        "offsets": Array((1, *sides, axes), "float32", offsets),
        "kernel": normal((*[1] * axes, channels // groups, channels), "float32"),
    }
    options = {"feature_group_count": groups}
    return Draw(arrays, options, calling(f"deform_conv{axes}d"), ["d_x"], ("offsets", "kernel"))


def _attention(dice):
    shapes = [dice.sides(2, dice.pick(12, 300)) for _ in range(dice.between(1, 4))]
    points = dice.several(len(shapes), 1, dice.pick(2, 4, 12))
    batch, heads, dtype = dice.count(3), dice.size(4), dice.dtype()
    channels = dice.pick(1, 3, 4, 8, 16, 32, 32, 40, dice.size(300))
    # With the most queries, a pixel can be contended.
    most = 70_000 // sum(points) if channels <= 4 else 9
    queries = dice.pick(dice.count(20), dice.count(200), most)
    rows, pixels = (batch, queries, heads, sum(points)), sum(h * w for h, w in shapes)
    arrays = {
        "value": normal((batch, pixels, heads, channels), dtype),
        "locations": uniform((*rows, 2), dice.beside(dtype), -0.3, 1.3, (*NOT_FINITE, *FAR)),
        "weights": normal(rows, dice.beside(dtype), defined=(*NOT_FINITE, 0)),
        "mask": mask(dice, (batch, pixels)),
    }
    return Draw(arrays, {"spatial_shapes": shapes, "num_points": points}, atomic=["d_value"])


OPS = {
    **{
        f"deform_{op}2d": functools.partial(_deformable, op)
        for op in ("conv", "kernel", "aggregate")
    },
    **{f"deform_{op}3d": functools.partial(_volume, op) for op in ("conv", "aggregate")},
    **{f"deform_conv{axes}d_contended": functools.partial(_contended, axes) for axes in (2, 3)},
    "deform_conv3d_dense": _dense_volume,
    "deform_attention2d": _attention,
}

"""Random calls of the deformable ops."""

import math

import jax
import numpy as np

from tests.helpers import Case


def _each(value, count):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * count


def _out_size(size, window, strides=1, padding="SAME", kernel_dilation=1):
    axes = len(size)
    spans = [d * (k - 1) + 1 for d, k in zip(_each(kernel_dilation, axes), window, strict=True)]
    strides = _each(strides, axes)
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(size, spans, strides, padding)
    pads = [sum(_each(axis, 2)) for axis in _each(padding, axes)]
    return [max(0, (size[i] + pads[i] - spans[i]) // strides[i] + 1) for i in range(axes)]


def make(
    op,
    shape=(2, 6, 7, 8),
    *,
    window=(3, 3),
    scope=(4, 4),
    features=None,
    groups=None,
    offset_groups=1,
    scope_groups=1,
    offsets=True,
    mask=True,
    local=True,
    spread=2.0,
    seed=0,
    **geometry,
):
    """`op` is "conv", "kernel" or "aggregate". Unless `groups` is given, it is depthwise."""
    rng = np.random.default_rng(seed)
    batch, *size, channels = shape
    groups, features, taps = groups or channels, features or channels, math.prod(window)
    out = (batch, *_out_size(size, window, **geometry))

    def normal(shape, scale=1.0):
        return rng.standard_normal(shape, np.float32) * np.float32(scale)

    arrays, options = {"x": normal(shape)}, {"offset_group_count": offset_groups, **geometry}
    if offsets:
        arrays["offsets"] = normal((*out, offset_groups * taps * len(size)), spread)
    if mask:
        arrays["mask"] = normal((*out, offset_groups * taps))
    if op != "aggregate":
        sides = scope if op == "kernel" else window
        arrays["kernel"] = normal((*sides, channels // groups, features), 0.3)
        options["feature_group_count"] = groups
    if op != "conv":
        options["kernel_size"] = window
    if op == "kernel":
        pixels = out if local else (batch, 1, 1)
        arrays["kernel_offsets"] = normal((*pixels, scope_groups * taps * 2), 0.8)
        options["kernel_offset_group_count"] = scope_groups
    return Case(f"deform_{op}{len(size)}d", arrays, options)


# One entry for each path through the library.
PATHS = {
    "aggregate": {"op": "aggregate"},
    "conv_depthwise": {"op": "conv"},
    "conv_dense": {"op": "conv", "groups": 2},
    "kernel_depthwise": {"op": "kernel", "offsets": False, "mask": False},
    "kernel_depthwise_both": {"op": "kernel"},
    "kernel_dense": {"op": "kernel", "groups": 2, "offsets": False},
    "kernel_dense_both": {"op": "kernel", "groups": 2},
    "kernel_global_depthwise": {"op": "kernel", "local": False, "offsets": False},
    "kernel_global_dense": {"op": "kernel", "local": False, "groups": 2},
}


def on_path(path, **changes):
    return make(**{**PATHS[path], **changes})


def paths_with(array):
    return [path for path in PATHS if array in on_path(path).arrays]

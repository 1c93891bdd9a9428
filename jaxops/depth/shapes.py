"""Checks the arguments of the depth ops."""

import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.primitive import Shape, whole_items

MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")
MAX_SIDE = 2**30 - 1  # and channels, and classes
MAX_POINTS = 2**31 - 1  # in one image
# Three rows with this many columns and channels are far more likely an RGB image, channels first.
_LEAST_SUSPECT_SIDE = 32


class Labels(NamedTuple):
    values: jax.Array
    ignored: int | None  # None too if no value of this dtype equals `ignore_index`


class Sampler(NamedTuple):
    mode: str
    padding: str
    align_corners: bool
    normalized: bool


def check_labels(op: str, labels: Any, ignore_index: Any) -> Labels:
    if ignore_index is not None and not checks.is_int(ignore_index):
        raise ValueError(f"{op}: ignore_index must be None or a static int, got {ignore_index!r}.")
    ignored = None if ignore_index is None else int(ignore_index)
    labels = np.asarray(labels) if checks.is_int(labels) else labels
    if checks.would_wrap(labels):  # such labels name no class, so any invalid one will do
        small = np.where((labels >= 0) & (labels <= MAX_SIDE), labels, MAX_SIDE + 1).astype(
            np.int32
        )
        labels, ignored = np.where(labels == ignored, -1, small), -1
    labels = checks.int_array(op, "labels", labels)
    limits = jnp.iinfo(labels.dtype)
    fits = ignored is not None and limits.min <= ignored <= limits.max
    return Labels(labels, ignored if fits else None)


def check_entropy(
    logits: Any,
    labels: Any,
    class_weights: Any,
    ignore_index: Any,
    label_smoothing: Any,
    reduction: Any,
    invalid_labels: Any,
    axis_name: Any,
) -> tuple[jax.Array, Labels, jax.Array | None, float]:
    op = "cross_entropy"
    logits, checked = (
        checks.float_array(op, "logits", logits),
        check_labels(op, labels, ignore_index),
    )
    shape = checked.values.shape
    if logits.ndim == 0 or logits.shape[:-1] != shape:
        remedy = ""
        if logits.ndim > 2 and checks.without_axis_1(logits.shape) == shape:
            remedy = checks.channels_first("logits")
        elif shape == (*logits.shape[:-1], 1) or checks.without_axis_1(shape) == logits.shape[:-1]:
            remedy = " Remove the labels' class axis: they are indices."
        raise ValueError(
            f"{op}: logits must be (..., C) and labels (...), got {logits.shape} and {shape}."
            + remedy
        )
    _check_sides(op, "the class axis of logits", logits.shape[-1:])
    if class_weights is not None:
        weights = checks.float_array(op, "class_weights", class_weights)
        if weights.shape != logits.shape[-1:]:
            checks.refuse_shape(
                op, "class_weights", f"({logits.shape[-1]},), one for each class", weights.shape
            )
        class_weights = jax.lax.stop_gradient(weights.astype(checks.accumulator(logits.dtype)))
    checks.choice(op, "reduction", reduction, ("mean", "sum", "none"))
    checks.choice(op, "invalid_labels", invalid_labels, ("nan", "ignore"))
    if axis_name is not None and reduction == "none":
        raise ValueError(f'{op}: axis_name needs reduction "mean" or "sum", got "none".')
    smoothing = checks.real_number(op, "label_smoothing", label_smoothing, 0, 1)
    return logits, checked, class_weights, smoothing


def check_grid_sample(
    x: Any, grid: Any, mode: Any, padding_mode: Any, align_corners: Any, normalized: Any
) -> tuple[jax.Array, jax.Array, Sampler]:
    op = "grid_sample"
    sampler = _check_sampler(op, mode, padding_mode, align_corners, normalized)
    x, grid = _check_pixels(op, "x", x, mode), checks.float_array(op, "grid", grid)
    if x.ndim not in (4, 5):
        checks.refuse_shape(op, "x", "(N, H, W, C) or (N, D, H, W, C)", x.shape)
    axes = x.ndim - 2
    if grid.ndim < 2 or grid.shape[-1] != axes or grid.shape[0] != x.shape[0]:
        first = grid.ndim > 2 and grid.shape[-1] != axes and grid.shape[1] == axes
        wanted = f"({x.shape[0]}, ..., {axes}) for x of shape {x.shape}"
        checks.refuse_shape(
            op, "grid", wanted, grid.shape, checks.channels_first("grid") if first else ""
        )
    if _looks_channels_first(x.shape, grid.shape[:-1]):
        remedy = f"{checks.channels_first('x')} If it is not, flatten the grid's points."
        checks.refuse_shape(op, "x", f"channels-last for a grid of {grid.shape}", x.shape, remedy)
    if mode == "bicubic" and axes == 3:
        raise ValueError(f'{op}: mode "bicubic" needs a 2-D image, got x of shape {x.shape}.')
    _check_sides(op, "every axis of x but the first", x.shape[1:])
    _check_points(op, "grid", grid.shape[1:-1])
    return x, grid, sampler


def check_warp(
    source: Any,
    depth: Any,
    pose: Any,
    intrinsics: Any,
    source_intrinsics: Any,
    mode: Any,
    padding_mode: Any,
) -> tuple[jax.Array, jax.Array, list[jax.Array], Sampler]:
    """The depth and the three matrices come in the working dtype, and the pose as (N, 3, 4)."""
    op = "warp_by_depth"
    sampler = _check_sampler(op, mode, padding_mode, True, False)
    source, depth = (
        _check_pixels(op, "source", source, mode),
        checks.float_array(op, "depth", depth),
    )
    if source.ndim != 4:
        checks.refuse_shape(op, "source", "(N, H, W, C)", source.shape)
    batch = source.shape[0]
    _check_map(op, "depth", depth, batch)
    if _looks_channels_first(source.shape, depth.shape):
        wanted = f"(N, H, W, C) for a depth of shape {depth.shape}"
        checks.refuse_shape(op, "source", wanted, source.shape, checks.channels_first("source"))
    _check_sides(op, "every axis of source but the first", source.shape[1:])

    pose = checks.float_array(op, "pose", pose)
    if pose.shape not in ((batch, 4, 4), (batch, 3, 4)):
        checks.refuse_shape(op, "pose", f"({batch}, 4, 4) or ({batch}, 3, 4)", pose.shape)
    matrices = [whole_items(pose)[:, :3]]
    cameras = {"intrinsics": intrinsics}
    if source_intrinsics is not None:
        cameras["source_intrinsics"] = source_intrinsics
    for name, given in cameras.items():
        matrices.append(matrix := checks.float_array(op, name, given))
        if matrix.shape != (batch, 3, 3):
            remedy = f" Use {name}[:, :3, :3]." if matrix.shape == (batch, 4, 4) else ""
            checks.refuse_shape(op, name, f"({batch}, 3, 3)", matrix.shape, remedy)
    dtype = checks.working_dtype(source, depth, *matrices)
    # One cast for a camera in both roles, whose two gradients nearly cancel and must be added wide.
    pose, *wide = (matrix.astype(dtype) for matrix in matrices)
    return source, depth.astype(dtype), [pose, wide[0], wide[-1]], sampler


def check_photometric(
    x: Any, y: Any, mask: Any, ssim_weight: Any, data_range: Any
) -> tuple[jax.Array, jax.Array, jax.Array | None, float, float]:
    op = "photometric_loss"
    x, y = checks.float_array(op, "x", x), checks.float_array(op, "y", y)
    if x.ndim != 4 or x.shape != y.shape:
        remedy = ""
        for name, one, other in (("x", x.shape, y.shape), ("y", y.shape, x.shape)):
            if len(one) == 4 and (*checks.without_axis_1(one), one[1]) == other:
                remedy = checks.channels_first(name)
        raise ValueError(
            f"{op}: x and y must both be (N, H, W, C), got {x.shape} and {y.shape}.{remedy}"
        )
    if x.shape[1] == 1 or x.shape[2] == 1:
        remedy = checks.channels_first("x") if x.shape[1] == 1 else ""
        checks.refuse_shape(op, "x and y", "at least 2 pixels high and wide", x.shape, remedy)
    _check_sides(op, "every axis of x but the first", x.shape[1:])
    if x.shape[1] == 3 and min(x.shape[2:]) >= _LEAST_SUSPECT_SIDE:
        remedy = f"{checks.channels_first('x')} So does y. If they do not, swap H and W in both."
        checks.refuse_shape(op, "x and y", "channels-last", x.shape, remedy)
    if mask is not None:
        mask = checks.bool_array(op, "mask", mask)
        if mask.shape != x.shape[:3]:
            checks.refuse_shape(op, "mask", f"{x.shape[:3]}, as x is", mask.shape)
    weight = checks.real_number(op, "ssim_weight", ssim_weight, 0, 1)
    limits = sys.float_info.min, sys.float_info.max
    return x, y, mask, weight, checks.real_number(op, "data_range", data_range, *limits)


def check_smoothness(disparity: Any, image: Any, normalize: Any) -> tuple[jax.Array, jax.Array]:
    """The disparity comes in the working dtype."""
    op = "smoothness_loss"
    disparity = checks.float_array(op, "disparity", disparity)
    image = checks.float_array(op, "image", image)
    if image.ndim != 4:
        checks.refuse_shape(op, "image", "(N, H, W, C)", image.shape)
    _check_map(op, "disparity", disparity, image.shape[0])
    if image.shape[:3] != disparity.shape:
        remedy = (
            checks.channels_first("image")
            if checks.without_axis_1(image.shape) == disparity.shape
            else ""
        )
        checks.refuse_shape(
            op, "image", f"{disparity.shape} and then C, like disparity", image.shape, remedy
        )
    _check_sides(op, "the channel axis of image", image.shape[-1:])
    checks.choice(op, "normalize", normalize, (False, True))
    return disparity.astype(checks.working_dtype(disparity, image)), image


def _looks_channels_first(image: Shape, plane: Shape) -> bool:
    """An image may have any size, so only one with at most four rows is under suspicion."""
    static = all(isinstance(size, int) for size in image[1:])
    return (
        static and checks.without_axis_1(image) == plane != image[:-1] and image[1] <= 4 < image[-1]
    )


def _check_sides(op: str, what: str, sides: Shape) -> None:
    if not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides):
        raise ValueError(f"{op}: {what} must have a static size from 1 to {MAX_SIDE}, got {sides}.")


def _check_points(op: str, name: str, box: Shape) -> None:
    points = math.prod(box)
    if isinstance(points, int) and points > MAX_POINTS:
        raise ValueError(
            f"{op}: {name} may have at most {MAX_POINTS} points an image, got {box}. Split it."
        )


def _check_map(op: str, name: str, plane: jax.Array, batch: Any) -> None:
    if plane.ndim != 3 or plane.shape[0] != batch:
        remedy = ""
        if plane.ndim == 4 and plane.shape[1] == 1:
            remedy = f" It looks channels-first: use {name}[:, 0]."
        elif plane.ndim == 4 and plane.shape[3] == 1:
            remedy = f" Use {name}[..., 0]."
        checks.refuse_shape(op, name, f"({batch}, H, W)", plane.shape, remedy)
    _check_sides(op, f"every axis of {name} but the first", plane.shape[1:])
    _check_points(op, name, plane.shape[1:])


def _check_sampler(op: str, mode: Any, padding: Any, align: Any, normalized: Any) -> Sampler:
    return Sampler(
        checks.choice(op, "mode", mode, MODES),
        checks.choice(op, "padding_mode", padding, PADDINGS),
        bool(checks.choice(op, "align_corners", align, (False, True))),
        bool(checks.choice(op, "normalized", normalized, (False, True))),
    )


def _check_pixels(op: str, name: str, value: Any, mode: str) -> jax.Array:
    pixels = checks.array(op, name, value)
    if pixels.dtype.kind not in "iub":
        return checks.float_array(op, name, pixels)
    if mode != "nearest":
        raise TypeError(
            f'{op}: {name} is {pixels.dtype}, which only mode="nearest" takes. To blend it, use '
            f"{name}.astype(jnp.float32)."
        )
    return pixels

"""Checks the arguments of the losses, for the native ops and the reference alike."""

import sys
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks

# Three rows with this many columns and channels are far more likely an RGB image, channels first.
_LEAST_SUSPECT_SIDE = 32


class Labels(NamedTuple):
    values: jax.Array
    ignored: int | None  # None too if no value of this dtype equals `ignore_index`


def check_labels(op: str, labels: ArrayLike, ignore_index: int | None) -> Labels:
    if ignore_index is not None and not checks.is_int(ignore_index):
        raise ValueError(f"{op}: ignore_index must be None or a static int, got {ignore_index!r}.")
    ignored = None if ignore_index is None else int(ignore_index)
    labels = np.asarray(labels) if checks.is_int(labels) else labels
    if checks.would_wrap(labels):  # such labels name no class, so any invalid one will do
        small = np.where(
            (labels >= 0) & (labels <= checks.MAX_SIDE), labels, checks.MAX_SIDE + 1
        ).astype(np.int32)
        labels, ignored = np.where(labels == ignored, -1, small), -1
    labels = checks.int_array(op, "labels", labels)
    limits = jnp.iinfo(labels.dtype)
    fits = ignored is not None and limits.min <= ignored <= limits.max
    return Labels(labels, ignored if fits else None)


def check_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    class_weights: ArrayLike | None,
    ignore_index: int | None,
    label_smoothing: float,
    reduction: str,
    invalid_labels: str,
    axis_name: Hashable,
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
    checks.sides(op, "the class axis of logits", logits.shape[-1:])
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


def check_photometric(
    x: ArrayLike, y: ArrayLike, mask: ArrayLike | None, ssim_weight: float, data_range: float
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
    checks.sides(op, "every axis of x but the first", x.shape[1:])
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


def check_smoothness(
    disparity: ArrayLike, image: ArrayLike, *, normalize: bool
) -> tuple[jax.Array, jax.Array]:
    """The disparity comes in the working dtype."""
    op = "smoothness_loss"
    disparity = checks.float_array(op, "disparity", disparity)
    image = checks.float_array(op, "image", image)
    if image.ndim != 4:
        checks.refuse_shape(op, "image", "(N, H, W, C)", image.shape)
    checks.planes(op, "disparity", disparity, image.shape[0])
    if image.shape[:3] != disparity.shape:
        remedy = (
            checks.channels_first("image")
            if checks.without_axis_1(image.shape) == disparity.shape
            else ""
        )
        checks.refuse_shape(
            op, "image", f"{disparity.shape} and then C, like disparity", image.shape, remedy
        )
    checks.sides(op, "the channel axis of image", image.shape[-1:])
    checks.choice(op, "normalize", normalize, (False, True))
    return disparity.astype(checks.working_dtype(disparity, image)), image

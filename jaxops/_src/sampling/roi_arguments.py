"""Checks the arguments of RoIAlign, for the native op and the reference alike."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.types import Shape

OP = "roi_align"
MAX_SAMPLING_RATIO = 1024  # as in xla_ffi/sampling/roi_align/handler.cc

Features: TypeAlias = ArrayLike | Sequence[ArrayLike]  # one map, or a pyramid's levels
Scales: TypeAlias = float | Sequence[float]


class Cropping(NamedTuple):
    """The checked options."""

    bins: Shape  # (OH, OW)
    scales: tuple[float, ...]
    sampling_ratio: int | None
    aligned: bool
    rotated: bool


class Regions(NamedTuple):
    """The checked arrays. The boxes have the features' accumulator dtype, and the levels int32."""

    features: tuple[jax.Array, ...]
    boxes: jax.Array
    levels: jax.Array | None
    mask: jax.Array | None


def check(
    features: Features,
    boxes: ArrayLike,
    levels: ArrayLike | None,
    mask: ArrayLike | None,
    output_size: per_axis.Ints,
    spatial_scale: Scales,
    sampling_ratio: int | None,
    *,
    aligned: bool,
    rotated: bool,
) -> tuple[Regions, Cropping]:
    scales = spatial_scale.tolist() if isinstance(spatial_scale, np.ndarray) else spatial_scale
    maps = _check_features(features, scales, has_levels=levels is not None)
    if sampling_ratio is not None and not (
        checks.is_int(sampling_ratio) and 1 <= sampling_ratio <= MAX_SAMPLING_RATIO
    ):
        raise ValueError(
            f"{OP}: sampling_ratio must be a static int from 1 to {MAX_SAMPLING_RATIO}, got "
            f"{sampling_ratio!r}. To adapt it to each box, as 0 and -1 do in PyTorch, pass None."
        )
    limits = np.finfo(np.float32)
    cropping = Cropping(
        per_axis.ints(OP, "output_size", output_size, axes=2, low=1, high=checks.MAX_SIDE),
        tuple(
            checks.real_number(OP, "spatial_scale", scale, float(limits.tiny), float(limits.max))
            for scale in per_axis.spread(scales, 1)
        ),
        sampling_ratio and int(sampling_ratio),
        bool(checks.choice(OP, "aligned", aligned, (False, True))),
        bool(checks.choice(OP, "rotated", rotated, (False, True))),
    )
    crop = (*cropping.bins, maps[0].shape[-1])
    if np.prod(crop, dtype=object) > checks.MAX_POINTS:
        raise ValueError(f"{OP}: a crop must have under 2**31 elements, got {crop}.")

    boxes = _check_boxes(boxes, batch=maps[0].shape[0], rotated=cropping.rotated)
    levels = None if levels is None else checks.int_array(OP, "levels", levels)
    mask = None if mask is None else checks.bool_array(OP, "mask", mask)
    for name, array in (("levels", levels), ("mask", mask)):
        if array is not None and array.shape != boxes.shape[:2]:
            checks.refuse_shape(OP, name, f"{boxes.shape[:2]}, as the boxes are", array.shape)
    if levels is not None and levels.dtype != np.int32:  # so that none wraps round into range
        wide = levels.astype(np.int32) if levels.dtype.itemsize < 4 else levels
        levels = jnp.where((wide >= 0) & (wide < len(maps)), wide.astype(np.int32), -1)
    return Regions(maps, boxes.astype(checks.accumulator(maps[0].dtype)), levels, mask), cropping


def _check_features(
    features: Features, scales: Scales, *, has_levels: bool
) -> tuple[jax.Array, ...]:
    given = tuple(features) if isinstance(features, list | tuple) else (features,)
    signs = [isinstance(features, list | tuple), isinstance(scales, list | tuple), has_levels]
    if any(signs) != all(signs) or not given or len(per_axis.spread(scales, 1)) != len(given):
        raise ValueError(
            f"{OP}: a pyramid needs a list of features, a spatial_scale for each, and the array "
            f"levels; one map needs none of these. Got {len(given)} "
            f"{'listed' if signs[0] else 'unlisted'} features, spatial_scale={scales!r}, and "
            f"{'' if has_levels else 'no '}levels."
        )
    maps = tuple(checks.float_array(OP, "features", level) for level in given)
    for level in maps:
        if level.ndim != 4:
            checks.refuse_shape(OP, "features", "(N, H, W, C)", level.shape)
        checks.sides(OP, "every axis of features but the first", level.shape[1:])
        checks.point_count(OP, "features", level.shape[1:3])
        if level.shape[::3] != maps[0].shape[::3]:
            remedy = checks.channels_first("features") * (level.shape[:2] == maps[0].shape[:2])
            expected = f"({maps[0].shape[0]}, H, W, {maps[0].shape[3]}) on every level"
            checks.refuse_shape(OP, "features", expected, level.shape, remedy)
        if level.dtype != maps[0].dtype:
            raise TypeError(
                f"{OP}: all features must have one dtype, got {maps[0].dtype} and {level.dtype}."
            )
    return maps


def _check_boxes(value: ArrayLike, *, batch: int, rotated: bool) -> jax.Array:
    boxes, numbers = checks.float_array(OP, "boxes", value), 5 if rotated else 4
    if boxes.ndim != 3 or boxes.shape[::2] != (batch, numbers):
        remedy = ""
        if boxes.ndim == 2 and boxes.shape[1] == numbers + 1:
            remedy = (
                " If each row starts with a batch index, pad each image's boxes to R rows instead, "
                "and pass a mask."
            )
        elif boxes.ndim == 3 and boxes.shape[2] == 9 - numbers:
            remedy = f" For boxes of {boxes.shape[2]} numbers, pass rotated={not rotated}."
        checks.refuse_shape(OP, "boxes", f"({batch}, R, {numbers})", boxes.shape, remedy)
    checks.point_count(OP, "boxes", boxes.shape[1:2])
    return boxes

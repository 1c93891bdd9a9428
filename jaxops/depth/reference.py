"""The depth ops in plain JAX. They share only their argument checks with the native ops.

They leave out the native ops' extremes: a NaN coordinate, camera or window gives NaN but sends
back no defined gradient, and SSIM's variances are the textbook ones, which cancel.
"""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.promotion import standard_promotion
from jaxops.depth import shapes
from jaxops.depth.shapes import Sampler

_HIGHEST = jax.lax.Precision.HIGHEST


@standard_promotion
def cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    class_weights: jax.Array | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    invalid_labels: str = "nan",
    axis_name: Hashable = None,
) -> jax.Array:
    """`jaxops.cross_entropy` in plain JAX."""
    logits, (labels, ignored), weights, smoothing = shapes.check_entropy(
        logits,
        labels,
        class_weights,
        ignore_index,
        label_smoothing,
        reduction,
        invalid_labels,
        axis_name,
    )
    classes, dtype = logits.shape[-1], checks.accumulator(logits.dtype)
    weights = jnp.ones(classes, dtype) if weights is None else weights
    heeded = (
        jnp.full(labels.shape, True) if ignored is None else labels != labels.dtype.type(ignored)
    )
    last = labels.dtype.type(min(classes - 1, jnp.iinfo(labels.dtype).max))
    counts = heeded & (labels >= 0) & (labels <= last)
    spoilt = heeded & ~counts & (invalid_labels == "nan")

    index = jnp.where(counts, labels, 0).astype(jnp.int32)
    weight = jnp.where(counts, weights[index], 0)
    z = jnp.where(counts[..., None], logits.astype(dtype), 0)
    z -= jax.lax.stop_gradient(z.max(-1, keepdims=True))
    target = jnp.where(
        index[..., None] == jnp.arange(classes), (1 - smoothing) * weight[..., None], 0
    )
    if smoothing:
        target += jnp.where(counts[..., None], smoothing / classes * weights, 0)
    loss = target.sum(-1) * jnp.log(jnp.exp(z).sum(-1)) - (
        target * jnp.where(target == 0, 0, z)
    ).sum(-1)
    loss += _nan_where(spoilt, logits.astype(dtype))
    if reduction == "none":
        return loss
    total, divisor = loss.sum(), weight.sum()
    if axis_name is not None:
        total, divisor = jax.lax.psum((total, divisor), axis_name)
    return total if reduction == "sum" else total * jnp.where(divisor == 0, 0, 1 / divisor)


@standard_promotion
def grid_sample(
    x: jax.Array,
    grid: jax.Array,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    normalized: bool = True,
) -> jax.Array:
    """`jaxops.grid_sample` in plain JAX."""
    x, grid, sampler = shapes.check_grid_sample(
        x, grid, mode, padding_mode, align_corners, normalized
    )
    coordinates = list(jnp.moveaxis(grid.astype(checks.working_dtype(x, grid)), -1, 0))
    for axis, size in enumerate(x.shape[-2:0:-1] if normalized else ()):
        g = coordinates[axis]
        coordinates[axis] = (
            (g + 1) * ((size - 1) / 2) if align_corners else (g + 1) * (size / 2) - 0.5
        )
    return _sample(x, coordinates, sampler)


@standard_promotion
def warp_by_depth(
    source: jax.Array,
    depth: jax.Array,
    pose: jax.Array,
    intrinsics: jax.Array,
    source_intrinsics: jax.Array | None = None,
    *,
    mode: str = "bilinear",
    padding_mode: str = "border",
) -> tuple[jax.Array, jax.Array]:
    """`jaxops.warp_by_depth` in plain JAX."""
    source, depth, (pose, own, other), sampler = shapes.check_warp(
        source, depth, pose, intrinsics, source_intrinsics, mode, padding_mode
    )
    seen = jnp.matmul(other, pose, precision=_HIGHEST)
    a = jnp.matmul(seen[..., :3], jnp.linalg.inv(own), precision=_HIGHEST)
    camera = jnp.concatenate([a, seen[..., 3:]], -1)
    depth = jnp.where(jnp.isfinite(camera).all((1, 2), keepdims=True), depth, jnp.nan)
    hole = depth <= 1e-7
    row, column = jnp.indices(depth.shape[1:], depth.dtype)
    factors: tuple[Any, ...] = (column, row, 1, 1 / jnp.where(hole, 1, depth))
    q = [sum(camera[:, i, j, None, None] * f for j, f in enumerate(factors)) for i in range(3)]
    lost = hole | (q[2] <= 1e-7)
    u, v = (jnp.where(lost, 0, q[i]) / jnp.where(lost, 1, q[2]) for i in range(2))
    height, width = source.shape[1:3]
    valid = ~lost & (u >= -0.5) & (u <= width - 0.5) & (v >= -0.5) & (v <= height - 0.5)
    return jnp.where(
        lost[..., None], jnp.zeros((), source.dtype), _sample(source, [u, v], sampler)
    ), valid


@standard_promotion
def photometric_loss(
    x: jax.Array,
    y: jax.Array,
    mask: jax.Array | None = None,
    *,
    ssim_weight: float = 0.85,
    data_range: float = 1.0,
) -> jax.Array:
    """`jaxops.photometric_loss` in plain JAX."""
    x, y, mask, weight, span = shapes.check_photometric(x, y, mask, ssim_weight, data_range)
    dtype, (height, width) = checks.working_dtype(x, y), x.shape[1:3]
    counts = jnp.ones((1, height, width, 1), bool) if mask is None else mask[..., None]
    x, y = (
        jnp.where(counts, v, 0) if mask is not None else v
        for v in (x.astype(dtype), y.astype(dtype))
    )
    s, d = x + y, x - y

    def window_sum(v: jax.Array) -> jax.Array:
        v = jnp.pad(v, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
        v = v[:, :height] + v[:, 1:-1] + v[:, 2:]
        return v[:, :, :width] + v[:, :, 1:-1] + v[:, :, 2:]

    def mean(v: jax.Array) -> jax.Array:
        return window_sum(v) / (9 if mask is None else window_sum(counts.astype(dtype)).clip(1))

    square_s, square_d = mean(s) ** 2, mean(d) ** 2
    var_s, var_d = mean(s * s) - square_s, mean(d * d) - square_d
    p = square_d / ((square_s + square_d) / 2 + (0.01 * span) ** 2)
    q = var_d / ((var_s + var_d) / 2 + (0.03 * span) ** 2)
    loss = (weight * jnp.clip((p + q - p * q) / 2, 0, 1) + (1 - weight) * _abs(d)).mean(-1)
    return loss if mask is None else jnp.where(mask, loss, 0)


@standard_promotion
def smoothness_loss(disparity: jax.Array, image: jax.Array, *, normalize: bool = True) -> jax.Array:
    """`jaxops.smoothness_loss` in plain JAX."""
    disparity, image = shapes.check_smoothness(disparity, image, normalize)
    image = image.astype(disparity.dtype)
    loss = jnp.zeros(disparity.shape[:1], disparity.dtype)
    for axis in (axis for axis in (1, 2) if disparity.shape[axis] > 1):
        damping = jnp.exp(-_abs(jnp.diff(image, axis=axis)).mean(-1))
        loss += (_abs(jnp.diff(disparity, axis=axis)) * damping).mean((1, 2))
    # Dividing first would let a fused multiply-add part equal neighbours, and so give them a slope.
    return loss / _abs(disparity.mean((1, 2)) + 1e-7) if normalize else loss


def _abs(t: jax.Array) -> jax.Array:
    """With a slope of 0 at 0."""
    return t * jnp.sign(t)


@jax.custom_jvp
def _nan_where(spoilt: jax.Array, rows: jax.Array) -> jax.Array:
    """NaN, with a NaN slope, for the spoilt rows, and 0 for the others."""
    return jnp.where(spoilt, jnp.nan, 0).astype(rows.dtype)


@_nan_where.defjvp
@standard_promotion
def _nan_where_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = _nan_where(*primals)
    return value, value * jnp.where(primals[0], tangents[1].sum(-1), 0)


def _pad(u: jax.Array, size: int, sampler: Sampler) -> jax.Array:
    if sampler.padding == "reflection":
        low, span = (0, size - 1) if sampler.align_corners else (-0.5, size)
        folded = jnp.fmod(jnp.abs(u - low), 2 * span) if span else u - u
        u = low + jnp.where(folded > span, 2 * span - folded, folded)
    if sampler.padding != "zeros":
        u = jnp.where(u <= 0, 0, jnp.where(u >= size - 1, size - 1, u))
    return u


def _cubic(s: jax.Array, near: bool) -> jax.Array:
    return (1.25 * s - 2.25) * s * s + 1 if near else ((-0.75 * s + 3.75) * s - 6) * s + 3


def _taps(u: jax.Array, size: int, sampler: Sampler) -> list[tuple[jax.Array, Any]]:
    """The index and weight of each tap along one axis, for coordinates without NaN."""
    if sampler.mode != "bicubic":
        u = _pad(u, size, sampler)
    if sampler.padding != "reflection":
        u = jnp.where(u < -4, -4, jnp.where(u > size + 4, size + 4, u))
    if sampler.mode == "nearest":
        return [(jnp.round(u).astype(jnp.int32), 1)]
    whole = jnp.floor(u)
    t = u - whole
    if sampler.mode == "bilinear":
        return [(whole.astype(jnp.int32), 1 - t), (whole.astype(jnp.int32) + 1, t)]
    distances = (1 + t, t, 1 - t, 2 - t)
    return [
        (_pad(whole + k - 1, size, sampler).astype(jnp.int32), _cubic(s, k in (1, 2)))
        for k, s in enumerate(distances)
    ]


def _sample(x: jax.Array, coordinates: list[jax.Array], sampler: Sampler) -> jax.Array:
    """`coordinates` are in pixels, along x, y and perhaps z."""
    sizes, box = x.shape[-2:0:-1], coordinates[0].shape
    coordinates = [u.reshape(box[0], math.prod(box[1:])) for u in coordinates]
    is_bad = (lambda u: ~jnp.isfinite(u)) if sampler.padding == "reflection" else jnp.isnan
    bad = functools.reduce(jnp.logical_or, map(is_bad, coordinates))
    along = [
        _taps(jnp.where(bad, 0, u), size, sampler)
        for u, size in zip(coordinates, sizes, strict=True)
    ]

    floating = x.dtype.kind not in "iub"
    pixels = x.reshape(box[0], math.prod(sizes), x.shape[-1])
    pixels = pixels.astype(coordinates[0].dtype) if floating else pixels
    terms = []
    for taps in itertools.product(*along):
        place: Any = 0
        inside, weight = ~bad, 1
        for (index, factor), size in zip(taps[::-1], sizes[::-1], strict=True):
            place = place * size + index.clip(0, size - 1)
            inside, weight = inside & (index >= 0) & (index < size), weight * factor
        pixel = jnp.take_along_axis(pixels, place[..., None], 1, mode="promise_in_bounds")
        pixel = jnp.where(inside[..., None], pixel, jnp.zeros((), pixel.dtype))
        terms.append(pixel if sampler.mode == "nearest" else jnp.expand_dims(weight, -1) * pixel)
    y = functools.reduce(jnp.add, terms)
    y = jnp.where(bad[..., None], jnp.nan, y) if floating else y
    return y.astype(x.dtype).reshape(*box, x.shape[-1])

"""The samplers in plain JAX. They share only their argument checks with the native ops.

They leave out one of the native ops' extremes: a NaN coordinate or camera gives NaN, but sends back
no defined gradient.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.sampling import arguments
from jaxops._src.sampling.arguments import PaddingMode, SampleMode, Sampler

_HIGHEST = jax.lax.Precision.HIGHEST


@with_any_batch_axes("x", "grid", item_axes=arguments.sampled_item_axes)
@standard_promotion
def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: SampleMode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool = False,
    normalized: bool = True,
) -> jax.Array:
    """`jaxops.grid_sample` in plain JAX."""
    x, grid, sampler = arguments.check_grid_sample(
        x, grid, mode, padding_mode, align_corners=align_corners, normalized=normalized
    )
    return sample_grid(x, grid.astype(checks.working_dtype(x, grid)), sampler)


def sample_grid(x: jax.Array, grid: jax.Array, sampler: Sampler) -> jax.Array:
    """The same for checked arguments."""
    coordinates = list(jnp.moveaxis(grid, -1, 0))
    for axis, size in enumerate(x.shape[-2:0:-1] if sampler.normalized else ()):
        g = coordinates[axis]
        coordinates[axis] = (
            (g + 1) * ((size - 1) / 2) if sampler.align_corners else (g + 1) * (size / 2) - 0.5
        )
    return _sample(x, coordinates, sampler)


@with_any_batch_axes("source", "depth", "pose", "intrinsics", "source_intrinsics")
@standard_promotion
def warp_by_depth(
    source: ArrayLike,
    depth: ArrayLike,
    pose: ArrayLike,
    intrinsics: ArrayLike,
    source_intrinsics: ArrayLike | None = None,
    *,
    mode: SampleMode = "bilinear",
    padding_mode: PaddingMode = "border",
) -> tuple[jax.Array, jax.Array]:
    """`jaxops.warp_by_depth` in plain JAX."""
    source, depth, (pose, own, other), sampler = arguments.check_warp(
        source, depth, pose, intrinsics, source_intrinsics, mode, padding_mode
    )
    seen = jnp.matmul(other, pose, precision=_HIGHEST)
    a = jnp.matmul(seen[..., :3], jnp.linalg.inv(own), precision=_HIGHEST)
    camera = jnp.concatenate([a, seen[..., 3:]], -1)
    depth = jnp.where(jnp.isfinite(camera).all((1, 2), keepdims=True), depth, jnp.nan)
    hole = depth <= 1e-7
    row, column = jnp.indices(depth.shape[1:], depth.dtype)
    factors: tuple[ArrayLike, ...] = (column, row, 1, 1 / jnp.where(hole, 1, depth))
    q = [sum(camera[:, i, j, None, None] * f for j, f in enumerate(factors)) for i in range(3)]
    lost = hole | (q[2] <= 1e-7)
    u, v = (jnp.where(lost, 0, q[i]) / jnp.where(lost, 1, q[2]) for i in range(2))
    height, width = source.shape[1:3]
    valid = ~lost & (u >= -0.5) & (u <= width - 0.5) & (v >= -0.5) & (v <= height - 0.5)
    return jnp.where(
        lost[..., None], jnp.zeros((), source.dtype), _sample(source, [u, v], sampler)
    ), valid


def _pad(u: jax.Array, size: int, sampler: Sampler) -> jax.Array:
    if sampler.padding == "reflection":
        low, span = (0, size - 1) if sampler.align_corners else (-0.5, size)
        folded = jnp.fmod(jnp.abs(u - low), 2 * span) if span else u - u
        u = low + jnp.where(folded > span, 2 * span - folded, folded)
    if sampler.padding != "zeros":
        u = jnp.where(u <= 0, 0, jnp.where(u >= size - 1, size - 1, u))
    return u


def _cubic(s: jax.Array, *, near: bool) -> jax.Array:
    return (1.25 * s - 2.25) * s * s + 1 if near else ((-0.75 * s + 3.75) * s - 6) * s + 3


def _taps(u: jax.Array, size: int, sampler: Sampler) -> list[tuple[jax.Array, ArrayLike]]:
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
        (_pad(whole + k - 1, size, sampler).astype(jnp.int32), _cubic(s, near=k in (1, 2)))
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
        inside, place, weight = ~bad, jnp.zeros((), jnp.int32), jnp.ones((), coordinates[0].dtype)
        for (index, factor), size in zip(taps[::-1], sizes[::-1], strict=True):
            place = place * size + index.clip(0, size - 1)
            inside, weight = inside & (index >= 0) & (index < size), weight * factor
        pixel = jnp.take_along_axis(pixels, place[..., None], 1, mode="promise_in_bounds")
        pixel = jnp.where(inside[..., None], pixel, jnp.zeros((), pixel.dtype))
        terms.append(pixel if sampler.mode == "nearest" else jnp.expand_dims(weight, -1) * pixel)
    y = functools.reduce(jnp.add, terms)
    y = jnp.where(bad[..., None], jnp.nan, y) if floating else y
    return y.astype(x.dtype).reshape(*box, x.shape[-1])

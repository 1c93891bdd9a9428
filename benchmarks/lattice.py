"""The lattice ops, on a CT scan's shape and on a photograph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from skimage import data

import jaxops
from benchmarks.case import Arrays, Case, JaxContender, Problem, Size

Shape = tuple[int, ...]

_WIDE = 1e4  # a sigma that spans any image


def _sides(usual: Shape, small: Shape, size: Size) -> Shape:
    first, *others = small if size.small else usual
    sides = (first * size.growth, *others)
    return tuple(side - 3 | 1 for side in sides) if size.unaligned else sides


def _uniform(seed: int, sides: Shape, channels: int) -> jax.Array:
    return jax.random.uniform(jax.random.key(seed), (1, *sides, channels))


def _photograph(size: Size) -> jax.Array:
    height, width = _sides((512, 512), (128, 128), size)
    return jnp.asarray(data.astronaut()[None, :height, :width], jnp.float32)


def _problem(
    function: Callable[..., Any],
    arrays: Arrays,
    size: Size,
    constants: tuple[str, ...] = (),
    *,
    has_lattice: bool = True,
) -> Problem:
    # The reference's time follows its capacity, so it is spared the worst case.
    points = math.prod(next(iter(arrays.values())).shape[1:-1])
    options = {"capacity": max(2**22, points // 2)} if has_lattice else {}
    ours, reference = (
        JaxContender(call, arrays, constants, squared=True)
        for call in (
            functools.partial(function, jaxops),
            functools.partial(function, jaxops.reference, **options),
        )
    )
    if size.contended:  # in float32, its sums over millions of points are up to a quarter off
        reference = reference.in_float64()
    return Problem(next(iter(arrays.values())).size, ours, reference, {}, has_ties=has_lattice)


def _crf(size: Size, logits: jax.Array, image: jax.Array, *given: float) -> Problem:
    params = jaxops.CRFParams(*given)
    if size.contended:
        # The gradients would be mere rounding with any other flat image, or if no class led
        # in some part of it.
        image = jnp.zeros_like(image)
        logits = logits.at[:, : logits.shape[1] // 2, ..., 0].add(1)
        params = params._replace(bilateral_spatial_sigma=_WIDE, gaussian_spatial_sigma=_WIDE)
    arrays = {
        "logits": logits,
        "image": image,
        "params": jax.tree.map(jnp.float32, params),
    }
    return _problem(lambda ops, a, **kw: ops.dense_crf(**a, **kw), arrays, size, ("image",))


def _crf_scan(usual: Shape, small: Shape, dtype: str, size: Size) -> Problem:
    sides = _sides(usual, small, size)
    return _crf(size, _uniform(0, sides, 2), _uniform(1, sides, 1), 3, 1, 5, 0.5, 5)


def _crf_photograph(dtype: str, size: Size) -> Problem:
    image = _photograph(size)
    logits = jax.random.normal(jax.random.key(0), (*image.shape[:-1], 15 if size.unaligned else 21))
    return _crf(size, logits, image, 10, 3, 80, 13, 3)


def _filter(size: Size, values: jax.Array, colours: jax.Array, spatial_sigma: float) -> Problem:
    if size.contended:
        colours, spatial_sigma = jnp.full_like(colours, 0.1), _WIDE
    places = jnp.stack(jnp.indices(values.shape[1:-1], jnp.float32), -1)[None] / spatial_sigma
    arrays = {"values": values, "features": jnp.concatenate([places, colours], -1)}
    return _problem(lambda ops, a, **kw: ops.permutohedral_filter(**a, **kw), arrays, size)


def _filter_scan(dtype: str, size: Size) -> Problem:
    sides = _sides(_LARGE, (64, 64, 48), size)
    return _filter(size, _uniform(0, sides, 2), _uniform(1, sides, 1) / 0.5, 5)


def _filter_photograph(dtype: str, size: Size) -> Problem:
    image = _photograph(size)
    return _filter(size, image / 255, image / 32, 8)


def _exact(dtype: str, size: Size) -> Problem:
    x = _uniform(0, _sides(_SMALL, (24, 32, 48), size), 1)
    arrays = {"x": x, "spatial_sigma": jnp.float32(2), "color_sigma": jnp.float32(0.2)}
    return _problem(
        lambda ops, a: ops.bilateral_filter(**a, kernel_size=11), arrays, size, has_lattice=False
    )


_LARGE, _SMALL = (512, 512, 96), (128, 128, 96)
_BUILDERS: dict[str, Callable[[str, Size], Problem]] = {
    "crf_large": functools.partial(_crf_scan, _LARGE, (64, 64, 48)),
    "crf_small": functools.partial(_crf_scan, _SMALL, (32, 32, 24)),
    "crf_image": _crf_photograph,
    "filter_large": _filter_scan,
    "filter_image": _filter_photograph,
    "bilateral_exact": _exact,
}
CASES = [
    Case(
        name,
        ("float32",),
        build,
        can_contend=build is not _exact,
        can_grow=name in ("crf_small", "bilateral_exact"),
    )
    for name, build in _BUILDERS.items()
]

"""Mean-field inference: JAX's elementwise work between the native filters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.lattice import filtering
from jaxops.lattice.records import PermutohedralLattice
from jaxops.lattice.shapes import Scene

# XLA makes a pass over memory of each reduction. So up to this many classes are kept apart, as
# *parts* of shape (B, 1, N), and a whole update is one pass. More classes make a single part.
_FEW_CLASSES = 4

Parts = list[jax.Array]
Lattices = tuple[PermutohedralLattice, PermutohedralLattice]


def build_lattices(op: str, scene: Scene) -> Lattices:
    params, rows = scene.params, scene.spacing.shape[0]
    by_colour = filtering.per(1, params.bilateral_color_sigma)
    by_place = filtering.per(scene.spacing, params.bilateral_spatial_sigma)
    scales = jnp.concatenate([by_place, jnp.zeros_like(by_place, shape=(rows, 1)) + by_colour], 1)
    bilateral = filtering.build(op, scene.bilateral, scene.image, scales, scene.mask)
    mask = ~bilateral._arrays["not_finite"]
    if scene.mask is not None:
        mask &= jax.lax.collapse(scene.mask, 1)
    scales = filtering.per(scene.spacing, params.gaussian_spatial_sigma)
    return bilateral, filtering.build(op, scene.gaussian, None, scales, mask)


def _split(planes: jax.Array) -> Parts:
    return jnp.split(planes, planes.shape[1] if planes.shape[1] <= _FEW_CLASSES else 1, 1)


def _over_classes(
    pair: Callable[..., jax.Array], whole: Callable[..., jax.Array], parts: Parts
) -> jax.Array:
    return functools.reduce(pair, parts) if len(parts) > 1 else whole(parts[0], 1, keepdims=True)


def _softmax(parts: Parts) -> Parts:
    most = jax.lax.stop_gradient(_over_classes(jnp.maximum, jnp.max, parts))
    parts = [jnp.exp(part - most) for part in parts]
    share = 1 / _over_classes(jnp.add, jnp.sum, parts)
    return [part * share for part in parts]


def _mixed(parts: Parts, matrix: jax.Array) -> Parts:
    if len(parts) == 1:
        return [jnp.einsum("ab,nap->nbp", matrix, parts[0], precision=jax.lax.Precision.HIGHEST)]
    return [
        functools.reduce(jnp.add, (part * matrix[a, b] for a, part in enumerate(parts)))
        for b in range(len(parts))
    ]


def _message(
    normalization: str, lattice: PermutohedralLattice, factor: Any, weight: jax.Array, q: jax.Array
) -> Parts:
    parts = _split(
        filtering.unnormalised("dense_crf", lattice, q if factor is None else factor * q)
    )
    if normalization == "row":  # probabilities add up to 1, so their filters add up to the mass
        factor = 1 / filtering.unless_zero(_over_classes(jnp.add, jnp.sum, parts))
    weights = _split(weight[None, :, None])
    return [
        w * (part if factor is None else factor * part)
        for w, part in zip(weights, parts, strict=True)
    ]


# Only each iteration's probabilities are kept for the gradient; its filters run again.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
@functools.partial(jax.checkpoint, static_argnums=(0, 1))
def _iterate(
    normalization: str,
    to_logits: bool,
    q: jax.Array,
    logits: jax.Array,
    kernels: Sequence[Any],
    compatibility: Any,
) -> jax.Array:
    bilateral, gaussian = (_message(normalization, *kernel, q) for kernel in kernels)
    parts = list(map(jnp.add, bilateral, gaussian))
    parts = parts if compatibility is None else _mixed(parts, compatibility)
    parts = list(map(jnp.add, _split(logits), parts))
    return jnp.concatenate(parts if to_logits else _softmax(parts), 1)


def infer(
    logits: jax.Array, scene: Scene, iterations: int, normalization: str, return_logits: bool
) -> tuple[jax.Array, jax.Array]:
    """The result, and the overflow flags."""
    op, params = "dense_crf", scene.params
    lattices = build_lattices(op, scene)
    given = unary = filtering.to_planes(logits, scene.image.dtype)
    mask = None if scene.mask is None else jax.lax.collapse(scene.mask, 1)[:, None]
    if mask is not None:  # or a NaN there would reach the parameters' gradients
        unary = jnp.where(mask, given, 0)
    kernels = [
        (
            lattice,
            filtering.symmetric_factor(op, lattice, unary)
            if normalization == "symmetric"
            else None,
            weight,
        )
        for lattice, weight in zip(lattices, params[:2], strict=True)
    ]

    def softmax(planes: jax.Array) -> jax.Array:
        return jnp.concatenate(_softmax(_split(planes)), 1)

    ends_in_logits = return_logits or mask is not None
    state = unary if ends_in_logits and not iterations else jax.checkpoint(softmax)(unary)
    for left in reversed(range(iterations)):
        state = _iterate(
            normalization, ends_in_logits and not left, state, unary, kernels, params.compatibility
        )
    if mask is not None:
        state = jnp.where(mask, state, given)
        state = state if return_logits else softmax(state)
    bad = filtering.bad_points(lattices[0]) | filtering.bad_points(lattices[1])
    return filtering.from_planes(filtering.spoil(state, bad), logits), lattices[
        0
    ].overflow | lattices[1].overflow

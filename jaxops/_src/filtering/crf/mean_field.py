"""Mean-field inference. A call that the fused op cannot take runs two filters and an update."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._src.core.invalid import mark_invalid
from jaxops._src.filtering.arguments import Scene
from jaxops._src.filtering.crf import fused
from jaxops._src.filtering.crf.fused_inference import infer_fused
from jaxops._src.filtering.crf.update import Update, UpdateOperands, apply_update
from jaxops._src.filtering.permutohedral.filter import Filter, symmetric_factor, unnormalised
from jaxops._src.filtering.permutohedral.lattice import build_lattice, invalid_points
from jaxops._src.filtering.planes import from_planes, scale_of, to_planes
from jaxops._src.filtering.records import Lattices

_OP = "dense_crf"
# The gradient needs each iteration's filters and tables. Beyond this many bytes of them, only the
# probabilities are kept, and the filters run again.
_MOST_SAVED_BYTES = 2**31
_FEW_CLASSES = 4  # which are mixed without a matrix product


def build_lattices(op: str, scene: Scene) -> Lattices:
    params, axes = scene.params, scene.spacing.shape[1]
    by_colour = scale_of(op, 1, params.bilateral_color_sigma[None])
    by_place = scale_of(op, scene.spacing, params.bilateral_spatial_sigma[None])
    # A sum and not a concatenation, since only `by_place` has the batch and its sharding.
    scales = jnp.pad(by_place, ((0, 0), (0, by_colour.size))) + jnp.pad(
        by_colour, ((0, 0), (axes, 0))
    )
    bilateral = build_lattice(op, scene.bilateral, scene.image, scales, scene.mask)
    mask = ~bilateral._arrays["not_finite"]
    if scene.mask is not None:
        mask &= jax.lax.collapse(scene.mask, 1)
    scales = scale_of(op, scene.spacing, params.gaussian_spatial_sigma[None])
    return bilateral, build_lattice(op, scene.gaussian, None, scales, mask)


def _softmax(logits: jax.Array) -> jax.Array:
    if not logits.shape[2]:
        return logits
    return apply_update(Update(_OP, by_mass=False, softmax=True), UpdateOperands(logits))


def _mixed(message: jax.Array, matrix: jax.Array) -> jax.Array:
    if len(matrix) > _FEW_CLASSES:
        return jnp.einsum("ab,nap->nbp", matrix, message, precision=jax.lax.Precision.HIGHEST)
    return functools.reduce(
        jnp.add, (message[:, a, None] * row[None, :, None] for a, row in enumerate(matrix))
    )


def _iterate(
    update: Update,
    q: jax.Array,
    logits: jax.Array,
    lattices: Lattices,
    factors: Sequence[jax.Array | None],
    weights: jax.Array,
    compatibility: jax.Array | None,
) -> jax.Array:
    bilateral, gaussian = [
        unnormalised(_OP, lattice, q)
        if factor is None
        else factor * unnormalised(_OP, lattice, factor * q)
        for lattice, factor in zip(lattices, factors, strict=True)
    ]
    if compatibility is None:
        return apply_update(update, UpdateOperands(logits, bilateral, gaussian, weights))
    weighted_sum = dataclasses.replace(update, softmax=False)
    message = apply_update(weighted_sum, UpdateOperands(None, bilateral, gaussian, weights))
    logits += _mixed(message, compatibility)
    return _softmax(logits) if update.softmax else logits


def _saves_too_much(planes: jax.Array, lattices: Lattices, iterations: int) -> bool:
    batch, classes, points = planes.shape
    filters = (Filter.plan(_OP, lattice._layout, planes) for lattice in lattices)
    rows = 2 * points + sum(
        native.tiling.layout.capacity for native in filters if native.keeps_table
    )
    return (
        not isinstance(batch, int)
        or iterations * batch * classes * rows * planes.itemsize > _MOST_SAVED_BYTES
    )


def _infer_any(
    logits: jax.Array,
    scene: Scene,
    lattices: Lattices,
    iterations: int,
    normalization: str,
    *,
    return_logits: bool,
) -> jax.Array:
    params = scene.params
    given = unary = to_planes(logits, scene.image.dtype)
    mask = None if scene.mask is None else jax.lax.collapse(scene.mask, 1)[:, None]
    if mask is not None:  # or a NaN there would reach the parameters' gradients
        unary = jnp.where(mask, given, 0)
    factors = [
        symmetric_factor(_OP, lattice, unary) if normalization == "symmetric" else None
        for lattice in lattices
    ]
    weights = jnp.stack(params[:2])[None]
    iterate = (
        jax.checkpoint(_iterate, static_argnums=0)
        if _saves_too_much(unary, lattices, iterations)
        else _iterate
    )

    ends_in_logits = return_logits or mask is not None
    state = unary if ends_in_logits and not iterations else _softmax(unary)
    for left in reversed(range(iterations if unary.shape[2] else 0)):
        update = Update(_OP, by_mass=normalization == "row", softmax=left > 0 or not ends_in_logits)
        state = iterate(update, state, unary, lattices, factors, weights, params.compatibility)
    if mask is not None:
        state = jnp.where(mask, state, given)
        state = state if return_logits else _softmax(state)
    return from_planes(mark_invalid(_OP, state, invalid_points(*lattices)), logits)


def infer(
    logits: jax.Array, scene: Scene, iterations: int, normalization: str, *, return_logits: bool
) -> tuple[jax.Array, jax.Array]:
    """The result, and the overflow flags."""
    softmax = not return_logits
    if normalization == "row" and (
        op := fused.plan(_OP, logits, scene, iterations, softmax=softmax)
    ):
        planned = scene._replace(bilateral=op.bilateral.layout, gaussian=op.gaussian.layout)
        lattices = build_lattices(_OP, planned)
        result = infer_fused(op, logits, scene, lattices)
    else:
        lattices = build_lattices(_OP, scene)
        result = _infer_any(
            logits, scene, lattices, iterations, normalization, return_logits=return_logits
        )
    return result, lattices[0].overflow | lattices[1].overflow

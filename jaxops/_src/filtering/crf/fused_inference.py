"""Brings a CRF's logits and parameters into the form that the fused op takes, and back."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import nans
from jaxops._src.core.invalid import mark_invalid
from jaxops._src.filtering.arguments import CheckedParams, Scene
from jaxops._src.filtering.crf.fused import CommonOperands, ForwardOperands, FusedCRF, apply_fused
from jaxops._src.filtering.permutohedral.lattice import arrays_of, invalid_points, origins_of
from jaxops._src.filtering.records import Lattices


def _run(
    op: FusedCRF,
    lattices: Lattices,
    unary: jax.Array,
    coefficients: jax.Array,
    compatibility: jax.Array | None = None,
) -> jax.Array:
    common = CommonOperands(
        arrays_of(lattices[0]), arrays_of(lattices[1]), unary, coefficients[None]
    )
    matrix = None if compatibility is None else compatibility[None]
    return apply_fused(op, ForwardOperands(common, origins_of(lattices[0]), matrix))


def _run_multiclass(
    op: FusedCRF, lattices: Lattices, unary: jax.Array, params: CheckedParams
) -> jax.Array:
    padding = (0, op.width - op.classes)
    weights = jnp.pad(jnp.stack(params[:2]), ((0, 0), padding))
    matrix = None if params.compatibility is None else jnp.pad(params.compatibility, padding)
    return _run(op, lattices, unary, weights, matrix)


def _binary_messages(params: CheckedParams) -> jax.Array:
    """`(3, 2)`: what is added to the logits, as a constant and for each filter of class 1."""
    matrix = jnp.eye(2, dtype=np.float32) if params.compatibility is None else params.compatibility
    by_class = jnp.stack(params[:2])[:, :, None] * matrix[None]
    return jnp.concatenate([by_class[:, 0].sum(0)[None], by_class[:, 1] - by_class[:, 0]])


def _logit_difference(op: str, logits: jax.Array) -> jax.Array:
    """NaN wherever a softmax would be."""
    first, second = jnp.unstack(logits, axis=-1)
    # largest - largest is NaN if a logit is +inf, and otherwise 0. On a GPU, XLA would spend a
    # separate pass on a comparison with inf.
    largest = jax.lax.stop_gradient(jnp.maximum(jnp.maximum(first, second), 0))
    with nans.blamed_on(op):
        return second - first + (largest - largest)


def _run_binary(
    op: FusedCRF, lattices: Lattices, unary: jax.Array, params: CheckedParams
) -> jax.Array:
    messages = _binary_messages(params)
    result = _run(op, lattices, _logit_difference(op.name, unary), messages[:, 1] - messages[:, 0])
    if op.softmax:
        return result
    bilateral, gaussian = jnp.split(result, 2, -1)
    constant, by_bilateral, by_gaussian = messages[:, None, None]
    return unary + (constant + bilateral * by_bilateral + gaussian * by_gaussian)


def infer_fused(op: FusedCRF, logits: jax.Array, scene: Scene, lattices: Lattices) -> jax.Array:
    given = jax.lax.collapse(logits.astype(np.float32), 1, -1)
    mask = None if scene.mask is None else jax.lax.collapse(scene.mask, 1)[..., None]
    # A masked NaN must not reach the parameters' gradients.
    unary = given if mask is None else jnp.where(mask, given, 0)
    result = (_run_binary if op.is_binary else _run_multiclass)(op, lattices, unary, scene.params)
    if mask is not None:
        result = jnp.where(mask, result, jax.nn.softmax(given) if op.softmax else given)
    if mask is not None or not op.softmax:  # or the kernel has done so
        result = mark_invalid(op.name, result, invalid_points(*lattices).swapaxes(1, 2))
    return result.reshape(logits.shape).astype(logits.dtype)

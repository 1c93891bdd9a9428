"""Poses and projections: small matrices, in plain JAX. No product here may use TF32."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.autodiff import differentiable
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.sharding import batchwise
from jaxops._src.core.types import Gradients, NeedsGrad


@standard_promotion
def pose_matrix(
    axis_angle: ArrayLike, translation: ArrayLike, *, invert: bool = False
) -> jax.Array:
    """The rigid motion [[R, t], [0, 1]], whose value and gradient are right at zero rotation too.

    Args:
        axis_angle: `(..., 3)`: the axis of R, times its angle in radians.
        translation: `(..., 3)`.
        invert: Return the inverse motion.

    Returns:
        `(..., 4, 4)`, in float32, or float64 if an argument is.

    Examples:
        >>> jaxops.pose_matrix(jnp.zeros(3), jnp.array([1.0, 2, 3]), invert=True)[:, 3].tolist()
        [-1.0, -2.0, -3.0, 1.0]
    """
    op = "pose_matrix"
    axis_angle = checks.float_array(op, "axis_angle", axis_angle)
    translation = checks.float_array(op, "translation", translation)
    if axis_angle.shape[-1:] != (3,) or translation.shape != axis_angle.shape:
        raise ValueError(
            f"{op}: axis_angle and translation must have one shape, (..., 3); got "
            f"{axis_angle.shape} and {translation.shape}."
        )
    checks.choice(op, "invert", invert, (False, True))
    dtype = checks.working_dtype(axis_angle, translation)
    rotation = _rotation((-axis_angle if invert else axis_angle).astype(dtype))
    shift = translation.astype(dtype)[..., None]
    top = jnp.concatenate([rotation, -_product(rotation, shift) if invert else shift], -1)
    corner = np.diag([0, 0, 0, 1]).astype(dtype)
    return jnp.pad(top, [(0, 0)] * (top.ndim - 2) + [(0, 1), (0, 0)]) + corner


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, written as a sum so that XLA fuses it and never rounds it to TF32."""
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def _sinc(square: jax.Array) -> jax.Array:
    """sin(r) / r, from r². Below 1 the quotient's own derivative would cancel."""
    small = square < 1
    near, r = jnp.where(small, square, 0), jnp.sqrt(jnp.where(small, 1, square))
    series = jnp.ones_like(square)
    for k in range(9 if square.dtype == np.float64 else 5, 0, -1):
        series = 1 - series * near / (2 * k * (2 * k + 1))
    return jnp.where(small, series, jnp.sin(r) / r)


def _rotation(v: jax.Array) -> jax.Array:
    x, y, z = jnp.moveaxis(v, -1, 0)
    zero = jnp.zeros_like(x)
    cross = jnp.stack(
        [jnp.stack(row, -1) for row in ([zero, -z, y], [z, zero, -x], [-y, x, zero])], -2
    )
    square = (x * x + y * y + z * z)[..., None, None]
    # (1 - cos r) / r² = sinc(r / 2)² / 2, which does not cancel.
    second_order = _sinc(square / 4) ** 2 / 2 * _product(cross, cross)
    return np.eye(3, dtype=v.dtype) + _sinc(square) * cross + second_order


def _inverse(m: jax.Array) -> jax.Array:
    """By cofactors, so a singular matrix gives infinities or NaN."""
    once, twice = jnp.roll(m, -1, -2), jnp.roll(m, -2, -2)
    cofactors = jnp.roll(once, -1, -1) * jnp.roll(twice, -2, -1)
    cofactors -= jnp.roll(once, -2, -1) * jnp.roll(twice, -1, -1)
    determinant = _product(m[..., :1, :], cofactors[..., 0, :, None])
    return cofactors.swapaxes(-1, -2) / determinant


def _projection(pose: jax.Array, intrinsics: jax.Array, source_intrinsics: jax.Array) -> jax.Array:
    seen = _product(source_intrinsics, pose)
    return jnp.concatenate([_product(seen[..., :3], _inverse(intrinsics)), seen[..., 3:]], -1)


class _Cameras(NamedTuple):
    pose: jax.Array
    intrinsics: jax.Array
    source_intrinsics: jax.Array


def _projection_forward(_: None, cameras: _Cameras) -> jax.Array:
    return batchwise(_projection, *cameras)


def _projection_backward(
    _: None, needs_grad: NeedsGrad, cotangent: jax.Array, cameras: _Cameras
) -> Gradients:
    # An invalid camera makes its image NaN, and a caller who masks that image must get no NaN back.
    masked = (cotangent == 0).all((1, 2), keepdims=True)

    def gradient(
        name: str, cotangent: jax.Array, masked: jax.Array, *matrices: jax.Array
    ) -> jax.Array:
        gradients = _Cameras(*jax.vjp(_projection, *matrices)[1](cotangent))
        return jnp.where(masked, 0, getattr(gradients, name))

    return {
        name: batchwise(functools.partial(gradient, name), cotangent, masked, *cameras)
        for name in needs_grad
    }


_differentiable_projection = differentiable(_projection_forward, _projection_backward)


def projection(pose: jax.Array, intrinsics: jax.Array, source_intrinsics: jax.Array) -> jax.Array:
    """The camera `[Ks R K⁻¹ | Ks t]` of shape `(N, 3, 4)`, from a pose `[R | t]`, `K` and `Ks`."""
    return _differentiable_projection(None, _Cameras(pose, intrinsics, source_intrinsics))

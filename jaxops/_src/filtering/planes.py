"""Helpers for the filters' values, which the kernels take as planes: `(B, C, N)`."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._src.core.invalid import mark_invalid
from jaxops._src.core.types import Shape

_MOST_STACKED_PLANES = 4


def to_planes(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """From `(B, *S, C)` to `(B, C, N)`."""
    return jax.lax.collapse(array.astype(dtype), 1, -1).swapaxes(1, 2)


def from_planes(planes: jax.Array, like: jax.Array) -> jax.Array:
    """From `(B, C, N)` to the shape and dtype of `like`."""
    # For a few planes XLA gives a transpose a pass of its own, but fuses a stack with its producer.
    is_few = isinstance(planes.shape[1], int) and 1 < planes.shape[1] <= _MOST_STACKED_PLANES
    points = jnp.stack(jnp.unstack(planes, axis=1), -1) if is_few else planes.swapaxes(1, 2)
    return points.reshape(like.shape).astype(like.dtype)


def three_axes(shape: Shape, fill: int = 1) -> Shape:
    """With leading axes added or merged."""
    return (
        (math.prod(shape[:-2]), *shape[-2:])
        if len(shape) > 2
        else (fill,) * (3 - len(shape)) + shape
    )


def scale_of(op: str, top: jax.Array | int, sigma: jax.Array) -> jax.Array:
    """`top / sigma`, or NaN unless both are positive."""
    is_valid = (sigma > 0) & (top > 0)
    return mark_invalid(op, jnp.where(is_valid, top, 1) / jnp.where(is_valid, sigma, 1), ~is_valid)


def unless_zero(mass: jax.Array) -> jax.Array:
    """Only a masked point has no mass, and its sum is 0 too."""
    return jnp.where(mass == 0, 1, mass)

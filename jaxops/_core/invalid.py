"""Marks results as invalid, with a NaN that the gradient carries back."""

import jax

from jaxops._core import nans
from jaxops._core.autodiff import differentiable

_mark = differentiable(
    lambda op, y, is_invalid: nans.where(op, is_invalid, y),
    lambda op, wanted, dy, y, is_invalid: [nans.where(op, is_invalid & (dy != 0), dy), None],
)


def mark_invalid(op: str, y: jax.Array, is_invalid: jax.Array) -> jax.Array:
    """NaN where `is_invalid`, which sends NaN back unless its cotangent is 0.

    So `optax.apply_if_finite` sees it, and a caller can still mask it with `jnp.where`.
    """
    return _mark(op, y, jax.lax.broadcast_to_rank(is_invalid, y.ndim))

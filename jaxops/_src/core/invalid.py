"""Marks results as invalid, with a NaN that the gradient carries back."""

from typing import NamedTuple

import jax

from jaxops._src.core import nans
from jaxops._src.core.autodiff import differentiable
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.types import Gradients, NeedsGrad


class _Marked(NamedTuple):
    y: jax.Array
    is_invalid: jax.Array


def _forward(op: str, marked: _Marked) -> jax.Array:
    return nans.where(op, marked.is_invalid, marked.y)


def _backward(op: str, _: NeedsGrad, cotangent: jax.Array, marked: _Marked) -> Gradients:
    return {"y": nans.where(op, marked.is_invalid & (cotangent != 0), cotangent)}


# Marking a tangent gives it the same NaNs, and keeps the same rule at every order.
_mark = with_all_derivatives(None, linear_in=("y",))(differentiable(_forward, _backward))


def mark_invalid(op: str, y: jax.Array, is_invalid: jax.Array) -> jax.Array:
    """Sets `y` to NaN where `is_invalid`. There it sends NaN back, unless the cotangent is 0.

    So `optax.apply_if_finite` sees the NaN, and a caller can still mask it with `jnp.where`.
    """
    return _mark(op, _Marked(y, jax.lax.broadcast_to_rank(is_invalid, y.ndim)))

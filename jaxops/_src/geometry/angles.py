"""Keeps the angle of a box inside its half-open range, whatever rounding did to it."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_RANGES = {"le90": (-2, 2), "le135": (-1, 3), "oc": (0, 2)}  # in eighths of a turn
ANGLE_RANGES = tuple(_RANGES)
AngleRange: TypeAlias = Literal["le90", "le135", "oc"]


def _ends(low: int, high: int, dtype: np.dtype) -> tuple[ArrayLike, ArrayLike]:
    """The first and last number of the range, whether its ends are rounded to `dtype` or not."""
    first, end = np.array([low * np.pi / 4, high * np.pi / 4]).astype(dtype)
    zero = np.zeros((), dtype)
    first = np.nextafter(first, zero) if float(first) < low * np.pi / 4 else first
    return first, np.nextafter(end, zero)


def within_range(boxes: jax.Array, angle_range: str) -> jax.Array:
    """Moves an angle by at most an ulp, and leaves its gradient alone."""
    width, height, angle = jnp.unstack(jax.lax.stop_gradient(boxes)[..., 2:], axis=-1)
    kept = jnp.clip(angle, *_ends(*_RANGES[angle_range], boxes.dtype))
    if angle_range != "oc":  # a square has a range of its own
        square = jnp.clip(angle, *_ends(-1, 1, boxes.dtype))
        is_rounding = jnp.abs(square - angle) <= jnp.finfo(boxes.dtype).eps
        kept = jnp.where((width == height) & is_rounding, square, kept)
    return boxes + jnp.pad((kept - angle)[..., None], [(0, 0)] * angle.ndim + [(4, 0)])

"""Keeps NumPy float64 geometry intact when JAX, without x64, rounds it to float32.

At a northing of 4,485,513 m float32 has steps of half a metre. Overlaps do not depend on where a
scene lies, so it is moved to 0 first. What float32 cannot hold even then is refused.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import checks
from jaxops._src.geometry.kinds import BOXES, BOXES_3D, POINTS, POINTS_3D, SETS, UPRIGHT_BOXES, Kind

# Rounding errors, as shares of a shape's size. The first is ordinary for pixel coordinates.
_HARMLESS, _RUINOUS = 1e-4, 1e-2


class Operand(NamedTuple):
    name: str
    given: Any  # whatever array the caller gave; only a NumPy float64 one is looked into
    narrowed: jax.Array
    kind: Kind

    @property
    def places(self) -> np.ndarray:
        """`(..., P, 2)`: the x and y that move with a shape."""
        if self.kind is UPRIGHT_BOXES:
            return np.stack(np.split(self.given, 2, -1), -2)
        return self.given if self.kind is SETS else self.given[..., None, :2]

    @property
    def sides(self) -> np.ndarray:
        """`(..., 2)`"""
        if self.kind in (BOXES, BOXES_3D):
            return np.abs(self.given[..., [2, 3] if self.kind is BOXES else [3, 4]])
        return np.ptp(self.places, -2)

    def rounding(self, origin: np.ndarray | float = 0.0) -> float:
        """The largest error, as a share of its shape's size, or of the usual size if larger."""
        is_point = self.kind in (POINTS, POINTS_3D)  # which has no size
        if is_point or not checks.would_narrow(self.given):
            return 0.0
        with np.errstate(all="ignore"):
            moved = self.places - origin
            errors = np.abs(moved - moved.astype(np.float32)).max((-2, -1))
            sizes = np.broadcast_to(self.sides.max(-1), errors.shape)
            # Padding may hold anything, and what float64 itself cannot resolve is no geometry.
            is_real = np.isfinite(errors + sizes) & (sizes > 2.0**-40 * np.abs(moved).max((-2, -1)))
        if not is_real.any():
            return 0.0
        errors, sizes = errors[is_real], sizes[is_real]
        return float((errors / np.maximum(sizes, np.median(sizes))).max())

    def moved(self, origin: np.ndarray) -> jax.Array:
        """`origin` is `(..., 1, 2)`, and float32 holds it exactly."""
        if self.kind is UPRIGHT_BOXES:
            origin = np.tile(origin[..., 0, :], 2)
        elif self.kind is not SETS:
            origin = origin[..., 0, :]
            origin = np.pad(origin, [(0, 0)] * (origin.ndim - 1) + [(0, self.given.shape[-1] - 2)])
        if checks.would_narrow(self.given):
            return jnp.asarray(self.given - origin)
        shape = jnp.broadcast_shapes(self.narrowed.shape, origin.shape)
        array = jnp.broadcast_to(self.narrowed, shape).astype(np.float32)
        return array - np.broadcast_to(origin, shape).astype(np.float32)


def refuse_if_ruined(op: str, operand: Operand, origin: np.ndarray | float = 0.0) -> None:
    if (error := operand.rounding(origin)) > _RUINOUS:
        raise ValueError(
            f"{op}: {operand.name} is float64, and lies so far from 0 that float32 would move its "
            f"shapes by {error:.0%} of their size. Subtract a point near them first, or set "
            "jax_enable_x64."
        )


def recentred(op: str, operands: Sequence[Operand], *, several: bool) -> list[jax.Array]:
    """The operands as JAX arrays, all moved alike. With `several`, an item has many shapes."""
    errors = [operand.rounding() for operand in operands]
    if max(errors) <= _HARMLESS:
        return [operand.narrowed for operand in operands]
    places = operands[errors.index(max(errors))].places
    # Rows of zeros are the usual padding.
    places = np.where(np.isfinite(places) & places.any(-1, keepdims=True), places, np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN items
        middle = np.nanmedian(places, (-3, -2) if several else -2, keepdims=True)
        origin = np.nan_to_num(middle.astype(np.float32), posinf=0, neginf=0).astype(np.float64)
    for operand in operands:
        refuse_if_ruined(op, operand, origin)
    return [operand.moved(origin) for operand in operands]

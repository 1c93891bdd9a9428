"""Builds a lattice and filters on it, between the native calls and the public ops.

The kernels give finite results even for a bad point or an overflowed item. `mark_invalid` puts the
NaN there last, so that no arithmetic in between can turn a cotangent of 0 into NaN.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.buffers import unshared
from jaxops._core.invalid import mark_invalid
from jaxops._core.primitive import call
from jaxops.lattice import calls
from jaxops.lattice.records import Layout, PermutohedralLattice


def per(op: str, top: Any, sigma: jax.Array) -> jax.Array:
    """`top / sigma`, or NaN unless both are positive."""
    good = (sigma > 0) & (top > 0)
    return mark_invalid(op, jnp.where(good, top, 1) / jnp.where(good, sigma, 1), ~good)


def to_planes(array: jax.Array, dtype: Any) -> jax.Array:
    """From `(B, *S, C)` to `(B, C, N)`."""
    return jax.lax.collapse(array.astype(dtype), 1, -1).swapaxes(1, 2)


def from_planes(planes: jax.Array, like: jax.Array) -> jax.Array:
    return planes.swapaxes(1, 2).reshape(like.shape).astype(like.dtype)


def build(
    op: str, layout: Layout, colours: jax.Array | None, scales: jax.Array, mask: jax.Array | None
) -> PermutohedralLattice:
    """`colours` is `(B, *S, F)`, `scales` `(1 or B, D)`, and `mask` `(B, *S)` or `(B, N)`."""
    given: Any = mask if colours is None else colours
    arrays: dict[str, Any] = {"scales": scales, "colours": None}
    if colours is not None and colours.shape[-1]:
        arrays["colours"] = jax.lax.collapse(colours, 1, -1)
    elif mask is None:  # nothing else would carry the batch
        mask = jnp.ones_like(given, bool, given.shape[:-1])
    mask = None if mask is None else jax.lax.collapse(mask, 1)
    if math.prod(layout.shape):
        features = jax.lax.stop_gradient((arrays["colours"], scales))
        if arrays["colours"] is not None:
            search = calls.Origins(op, first_colour=0 if layout.colour_first else layout.axes)
            (arrays["origins"],) = call(search, *features, mask)
        native = calls.Build(op, layout, scales.dtype == np.float64)
        results = call(native, *features, mask, arrays.get("origins"))
        arrays |= zip((*calls.STRUCTURE, "not_finite"), results, strict=True)
    else:
        arrays["counts"] = jnp.zeros((given.shape[0], 2), np.int32)
        arrays["not_finite"] = jnp.zeros((given.shape[0], 0), bool)
    vertices, left_out = arrays["counts"][:, 0], arrays["counts"][:, 1]
    return PermutohedralLattice(vertices, vertices > layout.capacity, left_out, arrays, layout)


def origins_of(lattice: PermutohedralLattice) -> jax.Array | None:
    return lattice._arrays.get("origins")


def as_record(lattice: PermutohedralLattice) -> PermutohedralLattice:
    """Prepares a lattice that has no spatial axes to be returned to the user.

    A record's leaves are a stored format, so the origins are subtracted from the colours and not
    kept beside them. The colours never share the caller's buffer, so that both can be donated.
    """
    arrays = dict(lattice._arrays)
    found = arrays.pop("origins", None)
    colours = arrays["colours"]
    arrays["colours"] = unshared(colours) if found is None else colours - found[:, None]
    return dataclasses.replace(lattice, _arrays=arrays)


def dtype_of(lattice: PermutohedralLattice) -> np.dtype:
    return lattice._arrays["scales"].dtype


def bad_points(*lattices: PermutohedralLattice) -> jax.Array:
    """bool `(B, 1, N)`: where the result must be NaN."""
    flags = (lattice._arrays["not_finite"] | lattice.overflow[:, None] for lattice in lattices)
    return functools.reduce(jnp.logical_or, flags)[:, None]


def operands(lattice: PermutohedralLattice) -> list[Any]:
    return [lattice._arrays[name] for name in ("colours", "scales", *calls.STRUCTURE)]


def unnormalised(op: str, lattice: PermutohedralLattice, planes: jax.Array) -> jax.Array:
    if 0 in planes.shape[1:]:
        return planes
    native = calls.Filter.plan(op, lattice._layout, planes)
    return calls.lattice_filter(native, *operands(lattice), planes, origins_of(lattice))[0]


def unless_zero(mass: jax.Array) -> jax.Array:
    """Only a masked point has no mass, and its sum is 0 too."""
    return jnp.where(mass == 0, 1, mass)


def symmetric_factor(op: str, lattice: PermutohedralLattice, like: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(unless_zero(unnormalised(op, lattice, jnp.ones_like(like[:, :1]))))


def apply(
    op: str, lattice: PermutohedralLattice, values: jax.Array, normalization: str
) -> jax.Array:
    """The filter of `(B, *S, C)` values."""
    planes = to_planes(values, dtype_of(lattice))
    if normalization == "row":
        sums = unnormalised(
            op, lattice, jnp.pad(planes, ((0, 0), (0, 1), (0, 0)), constant_values=1)
        )
        planes, mass = jnp.split(sums, [planes.shape[1]], 1)
        planes /= unless_zero(mass)
    elif normalization == "symmetric":
        factor = symmetric_factor(op, lattice, planes)
        planes = factor * unnormalised(op, lattice, factor * planes)
    else:
        planes = unnormalised(op, lattice, planes)
    return from_planes(mark_invalid(op, planes, bad_points(lattice)), values)

"""Builds a permutohedral lattice. xla_ffi/filtering/permutohedral/lattice.h describes its arrays.

The kernels give finite results even for a point that is not finite, or in an item that overflowed.
`mark_invalid` puts the NaN there last, so that no arithmetic in between can turn a cotangent of 0
into NaN.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.buffers import unshared
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import Part, ScratchParts, ceil_div
from jaxops._src.core.types import Platform, Shape
from jaxops._src.filtering.permutohedral.tiling import CHUNK_ENTRIES, MAX_KNOWN_DIMS, Tiling
from jaxops._src.filtering.records import Layout, PermutohedralLattice


class LatticeArrays(NamedTuple):
    """A lattice as the operands of a native call."""

    colours: jax.Array | None
    scales: jax.Array
    order: jax.Array
    starts: jax.Array
    vertices: jax.Array
    neighbours: jax.Array
    counts: jax.Array


def build_lattice(
    op: str, layout: Layout, colours: jax.Array | None, scales: jax.Array, mask: jax.Array | None
) -> PermutohedralLattice:
    """`colours` is `(B, *S, F)`, `scales` `(1 or B, D)`, and `mask` `(B, *S)` or `(B, N)`."""
    given = mask if colours is None else colours
    assert given is not None
    flat = jax.lax.collapse(colours, 1, -1) if colours is not None and colours.shape[-1] else None
    arrays: dict[str, Any] = {"scales": scales, "colours": flat}
    if flat is None and mask is None:  # nothing else would carry the batch
        mask = jnp.ones_like(given, bool, given.shape[:-1])
    mask = None if mask is None else jax.lax.collapse(mask, 1)
    if math.prod(layout.shape):
        features = _Features(*jax.lax.stop_gradient((flat, scales)), mask)
        if flat is not None:
            search = _FindOrigins(op, first_colour=0 if layout.colour_first else layout.axes)
            arrays["origins"] = call(search, features).origins
        native = _Build(op, Tiling.of(op, layout, scales.dtype))
        arrays |= call(native, _BuildOperands(features, arrays.get("origins")))._asdict()
    else:
        arrays["counts"] = jnp.zeros((given.shape[0], 2), np.int32)
        arrays["not_finite"] = jnp.zeros((given.shape[0], 0), bool)
    vertices, left_out = arrays["counts"][:, 0], arrays["counts"][:, 1]
    return PermutohedralLattice(vertices, vertices > layout.capacity, left_out, arrays, layout)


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


def invalid_points(*lattices: PermutohedralLattice) -> jax.Array:
    """bool `(B, 1, N)`: where the result must be NaN."""
    flags = (lattice._arrays["not_finite"] | lattice.overflow[:, None] for lattice in lattices)
    return functools.reduce(jnp.logical_or, flags)[:, None]


def arrays_of(lattice: PermutohedralLattice) -> LatticeArrays:
    return LatticeArrays._make(lattice._arrays[name] for name in LatticeArrays._fields)


def origins_of(lattice: PermutohedralLattice) -> jax.Array | None:
    return lattice._arrays.get("origins")


class _Features(NamedTuple):
    colours: jax.Array | None
    scales: jax.Array
    mask: jax.Array | None


class _Origins(NamedTuple):
    origins: jax.Array  # what to subtract from each feature: see origins.py


@dataclasses.dataclass(frozen=True)
class _FindOrigins(NativeOp[_Features, _Origins]):
    target = "jaxops_lattice_origins_v1"
    first_colour: int

    def attributes(self) -> dict[str, int]:
        return {"first_colour": self.first_colour}

    def result_types(self, operands: _Features) -> _Origins:
        return _Origins(origins=operands.scales)


class _BuildOperands(NamedTuple):
    features: _Features
    origins: jax.Array | None


class _BuildResults(NamedTuple):
    order: jax.Array
    starts: jax.Array
    vertices: jax.Array
    neighbours: jax.Array
    counts: jax.Array
    not_finite: jax.Array


@dataclasses.dataclass(frozen=True)
class _Build(NativeOp[_BuildOperands, _BuildResults]):
    target = "jaxops_lattice_build_v2"
    tiling: Tiling

    def attributes(self) -> dict[str, int]:
        return self.tiling.attributes() | {"sorted": self.tiling.layout.is_sorted}

    def result_types(self, operands: _BuildOperands) -> _BuildResults:
        layout, tiles, entries = self.tiling.layout, self.tiling.tiles, self.tiling.tile_entries
        pairs = ceil_div(layout.capacity, 2) if layout.has_half_lists else layout.capacity
        return _BuildResults(
            order=item_type((tiles, entries), np.uint16),
            starts=item_type(
                (tiles, entries // CHUNK_ENTRIES if layout.is_sorted else 1), np.uint16
            ),
            vertices=item_type((tiles, entries), np.int32),
            neighbours=item_type((layout.dims + 1, pairs, 2), np.int32),
            counts=item_type((2,), np.int32),
            not_finite=item_type((math.prod(layout.shape),), np.bool_),
        )

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BuildOperands
    ) -> ScratchParts:
        items, capacity = math.prod(batch), self.tiling.layout.capacity
        slots = (capacity * 3 // 2 + 4) | 1  # as `slots_for` in build/params.h
        return {
            "slot_keys": Part(items, 8 * slots),
            "slot_owners": Part(items, 4 * slots),
            "claimed_slots": Part(items, 4 * capacity),
            "table_use": Part(items, 8),
            "tile_boxes": Part(items, 4 * 2 * MAX_KNOWN_DIMS * self.tiling.tiles),
        }

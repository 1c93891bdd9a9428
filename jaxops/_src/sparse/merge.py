"""Sorts rows by their site, and finds those that share one."""

import dataclasses
import math
from typing import NamedTuple

import jax

from jaxops._src.core.op import NativeOp
from jaxops._src.core.scratch import CUB_FIXED_BYTES, Part, ScratchParts
from jaxops._src.core.types import Platform, Shape
from jaxops._src.sparse.unbatched import call_unbatched, int32, ranked_bits_scratch

_RECORD_BYTES = 24  # of a `Record` in xla_ffi/sparse/voxelize/params.h


class _Coords(NamedTuple):
    coords: jax.Array


class Merged(NamedTuple):
    coords: jax.Array
    count: jax.Array  # type: ignore[assignment]
    required: jax.Array
    index: jax.Array  # type: ignore[assignment]  # for each input, its output row, or -1
    rows: jax.Array  # the inputs in sorted order
    segments: jax.Array  # for each of those, its output row, or the capacity


@dataclasses.dataclass(frozen=True)
class _Merge(NativeOp[_Coords, Merged]):
    target = "jaxops_sparse_merge_v1"
    capacity: int

    def result_types(self, operands: _Coords) -> Merged:
        each = int32(operands.coords.shape[0])
        return Merged(int32(self.capacity, 4), int32(), int32(), each, each, each)

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Coords) -> ScratchParts:
        items, points = math.prod(batch), operands.coords.shape[0]
        parts = ranked_bits_scratch(platform, items, 1, points)
        parts["records"] = Part(items, points * _RECORD_BYTES)
        if platform == "cuda":  # the merge sort needs a second copy of the records
            sort = items * points * (_RECORD_BYTES + 1) + CUB_FIXED_BYTES
            parts["cub"] = Part(1, sort + parts["cub"].size, pieces=2)
        return parts


def merge_sites(op: str, coords: jax.Array, capacity: int) -> Merged:
    """Takes any coords, and drops the rows that are not legal."""
    return call_unbatched(_Merge(op, capacity), _Coords(coords))

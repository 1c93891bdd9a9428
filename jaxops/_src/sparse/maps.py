"""Neighbour maps, and what can be derived from one.

A *neighbour map* is an int32 table `(rows, taps)`. For each output row and tap, it holds the row of
the source, or -1. A `KernelMap` stores that table, the order in which to take its rows, and if it
is symmetric its rulebook. Whatever else a call needs is derived where it is used: XLA merges the
equal calls, and drops the unused ones.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.op import NativeOp, by_axis, item_type
from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import CUB_FIXED_BYTES, Part, ScratchParts
from jaxops._src.core.types import Platform, Shape
from jaxops._src.sparse import arguments, map_builder, map_plan
from jaxops._src.sparse.map_builder import NeighbourMap, NewSites
from jaxops._src.sparse.merge import merge_sites
from jaxops._src.sparse.records import Geometry, KernelMap, Rulebook, SparseTensor, Triple
from jaxops._src.sparse.unbatched import call_unbatched, int32, ranked_bits_scratch

_MAX_SEARCHED_CELLS = 64  # of a stride: beyond this, sorting is less work than a search for each


@standard_promotion
def sparse_kernel_map(
    x: SparseTensor,
    target: SparseTensor | None = None,
    *,
    kernel_size: Ints,
    strides: Ints = 1,
    padding: PaddingLike | None = None,
    kernel_dilation: Ints = 1,
    sites: str = "floor",
    transpose: bool = False,
    capacity: int | None = None,
    output_shape: Ints | None = None,
) -> KernelMap:
    """Finds the pairs of rows that a convolution or a pooling joins, for several layers to share.

    The options are those of `sparse_conv3d`, or with `transpose` those of
    `sparse_conv3d_transpose`. In either direction the output may take the sites of a `target`. The
    tensors' features are not used.

    It has no gradient, and repeats bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_kernel_map(x, kernel_size=(3, 1, 1)).neighbors[:2].tolist()
        [[-1, 0, 1], [0, 1, 2]]
    """
    options = map_plan.Options(strides, padding, kernel_dilation, sites, capacity, output_shape)
    return builder.record(x, target, kernel_size, options, transpose=transpose)


def table_of(op: str, kmap: KernelMap) -> jax.Array:
    """`kmap.neighbors`, but for the order of the taps."""
    if not kmap._upwards or kmap._geometry.is_symmetric:
        return kmap._table
    return reverse(op, kmap._table, kmap._fine.capacity)


def _window(geometry: Geometry) -> dict[str, int]:
    return by_axis(
        "xyz",
        taps=geometry.size,
        stride=geometry.strides,
        dilation=geometry.dilation,
        padding=geometry.lows,
    )


class LookupOperands(NamedTuple):
    coords: jax.Array
    count: jax.Array  # type: ignore[assignment]
    target_coords: jax.Array
    target_count: jax.Array


@dataclasses.dataclass(frozen=True)
class Lookup(NativeOp[LookupOperands, NeighbourMap]):
    """Builds the neighbour map with a row for each target site."""

    target = "jaxops_sparse_table_v1"
    geometry: Geometry
    target_is_tensor: bool = True  # or else the target's rows are any cells, in any order

    def attributes(self) -> dict[str, int]:
        return _window(self.geometry) | {"target_is_tensor": self.target_is_tensor}

    def result_types(self, operands: LookupOperands) -> NeighbourMap:
        table = int32(operands.target_coords.shape[0], self.geometry.taps)
        return NeighbourMap(table, disorder=item_type((), np.bool_))


def _neighbour_map(
    op: str, geometry: Geometry, fine: SparseTensor, coarse: SparseTensor
) -> NeighbourMap:
    return call_unbatched(
        Lookup(op, geometry), LookupOperands(fine.coords, fine.count, coarse.coords, coarse.count)
    )


class _Sites(NamedTuple):
    coords: jax.Array
    count: jax.Array  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class _GenerateSites(NativeOp[_Sites, NewSites]):
    """Finds all the output sites that have a source."""

    target = "jaxops_sparse_sites_v1"
    plan: map_plan.Plan

    def attributes(self) -> dict[str, int]:
        size = by_axis("xyz", size=self.plan.shape or (-1, -1, -1))
        return _window(self.plan.geometry) | size | {"upwards": self.plan.upwards}

    def result_types(self, operands: _Sites) -> NewSites:
        return NewSites(int32(self.plan.capacity, 4), int32(), int32(), item_type((), np.bool_))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Sites) -> ScratchParts:
        return ranked_bits_scratch(
            platform, math.prod(batch), self.plan.geometry.taps, operands.coords.shape[0]
        )


def _output_sites(plan: map_plan.Plan, x: SparseTensor) -> NewSites:
    strides = plan.geometry.strides
    if plan.geometry.sites == "floor":
        cells = math.prod(strides)
        is_huge = isinstance(x.capacity, int) and x.capacity * cells > arguments.MAX_ENTRIES
        if cells > _MAX_SEARCHED_CELLS or is_huge or max(strides) > map_plan.MAX_SIDE:
            coords = jnp.where(x.mask[:, None], x.coords // jnp.int32([1, *strides]), -1)
            merged = merge_sites(plan.op, coords, plan.capacity)
            return NewSites(
                merged.coords, merged.count, merged.required, merged.required > merged.count
            )
        # These are the sites of a window that just covers a stride.
        plan = plan._replace(
            geometry=Geometry(strides, strides, ((0, 0),) * 3, (1, 1, 1), "window")
        )
    return call_unbatched(_GenerateSites(plan.op, plan), _Sites(x.coords, x.count))


class _Table(NamedTuple):
    table: jax.Array


class _Reversed(NamedTuple):
    reversed: jax.Array


@dataclasses.dataclass(frozen=True)
class _Reverse(NativeOp[_Table, _Reversed]):
    target = "jaxops_sparse_reverse_v1"
    sources: int

    def result_types(self, operands: _Table) -> _Reversed:
        return _Reversed(int32(self.sources, operands.table.shape[1]))


def reverse(op: str, table: jax.Array, sources: int) -> jax.Array:
    """The neighbour map with a row for each of the table's sources."""
    return call_unbatched(_Reverse(op, sources), _Table(table)).reversed


@dataclasses.dataclass(frozen=True)
class _ListPairs(NativeOp[_Table, Rulebook]):
    target = "jaxops_sparse_pairs_v2"
    geometry: Geometry

    def attributes(self) -> dict[str, int]:
        return {"symmetric": self.geometry.is_symmetric}

    def result_types(self, operands: _Table) -> Rulebook:
        rows, taps = operands.table.shape[0], self.geometry.listed_taps
        return Rulebook(int32(rows * taps, 2), int32(taps + 1))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Table) -> ScratchParts:
        rows, taps = operands.table.shape[0], self.geometry.listed_taps
        return ranked_bits_scratch(platform, math.prod(batch), taps, rows)


def rulebook(op: str, table: jax.Array, geometry: Geometry) -> Rulebook:
    return call_unbatched(_ListPairs(op, geometry), _Table(table))


class _Order(NamedTuple):
    order: jax.Array


@dataclasses.dataclass(frozen=True)
class _Schedule(NativeOp[_Table, _Order]):
    target = "jaxops_sparse_schedule_v1"
    kernel_size: Triple

    def attributes(self) -> dict[str, int]:
        return by_axis("xyz", taps=self.kernel_size)

    def result_types(self, operands: _Table) -> _Order:
        return _Order(int32(operands.table.shape[0]))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Table) -> ScratchParts:
        if platform == "cpu":
            return {}
        items, rows = math.prod(batch), operands.table.shape[0]
        return {
            "keys": Part(items, 2 * 4 * rows, pieces=2),
            "rows": Part(items, 4 * rows),
            "cub": Part(1, items * rows + CUB_FIXED_BYTES),
        }


def schedule(op: str, table: jax.Array, kernel_size: Triple) -> jax.Array:
    """An order of the table's rows in which the convolution can skip many taps."""
    return call_unbatched(_Schedule(op, kernel_size), _Table(table)).order


def _row_order(op: str, kmap: KernelMap) -> jax.Array:
    return schedule(op, table_of(op, kmap), kmap.kernel_size)


builder = map_builder.Builder(_output_sites, _neighbour_map, _row_order, rulebook)

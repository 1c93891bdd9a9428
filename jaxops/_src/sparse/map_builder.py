"""Assembles maps, and the tensors that come out of them, for the ops and the reference alike."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxops._src.core import checks
from jaxops._src.core.buffers import unshared
from jaxops._src.core.per_axis import Ints
from jaxops._src.sparse import arguments, map_plan
from jaxops._src.sparse.records import (
    NO_FEATURES,
    Geometry,
    KernelMap,
    RowOrders,
    Rulebook,
    SparseTensor,
    Triple,
)


class NewSites(NamedTuple):
    coords: jax.Array
    count: jax.Array  # type: ignore[assignment]
    required: jax.Array
    overflow: jax.Array


class NeighbourMap(NamedTuple):
    table: jax.Array
    disorder: jax.Array  # whether either tensor's rows are not in canonical order


class Builder(NamedTuple):
    """The computations in a map. All depend on coords and counts alone."""

    sites: Callable[[map_plan.Plan, SparseTensor], NewSites]
    table: Callable[[str, Geometry, SparseTensor, SparseTensor], NeighbourMap]  # fine, then coarse
    row_order: Callable[[str, KernelMap], jax.Array]  # of the map's output
    rulebook: Callable[[str, jax.Array, Geometry], Rulebook]  # of a table

    def build(
        self,
        op: str,
        x: SparseTensor,
        target: SparseTensor | None,
        size: Triple,
        options: map_plan.Options,
        *,
        upwards: bool,
    ) -> KernelMap:
        x = arguments.sites(op, "x", x)
        target = None if target is None else arguments.sites(op, "target", target)
        plan = map_plan.plan(op, x, target, size, options, upwards=upwards)
        if target is not None:
            output = target
        elif plan.geometry.sites == "submanifold":
            output = x
        else:
            coords, count, required, overflowed = self.sites(plan, x)
            output = SparseTensor(
                NO_FEATURES, coords, count, overflowed, plan.stride, plan.shape, required
            )
        fine, coarse = (output, x) if upwards else (x, output)
        table, disorder = self.table(op, plan.geometry, fine, coarse)
        overflow = x.overflow | output.overflow | disorder
        return KernelMap(overflow, table, fine, coarse, plan.geometry, upwards)

    def record(
        self,
        x: SparseTensor,
        target: SparseTensor | None,
        kernel_size: Ints,
        options: map_plan.Options,
        *,
        transpose: bool,
    ) -> KernelMap:
        """The map of `sparse_kernel_map`, which can be donated beside its tensors."""
        op = "sparse_kernel_map"
        size = map_plan.kernel_size(op, "kernel_size", kernel_size)
        upwards = bool(checks.choice(op, "transpose", transpose, (True, False)))
        kmap = self.build(op, x, target, size, options, upwards=upwards)
        geometry = kmap._geometry
        if geometry.has_row_orders:
            down = kmap.T if upwards else kmap
            of_reversed = None if geometry.is_symmetric else self.row_order(op, down.T)
            orders = RowOrders(self.row_order(op, down), of_reversed)
            # Several layers share a symmetric map, and its rulebook is only as large as its table.
            rulebook = self.rulebook(op, kmap._table, geometry) if geometry.is_symmetric else None
            kmap = dataclasses.replace(kmap, _orders=orders, _rulebook=rulebook)
        return unshared(kmap)

    def resolve(
        self,
        op: str,
        x: SparseTensor,
        kmap: KernelMap | None,
        size: Ints | None,
        options: map_plan.Options,
        target: SparseTensor | None = None,
        *,
        upwards: bool = False,
    ) -> KernelMap:
        """The map of a call: the one given, or a new one."""
        name = "window_shape" if op == "sparse_pool3d" else "the kernel's size"
        if kmap is None:
            sides = map_plan.kernel_size(op, name, size)
            return self.build(op, x, target, sides, options, upwards=upwards)
        given_sides = None if size is None else map_plan.kernel_size(op, name, size)
        return map_plan.given_map(op, x, kmap, target, given_sides, options)


def output(x: SparseTensor, kmap: KernelMap, features: jax.Array) -> SparseTensor:
    """The tensor that `kmap` makes of `x`. It is flagged if the map was built on other sites."""
    overflow, known = x.overflow | kmap.overflow, kmap._input
    if x.coords is not known.coords or x.count is not known.count:
        moved = (x.coords != known.coords) & x.mask[:, None]
        overflow |= moved.any() | (x.count != known.count)
    sites = x if kmap._geometry.sites == "submanifold" else unshared(kmap._output)
    return sites.replace(features=features, overflow=overflow)

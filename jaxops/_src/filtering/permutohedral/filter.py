"""Filters values on a lattice. xla_ffi/filtering/permutohedral/filter/params.h has the formulas."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.autodiff import differentiable_with_residuals, gradients_of
from jaxops._src.core.invalid import mark_invalid
from jaxops._src.core.op import NativeOp, gradient_types, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import Part, ScratchParts, ceil_div
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.filtering.permutohedral import memory
from jaxops._src.filtering.permutohedral.lattice import (
    LatticeArrays,
    arrays_of,
    dtype_of,
    invalid_points,
    origins_of,
)
from jaxops._src.filtering.permutohedral.tiling import Tiling
from jaxops._src.filtering.planes import from_planes, to_planes, unless_zero
from jaxops._src.filtering.records import Layout, PermutohedralLattice

_CPU_SCALE_SUM_PARTS = 256  # as `kScaleSumParts` there


def filter_values(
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
    return from_planes(mark_invalid(op, planes, invalid_points(lattice)), values)


def unnormalised(op: str, lattice: PermutohedralLattice, planes: jax.Array) -> jax.Array:
    if 0 in planes.shape[1:]:
        return planes
    operands = _Operands(arrays_of(lattice), planes, origins_of(lattice))
    return _differentiable_filter(Filter.plan(op, lattice._layout, planes), operands)


def symmetric_factor(op: str, lattice: PermutohedralLattice, like: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(unless_zero(unnormalised(op, lattice, jnp.ones_like(like[:, :1]))))


class _Operands(NamedTuple):
    lattice: LatticeArrays
    values: jax.Array
    origins: jax.Array | None


class _Results(NamedTuple):
    out: jax.Array  # not normalised
    table: jax.Array | None  # the blurred splat, unless the channels take several passes


@dataclasses.dataclass(frozen=True)
class Filter(NativeOp[_Operands, _Results]):
    target = "jaxops_lattice_filter_fwd_v2"
    tiling: Tiling
    dtype: np.dtype
    channels: int
    packs_per_pass: int | None = None  # `None` if one pass takes all

    @classmethod
    def plan(cls, name: str, layout: Layout, planes: jax.Array) -> "Filter":
        whole = cls(name, Tiling.of(name, layout, planes.dtype), planes.dtype, planes.shape[1])
        packs, *pack = whole.table_shape()
        packs_per_pass = memory.packs_per_pass(packs, math.prod(pack))
        return dataclasses.replace(whole, packs_per_pass=packs_per_pass)

    @property
    def keeps_table(self) -> bool:
        return self.packs_per_pass is None

    def table_shape(self) -> Shape:
        """That of one pass, in bytes, since a table's unused rows may hold what looks like NaN."""
        width = 2 if self.dtype == np.float64 or self.channels <= 2 else 4
        packs = self.packs_per_pass or ceil_div(self.channels, width)
        return packs, self.tiling.layout.capacity, width * self.dtype.itemsize

    def attributes(self) -> dict[str, int]:
        own = {"packs_per_pass": self.packs_per_pass} if self.packs_per_pass else {}
        return self.tiling.attributes() | own

    def result_types(self, operands: _Operands) -> _Results:
        table = item_type(self.table_shape(), np.uint8) if self.keeps_table else None
        return _Results(operands.values, table)

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        return self.tables(batch)

    def tables(self, batch: Shape, *more: str) -> ScratchParts:
        names = ["spare_table", *([] if self.keeps_table else ["table"]), *more]
        return dict.fromkeys(names, Part(math.prod(batch), math.prod(self.table_shape())))


class _BackwardOperands(NamedTuple):
    lattice: LatticeArrays
    values: jax.Array
    table: jax.Array | None
    cotangent: jax.Array
    origins: jax.Array | None


class _Gradients(NamedTuple):
    d_colours: jax.Array | None
    d_scales: jax.Array | None
    d_values: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _FilterBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_lattice_filter_bwd_v2"
    forward: Filter
    needs_grad: NeedsGrad

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes()

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        colours, scales = operands.lattice.colours, operands.lattice.scales
        return _Gradients(
            **gradient_types(
                self.needs_grad, colours=colours, scales=scales, values=operands.values
            )
        )

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        parts, tiling = self.forward.tables(batch, "d_table"), self.forward.tiling
        if platform == "cpu":
            sums = tiling.layout.dims * min(tiling.tiles, _CPU_SCALE_SUM_PARTS)
            parts["scale_sums"] = Part(math.prod(batch), 8 * sums)
        return parts


def _forward_with_residuals(op: Filter, operands: _Operands) -> tuple[jax.Array, jax.Array | None]:
    return call(op, operands)


def _forward(op: Filter, operands: _Operands) -> jax.Array:
    return call(op, operands).out


def _backward(
    op: Filter,
    needs_grad: NeedsGrad,
    cotangent: jax.Array,
    operands: _Operands,
    table: jax.Array | None,
) -> Gradients:
    given = _BackwardOperands(operands.lattice, operands.values, table, cotangent, operands.origins)
    return gradients_of(call(_FilterBackward(op.name, op, needs_grad), given))


_differentiable_filter = differentiable_with_residuals(_forward, _forward_with_residuals, _backward)

"""The native calls of the lattice ops. Values are planar: `(B, C, N)`, in the working dtype."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.autodiff import differentiable
from jaxops._core.primitive import (
    Arrays,
    Item,
    Items,
    NativeOp,
    Shape,
    Size,
    by_axis,
    call,
    if_wanted,
    items_bytes,
)
from jaxops._core.sums import sums_bytes
from jaxops.lattice import memory
from jaxops.lattice.records import Layout
from jaxops.lattice.shapes import MAX_ENTRIES

STRUCTURE = ("order", "starts", "vertices", "neighbours", "counts")  # see xla_ffi/lattice/problem.h
_UNARY_SLOT = 2 * (2 + len(STRUCTURE))  # of `Binary`, after both lattices
_MAX_KNOWN_DIMS, _CHUNK, _GROUP = 6, 8, 4  # as in cloud.h, problem.h and window.h there
_CPU_PARTS, _UPDATE_PARTS, _SWEEP_PARTS = 256, 8192, 1024  # of the sums for the parameters

Triple = tuple[int, ...]


def three_axes(shape: Triple, fill: int = 1) -> Triple:
    """With leading axes added or merged."""
    return (
        (math.prod(shape[:-2]), *shape[-2:])
        if len(shape) > 2
        else (fill,) * (3 - len(shape)) + shape
    )


@functools.cache
def _tiling(op: str, extent: Triple, dims: int, size_log2: int) -> tuple[Triple, int]:
    """The logarithms of a tile's sides, and the number of tiles.

    A compact tile has few vertices, a wide one reads whole lines of memory, and padding is waste.
    """

    def count(sides: Triple) -> int:
        return math.prod(-(-n >> side) for n, side in zip(extent, sides, strict=True))

    def cost(sides: Triple) -> float:
        halos = zip((3, 3, 8), extent, sides, strict=True)
        return count(sides) * math.prod(1 + halo / min(n, 2**side) for halo, n, side in halos)

    every = [
        (size_log2 - y - x, y, x) for x in range(size_log2 + 1) for y in range(size_log2 + 1 - x)
    ]
    fitting = [sides for sides in every if (count(sides) << size_log2) * (dims + 1) <= MAX_ENTRIES]
    if not fitting:
        raise ValueError(
            f"{op}: in whole tiles, {extent} points times {dims + 1} reach 2**31. Split them."
        )
    best = min(fitting, key=cost)
    return best, count(best)


@dataclasses.dataclass(frozen=True)
class _OnLattice(NativeOp):
    layout: Layout
    double: bool

    @property
    def _tile_log2(self) -> int:
        return 7 if self.double or self.layout.dims > _MAX_KNOWN_DIMS else 9

    def _tiles(self) -> tuple[Triple, int]:
        return _tiling(self.name, three_axes(self.layout.shape), self.layout.dims, self._tile_log2)

    def attributes(self) -> dict[str, int]:
        layout, (_, side_y, side_x) = self.layout, self._tiles()[0]
        return by_axis("zyx", extent=three_axes(layout.shape)) | {
            "side_y": side_y,
            "side_x": side_x,
            "axes": layout.axes,
            "colour_first": layout.colour_first,
            "capacity": layout.capacity,
        }


@dataclasses.dataclass(frozen=True)
class Origins(NativeOp):
    """(colours, scales, mask?) -> what to subtract from each feature. See origins.py."""

    target = "jaxops_lattice_origins_v1"
    first_colour: int

    def attributes(self) -> dict[str, int]:
        return {"first_colour": self.first_colour}

    def results(self, *operands: Any) -> Items:
        return [operands[1]]


@dataclasses.dataclass(frozen=True)
class Build(_OnLattice):
    """(colours?, scales, mask?, origins?) -> STRUCTURE, and which features are not finite."""

    target = "jaxops_lattice_build_v2"

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"sorted": self.layout.is_sorted}

    def results(self, *operands: Any) -> Items:
        layout, tiles = self.layout, self._tiles()[1]
        entries = (layout.dims + 1) << self._tile_log2
        pairs = -(-layout.capacity // 2) if layout.has_half_lists else layout.capacity
        return [
            Item((tiles, entries), np.uint16),
            Item((tiles, entries // _CHUNK if layout.is_sorted else 1), np.uint16),
            Item((tiles, entries), np.int32),
            Item((layout.dims + 1, pairs, 2), np.int32),
            Item((2,), np.int32),
            Item((math.prod(layout.shape),), np.bool_),
        ]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        capacity = self.layout.capacity
        hash_table, boxes = 12 * (capacity * 3 // 2 + 5), 48 * self._tiles()[1]
        return items_bytes(batch, hash_table + 4 * capacity + 8 + boxes, parts=5)


@dataclasses.dataclass(frozen=True)
class Filter(_OnLattice):
    """(colours?, scales, *STRUCTURE, values, origins?) -> the unnormalised filter, table?

    The blurred table is a result unless the channels take several passes.
    """

    target = "jaxops_lattice_filter_fwd_v2"
    channels: int
    packs_per_pass: int | None = None

    @classmethod
    def plan(cls, name: str, layout: Layout, planes: jax.Array) -> "Filter":
        whole = cls(name, layout, planes.dtype == np.float64, planes.shape[1])
        packs, *pack = whole.table().shape
        packs_per_pass = memory.packs_per_pass(packs, math.prod(pack))
        return dataclasses.replace(whole, packs_per_pass=packs_per_pass)

    @property
    def keeps_table(self) -> bool:
        return self.packs_per_pass is None

    def table(self) -> Item:
        """That of one pass. It is bytes, since its unused rows may hold what looks like NaN."""
        width = 2 if self.double or self.channels <= 2 else 4
        packs = self.packs_per_pass or -(-self.channels // width)
        return Item((packs, self.layout.capacity, width * (8 if self.double else 4)), np.uint8)

    def attributes(self) -> dict[str, int]:
        own = {"packs_per_pass": self.packs_per_pass} if self.packs_per_pass else {}
        return super().attributes() | own

    def results(self, *operands: Any) -> Items:
        return [operands[7], self.table() if self.keeps_table else None]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        tables = 1 if self.keeps_table else 2
        return items_bytes(batch, tables * math.prod(self.table().shape), parts=2)


@dataclasses.dataclass(frozen=True)
class _FilterBackward(Filter):
    target = "jaxops_lattice_filter_bwd_v2"
    wanted: tuple[bool, ...] = ()

    def results(self, *operands: Any) -> Items:
        return if_wanted([*operands[:2], operands[7]], self.wanted)

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        sums = 8 * self.layout.dims * min(self._tiles()[1], _CPU_PARTS) if platform == "cpu" else 0
        tables = 2 if self.keeps_table else 3
        return items_bytes(batch, tables * math.prod(self.table().shape) + sums, parts=4)


def _filter_backward(op: Filter, wanted: tuple[bool, ...], dy: jax.Array, *saved: Any) -> Arrays:
    *operands, origins, table = saved
    backward = _FilterBackward(**vars(op), wanted=(*wanted[:2], wanted[7]))
    d_colours, d_scales, d_values = call(backward, *operands, table, dy, origins)
    return [d_colours, d_scales, *[None] * len(STRUCTURE), d_values, None]


lattice_filter = differentiable(
    lambda op, *operands: tuple(call(op, *operands)), _filter_backward, saves=True
)


@dataclasses.dataclass(frozen=True)
class Binary(_OnLattice):
    """(each lattice's colours?, scales and STRUCTURE; u; c; origins) -> the result.

    With `saves`, the tables of both lattices follow, and if those are not whole, the leads. See
    xla_ffi/lattice/binary.h.
    """

    target = "jaxops_lattice_binary_fwd_v2"
    gaussian: Layout
    iterations: int
    softmax: bool
    saved_rows: int | None  # of each table, or `None` if they are whole
    saves: bool

    def is_tiled_alike(self) -> bool:
        return self._tiles() == _OnLattice(self.name, self.gaussian, self.double)._tiles()

    def attributes(self) -> dict[str, int]:
        own = {"gaussian_capacity": self.gaussian.capacity, "iterations": self.iterations}
        return super().attributes() | own | {"softmax": self.softmax}

    def results(self, *operands: Any) -> Items:
        points = math.prod(self.layout.shape)
        result = Item((points, 2), np.float32)
        if not self.saves:
            return [result, None, None, None]
        tables = (
            Item((self.iterations + 1, min(capacity, self.saved_rows or capacity), 4), np.uint8)
            for capacity in (self.layout.capacity, self.gaussian.capacity)
        )
        leads = Item((self.iterations - 1, points), np.float32) if self.saved_rows else None
        return [result, *tables, leads]

    def _scratch(self, platform: str, batch: Shape, vertex_fields: int, point_fields: int) -> Size:
        """A field is a float for each vertex of both lattices, or for each point."""
        entries = self._tiles()[1] * (self.layout.dims + self.gaussian.dims + 2) << self._tile_log2
        segment_sums = 8 * entries if platform == "cpu" else 0
        vertices, points = (
            self.layout.capacity + self.gaussian.capacity,
            math.prod(self.layout.shape),
        )
        fields = 4 * (vertex_fields * vertices + point_fields * points)
        return items_bytes(batch, segment_sums + fields, parts=7)

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        works_in_saved_tables = self.saves and self.saved_rows is None
        return self._scratch(
            platform, batch, 2 if works_in_saved_tables else 4, int(not self.saves)
        )


@dataclasses.dataclass(frozen=True)
class _BinaryBackward(Binary):
    target = "jaxops_lattice_binary_bwd_v2"
    with_colours: bool
    with_features: bool

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"with_features": self.with_features}

    def results(self, *operands: Any) -> Items:
        sums = (min(self._tiles()[1], _SWEEP_PARTS), 3 + self.layout.dims + self.gaussian.dims)
        d_colours = operands[0] if self.with_colours else None
        return [operands[_UNARY_SLOT], Item(sums, np.float32), d_colours]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        return self._scratch(platform, batch, 4 if self.saved_rows is None else 5, 2)


def _binary_saving(op: Binary, *operands: Any) -> tuple[jax.Array, tuple[Any, ...]]:
    result, *saved = call(dataclasses.replace(op, saves=True), *operands)
    return result, tuple(saved)


def _binary_backward(op: Binary, wanted: tuple[bool, ...], dy: jax.Array, *saved: Any) -> Arrays:
    *operands, origins, bilateral, gaussian, leads = saved
    backward = _BinaryBackward(
        **vars(op), with_colours=wanted[0], with_features=any(wanted[:_UNARY_SLOT])
    )
    d_unary, sums, d_colours = call(backward, *operands, bilateral, gaussian, dy, leads, origins)
    d_coefficients, d_bilateral, d_gaussian = jnp.split(sums.sum(1), [3, 3 + op.layout.dims], 1)
    structure = [None] * len(STRUCTURE)
    lattices = [d_colours, d_bilateral, *structure, None, d_gaussian, *structure]
    return if_wanted([*lattices, d_unary, d_coefficients, None], wanted)


binary_crf = differentiable(
    lambda op, *operands: call(op, *operands)[0], _binary_backward, in_steps=_binary_saving
)


@dataclasses.dataclass(frozen=True)
class Update(NativeOp):
    """(logits?, filter?, filter?, weights?) -> their weighted sum, or its softmax."""

    target = "jaxops_lattice_update_fwd_v1"
    by_mass: bool
    softmax: bool

    def attributes(self) -> dict[str, int]:
        return {"by_mass": self.by_mass, "softmax": self.softmax}

    def results(self, *operands: Any) -> Items:
        return [operands[0] or operands[1]]


@dataclasses.dataclass(frozen=True)
class _UpdateBackward(Update):
    target = "jaxops_lattice_update_bwd_v1"

    def results(self, *operands: Any) -> Items:
        *fields, weights, cotangent = operands
        parts = min(-(-cotangent.shape[1] // 32), _UPDATE_PARTS)
        return [*fields, weights and Item((parts, *weights.shape), weights.dtype)]


def _update_backward(op: Update, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    *gradients, parts = call(_UpdateBackward(**vars(op)), *operands, dy)
    return if_wanted([*gradients, None if parts is None else parts.sum(1)], wanted)


update = differentiable(lambda op, *operands: call(op, *operands)[0], _update_backward)


@dataclasses.dataclass(frozen=True)
class Window(NativeOp):
    """(x, guide?, scales, penalties, has_holes) -> the weighted sums of x, and the weights' sum.

    x is `(B, C, Z, Y, X)`, and the scales are those of the three axes and of the colours. A pixel's
    penalty is 0, or infinite to leave it out. They are read only if an item `has_holes`.
    """

    target = "jaxops_lattice_window_fwd_v2"
    radius: Triple
    margin: Triple

    def attributes(self) -> dict[str, int]:
        return by_axis("zyx", radius=self.radius, margin=self.margin)

    def results(self, *operands: Any) -> Items:
        channels, *extent = operands[0].shape
        return [Item((channels + 1, *extent), operands[0].dtype)]


@dataclasses.dataclass(frozen=True)
class _WindowBackward(Window):
    target = "jaxops_lattice_window_bwd_v2"

    def _moments(self, x: Item, guide: Item | None) -> Item:
        return Item((-(-max(x.shape[0], (guide or x).shape[0]) // _GROUP), 3 + _GROUP), x.dtype)

    def results(self, *operands: Any) -> Items:
        return [self._moments(*operands[:2]), *operands[:2]]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        return sums_bytes(
            math.prod(batch), math.prod(operands[0].shape[1:]), self._moments(*operands[:2])
        )


def _window_backward(op: Window, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    moments, d_x, d_guide = call(_WindowBackward(**vars(op)), *operands[:3], dy, *operands[3:])
    scales = operands[2]
    by_colour = jax.lax.collapse(moments[:, :, 3:], 1)[:, : scales.shape[1] - 3]
    d_scales = -scales / 2 * jnp.concatenate([moments[:, 0, :3], by_colour], 1)
    return if_wanted((d_x, d_guide, d_scales, None, None), wanted)


window_sums = differentiable(lambda op, *operands: call(op, *operands)[0], _window_backward)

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
    SCRATCH_ALIGNMENT,
    Arrays,
    Item,
    Items,
    NativeOp,
    Shape,
    Size,
    by_axis,
    call,
    if_wanted,
)
from jaxops._core.sums import sums_bytes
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
class Build(_OnLattice):
    """(colours?, scales, mask?) -> STRUCTURE, and the points whose features are not finite."""

    target = "jaxops_lattice_build_v1"

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"sorted": self.layout.is_sorted}

    def results(self, *operands: Any) -> Items:
        layout, tiles = self.layout, self._tiles()[1]
        entries = (layout.dims + 1) << self._tile_log2
        return [
            Item((tiles, entries), np.uint16),
            Item((tiles, entries // _CHUNK if layout.is_sorted else 1), np.uint16),
            Item((tiles, entries), np.int32),
            Item((layout.dims + 1, layout.capacity, 2), np.int32),
            Item((2,), np.int32),
            Item((math.prod(layout.shape),), np.bool_),
        ]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        slots = self.layout.capacity * 3 // 2 + 5
        return _for_items(batch, 12 * slots + 8 * self.layout.capacity + 48 * self._tiles()[1], 4)


def _for_items(batch: Shape, item_bytes: int, parts: int) -> Size:
    """In whole rows, so that a symbolic batch is never multiplied by more than an int32 holds."""
    return SCRATCH_ALIGNMENT * (math.prod(batch) * -(-item_bytes // SCRATCH_ALIGNMENT) + parts)


@dataclasses.dataclass(frozen=True)
class Filter(_OnLattice):
    """(colours?, scales, *STRUCTURE, values) -> the unnormalised filter, and the blurred table."""

    target = "jaxops_lattice_filter_fwd_v1"

    def _table(self, values: Item) -> Item:
        """As bytes, since its unused rows may hold what looks like NaN."""
        width = 2 if self.double or values.shape[0] <= 2 else 4
        return Item(
            (-(-values.shape[0] // width), self.layout.capacity, width * values.dtype.itemsize),
            np.uint8,
        )

    def results(self, *operands: Any) -> Items:
        return [operands[7], self._table(operands[7])]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        return _for_items(batch, math.prod(self._table(operands[7]).shape), 0)


@dataclasses.dataclass(frozen=True)
class _FilterBackward(Filter):
    target = "jaxops_lattice_filter_bwd_v1"
    wanted: tuple[bool, ...]

    def results(self, *operands: Any) -> Items:
        return if_wanted([*operands[:2], operands[7]], self.wanted)

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        sums = 8 * self.layout.dims * min(self._tiles()[1], _CPU_PARTS) if platform == "cpu" else 0
        return _for_items(batch, 2 * math.prod(operands[8].shape) + sums, 3)


def _filter_backward(op: Filter, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    backward = _FilterBackward(**vars(op), wanted=(*wanted[:2], wanted[7]))
    d_colours, d_scales, d_values = call(backward, *operands, dy)
    return [d_colours, d_scales, *[None] * len(STRUCTURE), d_values]


lattice_filter = differentiable(
    lambda op, *operands: tuple(call(op, *operands)), _filter_backward, saves=True
)


@dataclasses.dataclass(frozen=True)
class Binary(_OnLattice):
    """(each lattice's colours?, scales and STRUCTURE; u; c) -> the result, and all tables.

    See xla_ffi/lattice/binary.h.
    """

    target = "jaxops_lattice_binary_fwd_v1"
    gaussian: Layout
    iterations: int
    softmax: bool

    def is_tiled_alike(self) -> bool:
        return self._tiles() == _OnLattice(self.name, self.gaussian, self.double)._tiles()

    def attributes(self) -> dict[str, int]:
        own = {"gaussian_capacity": self.gaussian.capacity, "iterations": self.iterations}
        return super().attributes() | own | {"softmax": self.softmax}

    def results(self, *operands: Any) -> Items:
        tables = (
            Item((self.iterations + 1, layout.capacity, 4), np.uint8)
            for layout in (self.layout, self.gaussian)
        )
        return [Item((math.prod(self.layout.shape), 2), np.float32), *tables]

    def _spare_bytes(self) -> int:
        return 8 * (self.layout.capacity + self.gaussian.capacity)

    def _segment_bytes(self, platform: str) -> int:
        entries = self._tiles()[1] * (self.layout.dims + self.gaussian.dims + 2) << self._tile_log2
        return 8 * entries if platform == "cpu" else 0

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        return _for_items(batch, self._segment_bytes(platform) + self._spare_bytes(), 4)


@dataclasses.dataclass(frozen=True)
class _BinaryBackward(Binary):
    target = "jaxops_lattice_binary_bwd_v1"
    with_colours: bool
    with_features: bool

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"with_features": self.with_features}

    def results(self, *operands: Any) -> Items:
        sums = (min(self._tiles()[1], _SWEEP_PARTS), 3 + self.layout.dims + self.gaussian.dims)
        d_colours = operands[0] if self.with_colours else None
        return [operands[_UNARY_SLOT], Item(sums, np.float32), d_colours]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        carried = 8 * math.prod(self.layout.shape)
        return _for_items(
            batch, self._segment_bytes(platform) + 2 * self._spare_bytes() + carried, 7
        )


def _binary_backward(op: Binary, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    backward = _BinaryBackward(
        **vars(op), with_colours=wanted[0], with_features=any(wanted[:_UNARY_SLOT])
    )
    d_unary, sums, d_colours = call(backward, *operands, dy)
    d_coefficients, d_bilateral, d_gaussian = jnp.split(sums.sum(1), [3, 3 + op.layout.dims], 1)
    structure = [None] * len(STRUCTURE)
    lattices = [d_colours, d_bilateral, *structure, None, d_gaussian, *structure]
    return if_wanted([*lattices, d_unary, d_coefficients], wanted)


binary_crf = differentiable(
    lambda op, *operands: tuple(call(op, *operands)), _binary_backward, saves=True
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
    """(x, guide?, scales) -> the weighted sums of x, then the sum of the weights.

    x is `(B, C, Z, Y, X)`, and the scales are those of the three axes and of the colours.
    """

    target = "jaxops_lattice_window_fwd_v1"
    radius: Triple
    margin: Triple

    def attributes(self) -> dict[str, int]:
        return by_axis("zyx", radius=self.radius, margin=self.margin)

    def results(self, *operands: Any) -> Items:
        channels, *extent = operands[0].shape
        return [Item((channels + 1, *extent), operands[0].dtype)]


@dataclasses.dataclass(frozen=True)
class _WindowBackward(Window):
    target = "jaxops_lattice_window_bwd_v1"

    def _moments(self, x: Item, guide: Item | None) -> Item:
        return Item((-(-max(x.shape[0], (guide or x).shape[0]) // _GROUP), 3 + _GROUP), x.dtype)

    def results(self, *operands: Any) -> Items:
        return [self._moments(*operands[:2]), *operands[:2]]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        return sums_bytes(
            math.prod(batch), math.prod(operands[0].shape[1:]), self._moments(*operands[:2])
        )


def _window_backward(op: Window, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    moments, d_x, d_guide = call(_WindowBackward(**vars(op)), *operands, dy)
    scales = operands[2]
    by_colour = jax.lax.collapse(moments[:, :, 3:], 1)[:, : scales.shape[1] - 3]
    d_scales = -scales / 2 * jnp.concatenate([moments[:, 0, :3], by_colour], 1)
    return if_wanted((d_x, d_guide, d_scales), wanted)


window_sums = differentiable(lambda op, *operands: call(op, *operands)[0], _window_backward)

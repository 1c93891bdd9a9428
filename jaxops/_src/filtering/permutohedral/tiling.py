"""Cuts a lattice's points into the tiles that its kernels work on."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxops._src.core.op import by_axis
from jaxops._src.core.types import Shape
from jaxops._src.filtering.arguments import MAX_ENTRIES
from jaxops._src.filtering.planes import three_axes
from jaxops._src.filtering.records import Layout

# As in cloud.h and lattice.h, in xla_ffi/filtering/permutohedral.
MAX_KNOWN_DIMS, CHUNK_ENTRIES = 6, 8


class Tiling(NamedTuple):
    layout: Layout
    sides_log2: Shape  # of a tile, along z, y and x
    tiles: int

    @classmethod
    def of(cls, op: str, layout: Layout, dtype: DTypeLike) -> "Tiling":
        size_log2 = 7 if dtype == np.float64 or layout.dims > MAX_KNOWN_DIMS else 9
        return cls(layout, *_best_tile(op, three_axes(layout.shape), layout.dims, size_log2))

    @property
    def tile_entries(self) -> int:
        """An entry is one corner of one point."""
        return (self.layout.dims + 1) << sum(self.sides_log2)

    def attributes(self) -> dict[str, int]:
        """Those of every call on a lattice."""
        return by_axis("zyx", extent=three_axes(self.layout.shape)) | {
            "side_y": self.sides_log2[1],
            "side_x": self.sides_log2[2],
            "axes": self.layout.axes,
            "colour_first": self.layout.colour_first,
            "capacity": self.layout.capacity,
        }


@functools.cache
def _best_tile(op: str, extent: Shape, dims: int, size_log2: int) -> tuple[Shape, int]:
    """The logarithms of a tile's sides, and the number of tiles.

    A compact tile has few vertices, a wide one reads whole lines of memory, and padding is waste.
    """

    def count(sides: Shape) -> int:
        return math.prod(-(-n >> side) for n, side in zip(extent, sides, strict=True))

    def cost(sides: Shape) -> float:
        halos = zip((3, 3, 8), [max(n, 1) for n in extent], sides, strict=True)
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

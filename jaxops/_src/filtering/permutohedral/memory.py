"""How the lattice ops make room for the worst case, in which no two points share a vertex.

Real data has about a hundredth of those vertices, but shapes are static. So where tables at full
capacity would be large, the ops trade time for memory, and only if the vertices really are many:

- Neighbour lists have room for half the vertices. A lattice with more keeps one-way links in them.
- A filter takes its channels in several passes, and its backward pass splats the values again.
- The fused CRF saves an iteration's tables only if they are small, and otherwise its states.
- A CRF of many classes is not fused, and so takes its filters' passes.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxops._src.filtering.records import Layout

LARGE_BYTES = 2**29
"""Tables of one item beyond this size are worth some time to shrink."""


def grid_vertices(shape: Sequence[int], steps: np.ndarray) -> float:
    """A bound on the vertices of a grid of points, `steps` apart in feature space.

    Each vertex has a Voronoi cell of volume (3/2)^(D/2) / √(D+1). The cell lies within the longest
    edge of a simplex, plus the lattice's covering radius, of some point. 1 more is for rounding.
    """
    dims = len(shape)
    edge, radius = math.sqrt(dims + 1) / 2, math.sqrt(dims * (dims + 2) / (12 * (dims + 1)))
    margin = math.sqrt(3 / 2) * (edge + radius) + 1
    volume = np.prod((np.array(shape, np.float64) - 1) * steps + 2 * margin)
    return float(volume) * math.sqrt(dims + 1) / (3 / 2) ** (dims / 2)


def default_layout(shape: tuple[int, ...], dims: int, bound: float = math.inf) -> Layout:
    """One that cannot overflow, given a `bound` on its vertices."""
    capacity = max(math.ceil(min(math.prod(shape) * (dims + 1), bound)), 1)
    # One-way links cost a launch for each axis of a blur, so lists may be larger than tables.
    is_large = 8 * (dims + 1) * capacity > 2 * LARGE_BYTES
    return Layout(shape, dims, capacity, has_half_lists=is_large)


def packs_per_pass(packs: int, pack_bytes: int) -> int | None:
    """How many of a filter's packs of channels share a pass, or `None` if it keeps one table."""
    most = max(LARGE_BYTES // pack_bytes, 1)
    return None if packs <= most else math.ceil(packs / math.ceil(packs / most))


def holds_all_classes(layouts: Sequence[Layout], points: int, row_bytes: int) -> bool:
    """Whether the fused CRF may have rows of this size, for every vertex and for every point."""
    return row_bytes * max(points, *(layout.capacity for layout in layouts)) <= LARGE_BYTES


def saved_rows(layouts: Sequence[Layout], iterations: int, row_bytes: int) -> int | None:
    """The most vertices whose tables the fused CRF saves, or `None` if it saves them whole."""
    points, rows = math.prod(layouts[0].shape), sum(layout.capacity for layout in layouts)
    is_large = row_bytes * (iterations + 1) * rows > LARGE_BYTES
    # The benchmark's volume has a vertex for every 30 voxels, and a photograph one for every 10.
    return max(points // 4, 1) if is_large and rows > 2 * points and iterations > 1 else None

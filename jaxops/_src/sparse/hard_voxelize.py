"""Hard voxelisation. xla_ffi/sparse/voxelize/hard_portable.cc has the algorithm."""

import dataclasses
import math
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxops._src.core.op import NativeOp, by_axis
from jaxops._src.core.per_axis import Ints
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.rows import take_rows
from jaxops._src.core.scratch import CUB_FIXED_BYTES, Part, ScratchParts
from jaxops._src.core.types import Platform, Shape
from jaxops._src.sparse import arguments, grid
from jaxops._src.sparse.records import Lengths, Voxels
from jaxops._src.sparse.unbatched import call_unbatched, int32
from jaxops._src.sparse.voxelize import find_cells


@standard_promotion
def hard_voxelize(
    points: ArrayLike,
    features: ArrayLike,
    batch_index: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    voxel_size: Lengths,
    spatial_shape: Ints,
    max_voxels: int,
    max_points: int,
    origin: Lengths = 0.0,
    batch_size: int | None = None,
) -> Voxels:
    """Groups points by their cell without merging them, as PointPillars and SECOND begin.

    Each cloud keeps the first `max_voxels` cells that its points reach, in input order, and each of
    those keeps its first `max_points` points. Points outside the grid are dropped with no flag.

    Args:
        points: `(P, 3)`. As in `voxelize`, a cell is `floor((point - origin) / voxel_size)`.
        features: `(P, C)`.
        batch_index: Integers `(P,)`: each point's cloud. They may be in any order, and a negative
            one drops its point.
        mask: bool `(P,)`: the points to use.
        voxel_size: One length, or three.
        spatial_shape: The sides of the grid, in cells.
        max_voxels: For each cloud.
        max_points: For each voxel.
        origin: The grid's low corner.
        batch_size: The number of clouds. It is required with a `batch_index`.

    Only `features` has a gradient. Results and gradients repeat bit for bit.

    Examples:
        >>> points = jnp.array([[1.5, 0, 0], [0.2, 0, 0], [1.1, 0, 0], [1.9, 0, 0]])
        >>> grid = {"voxel_size": 1, "spatial_shape": (2, 1, 1)}
        >>> v = jaxops.hard_voxelize(points, points[:, :1], max_voxels=3, max_points=2, **grid)
        >>> v.coords[:, 1].tolist(), v.counts.tolist(), v.index.tolist()
        ([1, 0, -1], [2, 1, 0], [0, 1, 0, 0])
    """
    op = "hard_voxelize"
    cloud = arguments.cloud(op, points, batch_index, mask, voxel_size, origin, (1, 1, 1))
    features = arguments.point_features(op, features, cloud)
    limits = arguments.hard_grid(op, spatial_shape, batch_index, batch_size, max_voxels, max_points)
    cells, is_lost = grid.admitted_to_clouds(find_cells(op, cloud), cloud.mask, limits)
    sources, coords, counts, index, required = call_unbatched(_Fill(op, limits), _Cells(cells))
    kept = take_rows(features, sources.ravel()).reshape(*sources.shape, features.shape[1])
    overflow = is_lost | (required > limits.max_voxels).any()
    return Voxels(kept, coords, counts, index, required, overflow)


class _Cells(NamedTuple):
    cells: jax.Array


class _Filled(NamedTuple):
    sources: jax.Array  # the point in each slot, or -1
    coords: jax.Array
    counts: jax.Array
    index: jax.Array  # type: ignore[assignment]
    required: jax.Array


@dataclasses.dataclass(frozen=True)
class _Fill(NativeOp[_Cells, _Filled]):
    target = "jaxops_sparse_hard_voxels_v1"
    limits: arguments.HardGrid

    def attributes(self) -> dict[str, int]:
        sides = by_axis("xyz", side=self.limits.spatial_shape)
        return sides | {"max_voxels": self.limits.max_voxels}

    def result_types(self, operands: _Cells) -> _Filled:
        _, clouds, max_voxels, max_points = self.limits
        rows, points = clouds * max_voxels, operands.cells.shape[0]
        return _Filled(
            int32(rows, max_points), int32(rows, 4), int32(rows), int32(points), int32(clouds)
        )

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Cells) -> ScratchParts:
        items, points = math.prod(batch), operands.cells.shape[0]
        parts = {  # the pairs that are sorted, a spare set, and each point's run and row
            "keys": Part(items, 3 * 8 * points, pieces=3),
            "values": Part(items, 3 * 4 * points, pieces=3),
            "first_heads": Part(items, 4 * self.limits.clouds),
        }
        if platform == "cuda":
            parts["cub"] = Part(1, 2 * (items * points + CUB_FIXED_BYTES), pieces=2)
        return parts

"""Hard voxelisation in plain JAX.

On a GPU, a point on a cell's face may fall into the next cell, since XLA's division is not exact.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.per_axis import Ints
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.sparse import arguments, grid
from jaxops._src.sparse.records import Lengths, Voxels


def _rank_in_group(*keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row: how many earlier rows have the same keys, and the first row that has them."""
    places = jnp.zeros_like(keys[0]) + jnp.arange(len(keys[0]), dtype=np.int32)
    *columns, order = jax.lax.sort((*keys, places), num_keys=len(keys))
    is_new = jnp.stack([column != jnp.roll(column, 1) for column in columns]).any(0)
    starts = jax.lax.cummax(jnp.where(is_new, places, 0))
    return places.at[order].set(places - starts), places.at[order].set(order[starts])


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
    """`jaxops.hard_voxelize` in plain JAX."""
    op = "hard_voxelize"
    cloud = arguments.cloud(op, points, batch_index, mask, voxel_size, origin, (1, 1, 1))
    features = arguments.point_features(op, features, cloud)
    limits = arguments.hard_grid(op, spatial_shape, batch_index, batch_size, max_voxels, max_points)
    cells = grid.as_coords(cloud, jnp.floor(jax.lax.stop_gradient(grid.in_cells(cloud))))
    cells, is_lost = grid.admitted_to_clouds(cells, cloud.mask, limits)
    clouds, rows = cells[:, 0], limits.clouds * limits.max_voxels

    slot, opener = _rank_in_group(*cells.T)
    opens = (slot == 0) & (clouds >= 0)
    voxel = _rank_in_group(jnp.where(opens, clouds, -1))[0][opener]
    has_row = (clouds >= 0) & (voxel < limits.max_voxels)
    row = jnp.where(has_row, clouds * limits.max_voxels + voxel, rows)  # past the end if dropped

    kept = jnp.zeros((rows, limits.max_points, features.shape[1]), features.dtype)
    counts = jnp.zeros(rows, np.int32).at[row].add(1, mode="drop")
    required = jnp.zeros(limits.clouds, np.int32).at[clouds].add(opens.astype(np.int32))
    return Voxels(
        kept.at[row, slot].add(features, mode="drop"),
        jnp.full((rows, 4), -1, np.int32).at[row].set(cells, mode="drop"),
        jnp.minimum(counts, limits.max_points),
        jnp.where(has_row, row, -1),
        required,
        is_lost | (required > limits.max_voxels).any(),
    )

"""Deformable attention in plain JAX. It shares only its argument checks with the native op.

It leaves out one of the native op's extremes: a NaN location or a non-finite weight gives NaN, but
sends back no defined gradient.
"""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.deform.attention import arguments
from jaxops._src.deform.attention.arguments import Arrays, Levels, NumPoints, SpatialShapes


@with_any_batch_axes("value", "locations", "weights", "mask")
@standard_promotion
def deform_attention2d(
    value: ArrayLike,
    locations: ArrayLike,
    weights: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    spatial_shapes: SpatialShapes,
    num_points: NumPoints,
) -> jax.Array:
    """`jaxops.deform_attention2d` in plain JAX."""
    return attend(*arguments.check(value, locations, weights, mask, spatial_shapes, num_points))


def attend(arrays: Arrays, levels: Levels) -> jax.Array:
    """The same for checked arguments."""
    dtype = checks.accumulator(arrays.value.dtype)
    value, locations, weights = (array.astype(dtype) for array in arrays[:3])
    if arrays.mask is not None:
        value = jnp.where(arrays.mask[..., None, None], value, 0)
    is_invalid = jnp.isnan(locations).any(-1) | ~jnp.isfinite(weights)
    first, height, width = levels.table().T[:, None, None, None]
    x, y = locations[..., 0] * width - 0.5, locations[..., 1] * height - 0.5
    is_near = ~is_invalid & (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y, weights = (jnp.where(is_near, array, 0) for array in (x, y, weights))
    left, top = jnp.floor(x), jnp.floor(y)

    # For each image and head: (S, D) and (Q, P) give (Q, P, D).
    gather = jax.vmap(jax.vmap(operator.getitem, 1, 1))
    total = jnp.zeros((), dtype)
    for down, right in itertools.product(range(2), repeat=2):
        row, column = top.astype(np.int32) + down, left.astype(np.int32) + right
        exists = is_near & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixels = gather(value, jnp.where(exists, first + row * width + column, 0))
        share = (y - top if down else 1 - (y - top)) * (x - left if right else 1 - (x - left))
        total += (jnp.where(exists[..., None], pixels, 0) * (share * weights)[..., None]).sum(3)
    return jnp.where(is_invalid.any(-1)[..., None], jnp.nan, total).astype(arrays.value.dtype)

"""RoIAlign in plain JAX. It shares only its argument checks with the native op.

It leaves out two of the native op's extremes. A non-finite box gives NaN, but sends back no
gradient; and a box whose side overflows may have a NaN gradient.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.per_axis import Ints
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import ceil_div
from jaxops._src.sampling import roi_arguments
from jaxops._src.sampling.roi_arguments import Cropping, Features, Regions, Scales


@with_any_batch_axes("features", "boxes", "levels", "mask")
@standard_promotion
def roi_align(
    features: Features,
    boxes: ArrayLike,
    levels: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    output_size: Ints,
    spatial_scale: Scales = 1.0,
    sampling_ratio: int | None = None,
    aligned: bool = True,
    rotated: bool = False,
) -> jax.Array:
    """`jaxops.roi_align` in plain JAX."""
    options = output_size, spatial_scale, sampling_ratio
    return crop(
        *roi_arguments.check(
            features, boxes, levels, mask, *options, aligned=aligned, rotated=rotated
        )
    )


class _Level(NamedTuple):
    """The level of each box, in the list of all levels' pixels. Each field is `(N, R, 1, 1)`."""

    first: jax.Array
    height: jax.Array
    width: jax.Array


def crop(regions: Regions, cropping: Cropping) -> jax.Array:
    """The same for checked arguments. It loops over the samples of a bin, for all bins at once."""
    features, boxes, levels, mask = regions
    dtype, (bins_y, bins_x) = boxes.dtype, cropping.bins
    levels = jnp.zeros(boxes.shape[:2], np.int32) if levels is None else levels
    is_valid = jnp.isfinite(boxes).all(-1) & (levels >= 0) & (levels < len(features))
    is_real = jnp.ones_like(is_valid) if mask is None else mask
    is_live = (is_valid & is_real)[..., None, None]
    which = jnp.where(is_live, levels[..., None, None], 0)

    sizes = np.array([level.shape[1:3] for level in features], np.int32)
    areas = sizes.prod(1, dtype=np.int32)
    table = (areas.cumsum(dtype=np.int32) - areas, *sizes.T)
    level = _Level._make(jnp.asarray(column)[which] for column in table)
    pixels = jnp.concatenate([jax.lax.collapse(level, 1, 3) for level in features], 1).astype(dtype)
    scale = jnp.asarray(cropping.scales, dtype)[which]
    numbers = [jnp.where(is_live, n[..., None, None], 0) for n in jnp.unstack(boxes, axis=-1)]
    (x, width), (y, height) = (
        _centre_and_side(numbers[axis], numbers[axis + 2], scale, cropping) for axis in range(2)
    )
    cos, sin = (jnp.cos(numbers[4]), jnp.sin(numbers[4])) if cropping.rotated else (1, 0)
    grid_x, grid_y = (
        jnp.where(is_live, _samples_per_bin(side, bins, level, cropping.sampling_ratio), 0)
        for side, bins in ((width, bins_x), (height, bins_y))
    )
    rows, columns = jnp.indices((1, 1, bins_y, bins_x), dtype)[2:]

    def sample(a: jax.Array, b: jax.Array) -> jax.Array:
        u, v = _offset(width, columns, b, grid_x), _offset(height, rows, a, grid_y)
        exists = (a < grid_y) & (b < grid_x)
        return _read(pixels, level, x + (cos * u - sin * v), y + (sin * u + cos * v), exists)

    most_y, most_x = (
        cropping.sampling_ratio or ceil_div(int(sizes.sum(1).max()), bins) for bins in cropping.bins
    )
    total = _sum_up_to(grid_y, most_y, lambda a: _sum_up_to(grid_x, most_x, lambda b: sample(a, b)))
    mean = total / (jnp.maximum(grid_x, 1).astype(dtype) * jnp.maximum(grid_y, 1))[..., None]
    is_nan = (is_real & ~is_valid)[..., None, None, None]
    return jnp.where(is_nan, jnp.nan, mean).astype(features[0].dtype)


def _centre_and_side(
    first: jax.Array, second: jax.Array, scale: jax.Array, cropping: Cropping
) -> tuple[jax.Array, jax.Array]:
    """Along one axis, in feature pixels, from (x1, x2), or for a rotated box from (cx, w)."""
    side = (second if cropping.rotated else second - first) * scale
    side = side if cropping.aligned else jnp.where(side < 1, 1, side)
    centre = first * scale if cropping.rotated else first * scale + side / 2
    return centre - 0.5 * cropping.aligned, side


def _samples_per_bin(side: jax.Array, bins: int, level: _Level, ratio: int | None) -> jax.Array:
    if ratio is not None:
        return jnp.full(side.shape, ratio, np.int32)
    # XLA divides by multiplying with a rounded reciprocal, so the quotient is checked.
    count = jnp.ceil(side / bins)
    count = count - ((count - 1) * bins >= side) + (count * bins < side)
    most = (level.height + level.width + bins - 1) // bins
    return jnp.minimum(jnp.clip(count, 0, 2**30).astype(np.int32), most)


def _offset(side: jax.Array, bin_index: jax.Array, index: jax.Array, grid: jax.Array) -> jax.Array:
    """How far along a side one sample of each bin lies from the box's centre."""
    grid = jnp.maximum(grid, 1).astype(side.dtype)
    count = grid * (bin_index.max() + 1)
    step = side / count
    step += jax.lax.stop_gradient((side - step * count) / count)  # so that a whole step is whole
    return step * (bin_index * grid + index + (1 - count) / 2)


def _read(
    pixels: jax.Array, level: _Level, x: jax.Array, y: jax.Array, exists: jax.Array
) -> jax.Array:
    """The bilinear samples at the positions `(N, R, OH, OW)`."""
    inside = exists & (x >= -1) & (x <= level.width) & (y >= -1) & (y <= level.height)

    def taps(position: jax.Array, size: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        moves = inside & (position >= 0) & (position < size - 1)
        position = jnp.where(moves, position, jnp.where(position > 0, size - 1, 0))
        low = jnp.floor(position).astype(np.int32)
        return [(low, 1 - (position - low)), (low + moves, position - low)]

    gather = jax.vmap(operator.getitem)
    total = sum(
        (along_y * along_x)[..., None] * gather(pixels, level.first + row * level.width + column)
        for row, along_y in taps(y, level.height)
        for column, along_x in taps(x, level.width)
    )
    return jnp.where(inside[..., None], total, 0)


def _sum_up_to(counts: jax.Array, most: int, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """term(0) + term(1) + ..., as far as the greatest of the counts, which is at most `most`."""
    first, needed = term(jnp.int32(0)), counts.max(initial=0)

    @jax.checkpoint
    def add(total: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        return total + jax.lax.cond(
            index < needed, term, lambda _: jnp.zeros_like(total), index
        ), None

    return jax.lax.scan(add, first, jnp.arange(1, most, dtype=np.int32))[0]

"""The deformable ops in plain JAX. They share only their argument checks with the native ops.

They leave out two things that the native ops promise: a zero cotangent does not stop the gradient
of a NaN offset or mask from being NaN, and an image must have under 2**31 pixels.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.checks import accumulator
from jaxops._src.core.per_axis import PaddingLike
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import PrecisionLike
from jaxops._src.deform import arguments
from jaxops._src.deform.arguments import Operands, Pair, Plan, Triple


@with_any_batch_axes("x", "offsets", "mask")
@standard_promotion
def deform_conv2d(
    x: ArrayLike,
    offsets: ArrayLike,
    kernel: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    strides: int | Pair = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Pair = 1,
    feature_group_count: int = 1,
    offset_group_count: int = 1,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`jaxops.deform_conv2d` in plain JAX."""
    plan, operands = arguments.check_conv(
        2, x, offsets, kernel, mask, strides, padding, kernel_dilation, feature_group_count,
        offset_group_count,
    )  # fmt: skip
    return _contract(plan, _samples(plan, operands), operands.weights, precision)


@with_any_batch_axes("x", "offsets", "mask", item_axes=4)
@standard_promotion
def deform_conv3d(
    x: ArrayLike,
    offsets: ArrayLike,
    kernel: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    strides: int | Triple = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Triple = 1,
    feature_group_count: int = 1,
    offset_group_count: int = 1,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`jaxops.deform_conv3d` in plain JAX."""
    plan, operands = arguments.check_conv(
        3, x, offsets, kernel, mask, strides, padding, kernel_dilation, feature_group_count,
        offset_group_count,
    )  # fmt: skip
    return _contract(plan, _samples(plan, operands), operands.weights, precision)


@with_any_batch_axes("x", "kernel_offsets", "offsets", "mask")
@standard_promotion
def deform_kernel2d(
    x: ArrayLike,
    kernel_offsets: ArrayLike,
    kernel: ArrayLike,
    offsets: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    kernel_size: Pair,
    strides: int | Pair = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Pair = 1,
    feature_group_count: int = 1,
    kernel_offset_group_count: int = 1,
    offset_group_count: int = 1,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`jaxops.deform_kernel2d` in plain JAX."""
    plan, operands = arguments.check_scoped(
        x, kernel_offsets, kernel, offsets, mask, kernel_size, strides, padding, kernel_dilation,
        feature_group_count, kernel_offset_group_count, offset_group_count,
    )  # fmt: skip
    samples = _samples(plan, operands)
    *pixels, taps, channels = samples.shape
    groups, (height, width) = plan.scope_groups, operands.weights.shape[:2]
    assert operands.kernel_offsets is not None
    pairs = _by_tap(plan, operands.kernel_offsets, groups, samples.dtype)
    i, j = jnp.divmod(jnp.arange(taps)[:, None], plan.kernel_size[1])
    pairs = jnp.broadcast_to(pairs, (*pixels, *pairs.shape[2:])).reshape(-1, taps, groups, 2)
    a, b = jnp.divmod(jnp.arange(height * width), width)
    rows = _hat(i, pairs[..., 0], plan.kernel_size[0], height, a)
    cols = _hat(j, pairs[..., 1], plan.kernel_size[1], width, b)
    # Interpolating a weight from the scope is the same as dealing the sample out to its cells.
    grouped = samples.reshape(-1, taps, groups, 1, channels // groups)
    cells = ((rows * cols).astype(samples.dtype)[..., None] * grouped).sum(1).swapaxes(1, 2)
    return _contract(
        plan, cells.reshape(*pixels, height * width, channels), operands.weights, precision
    )


@with_any_batch_axes("x", "offsets", "mask")
@standard_promotion
def deform_aggregate2d(
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None,
    *,
    kernel_size: Pair,
    strides: int | Pair = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Pair = 1,
    offset_group_count: int = 1,
) -> jax.Array:
    """`jaxops.deform_aggregate2d` in plain JAX."""
    plan, operands = arguments.check_aggregate(
        2, x, offsets, mask, kernel_size, strides, padding, kernel_dilation, offset_group_count
    )
    return _as_image(plan, _samples(plan, operands).sum(2)).astype(operands.x.dtype)


@with_any_batch_axes("x", "offsets", "mask", item_axes=4)
@standard_promotion
def deform_aggregate3d(
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None,
    *,
    kernel_size: Triple,
    strides: int | Triple = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Triple = 1,
    offset_group_count: int = 1,
) -> jax.Array:
    """`jaxops.deform_aggregate3d` in plain JAX."""
    plan, operands = arguments.check_aggregate(
        3, x, offsets, mask, kernel_size, strides, padding, kernel_dilation, offset_group_count
    )
    return _as_image(plan, _samples(plan, operands).sum(2)).astype(operands.x.dtype)


# Below, the P output pixels share one axis, since jaxlib 0.10.2 crashes on the CPU when it reduces
# an array with many.
def _as_image(plan: Plan, y: jax.Array) -> jax.Array:
    return y.reshape(y.shape[0], *plan.out_size, y.shape[-1])


def _by_tap(plan: Plan, offsets: jax.Array, groups: int, dtype: DTypeLike) -> jax.Array:
    """Offsets as `(N, P, K, groups, axes)`, with infinities made merely huge."""
    pixels = math.prod(offsets.shape[1:-1])
    moves = offsets.reshape(offsets.shape[0], pixels, groups, plan.taps, plan.axes).swapaxes(2, 3)
    moves = moves.astype(jnp.promote_types(moves.dtype, dtype))
    return jnp.where(jnp.abs(moves) >= 2**30, -(2.0**30), moves)


def _hat(tap: jax.Array, offset: jax.Array, taps: int, size: int, cells: jax.Array) -> jax.Array:
    """The bilinear weights of a moved tap along one axis, on the cells at these places."""
    # Adding the tap's place to the offset first would round it, now and then into the next cell.
    margin, odd = divmod(size - taps, 2)
    offset = offset[..., None] + odd / 2
    fraction = offset - jnp.floor(offset)
    low = jnp.floor(offset) + tap[..., None] + margin
    upper = (cells == low + 1) | jnp.isnan(fraction)
    return jnp.where(cells == low, 1 - fraction, jnp.where(upper, fraction, 0))


def _read(x: jax.Array, places: list[jax.Array]) -> jax.Array:
    """`x[n, *places, group]` for x `(N, *sides, groups, width)`, or 0 outside it."""
    batch, *sides, groups, _ = x.shape
    clipped = [place.clip(0, side - 1) for place, side in zip(places, sides, strict=True)]
    inside = functools.reduce(jnp.logical_and, map(jnp.equal, places, clipped))
    values = x[jnp.arange(batch).reshape(batch, 1, 1, 1), *clipped, jnp.arange(groups)]
    return jnp.where(inside[..., None], values, 0)


def _interpolate(
    x: jax.Array, places: list[jax.Array], fractions: list[jax.Array], axis: int = 0
) -> jax.Array:
    """Blends the values at `places` and one further on, along this axis and all later ones."""
    if axis == len(places):
        return _read(x, places)
    further = [place + 1 if a == axis else place for a, place in enumerate(places)]
    low, high = (_interpolate(x, at, fractions, axis + 1) for at in (places, further))
    return (1 - fractions[axis]) * low + fractions[axis] * high


def _places_at_rest(plan: Plan) -> list[jax.Array]:
    """For each axis, where the taps lie in x, as `(P, K, 1)`."""
    pixels = jnp.indices(plan.out_size, np.int32).reshape(plan.axes, plan.pixels, 1, 1)
    taps = np.indices(plan.kernel_size, np.int32).reshape(plan.axes, plan.taps, 1)
    return [
        pixels[a] * plan.strides[a] - plan.padding[a][0] + taps[a] * plan.dilation[a]
        for a in range(plan.axes)
    ]


def _samples(plan: Plan, operands: Operands) -> jax.Array:
    """The masked samples of every tap, `(N, P, K, C)`."""
    batch, *sides, channels = operands.x.shape
    groups, wide = plan.offset_groups, accumulator(operands.x.dtype)
    x = operands.x.astype(wide).reshape(batch, *sides, groups, channels // groups)
    places = _places_at_rest(plan)
    if operands.offsets is None:
        samples = _read(x, places)
    else:
        moves = _by_tap(plan, operands.offsets, groups, wide)
        whole = jnp.floor(moves)
        fractions = jnp.split((moves - whole).astype(wide), plan.axes, axis=-1)
        whole = jnp.nan_to_num(whole, nan=-(2.0**30)).astype(jnp.int32)
        samples = _interpolate(x, [at + whole[..., a] for a, at in enumerate(places)], fractions)
    if operands.mask is not None:
        mask = operands.mask.reshape(batch, plan.pixels, groups, plan.taps).swapaxes(2, 3)
        samples = samples * mask[..., None].astype(wide)
    return samples.reshape(batch, plan.pixels, plan.taps, channels)


def _contract(
    plan: Plan, samples: jax.Array, kernel: jax.Array, precision: PrecisionLike
) -> jax.Array:
    *pixels, taps, _ = samples.shape
    groups, (width, features) = plan.feature_groups, kernel.shape[-2:]
    if groups == features and width == 1:
        y = (samples * kernel.reshape(taps, features).astype(samples.dtype)).sum(2)
        return _as_image(plan, y).astype(kernel.dtype)
    y = jnp.einsum(
        "nptgc,tcgf->npgf",
        samples.reshape(*pixels, taps, groups, width).astype(kernel.dtype),
        kernel.reshape(taps, width, groups, features // groups),
        precision=precision,
    )
    return _as_image(plan, y.reshape(*pixels, features))

"""The deformable ops in plain JAX. They share only their argument checks with the native ops.

They leave out two things that the native ops promise: a zero cotangent does not stop the gradient
of a NaN offset or mask from being NaN, and an image must have under 2**31 pixels.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.checks import accumulator
from jaxops._src.core.per_axis import PaddingLike
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import PrecisionLike
from jaxops._src.deform import arguments
from jaxops._src.deform.arguments import Operands, Pair, Plan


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
        x, offsets, kernel, mask, strides, padding, kernel_dilation, feature_group_count,
        offset_group_count,
    )  # fmt: skip
    samples = _samples(plan, operands)
    return _contract(plan, samples, operands.weights, precision)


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
    pairs = _pairs(operands.kernel_offsets, groups, taps, samples.dtype)
    i, j = jnp.divmod(jnp.arange(taps)[:, None], plan.kernel_size[1])
    # Few axes, since jaxlib 0.10.2 crashes on the CPU when it reduces an array with many.
    pairs = jnp.broadcast_to(pairs, (*pixels, *pairs.shape[3:])).reshape(-1, taps, groups, 2)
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
        x, offsets, mask, kernel_size, strides, padding, kernel_dilation, offset_group_count
    )
    return _samples(plan, operands).sum(3).astype(operands.x.dtype)


def _pairs(offsets: jax.Array, groups: int, taps: int, dtype: DTypeLike) -> jax.Array:
    """Offsets as `(N, OH, OW, K, groups, 2)`, with infinities made merely huge."""
    pairs = offsets.reshape(*offsets.shape[:3], groups, taps, 2).swapaxes(3, 4)
    pairs = pairs.astype(jnp.promote_types(pairs.dtype, dtype))
    return jnp.where(jnp.abs(pairs) >= 2**30, -(2.0**30), pairs)


def _hat(tap: jax.Array, offset: jax.Array, taps: int, size: int, cells: jax.Array) -> jax.Array:
    """The bilinear weights of a moved tap along one axis, on the cells at these places."""
    # Adding the tap's place to the offset first would round it, now and then into the next cell.
    margin, odd = divmod(size - taps, 2)
    offset = offset[..., None] + odd / 2
    fraction = offset - jnp.floor(offset)
    low = jnp.floor(offset) + tap[..., None] + margin
    upper = (cells == low + 1) | jnp.isnan(fraction)
    return jnp.where(cells == low, 1 - fraction, jnp.where(upper, fraction, 0))


def _read(x: jax.Array, rows: jax.Array, cols: jax.Array) -> jax.Array:
    """`x[n, rows, cols, group]` for x `(N, H, W, groups, width)`, or 0 outside it."""
    batch, height, width, groups, _ = x.shape
    inside = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
    image = jnp.arange(batch).reshape(batch, 1, 1, 1, 1)
    values = x[image, rows.clip(0, height - 1), cols.clip(0, width - 1), jnp.arange(groups)]
    return jnp.where(inside[..., None], values, 0)


def _samples(plan: Plan, operands: Operands) -> jax.Array:
    """The masked samples of every tap, `(N, OH, OW, K, C)`."""
    batch, height, width, channels = operands.x.shape
    groups, taps, wide = plan.offset_groups, plan.taps, accumulator(operands.x.dtype)
    x = operands.x.astype(wide).reshape(batch, height, width, groups, channels // groups)
    i, j = jnp.divmod(jnp.arange(taps)[:, None], plan.kernel_size[1])
    p, q = jnp.arange(plan.out_size[0]), jnp.arange(plan.out_size[1])
    rows = p[:, None, None, None] * plan.strides[0] - plan.padding[0][0] + i * plan.dilation[0]
    cols = q[:, None, None] * plan.strides[1] - plan.padding[1][0] + j * plan.dilation[1]

    if operands.offsets is None:
        samples = _read(x, rows, cols)
    else:
        pairs = _pairs(operands.offsets, groups, taps, wide)
        whole = jnp.floor(pairs)
        down, right = jnp.split((pairs - whole).astype(wide), 2, axis=-1)
        whole = jnp.nan_to_num(whole, nan=-(2.0**30)).astype(jnp.int32)
        rows, cols = rows + whole[..., 0], cols + whole[..., 1]
        top = (1 - right) * _read(x, rows, cols) + right * _read(x, rows, cols + 1)
        bottom = (1 - right) * _read(x, rows + 1, cols) + right * _read(x, rows + 1, cols + 1)
        samples = (1 - down) * top + down * bottom
    if operands.mask is not None:
        mask = operands.mask.reshape(batch, *plan.out_size, groups, taps).swapaxes(3, 4)
        samples = samples * mask[..., None].astype(wide)
    return samples.reshape(batch, *plan.out_size, taps, channels)


def _contract(
    plan: Plan, samples: jax.Array, kernel: jax.Array, precision: PrecisionLike
) -> jax.Array:
    *pixels, taps, _ = samples.shape
    groups, (_, _, width, features) = plan.feature_groups, kernel.shape
    if groups == features and width == 1:
        y = (samples * kernel.reshape(taps, features).astype(samples.dtype)).sum(3)
        return y.astype(kernel.dtype)
    y = jnp.einsum(
        "npqtgc,tcgf->npqgf",
        samples.reshape(*pixels, taps, groups, width).astype(kernel.dtype),
        kernel.reshape(taps, width, groups, features // groups),
        precision=precision,
    )
    return y.reshape(*pixels, features)

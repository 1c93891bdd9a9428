"""The losses in plain JAX. They share only their argument checks with the native ops.

They leave out the native ops' extremes: a window with a NaN gives NaN but sends back no defined
gradient, and SSIM's variances are the textbook ones, which cancel.
"""

from collections.abc import Hashable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.buffers import as_jax_arrays
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.losses import arguments

_HIGHEST = jax.lax.Precision.HIGHEST


@standard_promotion
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    class_weights: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    invalid_labels: Literal["nan", "ignore"] = "nan",
    axis_name: Hashable = None,
) -> jax.Array:
    """`jaxops.cross_entropy` in plain JAX."""
    logits, (labels, ignored), weights, smoothing = arguments.check_entropy(
        logits,
        labels,
        class_weights,
        ignore_index,
        label_smoothing,
        reduction,
        invalid_labels,
        axis_name,
    )
    classes, dtype = logits.shape[-1], checks.accumulator(logits.dtype)
    weights = jnp.ones(classes, dtype) if weights is None else weights
    heeded = (
        jnp.full(labels.shape, True) if ignored is None else labels != labels.dtype.type(ignored)
    )
    last = labels.dtype.type(min(classes - 1, jnp.iinfo(labels.dtype).max))
    counts = heeded & (labels >= 0) & (labels <= last)
    is_invalid = heeded & ~counts & (invalid_labels == "nan")

    index = jnp.where(counts, labels, 0).astype(jnp.int32)
    weight = jnp.where(counts, weights[index], 0)
    z = jnp.where(counts[..., None], logits.astype(dtype), 0)
    z -= jax.lax.stop_gradient(z.max(-1, keepdims=True))
    target = jnp.where(
        index[..., None] == jnp.arange(classes), (1 - smoothing) * weight[..., None], 0
    )
    if smoothing:
        target += jnp.where(counts[..., None], smoothing / classes * weights, 0)
    loss = target.sum(-1) * jnp.log(jnp.exp(z).sum(-1)) - (
        target * jnp.where(target == 0, 0, z)
    ).sum(-1)
    loss += _nan_where(is_invalid, as_jax_arrays(logits.astype(dtype)))
    if reduction == "none":
        return loss
    total, divisor = loss.sum(), weight.sum()
    if axis_name is not None:
        total, divisor = jax.lax.psum((total, divisor), axis_name)
    return total if reduction == "sum" else total * jnp.where(divisor == 0, 0, 1 / divisor)


@with_any_batch_axes("x", "y", "mask")
@standard_promotion
def photometric_loss(
    x: ArrayLike,
    y: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    ssim_weight: float = 0.85,
    data_range: float = 1.0,
) -> jax.Array:
    """`jaxops.photometric_loss` in plain JAX."""
    x, y, mask, weight, span = arguments.check_photometric(x, y, mask, ssim_weight, data_range)
    dtype, (height, width) = checks.working_dtype(x, y), x.shape[1:3]
    counts = jnp.ones((1, height, width, 1), bool) if mask is None else mask[..., None]
    x, y = (
        jnp.where(counts, v, 0) if mask is not None else v
        for v in (x.astype(dtype), y.astype(dtype))
    )
    s, d = x + y, x - y

    def window_sum(v: jax.Array) -> jax.Array:
        v = jnp.pad(v, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
        v = v[:, :height] + v[:, 1:-1] + v[:, 2:]
        return v[:, :, :width] + v[:, :, 1:-1] + v[:, :, 2:]

    def mean(v: jax.Array) -> jax.Array:
        return window_sum(v) / (9 if mask is None else window_sum(counts.astype(dtype)).clip(1))

    square_s, square_d = mean(s) ** 2, mean(d) ** 2
    var_s, var_d = mean(s * s) - square_s, mean(d * d) - square_d
    p = square_d / ((square_s + square_d) / 2 + (0.01 * span) ** 2)
    q = var_d / ((var_s + var_d) / 2 + (0.03 * span) ** 2)
    loss = (weight * jnp.clip((p + q - p * q) / 2, 0, 1) + (1 - weight) * _abs(d)).mean(-1)
    return loss if mask is None else jnp.where(mask, loss, 0)


@with_any_batch_axes("image", "disparity")
@standard_promotion
def smoothness_loss(disparity: ArrayLike, image: ArrayLike, *, normalize: bool = True) -> jax.Array:
    """`jaxops.smoothness_loss` in plain JAX."""
    disparity, image = arguments.check_smoothness(disparity, image, normalize=normalize)
    image = image.astype(disparity.dtype)
    loss = jnp.zeros(disparity.shape[:1], disparity.dtype)
    for axis in (axis for axis in (1, 2) if disparity.shape[axis] > 1):
        damping = jnp.exp(-_abs(jnp.diff(image, axis=axis)).mean(-1))
        loss += (_abs(jnp.diff(disparity, axis=axis)) * damping).mean((1, 2))
    # Dividing first would let a fused multiply-add part equal neighbours, and so give them a slope.
    return loss / _abs(disparity.mean((1, 2)) + 1e-7) if normalize else loss


def _abs(t: jax.Array) -> jax.Array:
    """With a slope of 0 at 0."""
    return t * jnp.sign(t)


@jax.custom_jvp
def _nan_where(is_invalid: jax.Array, rows: jax.Array) -> jax.Array:
    """NaN, with a NaN slope, for the invalid rows, and 0 for the others."""
    return jnp.where(is_invalid, jnp.nan, 0).astype(rows.dtype)


@_nan_where.defjvp
@standard_promotion
def _nan_where_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value = _nan_where(*primals)
    return value, value * jnp.where(primals[0], tangents[1].sum(-1), 0)

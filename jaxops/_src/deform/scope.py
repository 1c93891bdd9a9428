"""Interpolation in a kernel's scope, for the paths that do it in JAX: the global and the dense."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._src.core import nans
from jaxops._src.core.autodiff import differentiable
from jaxops._src.core.checks import accumulator
from jaxops._src.core.sharding import batchwise
from jaxops._src.core.types import Gradients, NeedsGrad
from jaxops._src.deform.arguments import Plan

_EXACT = jax.lax.Precision.HIGHEST  # interpolation is sampling, so TF32 is never allowed


def _by_tap(plan: Plan, kernel_offsets: jax.Array) -> jax.Array:
    return kernel_offsets.reshape(*kernel_offsets.shape[:-1], plan.scope_groups, plan.taps, 2)


def _axis_weights(
    offset: jax.Array, tap: jax.Array, taps: int, side: int, cells: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each tap's weights along one axis on the cells at these places, and which it touches."""
    limit = side + taps
    offset = jnp.where(jnp.abs(offset) < limit, offset, limit) + (side - taps) % 2 / 2
    whole = jnp.floor(offset)
    fraction = (offset - whole)[..., None]
    step = cells - (whole.astype(jnp.int32) + tap + (side - taps) // 2)[..., None]
    weights = jnp.where(step == 0, 1 - fraction, jnp.where(step == 1, fraction, 0))
    return weights, (step == 0) | (step == 1)


def _cell_weights(
    plan: Plan, kernel_offsets: jax.Array, scope: tuple[int, ...], dtype: DTypeLike
) -> jax.Array:
    """Each tap's weights on the scope, `(..., Gk, K, SH * SW)`.

    A tap with a NaN offset has none: `mark_nans` puts the NaN in.
    """
    # Few axes, since jaxlib 0.10.2 crashes on the CPU when it reduces an array with many.
    *leading, numbers = kernel_offsets.shape
    count, cells = math.prod(leading[1:]) * numbers // 2, jnp.arange(scope[0] * scope[1])
    pairs = kernel_offsets.reshape(leading[0], count, 2)
    pairs = pairs.astype(jnp.promote_types(pairs.dtype, dtype))
    (height, width), tap = plan.kernel_size, jnp.arange(count) % plan.taps
    rows, on_rows = _axis_weights(pairs[..., 0], tap // width, height, scope[0], cells // scope[1])
    cols, on_cols = _axis_weights(pairs[..., 1], tap % width, width, scope[1], cells % scope[1])
    weights = jnp.where(on_rows & on_cols, rows * cols, 0).astype(dtype)
    return weights.reshape(*leading, plan.scope_groups, plan.taps, cells.size)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def per_image_kernels(plan: Plan, kernel_offsets: jax.Array, scope: jax.Array) -> jax.Array:
    """Resamples the scope with global kernel offsets, to `(N, KH, KW, C // G, F)`."""
    return batchwise(functools.partial(_resample, plan), kernel_offsets, scope)


def _resample(plan: Plan, kernel_offsets: jax.Array, scope: jax.Array) -> jax.Array:
    height, width, channels, features = scope.shape
    batch, groups, wide = kernel_offsets.shape[0], plan.feature_groups, accumulator(scope.dtype)
    weights = _cell_weights(plan, kernel_offsets[:, 0, 0], scope.shape, wide)
    per_group = groups * channels // plan.scope_groups
    weights = jnp.broadcast_to(
        weights[:, :, None], (*weights.shape[:2], per_group, *weights.shape[2:])
    )
    kernels = jnp.einsum(
        "ngcts,scgf->ntcgf",
        weights.reshape(batch, groups, channels, plan.taps, height * width),
        scope.reshape(height * width, channels, groups, features // groups).astype(wide),
        precision=_EXACT,
    )
    return kernels.reshape(batch, *plan.kernel_size, channels, features).astype(scope.dtype)


def spread_over_scope(
    plan: Plan, samples: jax.Array, kernel_offsets: jax.Array, scope: tuple[int, ...]
) -> jax.Array:
    """Turns samples by tap, `(N, P, 1, K, C)`, into columns by cell, `(N, P, G, S, C // G)`."""
    *pixels, _, taps, channels = samples.shape
    wide, groups = accumulator(samples.dtype), plan.feature_groups
    weights = _cell_weights(plan, kernel_offsets, scope, wide)
    grouped = samples.reshape(*pixels, taps, plan.scope_groups, channels // plan.scope_groups)
    cells = jnp.einsum("npgts,nptgc->npsgc", weights, grouped.astype(wide), precision=_EXACT)
    cells = cells.reshape(*pixels, scope[0] * scope[1], groups, channels // groups)
    return cells.swapaxes(2, 3).astype(samples.dtype)


def _feeds(plan: Plan, features: int) -> jax.Array:
    """Which kernel-offset groups feed which features, `(Gk, F)`."""
    groups, scope_groups = plan.feature_groups, plan.scope_groups
    k, g = jnp.arange(scope_groups)[:, None], jnp.arange(features) // (features // groups)
    # Two blocks of channels overlap if each starts before the other ends.
    return (k * groups < (g + 1) * scope_groups) & (g * scope_groups < (k + 1) * groups)


class _Marked(NamedTuple):
    y: jax.Array
    kernel_offsets: jax.Array


def _mark_nans(plan: Plan, marked: _Marked) -> jax.Array:
    y, kernel_offsets = marked
    is_nan = jnp.isnan(_by_tap(plan, kernel_offsets)).any((-2, -1))
    return nans.where(plan.op, (is_nan[..., None] & _feeds(plan, y.shape[-1])).any(-2), y)


def _mark_nans_backward(
    plan: Plan, needs_grad: NeedsGrad, dy: jax.Array, marked: _Marked
) -> Gradients:
    y, kernel_offsets = marked
    has_cotangent = dy != 0
    if kernel_offsets.shape[1:3] != y.shape[1:3]:
        has_cotangent = has_cotangent.any((1, 2), keepdims=True)
    has_cotangent = (has_cotangent[..., None, :] & _feeds(plan, y.shape[-1])).any(-1)
    pairs = _by_tap(plan, kernel_offsets)
    is_nan = jnp.isnan(pairs).any(-1, keepdims=True) & has_cotangent[..., None, None]
    gradient = nans.where(plan.op, is_nan, jnp.zeros_like(pairs)).reshape(kernel_offsets.shape)
    gradients = {"y": dy, "kernel_offsets": gradient}
    return {name: gradients[name] for name in needs_grad}


_differentiable_mark = differentiable(_mark_nans, _mark_nans_backward)


def mark_nans(plan: Plan, y: jax.Array, kernel_offsets: jax.Array) -> jax.Array:
    """Puts NaN in the features that a NaN kernel offset feeds.

    That offset's gradient is NaN too, unless the cotangent of all those features is 0.
    """
    return _differentiable_mark(plan, _Marked(y, kernel_offsets))

"""Samples images and volumes at the points of a grid."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.sampling import arguments, calls, reference
from jaxops._src.sampling.arguments import PaddingMode, SampleMode, Sampler

_OP = "grid_sample"


@with_any_batch_axes("x", "grid", item_axes=arguments.sampled_item_axes)
@standard_promotion
def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: SampleMode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool = False,
    normalized: bool = True,
) -> jax.Array:
    """Reads an image or a volume at arbitrary points, with gradients for both arguments.

    The batch axis N may be absent, or be several axes.

    Args:
        x: `(N, H, W, C)` or `(N, D, H, W, C)`. With "nearest" it may be integer or bool.
        grid: `(N, ..., 2)` as (x, y), or `(N, ..., 3)` as (x, y, z), indexing W, H and D.
        mode: "bilinear", "nearest", or "bicubic". In 3-D these are trilinear and tricubic.
        padding_mode: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1, and the mirrors, are the centres of the outer pixels
            rather than their outer edges.
        normalized: If false, `grid` is in pixels, whose centres are whole numbers.

    Returns:
        `(N, ..., C)`, with the dtype of `x`. A NaN coordinate gives NaN, or 0 in an integer image.

    It repeats bit for bit, but for the gradient of `x` on a GPU.

    Examples:
        >>> x = jnp.array([2.0, 4]).reshape(1, 1, 2, 1)
        >>> jaxops.grid_sample(x, jnp.array([[[0.5, 0]]]), normalized=False).item()
        3.0
    """
    x, grid, sampler = arguments.check_grid_sample(
        x, grid, mode, padding_mode, align_corners=align_corners, normalized=normalized
    )
    return _sample(x, grid.astype(checks.working_dtype(x, grid)), sampler)


def _tangent_by_reference(
    velocity: jax.Array, x: jax.Array, grid: jax.Array, sampler: Sampler
) -> jax.Array:
    return jax.jvp(lambda grid: reference.sample_grid(x, grid, sampler), (grid,), (velocity,))[1]


@with_all_derivatives(_tangent_by_reference, linear_in=("velocity", "x"))
def _tangent(velocity: jax.Array, x: jax.Array, grid: jax.Array, sampler: Sampler) -> jax.Array:
    """The tangent of the samples, when the grid moves with `velocity`."""
    if sampler.mode == "nearest":
        return jnp.zeros_like(_sample(x, grid, sampler))
    return calls.sample(_OP, sampler, x.astype(grid.dtype), grid, velocity=velocity).y.astype(
        x.dtype
    )


@with_all_derivatives(None, linear_in=("x",), tangents={"grid": _tangent})
def _sample(x: jax.Array, grid: jax.Array, sampler: Sampler) -> jax.Array:
    return calls.sample(_OP, sampler, x, grid).y

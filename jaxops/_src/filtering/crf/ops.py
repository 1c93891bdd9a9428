"""The public functions of the dense CRF."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.filtering import arguments, reference
from jaxops._src.filtering.crf import mean_field
from jaxops._src.filtering.records import CRFParams, Floats


@overload
def dense_crf(
    logits: ArrayLike,
    image: ArrayLike,
    params: CRFParams = ...,
    spacing: Floats | None = ...,
    mask: ArrayLike | None = ...,
    *,
    num_iterations: int = ...,
    normalization: str = ...,
    capacity: int | tuple[int | None, int | None] | None = ...,
    return_logits: bool = ...,
    return_overflow: Literal[False] = ...,
) -> jax.Array: ...
@overload
def dense_crf(
    logits: ArrayLike,
    image: ArrayLike,
    params: CRFParams = ...,
    spacing: Floats | None = ...,
    mask: ArrayLike | None = ...,
    *,
    num_iterations: int = ...,
    normalization: str = ...,
    capacity: int | tuple[int | None, int | None] | None = ...,
    return_logits: bool = ...,
    return_overflow: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def dense_crf(
    logits: ArrayLike,
    image: ArrayLike,
    params: CRFParams = ...,
    spacing: Floats | None = ...,
    mask: ArrayLike | None = ...,
    *,
    num_iterations: int = ...,
    normalization: str = ...,
    capacity: int | tuple[int | None, int | None] | None = ...,
    return_logits: bool = ...,
    return_overflow: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@with_all_derivatives(reference.dense_crf)
@standard_promotion
def dense_crf(
    logits: ArrayLike,
    image: ArrayLike,
    params: CRFParams = CRFParams(),
    spacing: Floats | None = None,
    mask: ArrayLike | None = None,
    *,
    num_iterations: int = 5,
    normalization: str = "row",
    capacity: int | tuple[int | None, int | None] | None = None,
    return_logits: bool = False,
    return_overflow: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Refines class probabilities with a fully connected CRF. Every float argument has a gradient.

    Each iteration sets z = logits + (w_b F_b(Q) + w_g F_g(Q)) @ compatibility, where Q is
    softmax(z), F_b filters by position and colour, and F_g by position alone.

    Args:
        logits: `(B, *S, K)`, with one to three spatial axes and K at least 2. -inf is allowed.
        image: `(B, *S, F)`, floating or integer.
        params: The weights, sigmas and compatibility. The colour sigma is in the image's own units:
            the default suits standardised images, and 8-bit photographs want 3 to 20.
        spacing: The size of a voxel: a scalar, `(n,)` or `(B, n)`, for n spatial axes.
        mask: bool `(B, *S)`. Where it is false, the voxel takes no part and keeps its logits.
        num_iterations: 0 or more.
        normalization: As for `permutohedral_filter`.
        capacity: The most vertices of one item: one number, or one for each lattice, bilateral
            first. `dense_crf_num_vertices` says what an image needs.
        return_logits: Return z, not softmax(z).
        return_overflow: Also return bool `(B,)`: which items needed more vertices.

    The result has the shape and dtype of `logits`. On a GPU the last bits of results and gradients
    vary between runs.

    Examples:
        >>> logits = jnp.zeros((1, 5, 2)).at[..., 1].set(jnp.array([1.0, 1, -0.2, 1, 1]))
        >>> jaxops.dense_crf(logits, jnp.zeros((1, 5, 1))).argmax(-1).tolist()
        [[1, 1, 1, 1, 1]]
    """
    logits, scene = arguments.check_crf(
        logits,
        image,
        params,
        spacing,
        mask,
        num_iterations,
        normalization,
        capacity,
        return_logits=return_logits,
        return_overflow=return_overflow,
    )
    result, overflow = mean_field.infer(
        logits, scene, num_iterations, normalization, return_logits=return_logits
    )
    return (result, overflow) if return_overflow else result


@standard_promotion
def dense_crf_num_vertices(
    image: ArrayLike,
    params: CRFParams = CRFParams(),
    spacing: Floats | None = None,
    mask: ArrayLike | None = None,
    *,
    capacity: int | tuple[int | None, int | None] | None = None,
) -> jax.Array:
    """int32 `(B, 2)`: the vertices of the bilateral and Gaussian lattices of `dense_crf`.

    They are exact. If a `capacity` is given and is too small, the count is that capacity plus 1.

    It has no gradient.

    Examples:
        >>> jaxops.dense_crf_num_vertices(jnp.zeros((1, 1, 1, 3))).tolist()
        [[6, 3]]
    """
    op = "dense_crf_num_vertices"
    lattices = mean_field.build_lattices(
        op, arguments.check_scene(op, image, params, spacing, mask, capacity)
    )
    return jnp.stack([lattice.num_vertices for lattice in lattices], 1)

"""The public lattice ops.

Arrays are `(B, *S, C)`, and items never interact. Arithmetic is float32, or float64 if either of
the two data arrays is, and the result has the first argument's dtype. On a GPU the ops that use a
lattice add with atomics, so their last bits may differ between runs.

`capacity` limits the vertices of each item's lattice. By default it has room for all that there can
be, and a lower one saves memory. An item that needs more is all NaN, and its `overflow` is true;
`return_overflow=True` gives `(result, overflow)`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.promotion import standard_promotion
from jaxops.lattice import crf, exact, filtering, shapes
from jaxops.lattice.records import CRFParams, PermutohedralLattice


@standard_promotion
def permutohedral_lattice(
    features: jax.Array, mask: jax.Array | None = None, *, capacity: int | None = None
) -> PermutohedralLattice:
    """Builds a lattice for several calls of `permutohedral_filter`, whose arguments these are.

    Gradients of those calls reach `features` through it.

    Examples:
        >>> lattice = jaxops.permutohedral_lattice(jnp.zeros((1, 9, 2)))
        >>> lattice.num_vertices.tolist(), lattice.overflow.tolist()
        ([3], [False])
    """
    return filtering.as_record(_lattice("permutohedral_lattice", features, mask, capacity))


@standard_promotion
def permutohedral_filter(
    values: jax.Array,
    features: jax.Array | PermutohedralLattice,
    mask: jax.Array | None = None,
    *,
    normalization: str = "row",
    capacity: int | None = None,
    return_overflow: bool = False,
) -> Any:
    """Approximates A v = Σ_j exp(-|f_i - f_j|² / 2) v_j in linear time, with exact gradients.

    A point with a feature beyond ±2²⁰ keeps its value, and one with a non-finite feature gives NaN.
    Neither affects the others. An axis on which all points are far from 0, as in map coordinates,
    is moved there first.

    Args:
        values: `(B, *S, C)`.
        features: `(B, *S, D)`, floating or integer, with D from 1 to 32, already divided by their
            sigmas; or a built lattice, whose precision is then used.
        mask: bool `(B, *S)`. Where it is false, the point is ignored and gives 0.
        normalization: With m = A 1: "row" is A v / m, "symmetric" A(v / √m) / √m, "none" A v.
        capacity: The most vertices of one item.
        return_overflow: Also return bool `(B,)`: which items needed more.

    The result has the shape and dtype of `values`. On a GPU the last bits of results and gradients
    vary between runs.

    Examples:
        >>> values, features = jnp.array([[[1.0], [3], [7]]]), jnp.array([[[0.0], [0], [50]]])
        >>> jaxops.permutohedral_filter(values, features).round().ravel().tolist()
        [2.0, 2.0, 7.0]
    """
    op = "permutohedral_filter"
    values, features = shapes.check_filter(
        values, features, mask, normalization, capacity, return_overflow
    )
    if not isinstance(features, PermutohedralLattice):
        features = _lattice(op, features, mask, capacity, values)
    elif "counts" not in features._arrays:
        raise TypeError(f"{op}: this lattice is from jaxops.reference, and serves only that.")
    result = filtering.apply(op, features, values, normalization)
    return (result, features.overflow) if return_overflow else result


@standard_promotion
def dense_crf(
    logits: jax.Array,
    image: jax.Array,
    params: CRFParams = CRFParams(),
    spacing: Any = None,
    mask: jax.Array | None = None,
    *,
    num_iterations: int = 5,
    normalization: str = "row",
    capacity: int | tuple[int | None, int | None] | None = None,
    return_logits: bool = False,
    return_overflow: bool = False,
) -> Any:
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
    logits, scene = shapes.check_crf(
        logits,
        image,
        params,
        spacing,
        mask,
        num_iterations,
        normalization,
        capacity,
        return_logits,
        return_overflow,
    )
    result, overflow = crf.infer(logits, scene, num_iterations, normalization, return_logits)
    return (result, overflow) if return_overflow else result


@standard_promotion
def dense_crf_num_vertices(
    image: jax.Array,
    params: CRFParams = CRFParams(),
    spacing: Any = None,
    mask: jax.Array | None = None,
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
    lattices = crf.build_lattices(
        op, shapes.check_scene(op, image, params, spacing, mask, capacity)
    )
    return jnp.stack([lattice.num_vertices for lattice in lattices], 1)


@standard_promotion
def bilateral_filter(
    x: jax.Array,
    spatial_sigma: Any,
    color_sigma: Any,
    guide: jax.Array | None = None,
    *,
    method: str = "exact",
    kernel_size: int | tuple[int, ...] | None = None,
    padding: str = "SAME",
    capacity: int | None = None,
    return_overflow: bool = False,
) -> Any:
    """Averages each pixel with those that are near it and alike. Every argument has a gradient.

    Args:
        x: `(B, *S, C)`, with one to three spatial axes.
        spatial_sigma: A scalar, or one for each axis.
        color_sigma: A scalar, or one for each channel of the guide.
        guide: `(B, *S, F)`, floating or integer: what is compared, if not `x`.
        method: "exact" sums over a window, and repeats bit for bit. "lattice" approximates, in a
            time that does not grow with the sigmas.
        kernel_size: For "exact": an odd int, or one for each axis. It defaults to
            `max(3, ceil(5 spatial_sigma) | 1)`, so a traced sigma needs it.
        padding: For "exact": "SAME" leaves outside taps out; "EDGE" and "REFLECT" are NumPy's.
        capacity: For "lattice": the most vertices of one item.
        return_overflow: Also return bool `(B,)`: which items needed more.

    The result has the shape and dtype of `x`. A pixel whose colour is NaN or infinite, such as a
    hole in a depth map, is NaN in the result, and does not affect the others.

    Examples:
        >>> x = jnp.array([0.0, 0.1, 5, 5.1]).reshape(1, 4, 1)
        >>> jaxops.bilateral_filter(x, 1.0, 0.5).round().ravel().tolist()
        [0.0, 0.0, 5.0, 5.0]
    """
    op = "bilateral_filter"
    given = shapes.check_bilateral(
        x,
        spatial_sigma,
        color_sigma,
        guide,
        method,
        kernel_size,
        padding,
        capacity,
        return_overflow,
    )
    by_place, by_colour = (
        filtering.per(op, 1, sigma) for sigma in (given.spatial_sigma, given.color_sigma)
    )
    if given.layout is None:
        result, overflow = (
            exact.apply(given, by_place, by_colour, padding),
            jnp.zeros_like(given.x, bool, given.x.shape[:1]),
        )
    else:
        x = given.x.astype(by_place.dtype)  # once, so that its two gradients are added wide
        colours = x if given.guide is None else given.guide
        lattice = filtering.build(
            op, given.layout, colours, jnp.concatenate([by_colour, by_place])[None], None
        )
        result = filtering.apply(op, lattice, x, "row").astype(given.x.dtype)
        overflow = lattice.overflow
    return (result, overflow) if return_overflow else result


def _lattice(
    op: str, features: Any, mask: Any, capacity: Any, *values: jax.Array
) -> PermutohedralLattice:
    features, mask, layout = shapes.check_features(op, features, mask, capacity, *values)
    return filtering.build(op, layout, features, jnp.ones((1, layout.dims), features.dtype), mask)

"""The public functions of the permutohedral lattice."""

from typing import Literal, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.filtering import arguments, reference
from jaxops._src.filtering.permutohedral.filter import filter_values
from jaxops._src.filtering.permutohedral.lattice import as_record, build_lattice
from jaxops._src.filtering.records import PermutohedralLattice


@standard_promotion
def permutohedral_lattice(
    features: ArrayLike, mask: ArrayLike | None = None, *, capacity: int | None = None
) -> PermutohedralLattice:
    """Builds a lattice for several calls of `permutohedral_filter`, whose arguments these are.

    Gradients of those calls reach `features` through it.

    Examples:
        >>> lattice = jaxops.permutohedral_lattice(jnp.zeros((1, 9, 2)))
        >>> lattice.num_vertices.tolist(), lattice.overflow.tolist()
        ([3], [False])
    """
    return as_record(_lattice("permutohedral_lattice", features, mask, capacity))


def _filter_by_reference(
    values: ArrayLike,
    features: ArrayLike | PermutohedralLattice,
    mask: ArrayLike | None = None,
    *,
    normalization: str = "row",
    capacity: int | None = None,
    return_overflow: bool = False,
) -> jax.Array:
    """The reference cannot read a built lattice, so it builds its own from the same features."""
    if isinstance(features, PermutohedralLattice):
        lattice, points = features, np.shape(values)[:-1]
        # A lattice does not keep its mask, but only at a masked point does a filter of ones give 0.
        ones = jnp.ones_like(values, shape=(*points, 1))
        mask = (
            filter_values("permutohedral_filter", jax.lax.stop_gradient(lattice), ones, "none")[
                ..., 0
            ]
            != 0
        )
        scaled = lattice._arrays["colours"] * lattice._arrays["scales"][:, None]
        features, capacity = scaled.reshape(*points, scaled.shape[-1]), lattice.capacity
    y = reference.permutohedral_filter(
        values, features, mask, normalization=normalization, capacity=capacity
    )
    return cast(jax.Array, y)


@overload
def permutohedral_filter(
    values: ArrayLike,
    features: ArrayLike | PermutohedralLattice,
    mask: ArrayLike | None = ...,
    *,
    normalization: str = ...,
    capacity: int | None = ...,
    return_overflow: Literal[False] = ...,
) -> jax.Array: ...
@overload
def permutohedral_filter(
    values: ArrayLike,
    features: ArrayLike | PermutohedralLattice,
    mask: ArrayLike | None = ...,
    *,
    normalization: str = ...,
    capacity: int | None = ...,
    return_overflow: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def permutohedral_filter(
    values: ArrayLike,
    features: ArrayLike | PermutohedralLattice,
    mask: ArrayLike | None = ...,
    *,
    normalization: str = ...,
    capacity: int | None = ...,
    return_overflow: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@with_all_derivatives(_filter_by_reference, linear_in=("values",))
@standard_promotion
def permutohedral_filter(
    values: ArrayLike,
    features: ArrayLike | PermutohedralLattice,
    mask: ArrayLike | None = None,
    *,
    normalization: str = "row",
    capacity: int | None = None,
    return_overflow: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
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
    values, features = arguments.check_filter(
        values, features, mask, normalization, capacity, return_overflow=return_overflow
    )
    if not isinstance(features, PermutohedralLattice):
        features = _lattice(op, features, mask, capacity, values)
    elif "counts" not in features._arrays:
        raise TypeError(f"{op}: this lattice is from jaxops.reference, and serves only that.")
    result = filter_values(op, features, values, normalization)
    return (result, features.overflow) if return_overflow else result


def _lattice(
    op: str, features: ArrayLike, mask: ArrayLike | None, capacity: int | None, *values: jax.Array
) -> PermutohedralLattice:
    features, mask, layout = arguments.check_features(op, features, mask, capacity, *values)
    return build_lattice(op, layout, features, jnp.ones((1, layout.dims), features.dtype), mask)

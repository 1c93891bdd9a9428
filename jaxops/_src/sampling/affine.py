"""Grids for `grid_sample` from affine maps, in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.sharding import whole_items


@standard_promotion
def affine_grid(theta: ArrayLike, *, size: Sequence[int], align_corners: bool = False) -> jax.Array:
    """The grid on which `grid_sample` applies an affine map, as in PyTorch.

    Args:
        theta: `(..., 2, 3)` or `(..., 3, 4)`. It takes a point `(x, y, 1)` or `(x, y, z, 1)` of the
            result to a point of the sampled image. Both are normalised to [-1, 1].
        size: `(H, W)` or `(D, H, W)` of the result, with no batch or channel axis.
        align_corners: Whether -1 and 1 are the centres of the outer pixels, or else their edges.
            Pass the same to `grid_sample`. Along an axis of size 1, the coordinate is 0.

    Returns:
        `(..., *size, 2)` or `(..., *size, 3)`, in float32, or in float64 if `theta` is.

    Examples:
        >>> mirror = jnp.array([[[-1.0, 0, 0], [0, 1, 0]]])
        >>> grid = jaxops.affine_grid(mirror, size=(1, 4))
        >>> jaxops.grid_sample(jnp.arange(4.0).reshape(1, 1, 4, 1), grid).ravel().tolist()
        [3.0, 2.0, 1.0, 0.0]
    """
    op = "affine_grid"
    theta = checks.float_array(op, "theta", theta)
    if theta.shape[-2:] not in ((2, 3), (3, 4)):
        is_square = theta.shape[-2:] in ((3, 3), (4, 4))
        remedy = " Leave out its last row: theta[..., :-1, :]." if is_square else ""
        checks.refuse_shape(op, "theta", "(..., 2, 3) or (..., 3, 4)", theta.shape, remedy)
    axes, sides = theta.shape[-2], per_axis.spread(size, 1)
    if len(sides) != axes or not all(checks.is_int(side) and side > 0 for side in sides):
        expected = "(H, W)" if axes == 2 else "(D, H, W)"
        raise ValueError(
            f"{op}: for a theta of shape {theta.shape}, size must be {expected}, as positive, "
            f"static ints, with no batch or channel axis; got {size!r}."
        )
    checks.choice(op, "align_corners", align_corners, (False, True))

    theta = whole_items(theta, theta.ndim - 2).astype(checks.working_dtype(theta))
    *columns, grid = jnp.unstack(jnp.expand_dims(theta, range(-2 - axes, -2)), axis=-1)
    # A sum of products and not a matrix product, which a GPU would round to TF32.
    for axis, (column, side) in enumerate(zip(columns, sides[::-1], strict=True)):
        centres = (2 * np.arange(side) + 1 - side) / (max(side - 1, 1) if align_corners else side)
        grid += column * centres.astype(theta.dtype).reshape(-1, *[1] * (axis + 1))
    return grid

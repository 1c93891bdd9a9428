"""The exact bilateral filter, between its native call and the public op."""

import jax
import jax.numpy as jnp

from jaxops._core.invalid import mark_invalid
from jaxops.lattice import calls, filtering, shapes

_OP = "bilateral_filter"


def apply(
    given: shapes.Bilateral, by_place: jax.Array, by_colour: jax.Array, padding: str
) -> jax.Array:
    """`by_place` and `by_colour` are the reciprocals of the sigmas.

    A pixel whose colour is not finite is a *hole*: it is NaN, and no other pixel sees it.
    """
    if 0 in given.x.shape[1:]:
        return given.x
    x, guide = given.x.astype(by_place.dtype), given.guide
    if guide is not None and not guide.shape[-1]:
        guide, by_colour = jnp.zeros_like(x[..., :1]), jnp.zeros(1, by_place.dtype)
    is_hole = ~jnp.isfinite(x if guide is None else guide).all(-1, keepdims=True)
    extent = calls.three_axes(x.shape[1:-1])
    radius = calls.three_axes(tuple(size // 2 for size in given.window), 0)
    margin = (0, 0, 0) if padding == "SAME" else radius

    def planes(array: jax.Array, in_holes: float = 0) -> jax.Array:
        array = jnp.moveaxis(jnp.where(is_hole, in_holes, array), -1, 1)
        array = array.reshape(*array.shape[:2], *extent)
        if padding == "SAME":
            return array
        return jnp.pad(array, [(m, m) for m in (0, 0, *margin)], padding.lower())

    scales = jnp.concatenate([jnp.pad(by_place, (3 - len(by_place), 0)), by_colour])[None]
    sums = calls.window_sums(
        calls.Window(_OP, radius, margin),
        planes(x),
        None if guide is None else planes(guide),
        scales,
        planes(jnp.zeros_like(is_hole, x.dtype), jnp.inf)[:, 0],
        is_hole.any(range(1, x.ndim))[:, None],
    )
    sums = sums[:, :, *(slice(m, m + n) for m, n in zip(margin, extent, strict=True))]
    total, mass = jnp.split(jax.lax.collapse(sums, 2), [x.shape[-1]], 1)
    y = filtering.from_planes(total / filtering.unless_zero(mass), x)
    # This sum is there only to take a hole's NaN back to its own pixel and to the sigmas.
    own = x + scales.sum() + (0 if guide is None else guide.sum(-1, keepdims=True))
    return mark_invalid(_OP, jnp.where(is_hole, own, y), is_hole).astype(given.x.dtype)

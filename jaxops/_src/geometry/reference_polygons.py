"""The mathematics of `reference.py`: convex outlines in plain JAX, on whole arrays at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.core.promotion import standard_promotion


class Hull(NamedTuple):
    indices: jax.Array  # (..., P): the corners in order, then the first again and again
    corners: jax.Array  # (..., P, 2): those points; the repeats make edges of length 0
    size: jax.Array


def cross(a: jax.Array, b: jax.Array) -> jax.Array:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def following(corners: jax.Array) -> jax.Array:
    return jnp.roll(corners, -1, axis=-2)


def ratio(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """0, with no gradient, where `bottom` is 0."""
    return jnp.where(bottom != 0, top / jnp.where(bottom != 0, bottom, 1), 0)


def hull(points: jax.Array) -> Hull:
    """A lower corner's greatest slope from the left is below its least slope to the right."""
    size, fixed = points.shape[-2], jax.lax.stop_gradient(points)
    dx, dy = jnp.moveaxis(fixed[..., None, :, :] - fixed[..., :, None, :], -1, 0)  # [i, j]: j - i
    earlier = jnp.tri(size, k=-1, dtype=bool)
    distinct = ~((dx == 0) & (dy == 0) & earlier).any(-1)
    right = ((dx > 0) | ((dx == 0) & (dy > 0))) & distinct[..., None, :]
    left = ((dx < 0) | ((dx == 0) & (dy < 0))) & distinct[..., None, :]
    slope = jnp.where(dx == 0, jnp.inf, dy / jnp.where(dx == 0, 1, dx))

    def extremes(side: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(side, slope, jnp.inf).min(-1), jnp.where(side, slope, -jnp.inf).max(-1)

    (least_left, most_left), (least_right, most_right) = extremes(left), extremes(right)
    lower = distinct & (~left.any(-1) | ~right.any(-1) | (most_left < least_right))
    upper = distinct & ~lower & (least_left > most_right)
    rank = left.sum(-1)
    order = jnp.argsort(jnp.where(lower, rank, jnp.where(upper, 2 * size - rank, 3 * size)), -1)
    count = (lower | upper).sum(-1, dtype=jnp.int32)
    indices = jnp.where(jnp.arange(size) < count[..., None], order, order[..., :1]).astype(
        jnp.int32
    )
    return Hull(indices, jnp.take_along_axis(points, indices[..., None], -2), count)


def area(corners: jax.Array, solid: jax.Array) -> jax.Array:
    corners = corners - corners[..., :1, :]
    return jnp.where(solid, cross(corners, following(corners)).sum(-1) / 2, 0)


def _depths(own: jax.Array, other: jax.Array) -> jax.Array:
    """[i, j]: how far inside edge j of `other` corner i of `own` is, times the edge's length."""
    edges = (following(other) - other)[..., None, :, :]
    return cross(edges, own[..., :, None, :] - other[..., None, :, :])


def _separates(own: jax.Array, other: jax.Array) -> jax.Array:
    has_length = (following(other) != other).any(-1)
    return ((_depths(own, other) <= 0).all(-2) & has_length).any(-1)


@jax.custom_jvp
def intersection(a: jax.Array, b: jax.Array) -> jax.Array:
    """The area that two convex outlines share.

    With f and g two edges as functions of x on their common range, and s the sign of an edge's
    direction along x, it is the sum over all pairs of -s_f s_g / 2 times the integral of |f - g|.
    """
    p0, p1 = a[..., :, None, :], following(a)[..., :, None, :]
    q0, q1 = b[..., None, :, :], following(b)[..., None, :, :]
    low = jnp.maximum(jnp.minimum(p0, p1), jnp.minimum(q0, q1))[..., 0]
    high = jnp.minimum(jnp.maximum(p0, p1), jnp.maximum(q0, q1))[..., 0]

    def height(start: jax.Array, end: jax.Array, x: jax.Array) -> jax.Array:
        along = ratio(x - start[..., 0], end[..., 0] - start[..., 0])
        return start[..., 1] + along * (end[..., 1] - start[..., 1])

    u, v = (height(p0, p1, x) - height(q0, q1, x) for x in (low, high))
    mean_gap = jnp.where(u * v < 0, ratio(u * u + v * v, jnp.abs(u - v)), jnp.abs(u + v)) / 2
    signs = jnp.sign(p1 - p0)[..., 0] * jnp.sign(q1 - q0)[..., 0]
    total = jnp.where(high > low, signs * mean_gap * (high - low), 0).sum((-2, -1)) / -2
    return jnp.where(_separates(a, b) | _separates(b, a), 0, jnp.maximum(total, 0))


def _swept(own: jax.Array, other: jax.Array, velocity: jax.Array) -> jax.Array:
    """How fast the parts of `own`'s edges that lie in `other` sweep area, as its corners move."""
    near = _depths(own, other)
    far = jnp.roll(near, -1, axis=-2)
    t = ratio(near, near - far)
    t0 = jnp.where(near < 0, jnp.where(far < 0, 1, t), 0).max(-1)
    t1 = jnp.maximum(jnp.where((near >= 0) & (far < 0), t, 1).min(-1), t0)
    w = ((t1**2 - t0**2) / 2)[..., None]
    mean_velocity = w * following(velocity) + ((t1 - t0)[..., None] - w) * velocity
    return cross(mean_velocity, following(own) - own).sum(-1)


@intersection.defjvp
@standard_promotion
def _intersection_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The integral's own derivative would miss vertical edges.
    (a, b), (da, db) = primals, tangents
    value = intersection(a, b)
    return value, jnp.where(value > 0, _swept(a, b, da) + _swept(b, a, db), 0)


def box_corners(boxes: jax.Array) -> jax.Array:
    """From the centre."""
    signs = jnp.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], boxes.dtype)
    u, v = jnp.moveaxis(signs * jnp.abs(boxes[..., None, 2:4]) / 2, -1, 0)
    cos, sin = jnp.cos(boxes[..., 4:]), jnp.sin(boxes[..., 4:])
    return jnp.stack([cos * u - sin * v, sin * u + cos * v], -1)


def least_rectangle(points: jax.Array, angle_range: str) -> jax.Array:
    """As a box."""
    outline = hull(points)
    origin = jax.lax.stop_gradient(outline.corners[..., :1, :])
    corners = outline.corners - origin
    edges = following(corners) - corners
    real = (edges != 0).any(-1)
    edges = jnp.where(real[..., None], edges, jnp.array([1, 0], edges.dtype))

    def spans(edges: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For edges (..., E, 2): their directions, and the least and greatest (along, across)."""
        axes = edges / jnp.linalg.norm(edges, axis=-1, keepdims=True)
        axis, corner = axes[..., :, None, :], corners[..., None, :, :]
        places = jnp.stack([(axis * corner).sum(-1), cross(axis, corner)], -1)
        return axes, places.min(-2), places.max(-2)

    _, low, high = spans(edges)
    best = jnp.where(real, (high - low).prod(-1), jnp.inf).argmin(-1)
    axis, low, high = (
        v[..., 0, :] for v in spans(jnp.take_along_axis(edges, best[..., None, None], -2))
    )
    middle, (w, h) = (low + high) / 2, jnp.moveaxis(high - low, -1, 0)
    centre = origin[..., 0, :] + middle[..., :1] * axis
    centre += middle[..., 1:] * jnp.stack([-axis[..., 1], axis[..., 0]], -1)
    h = jnp.where(outline.size > 2, h, 0)

    angle, quarter = jnp.arctan2(axis[..., 1], axis[..., 0]), jnp.pi / 2
    if angle_range == "oc":
        turns = -jnp.floor(angle / quarter)
    else:
        start, upright = {"le90": -quarter, "le135": -quarter / 2}[angle_range], (w < h) * 1.0
        turns = upright - 2 * jnp.floor((angle + upright * quarter - start) / (2 * quarter))
        turns = jnp.where(w == h, -jnp.floor(angle / quarter + 0.5), turns)
    w, h = jnp.where(turns % 2 == 1, jnp.stack([h, w]), jnp.stack([w, h]))
    return jnp.concatenate([centre, jnp.stack([w, h, angle + turns * quarter], -1)], -1)

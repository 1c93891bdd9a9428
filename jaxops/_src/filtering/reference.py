"""The lattice ops in plain JAX. They share only their argument checks with the native ops.

Vertices are found by sorting, so time follows the capacity. These leave out the native ops'
extremes: a NaN result sends back no gradient, and many points on one vertex lose accuracy.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.promotion import standard_promotion
from jaxops._src.filtering import arguments
from jaxops._src.filtering.records import CRFParams, Floats, Layout, PermutohedralLattice

_LAST = np.iinfo(np.int32).max  # a key that sorts after every real one


@standard_promotion
def permutohedral_lattice(
    features: ArrayLike, mask: ArrayLike | None = None, *, capacity: int | None = None
) -> PermutohedralLattice:
    """`jaxops.permutohedral_lattice` in plain JAX, for this module's filter."""
    return _given(*arguments.check_features("permutohedral_lattice", features, mask, capacity))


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
    """`jaxops.permutohedral_filter` in plain JAX."""
    op = "permutohedral_filter"
    values, features = arguments.check_filter(
        values, features, mask, normalization, capacity, return_overflow=return_overflow
    )
    if not isinstance(features, PermutohedralLattice):
        features = _given(*arguments.check_features(op, features, mask, capacity, values))
    elif "weights" not in features._arrays:
        raise TypeError(f"{op}: build the lattice with jaxops.reference too.")
    result = _finished(_filter(features, normalization)(_rows(values, features)), values, features)
    return (result, features.overflow) if return_overflow else result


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
    """`jaxops.dense_crf` in plain JAX."""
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
    checked, lattices = scene.params, _crf_lattices(scene)
    bilateral, gaussian = (_filter(lattice, normalization) for lattice in lattices)
    given = _rows(logits, lattices[0])
    takes_part = True if scene.mask is None else jax.lax.collapse(scene.mask, 1)[..., None]
    unary = jnp.where(takes_part, given, 0)

    def iterate(_: jax.Array, z: jax.Array) -> jax.Array:
        q = jax.nn.softmax(z)
        message = checked.bilateral_weight[None, None] * bilateral(q)
        message += checked.gaussian_weight[None, None] * gaussian(q)
        if checked.compatibility is not None:
            message = jnp.matmul(
                message, checked.compatibility, precision=jax.lax.Precision.HIGHEST
            )
        return unary + message

    z = jax.lax.fori_loop(0, num_iterations, jax.checkpoint(iterate), unary)
    z = jnp.where(takes_part, z, given)
    result = _finished(z if return_logits else jax.nn.softmax(z), logits, *lattices)
    return (result, lattices[0].overflow | lattices[1].overflow) if return_overflow else result


@standard_promotion
def dense_crf_num_vertices(
    image: ArrayLike,
    params: CRFParams = CRFParams(),
    spacing: Floats | None = None,
    mask: ArrayLike | None = None,
    *,
    capacity: int | tuple[int | None, int | None] | None = None,
) -> jax.Array:
    """`jaxops.dense_crf_num_vertices` in plain JAX."""
    scene = arguments.check_scene("dense_crf_num_vertices", image, params, spacing, mask, capacity)
    return jnp.stack([lattice.num_vertices for lattice in _crf_lattices(scene)], 1)


@standard_promotion
def bilateral_filter(
    x: ArrayLike,
    spatial_sigma: Floats,
    color_sigma: Floats,
    guide: ArrayLike | None = None,
    *,
    method: str = "exact",
    kernel_size: int | tuple[int, ...] | None = None,
    padding: str = "SAME",
    capacity: int | None = None,
    return_overflow: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`jaxops.bilateral_filter` in plain JAX."""
    x, guide, spatial_sigma, color_sigma, window, layout = arguments.check_bilateral(
        x,
        spatial_sigma,
        color_sigma,
        guide,
        method,
        kernel_size,
        padding,
        capacity,
        return_overflow=return_overflow,
    )
    values = x.astype(color_sigma.dtype)
    colours = values if guide is None else guide
    if layout is None:
        by_place, colours = _per(1, spatial_sigma), _in_sigmas(colours, color_sigma)
        result = _exact(values, colours, by_place, window, padding).astype(x.dtype) if x.size else x
        overflow = jnp.zeros(x.shape[:1], bool)
    else:
        colours = _in_sigmas(_recentred(colours, color_sigma, None), color_sigma)
        lattice = _lattice(
            jnp.concatenate([colours, _places(x, _per(1, spatial_sigma)[None])], -1), None, layout
        )
        result, overflow = (
            _finished(_filter(lattice, "row")(_rows(x, lattice)), x, lattice),
            lattice.overflow,
        )
    return (result, overflow) if return_overflow else result


def _per(top: jax.Array | float, sigma: jax.Array) -> jax.Array:
    return jnp.where((sigma > 0) & (top > 0), top / sigma, jnp.nan)


def _recentred(colours: jax.Array, sigma: ArrayLike, mask: jax.Array | None) -> jax.Array:
    """Moves each axis on which all live points are over 2^19 sigmas to one side of 0."""
    fixed, points = jax.lax.stop_gradient(colours), tuple(range(1, colours.ndim - 1))
    is_live = jnp.isfinite(fixed).all(-1) & (True if mask is None else mask)
    far = 2**19 * jnp.broadcast_to(jax.lax.stop_gradient(sigma), colours.shape[-1:])
    for side in (1, -1):
        least = (side * fixed).min(points, keepdims=True, where=is_live[..., None], initial=np.inf)
        moves = (least > jax.lax.broadcast_to_rank(far, least.ndim)) & jnp.isfinite(least)
        colours -= jnp.where(moves, side * least, 0)
    return colours


def _given(features: jax.Array, mask: jax.Array | None, layout: Layout) -> PermutohedralLattice:
    return _lattice(_recentred(features, 1, mask), mask, layout)


def _in_sigmas(colours: jax.Array, sigma: jax.Array) -> jax.Array:
    """One that is not finite stays out of the product, or 0 times it would be sigma's gradient."""
    is_finite, sigma = jnp.isfinite(colours), jax.lax.broadcast_to_rank(sigma, colours.ndim)
    return jnp.where(is_finite, jnp.where(is_finite, colours, 0) * _per(1, sigma), colours)


def _places(like: jax.Array, scales: jax.Array) -> jax.Array:
    """Each point's indices, times `(1 or B, n)` scales."""
    shape = like.shape[1:-1]
    places = jnp.stack(jnp.indices(shape, scales.dtype), -1) * jnp.expand_dims(
        scales, range(1, len(shape) + 1)
    )
    return jnp.broadcast_to(places, (*like.shape[:-1], len(shape)))


def _crf_lattices(scene: arguments.Scene) -> tuple[PermutohedralLattice, PermutohedralLattice]:
    image, params = scene.image, scene.params
    places = _places(image, _per(scene.spacing, params.bilateral_spatial_sigma[None]))
    image = _recentred(image, params.bilateral_color_sigma, scene.mask)
    features = jnp.concatenate([places, _in_sigmas(image, params.bilateral_color_sigma)], -1)
    mask = jnp.isfinite(features).all(-1) & (True if scene.mask is None else scene.mask)
    places = _places(image, _per(scene.spacing, params.gaussian_spatial_sigma[None]))
    return _lattice(features, scene.mask, scene.bilateral), _lattice(places, mask, scene.gaussian)


def _simplices(features: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """For `(N, D)` features: D entries of each corner's key, and its weight; all `(D+1, N)`."""
    size = features.shape[1] + 1
    c = [features[:, i] * math.sqrt(2 / (3 * (i + 1) * (i + 2))) for i in range(size - 1)]
    tail, coordinates = jnp.zeros_like(c[0]), []
    for j in range(size - 1, 0, -1):
        coordinates.append(tail - j * c[j - 1])
        tail += c[j - 1]
    u = jnp.stack([tail, *coordinates[::-1]])
    q = jnp.ceil(u - 0.5).astype(jnp.int32)
    r, k = u - q.astype(u.dtype), jnp.arange(size, dtype=jnp.int32)[:, None]
    ahead = sum(
        ((own > r) | ((own == r) & (i < k))).astype(jnp.int32) for i, own in enumerate(r[:, None])
    )
    turns, p = jnp.divmod(ahead + q.sum(0, jnp.int32, keepdims=True), size)
    q, r = q - turns, r + turns.astype(r.dtype)
    y = functools.reduce(jnp.add, (jnp.where(p[j, None] == k, r[j, None], 0) for j in range(size)))
    weights = jnp.concatenate([1 - y[:1] + y[-1:], (y[:-1] - y[1:])[::-1]])
    return [
        size * (q[j, None] - (p[j, None] > size - 1 - k).astype(jnp.int32)) + k
        for j in range(size - 1)
    ], weights


def _find(table: jax.Array, keys: jax.Array) -> jax.Array:
    """The place of each `(D, M)` key among the sorted `(D, V)` ones, or V."""
    size = table.shape[1]

    def narrow(bit: jax.Array, before: jax.Array) -> jax.Array:
        trial = before + (1 << size.bit_length() - 1 - bit).astype(jnp.int32)
        probe, less = table[:, jnp.minimum(trial, size) - 1], jnp.zeros(trial.shape, bool)
        for a, b in zip(probe[::-1], keys[::-1], strict=True):
            less = (a < b) | ((a == b) & less)
        return jnp.where(less & (trial <= size), trial, before)

    place = jax.lax.fori_loop(0, size.bit_length(), narrow, jnp.zeros_like(keys[0]))
    return jnp.where((table[:, jnp.minimum(place, size - 1)] == keys).all(0), place, size)


def _build(capacity: int, features: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    dims = features.shape[1]
    near, finite = (jnp.abs(features) <= 2**20).all(1), jnp.isfinite(features).all(1)
    joins = mask & near
    entries, weights = _simplices(jnp.where(joins[:, None], features, 0))
    # One more key, so that there is always one.
    keys = jnp.stack([jnp.append(jnp.where(joins, entry, _LAST), _LAST) for entry in entries])

    def sort_by(order: jax.Array, entry: jax.Array) -> tuple[jax.Array, None]:
        return jax.lax.sort((entry[order], order), num_keys=1, is_stable=True)[1], None

    order, _ = jax.lax.scan(sort_by, jnp.arange(keys.shape[1], dtype=jnp.int32), keys, reverse=True)
    keys = keys[:, order]
    is_new = jnp.append(True, (keys[:, 1:] != keys[:, :-1]).any(0))
    number = jnp.cumsum(is_new, dtype=jnp.int32) - 1
    vertex = jnp.where(keys[0] == _LAST, capacity, number)
    table = (
        jnp.full((dims, capacity), _LAST)
        .at[:, jnp.where(is_new, vertex, capacity)]
        .set(keys, mode="drop")
    )
    vertices = (
        jnp.zeros_like(order).at[order].set(vertex, unique_indices=True)[:-1].reshape(weights.shape)
    )

    steps = (1 - (dims + 1) * np.eye(dims + 1, dims, dtype=np.int32))[..., None]
    after = jax.lax.map(lambda step: _find(table, table + step), steps)
    after = jnp.where(table[0] == _LAST, capacity, after)
    before = jax.vmap(
        lambda a: (
            jnp.full_like(a, capacity).at[a].set(jnp.arange(capacity, dtype=a.dtype), mode="drop")
        )
    )(after)
    left_out = (mask & ~near).sum(dtype=jnp.int32)
    return (
        number[-1],
        left_out,
        vertices,
        weights,
        after,
        before,
        joins,
        mask & finite & ~near,
        mask & ~finite,
    )


def _lattice(features: jax.Array, mask: jax.Array | None, layout: Layout) -> PermutohedralLattice:
    features = jax.lax.collapse(features, 1, -1)
    mask = jnp.ones(features.shape[:2], bool) if mask is None else jax.lax.collapse(mask, 1)
    count, left_out, *arrays = jax.vmap(functools.partial(_build, layout.capacity))(features, mask)
    names = ("vertices", "weights", "after", "before", "joins", "far", "bad")
    return PermutohedralLattice(
        jnp.minimum(count, layout.capacity + 1),
        count > layout.capacity,
        left_out,
        dict(zip(names, arrays, strict=True)),
        layout,
    )


def _unnormalised(lattice: dict[str, jax.Array], values: jax.Array) -> jax.Array:
    """For one item's `(N, C)` values."""
    (corners, capacity), joins = lattice["after"].shape, lattice["joins"][:, None]
    weights, vertices = lattice["weights"][..., None], lattice["vertices"]

    def read(table: jax.Array, index: jax.Array) -> jax.Array:
        return table.at[index].get(mode="fill", fill_value=0)

    def blur(table: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return table / 2 + (read(table, pair[0]) + read(table, pair[1])) / 4, None

    table = jnp.zeros((capacity, values.shape[1]), values.dtype)
    table = table.at[vertices].add(weights * jnp.where(joins, values, 0), mode="drop")
    table, _ = jax.lax.scan(blur, table, (lattice["after"], lattice["before"]))
    alpha = math.sqrt(corners) * (4 * math.pi / 3) ** ((corners - 1) / 2)
    sliced = alpha * (weights * read(table, vertices)).sum(0)
    return jnp.where(joins, sliced, jnp.where(lattice["far"][:, None], values, 0))


def _filter(lattice: PermutohedralLattice, normalization: str) -> Callable[[jax.Array], jax.Array]:
    """A function of `(B, N, C)` values."""
    apply = functools.partial(jax.vmap(_unnormalised), lattice._arrays)
    if normalization == "none":
        return apply
    mass = apply(jnp.ones_like(lattice._arrays["weights"][:, 0, :, None]))
    mass = jnp.where(mass == 0, 1, mass)
    if normalization == "row":
        return lambda values: apply(values) / mass
    return lambda values: apply(values / jnp.sqrt(mass)) / jnp.sqrt(mass)


def _rows(array: jax.Array, lattice: PermutohedralLattice) -> jax.Array:
    return jax.lax.collapse(array, 1, -1).astype(lattice._arrays["weights"].dtype)


def _finished(rows: jax.Array, like: jax.Array, *lattices: PermutohedralLattice) -> jax.Array:
    for lattice in lattices:
        rows = jnp.where(
            (lattice._arrays["bad"] | lattice.overflow[:, None])[..., None], jnp.nan, rows
        )
    return rows.reshape(like.shape).astype(like.dtype)


def _exact(
    x: jax.Array, colours: jax.Array, by_place: jax.Array, window: tuple[int, ...], padding: str
) -> jax.Array:
    """One row of taps at a time, which XLA fuses into a pass."""
    shape, radii = x.shape[1:-1], [size // 2 for size in window]
    widths, mode = (
        [(r, r) for r in (0, *radii, 0)],
        "constant" if padding == "SAME" else padding.lower(),
    )
    is_real = jnp.isfinite(colours).all(-1, keepdims=True)
    x, colours = jnp.where(is_real, x, 0), jnp.where(is_real, colours, 0)
    padded = [jnp.pad(array, widths, mode) for array in (x, colours, is_real)]

    @jax.checkpoint
    def sums(corner: jax.Array) -> tuple[jax.Array, jax.Array]:
        total, mass = jnp.zeros_like(x), jnp.zeros_like(x[..., :1])
        for tap in (
            corner + step * (np.arange(len(shape)) == len(shape) - 1) for step in range(window[-1])
        ):
            start = jnp.pad(tap, 1)
            value, colour, inside = (
                jax.lax.dynamic_slice(a, start, (a.shape[0], *shape, a.shape[-1])) for a in padded
            )
            distance = (((tap - np.array(radii)).astype(x.dtype) * by_place) ** 2).sum() + (
                (colour - colours) ** 2
            ).sum(-1, keepdims=True)
            h = jnp.where(inside & is_real, jnp.exp(-distance / 2), 0)
            total, mass = total + h * value, mass + h
        return total, mass

    corners = np.argwhere(np.ones((*window[:-1], 1)))
    zeros = jnp.zeros_like(x), jnp.zeros_like(x[..., :1])
    (total, mass), _ = jax.lax.scan(
        lambda held, corner: (jax.tree.map(jnp.add, held, sums(corner)), None), zeros, corners
    )
    return jnp.where(is_real, total / jnp.where(is_real, mass, 1), jnp.nan)

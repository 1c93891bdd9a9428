"""The bilateral filter: exactly, over a window, or approximately, on a lattice.

xla_ffi/filtering/bilateral/params.h has the formulas of the exact filter.
"""

import dataclasses
import math
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core.autodiff import differentiable
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.invalid import mark_invalid
from jaxops._src.core.op import NativeOp, by_axis, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.reductions import two_stage_sum_scratch
from jaxops._src.core.scratch import ScratchParts, ceil_div
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.filtering import arguments, reference
from jaxops._src.filtering.permutohedral.filter import filter_values
from jaxops._src.filtering.permutohedral.lattice import build_lattice
from jaxops._src.filtering.planes import from_planes, scale_of, three_axes, unless_zero
from jaxops._src.filtering.records import Floats

_OP = "bilateral_filter"
_GROUP = 4  # channels that one thread works out, as `kGroup` there


def _linear_arguments(
    x: object, spatial_sigma: object, color_sigma: object, guide: object = None, **options: object
) -> tuple[str, ...]:
    """Without a guide, x also decides the weights."""
    return () if guide is None else ("x",)


@overload
def bilateral_filter(
    x: ArrayLike,
    spatial_sigma: Floats,
    color_sigma: Floats,
    guide: ArrayLike | None = ...,
    *,
    method: str = ...,
    kernel_size: int | tuple[int, ...] | None = ...,
    padding: str = ...,
    capacity: int | None = ...,
    return_overflow: Literal[False] = ...,
) -> jax.Array: ...
@overload
def bilateral_filter(
    x: ArrayLike,
    spatial_sigma: Floats,
    color_sigma: Floats,
    guide: ArrayLike | None = ...,
    *,
    method: str = ...,
    kernel_size: int | tuple[int, ...] | None = ...,
    padding: str = ...,
    capacity: int | None = ...,
    return_overflow: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def bilateral_filter(
    x: ArrayLike,
    spatial_sigma: Floats,
    color_sigma: Floats,
    guide: ArrayLike | None = ...,
    *,
    method: str = ...,
    kernel_size: int | tuple[int, ...] | None = ...,
    padding: str = ...,
    capacity: int | None = ...,
    return_overflow: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
@with_all_derivatives(reference.bilateral_filter, linear_in=_linear_arguments)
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
    given = arguments.check_bilateral(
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
    by_place, by_colour = (
        scale_of(op, 1, sigma) for sigma in (given.spatial_sigma, given.color_sigma)
    )
    if given.layout is None:
        result, overflow = (
            _filter_exactly(given, by_place, by_colour, padding),
            jnp.zeros_like(given.x, bool, given.x.shape[:1]),
        )
    else:
        x = given.x.astype(by_place.dtype)  # once, so that its two gradients are added wide
        colours = x if given.guide is None else given.guide
        lattice = build_lattice(
            op, given.layout, colours, jnp.concatenate([by_colour, by_place])[None], None
        )
        result = filter_values(op, lattice, x, "row").astype(given.x.dtype)
        overflow = lattice.overflow
    return (result, overflow) if return_overflow else result


def _filter_exactly(
    given: arguments.Bilateral, by_place: jax.Array, by_colour: jax.Array, padding: str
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
    extent = three_axes(x.shape[1:-1])
    radius = three_axes(tuple(size // 2 for size in given.window), 0)
    margin = (0, 0, 0) if padding == "SAME" else radius

    def planes(array: jax.Array, in_holes: float = 0) -> jax.Array:
        array = jnp.moveaxis(jnp.where(is_hole, in_holes, array), -1, 1)
        array = array.reshape(*array.shape[:2], *extent)
        if padding == "SAME":
            return array
        return jnp.pad(array, [(m, m) for m in (0, 0, *margin)], padding.lower())

    scales = jnp.concatenate([jnp.pad(by_place, (3 - len(by_place), 0)), by_colour])[None]
    operands = _Operands(
        x=planes(x),
        guide=None if guide is None else planes(guide),
        scales=scales,
        hole_distances=planes(jnp.zeros_like(is_hole, x.dtype), jnp.inf)[:, 0],
        has_holes=is_hole.any(range(1, x.ndim))[:, None],
    )
    sums = _differentiable_sums(_WindowSums(_OP, radius, margin), operands)
    sums = sums[:, :, *(slice(m, m + n) for m, n in zip(margin, extent, strict=True))]
    total, mass = jnp.split(jax.lax.collapse(sums, 2), [x.shape[-1]], 1)
    y = from_planes(total / unless_zero(mass), x)
    # This sum is there only to take a hole's NaN back to its own pixel and to the sigmas.
    own = x + scales.sum() + (0 if guide is None else guide.sum(-1, keepdims=True))
    return mark_invalid(_OP, jnp.where(is_hole, own, y), is_hole).astype(given.x.dtype)


class _Operands(NamedTuple):
    x: jax.Array  # (C, Z, Y, X)
    guide: jax.Array | None
    scales: jax.Array  # of the three axes, and then of the colours
    hole_distances: jax.Array  # 0 for each pixel, or infinity to leave it out
    has_holes: jax.Array  # (1,): without it, those are not read


class _Sums(NamedTuple):
    sums: jax.Array  # the weighted sums of x, and then the sum of the weights


@dataclasses.dataclass(frozen=True)
class _WindowSums(NativeOp[_Operands, _Sums]):
    target = "jaxops_lattice_window_fwd_v2"
    radius: Shape
    margin: Shape  # of padding

    def attributes(self) -> dict[str, int]:
        return by_axis("zyx", radius=self.radius, margin=self.margin)

    def result_types(self, operands: _Operands) -> _Sums:
        channels, *extent = operands.x.shape
        return _Sums(item_type((channels + 1, *extent), operands.x.dtype))


class _BackwardOperands(NamedTuple):
    x: jax.Array
    guide: jax.Array | None
    scales: jax.Array
    cotangent: jax.Array
    hole_distances: jax.Array
    has_holes: jax.Array


class _BackwardResults(NamedTuple):
    moments: jax.Array  # for each group of channels: of the three axes, and of its colours
    d_x: jax.Array
    d_guide: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _WindowSumsBackward(NativeOp[_BackwardOperands, _BackwardResults]):
    target = "jaxops_lattice_window_bwd_v2"
    forward: _WindowSums

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes()

    def result_types(self, operands: _BackwardOperands) -> _BackwardResults:
        x, guide = operands.x, operands.guide
        groups = ceil_div(max(x.shape[0], 0 if guide is None else guide.shape[0]), _GROUP)
        return _BackwardResults(item_type((groups, 3 + _GROUP), x.dtype), x, guide)

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        pixels = math.prod(operands.x.shape[1:])
        return two_stage_sum_scratch(math.prod(batch), pixels, self.result_types(operands).moments)


def _forward(op: _WindowSums, operands: _Operands) -> jax.Array:
    return call(op, operands).sums


def _backward(
    op: _WindowSums, _: NeedsGrad, cotangent: jax.Array, operands: _Operands
) -> Gradients:
    given = _BackwardOperands(cotangent=cotangent, **operands._asdict())
    moments, d_x, d_guide = call(_WindowSumsBackward(op.name, op), given)
    by_colour = jax.lax.collapse(moments[:, :, 3:], 1)[:, : operands.scales.shape[1] - 3]
    d_scales = -operands.scales / 2 * jnp.concatenate([moments[:, 0, :3], by_colour], 1)
    return {"x": d_x, "guide": d_guide, "scales": d_scales}


_differentiable_sums = differentiable(_forward, _backward)

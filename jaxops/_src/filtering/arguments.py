"""Checks the arguments of the lattice ops."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.sharding import whole_items
from jaxops._src.core.types import Shape
from jaxops._src.filtering.permutohedral import memory, origins
from jaxops._src.filtering.records import CRFParams, Floats, Layout, PermutohedralLattice

MAX_DIMS = 32
MAX_ENTRIES = 2**31 - 1  # corners of all the points of an item
MAX_TAPS = MAX_CHANNELS = 2**24
NORMALIZATIONS = ("row", "symmetric", "none")


# One limit on the vertices of both lattices of a CRF, or the bilateral's and the Gaussian's.
Capacities: TypeAlias = int | tuple[int | None, int | None] | None


class CheckedParams(NamedTuple):
    """`CRFParams` as arrays: a weight for each class, and a sigma for each axis or channel."""

    bilateral_weight: jax.Array
    gaussian_weight: jax.Array
    bilateral_spatial_sigma: jax.Array
    bilateral_color_sigma: jax.Array
    gaussian_spatial_sigma: jax.Array
    compatibility: jax.Array | None


class Scene(NamedTuple):
    """What a CRF's lattices are built from, in the working dtype."""

    image: jax.Array
    mask: jax.Array | None
    spacing: jax.Array  # (1 or B, n)
    params: CheckedParams
    bilateral: Layout
    gaussian: Layout


class Bilateral(NamedTuple):
    """A call of `bilateral_filter`. The guide and the sigmas have the working dtype."""

    x: jax.Array
    guide: jax.Array | None
    spatial_sigma: jax.Array
    color_sigma: jax.Array
    window: tuple[int, ...]  # for "exact"
    layout: Layout | None  # for "lattice"


def check_features(
    op: str, features: ArrayLike, mask: ArrayLike | None, capacity: int | None, *others: jax.Array
) -> tuple[jax.Array, jax.Array | None, Layout]:
    given, features = features, _real_array(op, "features", features)
    if (
        features.ndim < 3
        or not isinstance(features.shape[-1], int)
        or not 1 <= features.shape[-1] <= MAX_DIMS
    ):
        checks.refuse_shape(
            op, "features", f"(B, *S, D), with D from 1 to {MAX_DIMS}", features.shape
        )
    layout = _layout(op, features.shape[1:-1], features.shape[-1], capacity)
    checked_mask = _check_mask(op, mask, features.shape[:-1])
    features = _real_array(op, "features", origins.before_narrowing(given, 1, mask))
    return features.astype(checks.working_dtype(features, *others)), checked_mask, layout


def check_filter(
    values: ArrayLike,
    features: ArrayLike | PermutohedralLattice,
    mask: ArrayLike | None,
    normalization: str,
    capacity: int | None,
    *,
    return_overflow: bool,
) -> tuple[jax.Array, Any]:
    """The values and features. An array of features is left to `check_features`."""
    op = "permutohedral_filter"
    values = whole_items(checks.float_array(op, "values", values))
    if isinstance(features, PermutohedralLattice):
        if mask is not None or capacity is not None:
            raise ValueError(
                f"{op}: a built lattice has its mask and capacity, so both must be None."
            )
        points = (*features.num_vertices.shape, *features._layout.shape)
    else:
        points = _real_array(op, "features", features).shape[:-1]
    if values.ndim < 3 or values.shape[:-1] != points:
        first = (
            values.ndim > 2
            and not isinstance(features, PermutohedralLattice)
            and _agree_channels_first(values.shape, np.shape(features))
        )
        wanted = f"(B, *S, C), where the features' (B, *S) is {points}"
        checks.refuse_shape(
            op, "values", wanted, values.shape, checks.channels_first("values") if first else ""
        )
    _check_channels(op, "values", values)
    checks.choice(op, "normalization", normalization, NORMALIZATIONS)
    checks.choice(op, "return_overflow", return_overflow, (False, True))
    return values, features


def check_scene(
    op: str,
    image: ArrayLike,
    params: CRFParams,
    spacing: Floats | None,
    mask: ArrayLike | None,
    capacity: Capacities,
    *others: jax.Array,
) -> Scene:
    given_image, given_params, given_spacing = image, params, 1.0 if spacing is None else spacing
    image = _check_image(op, "image", _real_array(op, "image", image))
    if not isinstance(params, CRFParams):
        raise TypeError(f"{op}: params must be a jaxops.CRFParams, got {type(params).__name__}.")
    batch, *shape, colours = image.shape
    axes, dtype = len(shape), checks.working_dtype(image, *others)
    params = params._replace(
        bilateral_spatial_sigma=check_sigma(
            op, "bilateral_spatial_sigma", params.bilateral_spatial_sigma, axes, dtype
        ),
        bilateral_color_sigma=check_sigma(
            op, "bilateral_color_sigma", params.bilateral_color_sigma, colours, dtype
        ),
        gaussian_spatial_sigma=check_sigma(
            op, "gaussian_spatial_sigma", params.gaussian_spatial_sigma, axes, dtype
        ),
    )
    spacing = _positive(op, "spacing", given_spacing, dtype, (), (axes,), (batch, axes))
    spacing = spacing if spacing.ndim == 2 else jnp.broadcast_to(spacing, (1, axes))
    pair = per_axis.spread(capacity, 2)
    if len(pair) != 2:
        raise ValueError(f"{op}: capacity must be None, a static int or a pair, got {capacity!r}.")
    bound = _grid_bound(shape, given_spacing, given_params.gaussian_spatial_sigma)
    layouts = [
        _layout(op, tuple(shape), axes + colours, pair[0])._replace(axes=axes),
        _layout(op, tuple(shape), axes, pair[1], bound)._replace(axes=axes),
    ]
    checked_mask = _check_mask(op, mask, image.shape[:-1])
    image = origins.before_narrowing(given_image, given_params.bilateral_color_sigma, mask)
    image = _real_array(op, "image", image).astype(dtype)
    return Scene(image, checked_mask, spacing, CheckedParams._make(params), *layouts)


def _grid_bound(shape: list[int], spacing: Floats | None, sigma: Floats) -> float:
    """On the vertices of the Gaussian lattice, which does not depend on the image."""
    if not checks.is_concrete((spacing, sigma)):
        return math.inf
    with np.errstate(all="ignore"):
        steps = np.asarray(spacing, np.float64) / np.asarray(sigma, np.float64)
        bound = memory.grid_vertices(shape, np.atleast_2d(steps).max(0, initial=0))
    return math.inf if math.isnan(bound) else bound


def check_crf(
    logits: ArrayLike,
    image: ArrayLike,
    params: CRFParams,
    spacing: Floats | None,
    mask: ArrayLike | None,
    num_iterations: int,
    normalization: str,
    capacity: Capacities,
    **flags: bool,
) -> tuple[jax.Array, Scene]:
    """The weights come as `(K,)`."""
    op = "dense_crf"
    logits = _check_image(op, "logits", checks.float_array(op, "logits", logits))
    _check_alike(op, "logits", logits, "image", _real_array(op, "image", image))
    classes = logits.shape[-1]
    if classes < 2:
        remedy = " For one logit z, pass the two classes [0, z]." if classes else ""
        checks.refuse_shape(op, "logits", "(B, *S, K) with K at least 2", logits.shape, remedy)
    check_crf_options(op, num_iterations, normalization, **flags)
    scene = check_scene(op, image, params, spacing, mask, capacity, logits)
    return logits, scene._replace(
        params=check_couplings(op, scene.params, classes, scene.image.dtype)
    )


def check_crf_options(op: str, num_iterations: int, normalization: str, **flags: bool) -> None:
    if not checks.is_int(num_iterations) or num_iterations < 0:
        raise ValueError(
            f"{op}: num_iterations must be a static int of 0 or more, got {num_iterations!r}."
        )
    checks.choice(op, "normalization", normalization, NORMALIZATIONS)
    for name, flag in flags.items():
        checks.choice(op, name, flag, (False, True))


def check_couplings(
    op: str, params: CRFParams | CheckedParams, classes: int, dtype: DTypeLike
) -> CheckedParams:
    def weight(name: str) -> jax.Array:
        return jnp.broadcast_to(
            _parameter(op, name, getattr(params, name), dtype, (), (classes,)), (classes,)
        )

    matrix = params.compatibility
    return CheckedParams._make(params)._replace(
        bilateral_weight=weight("bilateral_weight"),
        gaussian_weight=weight("gaussian_weight"),
        compatibility=None
        if matrix is None
        else _parameter(op, "compatibility", matrix, dtype, (classes, classes)),
    )


def check_bilateral(
    x: ArrayLike,
    spatial_sigma: Floats,
    color_sigma: Floats,
    guide: ArrayLike | None,
    method: str,
    kernel_size: int | tuple[int, ...] | None,
    padding: str,
    capacity: int | None,
    *,
    return_overflow: bool,
) -> Bilateral:
    op, given_guide = "bilateral_filter", guide
    x = _check_image(op, "x", checks.float_array(op, "x", x))
    if guide is not None:
        guide = _real_array(op, "guide", guide)
        _check_alike(op, "x", x, "guide", guide)
        _check_channels(op, "guide", guide)
    check_method(op, method, kernel_size, padding, capacity)
    checks.choice(op, "return_overflow", return_overflow, (False, True))
    shape, colours = x.shape[1:-1], (x if guide is None else guide).shape[-1]
    dtype = checks.working_dtype(x, x if guide is None else guide)
    sigmas = (
        check_sigma(op, "spatial_sigma", spatial_sigma, len(shape), dtype),
        check_sigma(op, "color_sigma", color_sigma, colours, dtype),
    )
    if given_guide is not None:
        guide = origins.before_narrowing(given_guide, color_sigma, None)
        guide = _real_array(op, "guide", guide).astype(dtype)
    if method == "lattice":
        layout = _layout(op, shape, len(shape) + colours, capacity)
        return Bilateral(x, guide, *sigmas, (), layout._replace(axes=len(shape), colour_first=True))

    window = check_window(
        op, default_window(op, spatial_sigma) if kernel_size is None else kernel_size, len(shape)
    )
    padded = [
        side + (0 if padding == "SAME" else size - 1)
        for side, size in zip(shape, window, strict=True)
    ]
    if math.prod(padded) > MAX_ENTRIES or max(padded) > 2**30:
        checks.refuse_shape(
            op, "x", "under 2**31 pixels an item and 2**30 a side, with its padding", x.shape
        )
    return Bilateral(x, guide, *sigmas, window, None)


def check_method(
    op: str,
    method: str,
    kernel_size: int | tuple[int, ...] | None,
    padding: str,
    capacity: int | None,
) -> None:
    checks.choice(op, "method", method, ("exact", "lattice"))
    checks.choice(op, "padding", padding, ("SAME", "EDGE", "REFLECT"))
    if method == "exact" and capacity is not None:
        raise ValueError(f'{op}: capacity is for method="lattice"; leave it None.')
    if method == "lattice" and (kernel_size is not None or padding != "SAME"):
        raise ValueError(f'{op}: kernel_size and padding are for method="exact"; leave them out.')


def default_window(op: str, spatial_sigma: Floats) -> int | tuple[int, ...]:
    if not checks.is_concrete(spatial_sigma):
        raise ValueError(f"{op}: a traced spatial_sigma needs an explicit kernel_size.")
    with np.errstate(over="ignore"):
        sides = np.ceil(np.float32(5) * np.asarray(spatial_sigma).astype(np.float32))
    if not (sides <= MAX_TAPS).all():
        raise ValueError(f"{op}: spatial_sigma {spatial_sigma} needs an explicit kernel_size.")
    # A window of one pixel would filter nothing, and so give the sigmas no gradient.
    sides = np.maximum(sides, 3)
    return tuple(int(side) | 1 for side in sides) if sides.ndim else int(sides) | 1


def check_window(op: str, kernel_size: int | tuple[int, ...] | None, axes: int) -> tuple[int, ...]:
    sizes = per_axis.spread(kernel_size, axes)
    if len(sizes) != axes or not all(
        checks.is_int(size) and size > 0 and size % 2 for size in sizes
    ):
        raise ValueError(
            f"{op}: kernel_size must be an odd, static int or {axes} of them, got {kernel_size!r}."
        )
    window = tuple(map(int, sizes))
    if math.prod(window) > MAX_TAPS:
        raise ValueError(
            f'{op}: a kernel_size of {window} has over 2**24 taps. Use method="lattice".'
        )
    return window


def check_sigma(op: str, name: str, value: Floats, length: int, dtype: DTypeLike) -> jax.Array:
    return jnp.broadcast_to(_positive(op, name, value, dtype, (), (length,)), (length,))


def _real_array(op: str, name: str, value: object) -> jax.Array:
    array = checks.array(op, name, value)
    return whole_items(array if array.dtype.kind in "iu" else checks.float_array(op, name, array))


def _parameter(op: str, name: str, value: Floats, dtype: DTypeLike, *shapes: Shape) -> jax.Array:
    if isinstance(value, int | float | tuple | list):
        value = jnp.asarray(value, dtype)
    array = _real_array(op, name, value).astype(dtype)
    if array.shape not in shapes:
        wanted = " or ".join(str(shape) if shape else "a scalar" for shape in shapes)
        checks.refuse_shape(op, name, wanted, array.shape)
    return array


def _positive(op: str, name: str, value: Floats, dtype: DTypeLike, *shapes: Shape) -> jax.Array:
    array = _parameter(op, name, value, dtype, *shapes)
    if checks.is_concrete(value) and not (np.asarray(value) > 0).all():
        raise ValueError(f"{op}: {name} must be positive, got {value}.")
    return array


def _check_channels(op: str, name: str, array: jax.Array) -> None:
    if (
        not all(isinstance(size, int) for size in array.shape[1:])
        or array.shape[-1] > MAX_CHANNELS // 2
    ):
        checks.refuse_shape(
            op, name, "static but for its batch, with at most 2**23 channels", array.shape
        )


def _check_image(op: str, name: str, array: jax.Array) -> jax.Array:
    if not 3 <= array.ndim <= 5:
        checks.refuse_shape(op, name, "(B, *S, C), with one to three axes in S", array.shape)
    _check_channels(op, name, array)
    return whole_items(array)


def _agree_channels_first(one: Shape, other: Shape) -> bool:
    return checks.without_axis_1(one) == checks.without_axis_1(other)


def _check_alike(op: str, name: str, array: jax.Array, other_name: str, other: jax.Array) -> None:
    if other.shape[:-1] != array.shape[:-1]:
        first = _agree_channels_first(array.shape, other.shape)
        remedy = f"{checks.channels_first(other_name)} So does {name}." if first else ""
        checks.refuse_shape(
            op,
            other_name,
            f"{array.shape[:-1]} and then its channels, like {name}",
            other.shape,
            remedy,
        )


def _check_mask(op: str, mask: ArrayLike | None, shape: Shape) -> jax.Array | None:
    if mask is None:
        return None
    mask = checks.bool_array(op, "mask", mask)
    if mask.shape != shape:
        checks.refuse_shape(op, "mask", str(shape), mask.shape)
    return whole_items(mask)


def _layout(
    op: str, shape: Shape, dims: int, capacity: int | None, bound: float = math.inf
) -> Layout:
    if dims > MAX_DIMS:
        raise ValueError(
            f"{op}: spatial axes and channels may make at most {MAX_DIMS} features, got "
            f"{dims}. Are the channels last?"
        )
    points = math.prod(shape)
    if not isinstance(points, int) or points * (dims + 1) > MAX_ENTRIES:
        raise ValueError(
            f"{op}: an item's points times (features + 1) must be static and under 2**31, got "
            f"{shape} points with {dims} features. Split it."
        )
    if capacity is None:
        return memory.default_layout(shape, dims, bound)
    limit = checks.positive_int(op, "capacity", capacity)
    return Layout(shape, dims, max(min(limit, points * (dims + 1)), 1))

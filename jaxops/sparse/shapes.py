"""Checks of the sparse ops' arrays and options. `geometry.py` has those of a map."""

import math
import numbers
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.primitive import whole_items
from jaxops.sparse.records import KernelMap, SparseTensor, Stride

LIMIT = 2**30  # batch indices lie in [0, LIMIT), and coordinates in [-LIMIT, LIMIT)
MAX_ENTRIES = 2**31 - 1 - 2**20  # of a table
MAX_CHANNELS = 2**18
POOLS = ("max", "mean", "sum")
MERGES = ("mean", "sum", "max", "first")


def per_axis(op: str, name: str, value: Any, wanted: str, accepts: Callable[[Any], bool]) -> Any:
    """Returns three static values, given one or three."""
    values = value.tolist() if isinstance(value, np.ndarray) else value
    values = tuple(values) if isinstance(values, tuple | list) else (values,) * 3
    if len(values) != 3 or not all(map(accepts, values)):
        raise ValueError(f"{op}: {name} must be {wanted} or three, all static; got {value!r}.")
    return values


def ints(op: str, name: str, value: Any, low: int, high: int) -> Any:
    def accepts(side: Any) -> bool:
        return checks.is_int(side) and low <= side <= high

    return tuple(
        map(operator.index, per_axis(op, name, value, f"an int in [{low}, {high}]", accepts))
    )


def grid_shape(op: str, name: str, value: Any) -> Any:
    return None if value is None else ints(op, name, value, 0, LIMIT)


def tensor_stride(op: str, name: str, value: Any) -> Stride:
    def accepts(side: Any) -> bool:
        return (checks.is_int(side) or isinstance(side, Fraction)) and side > 0

    sides = per_axis(op, name, value, "a positive int or Fraction", accepts)
    return tuple(side if isinstance(side, Fraction) else int(side) for side in sides)


def within(op: str, what: str, size: Any, most: int = MAX_ENTRIES) -> None:
    """A symbolic size is left to the handler."""
    if isinstance(size, int) and size > most:
        raise ValueError(f"{op}: {what} must be at most {most:,}, got {size:,}.")


def size(op: str, name: str, value: Any, default: Any = None) -> Any:
    """A number of rows."""
    value = default if value is None else value
    if jax.export.is_symbolic_dim(value):
        return value
    if not checks.is_int(value) or value < 0:
        raise ValueError(f"{op}: {name} must be a static int, 0 or more; got {value!r}.")
    within(op, name, int(value))
    return int(value)


def _narrowed(value: jax.Array) -> jax.Array:
    """As int32. What lies outside the legal range stays outside."""
    if np.iinfo(value.dtype).max > np.iinfo(np.int32).max:
        value = jnp.clip(value, -LIMIT - 1 if value.dtype.kind == "i" else 0, LIMIT)
    return value if value.dtype == np.int32 else value.astype(jnp.int32)


def _floats(op: str, name: str, value: Any) -> jax.Array:
    return whole_items(checks.float_array(op, name, value), 0)


def _features(op: str, name: str, value: Any, rows: Any) -> jax.Array:
    value = _floats(op, name, value)
    if value.ndim != 2 or value.shape[0] != rows:
        checks.refuse_shape(op, name, f"({rows}, C)", value.shape)
    return value


def _coords(op: str, name: str, value: Any) -> jax.Array:
    value = checks.array(op, name, value)
    if value.dtype.kind != "i":
        remedy = " For points in space, use voxelize." if value.dtype.kind != "u" else ""
        raise TypeError(f"{op}: {name} must be signed integers, got {value.dtype}.{remedy}")
    if value.ndim != 2 or value.shape[1] != 4:
        remedy = " Put the batch index in a first column." if value.shape[1:] == (3,) else ""
        remedy = " For stacked tensors, use jax.vmap." if value.ndim > 2 else remedy
        checks.refuse_shape(op, name, "(N, 4), as (batch, x, y, z)", value.shape, remedy)
    within(op, f"the rows of {name}", value.shape[0])
    return _narrowed(whole_items(value, 0))


def _shaped(op: str, name: str, value: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    if value.shape != shape:
        checks.refuse_shape(op, name, f"of shape {shape}", value.shape)
    return whole_items(value, 0)


def flags(op: str, name: str, value: Any, shape: tuple[Any, ...]) -> jax.Array:
    return _shaped(op, name, checks.bool_array(op, name, value), shape)


def _integers(op: str, name: str, value: Any, shape: tuple[Any, ...]) -> jax.Array:
    value = _shaped(op, name, checks.int_array(op, name, value), shape)
    return value if value.dtype == np.int32 else _narrowed(value)


def sites(op: str, name: str, x: Any) -> SparseTensor:
    """`x` without its features. Arrays that are as they should be stay the same objects."""
    if not isinstance(x, SparseTensor):
        raise TypeError(
            f"{op}: {name} must be a SparseTensor, got {type(x).__name__}. voxelize and "
            f"sparse_tensor return one with an index: x, index = voxelize(...)."
        )
    return SparseTensor(
        None,
        _coords(op, f"{name}.coords", x.coords),
        _integers(op, f"{name}.count", x.count, ()),
        flags(op, f"{name}.overflow", x.overflow, ()),
        tensor_stride(op, f"{name}.stride", x.stride),
        grid_shape(op, f"{name}.spatial_shape", x.spatial_shape),
        _integers(op, f"{name}.required", x.required, ()),
    )


def tensor(op: str, x: Any, name: str = "x") -> SparseTensor:
    checked = sites(op, name, x)
    return checked.replace(features=_features(op, f"{name}.features", x.features, checked.capacity))


def _per_channel(op: str, name: str, value: Any, channels: Any) -> Any:
    return None if value is None else _shaped(op, name, _floats(op, name, value), (channels,))


def _one_dtype(op: str, names: str, a: Any, b: Any) -> None:
    if a.dtype != b.dtype:
        raise TypeError(f"{op}: {names} must have one dtype, got {a.dtype} and {b.dtype}.")


class Normalisation(NamedTuple):
    scale: jax.Array | None
    bias: jax.Array | None
    moments: tuple[jax.Array, jax.Array] | None  # as given, in the accumulator's dtype
    epsilon: float
    residual: jax.Array | None
    relu: bool


def normalisation(
    op: str,
    x: jax.Array | jax.ShapeDtypeStruct,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    epsilon: Any,
    residual: Any,
    relu: Any,
) -> Normalisation:
    """`x` has the shape and the dtype of the features that are normalised."""
    if (mean is None) != (var is None):
        raise ValueError(f"{op}: give both mean and var, or neither.")
    scale, bias, mean, var = (
        _per_channel(op, name, value, x.shape[1])
        for name, value in {"scale": scale, "bias": bias, "mean": mean, "var": var}.items()
    )
    if residual is not None:
        residual = _shaped(op, "residual", _floats(op, "residual", residual), x.shape)
        _one_dtype(op, "x and residual", x, residual)
    dtype = checks.accumulator(x.dtype)
    return Normalisation(
        scale,
        bias,
        None if mean is None else (mean.astype(dtype), var.astype(dtype)),
        checks.real_number(op, "epsilon", epsilon, 0, 1e30),
        residual,
        bool(checks.choice(op, "relu", relu, (True, False))),
    )


class Weights(NamedTuple):
    kernel: jax.Array  # (taps, C // groups, F)
    bias: jax.Array | None
    size: Any
    groups: int


def weights(op: str, x: SparseTensor, kernel: Any, bias: Any, groups: Any) -> Weights:
    kernel, channels = _floats(op, "kernel", kernel), x.features.shape[1]
    groups = checks.groups(op, "feature_group_count", groups, channels)
    if kernel.ndim != 5 or kernel.shape[3] != channels // groups:
        remedy = ""
        if kernel.ndim == 3:
            remedy = " It looks like TorchSparse's (K, Cin, Cout): give each axis its taps."
        elif kernel.ndim == 5 and kernel.shape[4] == channels // groups:
            remedy = " It looks like spconv's: use kernel.transpose(1, 2, 3, 4, 0)."
        wanted = f"(Kx, Ky, Kz, {channels // groups}, Cout)"
        checks.refuse_shape(op, "kernel", wanted, kernel.shape, remedy)
    *sides, ins, outs = kernel.shape
    checks.groups(op, "feature_group_count", groups, outs, "output channels of kernel")
    bias = _per_channel(op, "bias", bias, outs)
    for name, array in (("kernel", kernel), ("bias", bias)):
        if array is not None and array.dtype != x.features.dtype:
            raise TypeError(
                f"{op}: {name} must be {x.features.dtype}, like x.features, got {array.dtype}."
            )
    for count in (channels, outs):
        within(op, "the number of channels", count, MAX_CHANNELS)
    taps = math.prod(sides)
    within(op, "taps times channels", taps * max(ins, outs // groups))
    return Weights(kernel.reshape(taps, ins, outs), bias, tuple(sides), groups)


def after_convolution(op: str, weights: Weights, kmap: KernelMap, *norm: Any) -> Normalisation:
    """`norm` has the arguments of `normalisation` from the scale on."""
    shape = (kmap._output.capacity, weights.kernel.shape[2])
    checked = normalisation(op, jax.ShapeDtypeStruct(shape, weights.kernel.dtype), *norm)
    if checked.moments is None:
        raise ValueError(
            f"{op}: mean and var are required. For the batch's own, use sparse_batch_norm."
        )
    return checked


class Merge(NamedTuple):
    """The checked arguments of `sparse_tensor`."""

    features: jax.Array
    coords: jax.Array
    mask: jax.Array
    capacity: Any
    spatial_shape: Any
    stride: Stride
    reduce: str


def _mask(op: str, mask: Any, rows: Any) -> jax.Array:
    return jnp.ones(rows, bool) if mask is None else flags(op, "mask", mask, (rows,))


def merge(
    op: str,
    features: Any,
    coords: Any,
    mask: Any,
    capacity: Any,
    shape: Any,
    stride: Any,
    reduce: Any,
) -> Merge:
    coords = _coords(op, "coords", coords)
    rows = coords.shape[0]
    return Merge(
        _features(op, "features", features, rows),
        coords,
        _mask(op, mask, rows),
        size(op, "capacity", capacity, rows),
        grid_shape(op, "spatial_shape", shape),
        tensor_stride(op, "stride", stride),
        checks.choice(op, "reduce", reduce, MERGES),
    )


class Cloud(NamedTuple):
    """Points, in float32 at least, and the grid that they lie in."""

    points: jax.Array
    batch_index: jax.Array
    mask: jax.Array
    origin: np.ndarray
    cell_size: np.ndarray


def cloud(
    op: str, points: Any, batch_index: Any, mask: Any, voxel_size: Any, origin: Any, stride: Stride
) -> Cloud:
    def is_finite(value: Any) -> bool:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return is_number and math.isfinite(value)

    given, points = points, _floats(op, "points", points)
    if points.ndim != 2 or points.shape[1] != 3:
        remedy = " For several clouds, give batch_index or use jax.vmap." if points.ndim > 2 else ""
        checks.refuse_shape(op, "points", "(P, 3)", points.shape, remedy)
    rows, dtype = points.shape[0], checks.working_dtype(points)
    sides = per_axis(
        op, "voxel_size", voxel_size, "a finite, positive number", lambda v: is_finite(v) and v > 0
    )
    origin = per_axis(op, "origin", origin, "a finite number", is_finite)
    if batch_index is None:
        batch_index = jnp.zeros(rows, jnp.int32)
    batch_index = _integers(op, "batch_index", batch_index, (rows,))
    checked_mask = _mask(op, mask, rows)
    with np.errstate(over="ignore"):
        voxel = np.array(sides, dtype)
        cell_size = (voxel * np.array(stride, np.float64)).astype(dtype)
        if checks.would_narrow(given):
            points, origin = _from_origin(op, given, mask, origin, voxel), (0, 0, 0)
        rounded_origin = np.array(origin, dtype)
    if _is_too_coarse(rounded_origin, voxel):
        raise ValueError(
            f"{op}: at origin={origin}, {dtype} points cannot resolve a quarter of a voxel of "
            f"{sides}. Subtract the origin in float64 first and leave origin at 0, or pass the "
            "points as a NumPy float64 array, outside jit."
        )
    return Cloud(points.astype(dtype), batch_index, checked_mask, rounded_origin, cell_size)


def _is_too_coarse(place: np.ndarray, voxel: np.ndarray) -> bool:
    """Whether numbers of this dtype lie over a quarter of a voxel apart at this place."""
    return bool((np.isinf(place) | (np.spacing(np.abs(place)) > voxel / 4) & (place != 0)).any())


def _from_origin(op: str, points: np.ndarray, mask: Any, origin: Any, voxel: np.ndarray) -> Any:
    """NumPy float64 points as float32, which could not hold map coordinates as they are."""
    moved = (points - np.array(origin, np.float64)).astype(np.float32)
    is_live = np.isfinite(moved).all(1)
    is_live &= np.asarray(mask) if mask is not None and checks.is_concrete(mask) else True
    # The median, since a few stray points are no reason to refuse the rest.
    if is_live.any() and _is_too_coarse(np.median(np.abs(moved[is_live]), 0), voxel):
        raise ValueError(
            f"{op}: the points are so far from origin={origin} that float32 cannot resolve a "
            f"quarter of a voxel. Pass an origin near them, such as "
            f"{tuple(np.floor(np.median(points[is_live], 0)).tolist())}, or set jax_enable_x64."
        )
    return jnp.asarray(moved)


def interpolation(op: str, points: Any, method: Any, normalize: Any) -> tuple[bool, bool]:
    """Whether it is linear, and whether it is normalised."""
    is_linear = checks.choice(op, "method", method, ("linear", "nearest")) == "linear"
    within(op, "the corners of all points", (8 if is_linear else 1) * points.shape[0])
    return is_linear, checks.choice(op, "normalize", normalize, (True, False))


def summands(op: str, a: Any, b: Any, capacity: Any) -> tuple[Merge, jax.Array]:
    """The rows of both tensors, and whether either has overflowed."""
    a, b = tensor(op, a, "a"), tensor(op, b, "b")
    _one_dtype(op, "a and b", a.features, b.features)
    for what, ours, theirs in (
        ("stride", a.stride, b.stride),
        ("spatial_shape", a.spatial_shape, b.spatial_shape),
        ("number of channels", a.features.shape[1], b.features.shape[1]),
    ):
        if ours != theirs:
            raise ValueError(f"{op}: a and b must have the same {what}, got {ours} and {theirs}.")
    rows = (jnp.concatenate([getattr(x, name) for x in (a, b)]) for name in Merge._fields[:3])
    features, coords, mask = rows
    both = merge(op, features, coords, mask, capacity, a.spatial_shape, a.stride, "sum")
    return both, a.overflow | b.overflow


def dense_cells(op: str, x: SparseTensor, batch_size: Any, spatial_shape: Any) -> tuple[Any, ...]:
    shape = x.spatial_shape if spatial_shape is None else spatial_shape
    if shape is None:
        raise ValueError(f"{op}: x is unbounded, so spatial_shape must be given.")
    cells = (size(op, "batch_size", batch_size), *grid_shape(op, "spatial_shape", shape))
    within(op, "the number of cells", math.prod(cells))
    return cells


def dense(op: str, value: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
    value = _floats(op, "dense", value)
    if value.ndim != 5:
        checks.refuse_shape(op, "dense", "(B, X, Y, Z, C)", value.shape)
    within(op, "the number of cells", math.prod(value.shape[:4]))
    if mask is None:
        return value, (value != 0).any(-1)
    mask = checks.bool_array(op, "mask", mask)
    if mask.shape != value.shape[:4]:
        looks_first = mask.shape == checks.without_axis_1(value.shape)
        remedy = checks.channels_first("dense") if looks_first else ""
        checks.refuse_shape(op, "mask", f"{value.shape[:4]}, as dense is", mask.shape, remedy)
    return value, whole_items(mask, 0)

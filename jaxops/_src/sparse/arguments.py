"""Checks of the sparse ops' arrays and options. `map_plan.py` has those of a map."""

import math
import numbers
from fractions import Fraction
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.per_axis import Ints
from jaxops._src.core.sharding import whole_items
from jaxops._src.core.types import Shape
from jaxops._src.sparse.records import (
    NO_FEATURES,
    KernelMap,
    Lengths,
    SparseTensor,
    Stride,
    StrideLike,
    Triple,
)

LIMIT = 2**30  # batch indices lie in [0, LIMIT), and coordinates in [-LIMIT, LIMIT)
MAX_ENTRIES = 2**31 - 1 - 2**20  # of a table
MAX_CHANNELS = 2**18
POOLS = ("max", "mean", "sum")
MERGES = ("mean", "sum", "max", "first")


def ints(op: str, name: str, value: object, low: int, high: int) -> Triple:
    x, y, z = per_axis.ints(op, name, value, axes=3, low=low, high=high)
    return x, y, z


def grid_shape(op: str, name: str, value: object) -> Triple | None:
    return None if value is None else ints(op, name, value, 0, LIMIT)


def tensor_stride(op: str, name: str, value: object) -> Stride:
    def accepts(side: object) -> bool:
        return (checks.is_int(side) or isinstance(side, Fraction)) and side > 0

    sides = per_axis.values(
        op, name, value, axes=3, expected="a positive int or Fraction", accepts=accepts
    )
    return tuple(side if isinstance(side, Fraction) else int(side) for side in sides)


def within(op: str, what: str, size: int, most: int = MAX_ENTRIES) -> None:
    """A symbolic size is left to the handler."""
    if isinstance(size, int) and size > most:
        raise ValueError(f"{op}: {what} must be at most {most:,}, got {size:,}.")


def size(op: str, name: str, value: int | None, default: int | None = None) -> int:
    """A number of rows."""
    value = default if value is None else value
    if value is not None and jax.export.is_symbolic_dim(value):
        return cast(int, value)
    if not checks.is_int(value) or value < 0:
        raise ValueError(f"{op}: {name} must be a static int, 0 or more; got {value!r}.")
    within(op, name, int(value))
    return int(value)


def _narrowed(value: jax.Array) -> jax.Array:
    """As int32. What lies outside the legal range stays outside."""
    if np.iinfo(value.dtype).max > np.iinfo(np.int32).max:
        value = jnp.clip(value, -LIMIT - 1 if value.dtype.kind == "i" else 0, LIMIT)
    return value if value.dtype == np.int32 else value.astype(jnp.int32)


def _floats(op: str, name: str, value: object) -> jax.Array:
    return whole_items(checks.float_array(op, name, value), 0)


def _features(op: str, name: str, value: object, rows: int) -> jax.Array:
    value = _floats(op, name, value)
    if value.ndim != 2 or value.shape[0] != rows:
        checks.refuse_shape(op, name, f"({rows}, C)", value.shape)
    return value


def _coords(op: str, name: str, value: object) -> jax.Array:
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


def _shaped(op: str, name: str, value: jax.Array, shape: Shape) -> jax.Array:
    if value.shape != shape:
        checks.refuse_shape(op, name, f"of shape {shape}", value.shape)
    return whole_items(value, 0)


def flags(op: str, name: str, value: object, shape: Shape) -> jax.Array:
    return _shaped(op, name, checks.bool_array(op, name, value), shape)


def _integers(op: str, name: str, value: object, shape: Shape) -> jax.Array:
    value = _shaped(op, name, checks.int_array(op, name, value), shape)
    return value if value.dtype == np.int32 else _narrowed(value)


def sites(op: str, name: str, x: SparseTensor) -> SparseTensor:
    """`x` without its features. Arrays that are as they should be stay the same objects."""
    if not isinstance(x, SparseTensor):
        raise TypeError(
            f"{op}: {name} must be a SparseTensor, got {type(x).__name__}. voxelize and "
            f"sparse_tensor return one with an index: x, index = voxelize(...)."
        )
    return SparseTensor(
        NO_FEATURES,
        _coords(op, f"{name}.coords", x.coords),
        _integers(op, f"{name}.count", x.count, ()),
        flags(op, f"{name}.overflow", x.overflow, ()),
        tensor_stride(op, f"{name}.stride", x.stride),
        grid_shape(op, f"{name}.spatial_shape", x.spatial_shape),
        _integers(op, f"{name}.required", x.required, ()),
    )


def tensor(op: str, x: SparseTensor, name: str = "x") -> SparseTensor:
    checked = sites(op, name, x)
    return checked.replace(features=_features(op, f"{name}.features", x.features, checked.capacity))


def _per_channel(op: str, name: str, value: object, channels: int) -> jax.Array | None:
    return None if value is None else _shaped(op, name, _floats(op, name, value), (channels,))


def _one_dtype(op: str, names: str, a: jax.Array | jax.ShapeDtypeStruct, b: jax.Array) -> None:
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
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    *,
    epsilon: float,
    residual: ArrayLike | None,
    relu: bool,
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
        None if mean is None or var is None else (mean.astype(dtype), var.astype(dtype)),
        checks.real_number(op, "epsilon", epsilon, 0, 1e30),
        residual,
        bool(checks.choice(op, "relu", relu, (True, False))),
    )


class Weights(NamedTuple):
    kernel: jax.Array  # (taps, C // groups, F)
    bias: jax.Array | None
    size: Triple
    groups: int


def weights(
    op: str, x: SparseTensor, kernel: ArrayLike, bias: ArrayLike | None, groups: int
) -> Weights:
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
    return Weights(kernel.reshape(taps, ins, outs), bias, (sides[0], sides[1], sides[2]), groups)


def after_convolution(
    op: str,
    weights: Weights,
    kmap: KernelMap,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    *,
    epsilon: float,
    residual: ArrayLike | None,
    relu: bool,
) -> Normalisation:
    """Checks the frozen norm that follows a convolution."""
    shape = (kmap._output.capacity, weights.kernel.shape[2])
    convolved = jax.ShapeDtypeStruct(shape, weights.kernel.dtype)
    checked = normalisation(
        op, convolved, scale, bias, mean, var, epsilon=epsilon, residual=residual, relu=relu
    )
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
    capacity: int
    spatial_shape: Triple | None
    stride: Stride
    reduce: str


def _mask(op: str, mask: ArrayLike | None, rows: int) -> jax.Array:
    return jnp.ones(rows, bool) if mask is None else flags(op, "mask", mask, (rows,))


def merge(
    op: str,
    features: ArrayLike,
    coords: ArrayLike,
    mask: ArrayLike | None,
    capacity: int | None,
    shape: Ints | None,
    stride: StrideLike,
    reduce: str,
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
    op: str,
    points: ArrayLike,
    batch_index: ArrayLike | None,
    mask: ArrayLike | None,
    voxel_size: Lengths,
    origin: Lengths,
    stride: Stride,
) -> Cloud:
    def is_finite(value: object) -> bool:
        return (
            isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
        )

    given, points = points, _floats(op, "points", points)
    if points.ndim != 2 or points.shape[1] != 3:
        remedy = " For several clouds, give batch_index or use jax.vmap." if points.ndim > 2 else ""
        checks.refuse_shape(op, "points", "(P, 3)", points.shape, remedy)
    rows, dtype = points.shape[0], checks.working_dtype(points)
    sides = per_axis.values(
        op,
        "voxel_size",
        voxel_size,
        axes=3,
        expected="a finite, positive number",
        accepts=lambda v: is_finite(v) and v > 0,
    )
    origin = per_axis.values(
        op, "origin", origin, axes=3, expected="a finite number", accepts=is_finite
    )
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


def _from_origin(
    op: str, points: np.ndarray, mask: ArrayLike | None, origin: Lengths, voxel: np.ndarray
) -> jax.Array:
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


class HardGrid(NamedTuple):
    """The static options of `hard_voxelize`."""

    spatial_shape: Triple
    clouds: int
    max_voxels: int
    max_points: int


def hard_grid(
    op: str,
    spatial_shape: Ints,
    batch_index: ArrayLike | None,
    batch_size: int | None,
    max_voxels: int,
    max_points: int,
) -> HardGrid:
    if batch_index is not None and batch_size is None:
        raise ValueError(f"{op}: with a batch_index, pass the number of clouds as batch_size.")
    grid = HardGrid(
        ints(op, "spatial_shape", spatial_shape, 0, LIMIT),
        checks.positive_int(op, "batch_size", 1 if batch_size is None else batch_size),
        checks.positive_int(op, "max_voxels", max_voxels),
        checks.positive_int(op, "max_points", max_points),
    )
    within(op, "batch_size", grid.clouds, LIMIT)
    slots = grid.clouds * grid.max_voxels * grid.max_points
    within(op, "batch_size * max_voxels * max_points", slots, 2**31 - 1)
    within(op, "the cells of all the grids", grid.clouds * math.prod(grid.spatial_shape), 2**62 - 1)
    return grid


def point_features(op: str, features: ArrayLike, cloud: Cloud) -> jax.Array:
    within(op, "the number of points", cloud.points.shape[0])
    return _features(op, "features", features, cloud.points.shape[0])


def interpolation(op: str, points: jax.Array, method: str, *, normalize: bool) -> tuple[bool, bool]:
    """Whether it is linear, and whether it is normalised."""
    is_linear = checks.choice(op, "method", method, ("linear", "nearest")) == "linear"
    within(op, "the corners of all points", (8 if is_linear else 1) * points.shape[0])
    return is_linear, checks.choice(op, "normalize", normalize, (True, False))


def summands(
    op: str, a: SparseTensor, b: SparseTensor, capacity: int | None
) -> tuple[Merge, jax.Array]:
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


def dense_cells(op: str, x: SparseTensor, batch_size: int, spatial_shape: Ints | None) -> Shape:
    shape = x.spatial_shape if spatial_shape is None else spatial_shape
    if shape is None:
        raise ValueError(f"{op}: x is unbounded, so spatial_shape must be given.")
    cells = (size(op, "batch_size", batch_size), *ints(op, "spatial_shape", shape, 0, LIMIT))
    within(op, "the number of cells", math.prod(cells))
    return cells


def dense(op: str, value: object, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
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

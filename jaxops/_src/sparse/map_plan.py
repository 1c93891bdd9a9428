"""Checks of a map's options, and the grid and capacity that follow from them."""

import math
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import jax

from jaxops._src.core import checks, per_axis
from jaxops._src.core.per_axis import Ints, PaddingLike, Pads
from jaxops._src.core.types import Shape
from jaxops._src.sparse import arguments
from jaxops._src.sparse.records import (
    Geometry,
    KernelMap,
    RowOrders,
    Rulebook,
    SparseTensor,
    Stride,
    Triple,
    whole_if_possible,
)

MAX_SIDE, _MAX_STEP, _MAX_PADDING = 32, 1024, 32768


class Options(NamedTuple):
    """The geometry of a call as it was given, with the defaults."""

    strides: Ints = 1
    padding: PaddingLike | None = None
    kernel_dilation: Ints = 1
    sites: str = "floor"
    capacity: int | None = None
    output_shape: Ints | None = None


class CheckedOptions(NamedTuple):
    """`Options` in one spelling, so that equal geometries are equal and can be hashed."""

    strides: Triple
    padding: Literal["SAME"] | Pads | None
    kernel_dilation: Triple
    sites: str
    capacity: int | None
    output_shape: Triple | None


class Plan(NamedTuple):
    """A map to be built, and the static side of its output."""

    op: str
    geometry: Geometry
    upwards: bool
    stride: Stride
    shape: Shape | None
    capacity: int


def kernel_size(op: str, name: str, value: object) -> Triple:
    return arguments.ints(op, name, value, 1, MAX_SIDE)


def normalised(op: str, options: Options) -> CheckedOptions:
    """Checks each option alone."""
    return CheckedOptions(
        arguments.ints(op, "strides", options.strides, 1, _MAX_STEP),
        None
        if options.padding is None
        else per_axis.padding(op, options.padding, axes=3, high=_MAX_PADDING),
        arguments.ints(op, "kernel_dilation", options.kernel_dilation, 1, _MAX_STEP),
        checks.choice(op, "sites", options.sites, ("floor", "window")),
        None if options.capacity is None else arguments.size(op, "capacity", options.capacity),
        arguments.grid_shape(op, "output_shape", options.output_shape),
    )


def padding_pairs(
    op: str,
    padding: Literal["SAME"] | Pads | None,
    size: Shape,
    strides: Shape,
    dilation: Shape,
    fine_shape: Shape | None,
) -> Pads:
    """Resolves a normalised padding."""
    if isinstance(padding, tuple):
        return padding
    totals = [d * (k - 1) for k, d in zip(size, dilation, strict=True)]
    if padding is None:
        # Centred, but no further than leaves the window over the last cell of its own stride.
        lows = (
            min(span // 2, max(span + 1 - s, 0)) for span, s in zip(totals, strides, strict=True)
        )
        return tuple((lo, span - lo) for lo, span in zip(lows, totals, strict=True))
    if strides != (1, 1, 1):
        if fine_shape is None:
            raise ValueError(
                f'{op}: padding="SAME" with strides needs a bounded grid. Give the tensor a '
                f"spatial_shape, or give the padding as numbers."
            )
        axes = zip(totals, strides, fine_shape, strict=True)
        totals = [max(span - (n - 1) % s, 0) for span, s, n in axes]
    return tuple((total // 2, total - total // 2) for total in totals)


def _window_shape(op: str, shape: Shape, g: Geometry) -> Shape:
    axes = zip(shape, g.padding, g.size, g.dilation, g.strides, strict=True)
    sides = tuple((n + lo + hi - d * (k - 1) - 1) // s + 1 for n, (lo, hi), k, d, s in axes)
    if min(sides) < 1:
        raise ValueError(
            f"{op}: a kernel of size {g.size} and dilation {g.dilation} does not fit in a grid of "
            f"{shape} with padding {g.padding}."
        )
    return sides


def _refuse_given(op: str, options: CheckedOptions, names: tuple[str, ...], reason: str) -> None:
    defaults = normalised(op, Options())
    for name in names:
        if (value := getattr(options, name)) != getattr(defaults, name):
            raise ValueError(f"{op}: {name} must keep its default {reason}; got {value!r}.")


def _new_sites(op: str, x: SparseTensor, g: Geometry, capacity: int | None) -> int:
    """The capacity of an output whose sites are made here."""
    overlap = any(d * (k - 1) >= s for k, d, s in zip(g.size, g.dilation, g.strides, strict=True))
    if g.sites == "generative" or (g.sites == "window" and overlap):
        if capacity is None:
            raise ValueError(
                f"{op}: capacity is required, since a {g.sites} convolution can make more sites "
                f"than it is given. After a call with any capacity, .required says how many."
            )
        arguments.within(op, "the input's capacity times the taps", x.capacity * g.taps)
    return x.capacity if capacity is None else capacity


def plan(
    op: str,
    x: SparseTensor,
    target: SparseTensor | None,
    size: Triple,
    given: Options,
    *,
    upwards: bool,
) -> Plan:
    """Decides which sites the output has, and its stride, grid and capacity."""
    options = normalised(op, given)
    strides, dilation, shape = options.strides, options.kernel_dilation, x.spatial_shape
    factors = [Fraction(1, s) if upwards else s for s in strides]
    stride = tuple(whole_if_possible(a * b) for a, b in zip(x.stride, factors, strict=True))
    if target is not None:
        _refuse_given(op, options, ("capacity", "output_shape"), "with a target, which sets it")
        if target.stride != stride:
            raise ValueError(
                f"{op}: target must have the output's stride, {stride}, got {target.stride}."
            )
        sites, shape = "target", target.spatial_shape
    elif upwards:
        grown = shape and tuple(n * s for n, s in zip(shape, strides, strict=True))
        sites, shape = "generative", options.output_shape or grown
    else:
        _refuse_given(op, options, ("output_shape",), "unless the convolution is transposed")
        is_submanifold = options.sites == "floor" and strides == (1, 1, 1)
        sites = "submanifold" if is_submanifold else options.sites

    fine_shape = shape if upwards else x.spatial_shape
    padding = padding_pairs(op, options.padding, size, strides, dilation, fine_shape)
    geometry = Geometry(size, strides, padding, dilation, sites)
    if sites == "submanifold":
        _refuse_given(op, options, ("capacity",), "in a submanifold convolution, which keeps x's")
    if shape and sites == "floor":
        shape = tuple(-(-n // s) for n, s in zip(shape, strides, strict=True))
    if shape and sites == "window":
        shape = _window_shape(op, shape, geometry)
    arguments.within(op, "a side of the output's grid", max(shape or [0]), arguments.LIMIT)
    capacity = _new_sites(op, x, geometry, options.capacity) if target is None else target.capacity
    for rows in (x.capacity, capacity):
        arguments.within(op, "a capacity times the taps", rows * math.prod(size))
    return Plan(op, geometry, upwards, stride, shape, capacity)


def _is_map(op: str, kmap: object) -> None:
    if not isinstance(kmap, KernelMap):
        raise TypeError(f"{op}: kmap must be a KernelMap, got {type(kmap).__name__}.")


def _map_part(op: str, name: str, given: jax.Array | None, *shape: int) -> jax.Array:
    part = checks.array(op, "kmap", given)
    if part.shape != shape or part.dtype != "int32":
        raise ValueError(
            f"{op}: kmap's {name} must be int32 {shape}, got {part.dtype} {part.shape}."
        )
    return part


def given_map(
    op: str,
    x: SparseTensor,
    kmap: KernelMap,
    target: SparseTensor | None,
    size: Triple | None,
    options: Options,
) -> KernelMap:
    """Checks a map that was passed in against the rest of the call. `size` may be `None`."""
    _is_map(op, kmap)
    _refuse_given(op, normalised(op, options), Options._fields, "with a kmap, which sets it")
    if target is not None:
        raise ValueError(f"{op}: give a target or a kmap, not both.")
    fine, coarse = (arguments.sites(op, "kmap", side) for side in (kmap._fine, kmap._coarse))
    geometry, rows = kmap._geometry, coarse.capacity
    table = _map_part(op, "table", kmap._table, rows, geometry.taps)
    overflow = arguments.flags(op, "kmap.overflow", kmap.overflow, ())
    orders = kmap._orders and RowOrders(
        _map_part(op, "row order", kmap._orders.of_table, rows),
        None
        if geometry.is_symmetric
        else _map_part(op, "row order", kmap._orders.of_reversed, fine.capacity),
    )
    rulebook = kmap._rulebook and Rulebook(
        _map_part(op, "list of pairs", kmap._rulebook.pairs, rows * geometry.listed_taps, 2),
        _map_part(op, "list of starts", kmap._rulebook.starts, geometry.listed_taps + 1),
    )
    kmap = KernelMap(overflow, table, fine, coarse, geometry, kmap._upwards, orders, rulebook)
    for what, its, ours in (
        ("kernel size", kmap.kernel_size, size or kmap.kernel_size),
        ("input capacity", kmap._input.capacity, x.capacity),
        ("input stride", kmap._input.stride, x.stride),
    ):
        if its != ours:
            raise ValueError(
                f"{op}: kmap has {what} {its}, but this call has {ours}. It was built for another "
                f"tensor or kernel, or kmap.T was meant."
            )
    return kmap


def check_agreement(op: str, kmap: KernelMap, given: dict[str, Any], *, upwards: bool) -> None:
    """Refuses a map that contradicts one of a layer's normalised options."""
    _is_map(op, kmap)
    g, output = kmap._geometry, kmap._output
    if "padding" in given:
        fine_shape = kmap._fine.spatial_shape
        pairs = padding_pairs(op, given["padding"], g.size, g.strides, g.dilation, fine_shape)
        given = given | {"padding": pairs}
    goes_our_way = kmap._upwards == upwards or g.strides == (1, 1, 1)
    found = {
        "strides": g.strides if goes_our_way else f"{g.strides} in the other direction",
        "padding": g.padding,
        "kernel_dilation": g.dilation,
        "sites": "floor" if g.sites == "submanifold" else g.sites,
        "capacity": output.capacity,
        "output_shape": output.spatial_shape,
    }
    for name, value in given.items():
        if value != found[name]:
            raise ValueError(f"{op}: the layer has {name}={value!r}, but kmap has {found[name]!r}.")

"""Checks the arguments of the deformable ops, and works out their geometry."""

import dataclasses
import math
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.op import by_axis
from jaxops._src.core.per_axis import Ints, PaddingLike, Pads
from jaxops._src.core.types import Shape

Pair = tuple[int, int]
Triple = tuple[int, int, int]

MAX_SIZE = 2**30 - 1  # of a padded side, a stride, a dilation, the channels and the taps


# The names of the spatial axes, by their number.
AXIS_NAMES = {2: ("H", "W"), 3: ("D", "H", "W")}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static side of a call, checked. A volume's voxels are called pixels too."""

    op: str
    kernel_size: Shape
    strides: Shape
    dilation: Shape
    padding: Pads
    out_size: Shape
    offset_groups: int
    feature_groups: int = 1
    scope_groups: int = 1

    @property
    def axes(self) -> int:
        return len(self.kernel_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def pixels(self) -> int:
        return math.prod(self.out_size)

    def attributes(self) -> dict[str, int]:
        """The geometry as the FFI targets take it."""
        low, high = zip(*self.padding, strict=True)
        window = {"taps": self.kernel_size, "stride": self.strides, "dilation": self.dilation}
        groups = {"offset_groups": self.offset_groups, "scope_groups": self.scope_groups}
        return groups | by_axis("zyx"[-self.axes :], **window, low=low, high=high)


class Operands(NamedTuple):
    x: jax.Array
    offsets: jax.Array | None = None
    mask: jax.Array | None = None
    kernel_offsets: jax.Array | None = None
    kernel: jax.Array | None = None  # absent when taps are only sampled or summed

    @property
    def weights(self) -> jax.Array:
        """The kernel, in a call that has one."""
        assert self.kernel is not None
        return self.kernel


def sides(op: str, name: str, value: object, axes: int) -> Shape:
    return per_axis.ints(op, name, value, axes=axes, low=1)


def axis_list(axes: int, prefix: str = "", separator: str = ", ") -> str:
    """Such as "KH, KW", for messages."""
    return separator.join(prefix + name for name in AXIS_NAMES[axes])


def _channels_last(axes: int) -> str:
    return f"transpose{(0, *range(2, axes + 2), 1)}"


def _check_image(op: str, x: ArrayLike, axes: int) -> jax.Array:
    x, names = checks.float_array(op, "x", x), axis_list(axes)
    if x.ndim != axes + 2:
        raise ValueError(f"{op}: x must have shape (..., {names}, C), got {x.shape}.")
    if not all(isinstance(size, int) for size in x.shape[1:]):
        raise ValueError(f"{op}: only the batch of x may be symbolic, got shape {x.shape}.")
    if 0 in x.shape[1:]:
        raise ValueError(f"{op}: x must have {names} and C of at least 1, got shape {x.shape}.")
    return x


def _check_kernel(op: str, x: jax.Array, kernel: ArrayLike, groups: int) -> tuple[jax.Array, int]:
    kernel, axes = checks.float_array(op, "kernel", kernel), x.ndim - 2
    window = axis_list(axes, "K")
    if kernel.dtype != x.dtype:
        raise TypeError(
            f"{op}: kernel must have the dtype of x, {x.dtype}, got {kernel.dtype}. Cast one of "
            "them, as with kernel.astype(x.dtype)."
        )
    if kernel.ndim != x.ndim or 0 in kernel.shape:
        raise ValueError(
            f"{op}: kernel must have shape ({window}, C / feature_group_count, F), each at least "
            f"1, got {kernel.shape}."
        )
    groups = checks.positive_int(op, "feature_group_count", groups)
    channels, width = x.shape[-1], kernel.shape[-2]
    if width * groups != channels:
        if width * groups == x.shape[1]:
            remedy = f"x looks channels-first: use x.{_channels_last(axes)}."
        elif kernel.shape[1] * groups in (channels, x.shape[1]):
            remedy = (
                f"kernel looks like PyTorch's (F, C/G, {window}): use kernel.transpose"
                f"{(*range(2, axes + 2), 1, 0)}, and put the channels of x last."
            )
        elif channels % width == 0:
            remedy = f"Group counts are not inferred: pass feature_group_count={channels // width}."
        else:
            remedy = f"kernel must be ({window}, C / feature_group_count, F)."
        raise ValueError(
            f"{op}: x of shape {x.shape} has {channels} channels, but kernel of shape "
            f"{kernel.shape} with feature_group_count={groups} takes {width * groups}. {remedy}"
        )
    checks.groups(op, "feature_group_count", groups, kernel.shape[-1], "features of kernel")
    return kernel, groups


def _plan(
    op: str,
    x: jax.Array,
    kernel_size: Ints,
    strides: Ints,
    padding: PaddingLike,
    dilation: Ints,
    groups: int,
) -> Plan:
    size, channels = x.shape[1:-1], x.shape[-1]
    kernel_size = sides(op, "kernel_size", kernel_size, len(size))
    strides = sides(op, "strides", strides, len(size))
    dilation = sides(op, "kernel_dilation", dilation, len(size))
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, kernel_size, strict=True)]
    pads = per_axis.padding(op, padding, axes=len(size))
    if pads == "SAME":
        pads = tuple(jax.lax.padtype_to_pads(size, spans, strides, "SAME"))
    pads = tuple((int(low), int(high)) for low, high in pads)
    padded = [side + sum(ends) for side, ends in zip(size, pads, strict=True)]
    for name, value in {
        "each side of x, with its padding,": max(padded),
        "the channels of x": channels,
        "strides": max(strides),
        "kernel_dilation": max(dilation),
        "the taps of kernel_size": math.prod(kernel_size),
    }.items():
        if value > MAX_SIZE:
            raise ValueError(f"{op}: {name} must be under 2**30, got {value}.")
    out_size = tuple(
        max(0, (side - span) // stride + 1)
        for side, span, stride in zip(padded, spans, strides, strict=True)
    )
    groups = checks.groups(op, "offset_group_count", groups, channels)
    return Plan(op, kernel_size, strides, dilation, pads, out_size, groups)


def _per_tap_remedy(name: str, got: Shape, expected: Shape, option: str, per_group: int) -> str:
    if len(got) != len(expected):
        return "Reshape it so that groups, taps and coordinates share the last axis."
    transpose = _channels_last(len(got) - 2)
    if (got[0], *got[2:], got[1]) == expected:
        return f"It looks channels-first: use {name}.{transpose}."
    if got[1] == expected[-1] != got[-1]:
        return f"It looks channels-first: use {transpose} on both x and {name}."
    if got[0] != expected[0]:
        return "Its batch must be that of x; nothing is broadcast."
    if got[1:-1] != expected[1:-1]:
        return "Predict it at the output's size: with the same strides, padding and dilation."
    if got[-1] and got[-1] % per_group == 0:
        return f"Group counts are not inferred: pass {option}={got[-1] // per_group}."
    return f"Each group needs {per_group} values."


def _check_per_tap(plan: Plan, x: jax.Array, name: str, value: ArrayLike | None) -> jax.Array:
    array = checks.float_array(plan.op, name, value)
    scoped = name == "kernel_offsets"
    option = "kernel_offset_group_count" if scoped else "offset_group_count"
    groups = plan.scope_groups if scoped else plan.offset_groups
    per_group, factors = plan.taps, axis_list(plan.axes, "K", " * ")
    if name != "mask":
        per_group, factors = per_group * plan.axes, f"{factors} * {plan.axes}"
    size = (1, 1) if scoped and array.shape[1:3] == (1, 1) else plan.out_size
    expected = (x.shape[0], *size, groups * per_group)
    if array.shape != expected:
        raise ValueError(
            f"{plan.op}: {name} must have shape (N, {axis_list(plan.axes, 'O')}, {option} * "
            f"{factors}) = {expected}{', or 1 for both OH and OW' if scoped else ''}, got "
            f"{array.shape}. {_per_tap_remedy(name, array.shape, expected, option, per_group)}"
        )
    return array


def _check_optional(
    plan: Plan, x: jax.Array, name: str, value: ArrayLike | None
) -> jax.Array | None:
    return None if value is None else _check_per_tap(plan, x, name, value)


def check_conv(
    axes: int,
    x: ArrayLike,
    offsets: ArrayLike | None,
    kernel: ArrayLike,
    mask: ArrayLike | None,
    strides: Ints,
    padding: PaddingLike,
    dilation: Ints,
    feature_groups: int,
    offset_groups: int,
) -> tuple[Plan, Operands]:
    op = f"deform_conv{axes}d"
    x = _check_image(op, x, axes)
    kernel, feature_groups = _check_kernel(op, x, kernel, feature_groups)
    plan = _plan(op, x, kernel.shape[:-2], strides, padding, dilation, offset_groups)
    plan = dataclasses.replace(plan, feature_groups=feature_groups)
    offsets = _check_per_tap(plan, x, "offsets", offsets)
    return plan, Operands(x, offsets, _check_optional(plan, x, "mask", mask), None, kernel)


def check_scoped(
    x: ArrayLike,
    kernel_offsets: ArrayLike,
    kernel: ArrayLike,
    offsets: ArrayLike | None,
    mask: ArrayLike | None,
    kernel_size: Pair,
    strides: int | Pair,
    padding: PaddingLike,
    dilation: int | Pair,
    feature_groups: int,
    scope_groups: int,
    offset_groups: int,
) -> tuple[Plan, Operands]:
    op = "deform_kernel2d"
    x = _check_image(op, x, 2)
    kernel, feature_groups = _check_kernel(op, x, kernel, feature_groups)
    plan = dataclasses.replace(
        _plan(
            op, x, _one_for_each_axis(op, kernel_size, 2), strides, padding, dilation, offset_groups
        ),
        feature_groups=feature_groups,
        scope_groups=checks.groups(op, "kernel_offset_group_count", scope_groups, x.shape[3]),
    )
    return plan, Operands(
        x,
        _check_optional(plan, x, "offsets", offsets),
        _check_optional(plan, x, "mask", mask),
        _check_per_tap(plan, x, "kernel_offsets", kernel_offsets),
        kernel,
    )


def check_aggregate(
    axes: int,
    x: ArrayLike,
    offsets: ArrayLike | None,
    mask: ArrayLike | None,
    kernel_size: Shape,
    strides: Ints,
    padding: PaddingLike,
    dilation: Ints,
    offset_groups: int,
) -> tuple[Plan, Operands]:
    op = f"deform_aggregate{axes}d"
    x, kernel_size = _check_image(op, x, axes), _one_for_each_axis(op, kernel_size, axes)
    plan = _plan(op, x, kernel_size, strides, padding, dilation, offset_groups)
    offsets = _check_per_tap(plan, x, "offsets", offsets)
    return plan, Operands(x, offsets, _check_optional(plan, x, "mask", mask))


def _one_for_each_axis(op: str, kernel_size: Shape, axes: int) -> Shape:
    if not isinstance(kernel_size, tuple | list):
        raise ValueError(
            f"{op}: kernel_size must be {'a pair' if axes == 2 else 'three ints'} "
            f"({axis_list(axes, 'K')}), such as {(3,) * axes}, got {kernel_size!r}."
        )
    return kernel_size

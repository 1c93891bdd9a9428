"""Checks the arguments of the deformable ops, and works out their geometry."""

import dataclasses
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.op import by_axis
from jaxops._src.core.per_axis import PaddingLike
from jaxops._src.core.types import Shape

Pair = tuple[int, int]

MAX_SIZE = 2**30 - 1  # of a padded side, a stride, a dilation, the channels and the taps


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static side of a call, checked."""

    op: str
    kernel_size: Pair
    strides: Pair
    dilation: Pair
    padding: tuple[Pair, Pair]
    out_size: Pair
    offset_groups: int
    feature_groups: int = 1
    scope_groups: int = 1

    @property
    def taps(self) -> int:
        return self.kernel_size[0] * self.kernel_size[1]

    @property
    def pixels(self) -> int:
        return self.out_size[0] * self.out_size[1]

    def attributes(self) -> dict[str, int]:
        """The geometry as the FFI targets take it."""
        low, high = zip(*self.padding, strict=True)
        window = {"taps": self.kernel_size, "stride": self.strides, "dilation": self.dilation}
        groups = {"offset_groups": self.offset_groups, "scope_groups": self.scope_groups}
        return groups | by_axis("yx", **window, low=low, high=high)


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


def int_pair(op: str, name: str, value: int | Pair) -> Pair:
    height, width = per_axis.ints(op, name, value, axes=2, low=1)
    return height, width


def _check_image(op: str, x: ArrayLike) -> jax.Array:
    x = checks.float_array(op, "x", x)
    if x.ndim != 4:
        raise ValueError(f"{op}: x must have shape (..., H, W, C), got {x.shape}.")
    if not all(isinstance(size, int) for size in x.shape[1:]):
        raise ValueError(f"{op}: only the batch of x may be symbolic, got shape {x.shape}.")
    if 0 in x.shape[1:]:
        raise ValueError(f"{op}: x must have H, W and C of at least 1, got shape {x.shape}.")
    return x


def _check_kernel(op: str, x: jax.Array, kernel: ArrayLike, groups: int) -> tuple[jax.Array, int]:
    kernel = checks.float_array(op, "kernel", kernel)
    if kernel.dtype != x.dtype:
        raise TypeError(
            f"{op}: kernel must have the dtype of x, {x.dtype}, got {kernel.dtype}. Cast one of "
            "them, as with kernel.astype(x.dtype)."
        )
    if kernel.ndim != 4 or 0 in kernel.shape:
        raise ValueError(
            f"{op}: kernel must have shape (KH, KW, C / feature_group_count, F), each at least 1, "
            f"got {kernel.shape}."
        )
    groups = checks.positive_int(op, "feature_group_count", groups)
    channels, width = x.shape[3], kernel.shape[2]
    if width * groups != channels:
        if width * groups == x.shape[1]:
            remedy = "x looks channels-first: use x.transpose(0, 2, 3, 1)."
        elif kernel.shape[1] * groups in (channels, x.shape[1]):
            remedy = (
                "kernel looks like PyTorch's (F, C/G, KH, KW): use kernel.transpose(2, 3, 1, 0), "
                "and put the channels of x last."
            )
        elif channels % width == 0:
            remedy = f"Group counts are not inferred: pass feature_group_count={channels // width}."
        else:
            remedy = "kernel must be (KH, KW, C / feature_group_count, F)."
        raise ValueError(
            f"{op}: x of shape {x.shape} has {channels} channels, but kernel of shape "
            f"{kernel.shape} with feature_group_count={groups} takes {width * groups}. {remedy}"
        )
    checks.groups(op, "feature_group_count", groups, kernel.shape[3], "features of kernel")
    return kernel, groups


def _plan(
    op: str,
    x: jax.Array,
    kernel_size: Pair,
    strides: int | Pair,
    padding: PaddingLike,
    dilation: int | Pair,
    groups: int,
) -> Plan:
    kernel_size = int_pair(op, "kernel_size", kernel_size)
    strides = int_pair(op, "strides", strides)
    dilation = int_pair(op, "kernel_dilation", dilation)
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, kernel_size, strict=True)]
    pads = per_axis.padding(op, padding, axes=2)
    if pads == "SAME":
        pads = tuple(jax.lax.padtype_to_pads(x.shape[1:3], spans, strides, "SAME"))
    rows, cols = ((int(low), int(high)) for low, high in pads)
    padded = (x.shape[1] + sum(rows), x.shape[2] + sum(cols))
    for name, size in {
        "each side of x, with its padding,": max(padded),
        "the channels of x": x.shape[3],
        "strides": max(strides),
        "kernel_dilation": max(dilation),
        "the taps of kernel_size": kernel_size[0] * kernel_size[1],
    }.items():
        if size > MAX_SIZE:
            raise ValueError(f"{op}: {name} must be under 2**30, got {size}.")
    height, width = (max(0, (padded[i] - spans[i]) // strides[i] + 1) for i in range(2))
    groups = checks.groups(op, "offset_group_count", groups, x.shape[3])
    return Plan(op, kernel_size, strides, dilation, (rows, cols), (height, width), groups)


def _per_tap_remedy(name: str, got: Shape, expected: Shape, option: str, per_group: int) -> str:
    if len(got) != 4:
        return "Reshape it so that groups, taps and coordinates share the last axis."
    if (got[0], *got[2:], got[1]) == expected:
        return f"It looks channels-first: use {name}.transpose(0, 2, 3, 1)."
    if got[1] == expected[3] != got[3]:
        return f"It looks channels-first: use transpose(0, 2, 3, 1) on both x and {name}."
    if got[0] != expected[0]:
        return "Its batch must be that of x; nothing is broadcast."
    if got[1:3] != expected[1:3]:
        return "Predict it at the output's size: with the same strides, padding and dilation."
    if got[3] and got[3] % per_group == 0:
        return f"Group counts are not inferred: pass {option}={got[3] // per_group}."
    return f"Each group needs {per_group} values."


def _check_per_tap(plan: Plan, x: jax.Array, name: str, value: ArrayLike | None) -> jax.Array:
    array = checks.float_array(plan.op, name, value)
    scoped = name == "kernel_offsets"
    option = "kernel_offset_group_count" if scoped else "offset_group_count"
    groups = plan.scope_groups if scoped else plan.offset_groups
    per_group, factors = (
        (plan.taps, "KH * KW") if name == "mask" else (2 * plan.taps, "KH * KW * 2")
    )
    size = (1, 1) if scoped and array.shape[1:3] == (1, 1) else plan.out_size
    expected = (x.shape[0], *size, groups * per_group)
    if array.shape != expected:
        raise ValueError(
            f"{plan.op}: {name} must have shape (N, OH, OW, {option} * {factors}) = {expected}"
            f"{', or 1 for both OH and OW' if scoped else ''}, got {array.shape}. "
            + _per_tap_remedy(name, array.shape, expected, option, per_group)
        )
    return array


def _check_optional(
    plan: Plan, x: jax.Array, name: str, value: ArrayLike | None
) -> jax.Array | None:
    return None if value is None else _check_per_tap(plan, x, name, value)


def check_conv(
    x: ArrayLike,
    offsets: ArrayLike | None,
    kernel: ArrayLike,
    mask: ArrayLike | None,
    strides: int | Pair,
    padding: PaddingLike,
    dilation: int | Pair,
    feature_groups: int,
    offset_groups: int,
) -> tuple[Plan, Operands]:
    op = "deform_conv2d"
    x = _check_image(op, x)
    kernel, feature_groups = _check_kernel(op, x, kernel, feature_groups)
    plan = _plan(
        op, x, (kernel.shape[0], kernel.shape[1]), strides, padding, dilation, offset_groups
    )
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
    x = _check_image(op, x)
    kernel, feature_groups = _check_kernel(op, x, kernel, feature_groups)
    plan = dataclasses.replace(
        _plan(op, x, _pair_only(op, kernel_size), strides, padding, dilation, offset_groups),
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
    x: ArrayLike,
    offsets: ArrayLike | None,
    mask: ArrayLike | None,
    kernel_size: Pair,
    strides: int | Pair,
    padding: PaddingLike,
    dilation: int | Pair,
    offset_groups: int,
) -> tuple[Plan, Operands]:
    op = "deform_aggregate2d"
    x = _check_image(op, x)
    plan = _plan(op, x, _pair_only(op, kernel_size), strides, padding, dilation, offset_groups)
    offsets = _check_per_tap(plan, x, "offsets", offsets)
    return plan, Operands(x, offsets, _check_optional(plan, x, "mask", mask))


def _pair_only(op: str, kernel_size: Pair) -> Pair:
    if not isinstance(kernel_size, tuple | list):
        raise ValueError(
            f"{op}: kernel_size must be a pair (KH, KW), such as (3, 3), got {kernel_size!r}."
        )
    return kernel_size

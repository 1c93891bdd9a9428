"""The native calls of the deformable ops.

*Depthwise* calls are convolutions with one feature for each channel, and aggregation.
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import numpy as np

from jaxops._core.autodiff import differentiable
from jaxops._core.checks import accumulator
from jaxops._core.primitive import Arrays, Item, Items, NativeOp, Shape, Size, call, if_wanted
from jaxops._core.sums import Scatter
from jaxops.deform.shapes import Plan

_LEAST_KERNEL_SUMS = 64  # partial sums of d_kernel, in float64: see xla_ffi/deform/problem.h


def scatter_of(plan: Plan, x: Any, pixels: int, groups: int) -> Scatter:
    """That of the taps of so many output pixels, with `groups` of kernel offsets or of features."""
    image = Item(x.shape[-3:], accumulator(x.dtype))
    return Scatter(image, pixels * plan.taps, 4 * math.lcm(plan.offset_groups, groups))


def gradient_types(operands: Items, wanted: tuple[bool, ...], shared_kernel: bool) -> Items:
    """The gradients of (x, offsets, mask, kernel_offsets, kernel), in the accumulator's dtype."""
    x, *_, kernel = operands
    assert x is not None
    return [
        Item(item.shape, accumulator(x.dtype), shared_kernel and item is kernel)
        if item and want
        else None
        for item, want in zip(operands, wanted, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class _Planned(NativeOp):
    plan: Plan

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes()


@dataclasses.dataclass(frozen=True)
class _Depthwise(_Planned):
    target = "jaxops_deform_depthwise_fwd_v1"

    def results(self, *operands: Any) -> Items:
        x = operands[0]
        return [Item((*self.plan.out_size, x.shape[-1]), x.dtype)]


@dataclasses.dataclass(frozen=True)
class _DepthwiseBackward(_Planned):
    target = "jaxops_deform_depthwise_bwd_v2"
    wanted: tuple[bool, ...]
    shared_kernel: bool
    has_long_sums: bool

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"long_sums": self.has_long_sums}

    def results(self, *operands: Any) -> Items:
        return gradient_types(operands[:5], self.wanted, self.shared_kernel)

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        parts = []
        if self.has_long_sums:
            scatter = scatter_of(self.plan, operands[0], self.plan.pixels, self.plan.scope_groups)
            parts.append(scatter.scratch_bytes(batch))
        if self.wanted[4] and (platform == "cpu" or operands[3] is not None):
            kernels = math.prod(batch[:-1] if self.shared_kernel else batch)
            sums = jax.core.max_dim(kernels, _LEAST_KERNEL_SUMS)
            parts.append(sums * (8 * math.prod(operands[4].shape)))
        return sum(parts) if parts else None


def _forward(plan: Plan, *operands: jax.Array | None) -> jax.Array:
    return call(_Depthwise(plan.op, plan), *operands)[0]


def _backward(plan: Plan, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    kernel = operands[4]
    shared_kernel = kernel is not None and kernel.shape[0] == 1
    is_long = wanted[0] and scatter_of(plan, operands[0], plan.pixels, 1).has_long_sums
    return call(_DepthwiseBackward(plan.op, plan, wanted, shared_kernel, is_long), *operands, dy)


depthwise = differentiable(_forward, _backward)
"""`(plan, x, offsets, mask, kernel_offsets, kernel) -> y`, with a kernel `(1 or N, KH, KW, C)`."""


@dataclasses.dataclass(frozen=True)
class Dense(_Planned):
    target = "jaxops_deform_dense_fwd_v1"

    def results(self, *operands: Any) -> Items:
        x, _, _, kernel = operands
        return [Item((*self.plan.out_size, kernel.shape[0] * kernel.shape[1]), x.dtype)]


@dataclasses.dataclass(frozen=True)
class DenseBackward(_Planned):
    target = "jaxops_deform_dense_bwd_v1"
    wanted: tuple[bool, ...]
    shared_kernel: bool

    def results(self, *operands: Any) -> Items:
        x, offsets, mask, kernel, _ = operands
        per_tap = [
            item and Item((self.plan.pixels, item.shape[-1]), np.float32)
            for item in (offsets, mask)
        ]
        return if_wanted(
            [x.widened(), *per_tap, Item(kernel.shape, np.float32, self.shared_kernel)], self.wanted
        )


@dataclasses.dataclass(frozen=True)
class Columns(_Planned):
    target = "jaxops_deform_columns_fwd_v1"
    pixels: int
    groups: int

    def results(self, *operands: Any) -> Items:
        x = operands[0]
        shape = (self.pixels, self.groups, self.plan.taps, x.shape[-1] // self.groups)
        return [Item(shape, x.dtype)]


@dataclasses.dataclass(frozen=True)
class ColumnsBackward(_Planned):
    """Adds to d_x, and gives the chunk's d_offsets, its d_mask, and its columns free of poison."""

    target = "jaxops_deform_columns_bwd_v2"
    in_place: ClassVar[dict[int, int]] = {5: 0}
    wanted: tuple[bool, bool, bool]
    has_long_sums: bool

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"long_sums": self.has_long_sums}

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        scatter = scatter_of(self.plan, operands[0], *operands[4].shape[:2])
        return scatter.scratch_bytes(batch) if self.has_long_sums else None

    def results(self, *operands: Any) -> Items:
        x, offsets, mask, _, d_columns, d_x = operands
        per_tap = [
            Item((d_columns.shape[0], item.shape[-1]), accumulator(x.dtype)) if wanted else None
            for item, wanted in zip((offsets, mask), self.wanted[:2], strict=True)
        ]
        return [d_x, *per_tap, d_columns if self.wanted[2] else None]

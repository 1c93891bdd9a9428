"""The fused path: convolutions with one feature for each channel, and aggregation."""

import dataclasses
import math
from typing import Any

import jax

from jaxops._core.autodiff import differentiable
from jaxops._core.checks import accumulator
from jaxops._core.primitive import Arrays, Item, Items, NativeOp, Shape, Size, call
from jaxops.deform.shapes import Plan

_LEAST_KERNEL_SUMS = 64  # partial sums of d_kernel, in float64: see xla_ffi/deform/problem.h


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
class PlannedOp(NativeOp):
    plan: Plan

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes()


@dataclasses.dataclass(frozen=True)
class _Forward(PlannedOp):
    target = "jaxops_deform_depthwise_fwd_v1"

    def results(self, *operands: Any) -> Items:
        x = operands[0]
        return [Item((*self.plan.out_size, x.shape[-1]), x.dtype)]


@dataclasses.dataclass(frozen=True)
class _Backward(PlannedOp):
    target = "jaxops_deform_depthwise_bwd_v1"
    wanted: tuple[bool, ...]
    shared_kernel: bool

    def results(self, *operands: Any) -> Items:
        return gradient_types(operands[:5], self.wanted, self.shared_kernel)

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        if not self.wanted[4] or (platform == "cuda" and operands[3] is None):
            return None
        kernels = math.prod(batch[:-1] if self.shared_kernel else batch)
        return jax.core.max_dim(kernels, _LEAST_KERNEL_SUMS) * (8 * math.prod(operands[4].shape))


def _forward(plan: Plan, *operands: jax.Array | None) -> jax.Array:
    return call(_Forward(plan.op, plan), *operands)[0]


def _backward(plan: Plan, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    kernel = operands[4]
    shared_kernel = kernel is not None and kernel.shape[0] == 1
    return call(_Backward(plan.op, plan, wanted, shared_kernel), *operands, dy)


depthwise = differentiable(_forward, _backward)
"""`(plan, x, offsets, mask, kernel_offsets, kernel) -> y`, with a kernel `(1 or N, KH, KW, C)`."""

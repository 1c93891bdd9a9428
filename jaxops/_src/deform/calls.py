"""The native calls of the deformable ops. xla_ffi/deform/conv/params.h has their mathematics."""

import dataclasses
import math
from typing import NamedTuple

import jax

from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.checks import accumulator
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.reductions import Scatter
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.deform.arguments import Operands, Plan

# The partial sums of d_kernel that there is room for, as in xla_ffi/deform/conv/params.h.
_MIN_KERNEL_SUMS = 64


class Output(NamedTuple):
    y: jax.Array


class BackwardOperands(NamedTuple):
    forward: Operands
    cotangent: jax.Array


class OperandGradients(NamedTuple):
    """The gradients of `Operands`, in the accumulator's dtype."""

    d_x: jax.Array | None = None
    d_offsets: jax.Array | None = None
    d_mask: jax.Array | None = None
    d_kernel_offsets: jax.Array | None = None
    d_kernel: jax.Array | None = None


def operand_gradient_types(
    operands: Operands, needs_grad: NeedsGrad, *, shared_kernel: bool
) -> OperandGradients:
    wide = accumulator(operands.x.dtype)
    return OperandGradients(
        **{
            f"d_{name}": item_type(
                getattr(operands, name).shape, wide, summed=shared_kernel and name == "kernel"
            )
            for name in needs_grad
        }
    )


def scatter_of(plan: Plan, x: jax.Array, pixels: int, groups: int = 1) -> Scatter:
    """The scatter-add to d_x for so many output pixels, with so many groups of weights."""
    corners = 2**plan.axes * math.lcm(plan.offset_groups, groups)
    return Scatter(x.shape[-1 - plan.axes :], accumulator(x.dtype), pixels * plan.taps, corners)


@dataclasses.dataclass(frozen=True)
class _Depthwise(NativeOp[Operands, Output]):
    target = "jaxops_deform_depthwise_fwd_v1"
    plan: Plan

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes()

    def result_types(self, operands: Operands) -> Output:
        return Output(item_type((*self.plan.out_size, operands.x.shape[-1]), operands.x.dtype))


@dataclasses.dataclass(frozen=True)
class _DepthwiseBackward(NativeOp[BackwardOperands, OperandGradients]):
    target = "jaxops_deform_depthwise_bwd_v2"
    plan: Plan
    needs_grad: NeedsGrad
    shared_kernel: bool  # by the whole batch
    resum: bool  # whether the contended pixels of d_x are summed again in float64

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes() | {"resum": self.resum}

    def result_types(self, operands: BackwardOperands) -> OperandGradients:
        return operand_gradient_types(
            operands.forward, self.needs_grad, shared_kernel=self.shared_kernel
        )

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: BackwardOperands
    ) -> ScratchParts:
        x, _, _, kernel_offsets, kernel = operands.forward
        parts = ScratchParts()
        if self.resum:
            scatter = scatter_of(self.plan, x, self.plan.pixels, self.plan.scope_groups)
            parts |= scatter.resum_scratch(math.prod(batch))
        # On CUDA, the gradient of a fixed kernel goes straight to the result.
        has_sums = "kernel" in self.needs_grad and (platform == "cpu" or kernel_offsets is not None)
        if has_sums and kernel is not None:
            kernels = math.prod(batch[:-1] if self.shared_kernel else batch)
            sums = jax.core.max_dim(kernels, _MIN_KERNEL_SUMS)
            parts["kernel_sums"] = Part(sums, 8 * math.prod(kernel.shape))
        return parts


class _Depthwise3d(_Depthwise):
    target = "jaxops_deform3d_depthwise_fwd_v1"


class _DepthwiseBackward3d(_DepthwiseBackward):
    target = "jaxops_deform3d_depthwise_bwd_v1"


def _forward(plan: Plan, operands: Operands) -> jax.Array:
    return call((_Depthwise if plan.axes == 2 else _Depthwise3d)(plan.op, plan), operands).y


def _backward(
    plan: Plan, needs_grad: NeedsGrad, cotangent: jax.Array, operands: Operands
) -> Gradients:
    op = (_DepthwiseBackward if plan.axes == 2 else _DepthwiseBackward3d)(
        plan.op,
        plan,
        needs_grad,
        shared_kernel=operands.kernel is not None and operands.kernel.shape[0] == 1,
        resum="x" in needs_grad and scatter_of(plan, operands.x, plan.pixels).needs_resum,
    )
    return gradients_of(call(op, BackwardOperands(operands, cotangent)))


# Aggregation, or a convolution with one feature for each channel and a kernel (1 or N, *window, C).
depthwise = differentiable(_forward, _backward)

"""The deformable convolution with any number of groups.

It lowers to an implicit GEMM where that suits the call (implicit_gemm.py), and otherwise to im2col
and XLA's matrix product (im2col.py).
"""

import dataclasses
from typing import NamedTuple

import jax

from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.op import CompositeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, PrecisionLike
from jaxops._src.deform import implicit_gemm
from jaxops._src.deform.arguments import Operands, Plan
from jaxops._src.deform.calls import (
    BackwardOperands,
    OperandGradients,
    Output,
    operand_gradient_types,
)
from jaxops._src.deform.im2col import Im2col

_MAX_PIXELS = 2**31 - 1  # a chunk's start is an int32


class DenseOptions(NamedTuple):
    plan: Plan
    precision: PrecisionLike


@dataclasses.dataclass(frozen=True)
class _Forward(CompositeOp[Operands, Output]):
    options: DenseOptions

    def result_types(self, operands: Operands) -> Output:
        shape = (*self.options.plan.out_size, operands.weights.shape[-1])
        return Output(item_type(shape, operands.x.dtype))

    def expand(self, platform: Platform, items: int, operands: Operands) -> Output:
        (plan, precision), kernel = self.options, operands.weights
        if platform == "cuda" and implicit_gemm.fits(plan, precision, operands):
            return Output(implicit_gemm.forward(plan, operands, kernel))
        return Output(Im2col(plan, precision, platform, items, operands, kernel).forward())


@dataclasses.dataclass(frozen=True)
class _Backward(CompositeOp[BackwardOperands, OperandGradients]):
    options: DenseOptions
    needs_grad: NeedsGrad
    shared_kernel: bool  # by the whole batch

    def result_types(self, operands: BackwardOperands) -> OperandGradients:
        return operand_gradient_types(
            operands.forward, self.needs_grad, shared_kernel=self.shared_kernel
        )

    def expand(
        self, platform: Platform, items: int, operands: BackwardOperands
    ) -> OperandGradients:
        (plan, precision), (given, cotangent) = self.options, operands
        kernel = given.weights
        # Volumes have an implicit GEMM for the forward pass only.
        if platform == "cuda" and plan.axes == 2 and implicit_gemm.fits(plan, precision, given):
            gradients = implicit_gemm.backward(
                plan, self.needs_grad, given, kernel, cotangent, shared_kernel=self.shared_kernel
            )
        else:
            im2col = Im2col(plan, precision, platform, items, given, kernel)
            gradients = im2col.backward(self.needs_grad, cotangent)
        return OperandGradients._make(
            None if gradient is None or operand is None else gradient.reshape(operand.shape)
            for gradient, operand in zip(gradients, given, strict=True)
        )


def _forward(options: DenseOptions, operands: Operands) -> jax.Array:
    plan = options.plan
    if plan.pixels > _MAX_PIXELS:
        raise ValueError(
            f"{plan.op}: unless it is depthwise, the result must have under 2**31 pixels an image, "
            f"got {plan.out_size}. Cut x into several images."
        )
    return call(_Forward(plan.op, options), operands).y


def _backward(
    options: DenseOptions, needs_grad: NeedsGrad, cotangent: jax.Array, operands: Operands
) -> Gradients:
    op = _Backward(
        options.plan.op, options, needs_grad, shared_kernel=operands.weights.shape[0] == 1
    )
    return gradients_of(call(op, BackwardOperands(operands, cotangent)))


# The kernel is (1 or N, *window, C // G, F). A tap with a NaN kernel offset adds 0 here.
dense = differentiable(_forward, _backward)

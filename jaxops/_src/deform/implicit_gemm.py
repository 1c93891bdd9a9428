"""The dense convolution as implicit GEMMs on tensor cores, for the GPU calls that suit them.

A volume has only the forward pass, which sees its planes as one tall image.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src import machine
from jaxops._src.core.op import NativeOp, gradient_types, item_type, widened
from jaxops._src.core.precision import allows_tensor_cores
from jaxops._src.core.primitive import call
from jaxops._src.core.types import NeedsGrad, PrecisionLike
from jaxops._src.deform.arguments import Operands, Plan
from jaxops._src.deform.calls import OperandGradients, Output

_VECTOR_BYTES = 16

# The limits of `can_vectorise` in xla_ffi/deform/conv/variant.cuh: on the cells of an image with a
# border, and on its vectors of channels.
_MAX_CELLS, _MAX_VECTORS = 2**27, 2**32 - 1
_MAX_ROWS = 2**30  # of the result, as for any image


def fits(plan: Plan, precision: PrecisionLike, operands: Operands) -> bool:
    """Whether a call can take this path. On Turing it could, but cuBLAS is far faster there."""
    _, *heights, width, channels = operands.x.shape
    vector = _VECTOR_BYTES // operands.x.dtype.itemsize
    run = math.gcd(channels // plan.feature_groups, channels // plan.offset_groups)
    cells = (math.prod(heights) + 2) * (width + 2)
    return (
        operands.kernel_offsets is None
        and allows_tensor_cores(precision, operands.x.dtype)
        and not machine.runs_turing_kernels()
        and run % vector == 0
        and cells <= _MAX_CELLS
        and math.prod(plan.out_size[:-1]) < _MAX_ROWS
        and max(cells, plan.pixels * plan.taps) * (channels // 4) <= _MAX_VECTORS
    )


def forward(plan: Plan, operands: Operands, kernel: jax.Array) -> jax.Array:
    features, kernel = kernel.shape[-1], _kernel(plan, kernel)
    given = _Operands(operands.x, operands.offsets, operands.mask, kernel.transpose(0, 3, 4, 1, 2))
    y = call((_Forward if plan.axes == 2 else _Forward3d)(plan.op, plan), given).y
    by_group = y.reshape(*y.shape[:-1], *kernel.shape[3:])[..., : features // plan.feature_groups]
    return by_group.reshape(*y.shape[:-1], features)


def backward(
    plan: Plan,
    needs_grad: NeedsGrad,
    operands: Operands,
    kernel: jax.Array,
    cotangent: jax.Array,
    *,
    shared_kernel: bool,
) -> OperandGradients:
    """The gradient of each operand, with its elements in order but in any shape."""
    kernel, width = _kernel(plan, kernel), cotangent.shape[-1] // plan.feature_groups
    cotangent = _by_group(plan, cotangent).reshape(
        *cotangent.shape[:3], math.prod(kernel.shape[3:])
    )
    given = _BackwardOperands(
        _Operands(operands.x, operands.offsets, operands.mask, kernel), cotangent
    )
    d_x, d_offsets, d_mask, d_kernel = call(
        _Backward(plan.op, plan, needs_grad, shared_kernel), given
    )
    d_kernel = None if d_kernel is None else d_kernel[..., :width]
    return OperandGradients(d_x, d_offsets, d_mask, d_kernel=d_kernel)


def _by_group(plan: Plan, array: jax.Array) -> jax.Array:
    """`(..., F)` as `(..., G, F // G)`, with each group filled up to whole vectors."""
    groups, vector = plan.feature_groups, _VECTOR_BYTES // array.dtype.itemsize
    array = array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % vector)])


def _kernel(plan: Plan, kernel: jax.Array) -> jax.Array:
    """`(1 or N, *window, C // G, F)` as `(1 or N, K, C // G, G, F // G)`."""
    if kernel.dtype == jnp.float32:  # round to TF32, where tensor cores would truncate
        kernel = jax.lax.reduce_precision(kernel, exponent_bits=8, mantissa_bits=10)
    return _by_group(plan, kernel.reshape(kernel.shape[0], plan.taps, *kernel.shape[-2:]))


class _Operands(NamedTuple):
    x: jax.Array
    offsets: jax.Array | None
    mask: jax.Array | None
    kernel: jax.Array  # (G, F // G, K, C // G) forward, and (K, C // G, G, F // G) backward


@dataclasses.dataclass(frozen=True)
class _Forward(NativeOp[_Operands, Output]):
    target = "jaxops_deform_dense_fwd_v1"
    plan: Plan

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes()

    def result_types(self, operands: _Operands) -> Output:
        features = math.prod(operands.kernel.shape[:2])
        return Output(item_type((*self.plan.out_size, features), operands.x.dtype))


class _Forward3d(_Forward):
    target = "jaxops_deform3d_dense_fwd_v1"


class _BackwardOperands(NamedTuple):
    forward: _Operands
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_x: jax.Array | None
    d_offsets: jax.Array | None
    d_mask: jax.Array | None
    d_kernel: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Backward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_deform_dense_bwd_v1"
    plan: Plan
    needs_grad: NeedsGrad
    shared_kernel: bool  # by the whole batch

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes()

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        x, offsets, mask, kernel = operands.forward

        def by_pixel(item: jax.Array | None) -> jax.Array | None:
            return (
                None if item is None else item_type((self.plan.pixels, item.shape[-1]), np.float32)
            )

        return _Gradients(
            **gradient_types(
                self.needs_grad,
                x=widened(x),
                offsets=by_pixel(offsets),
                mask=by_pixel(mask),
                kernel=widened(kernel, summed=self.shared_kernel),
            )
        )

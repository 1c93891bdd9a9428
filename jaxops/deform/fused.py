"""The dense forward pass as one tensor-core kernel, for the calls on a GPU that suit it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.checks import allows_tensor_cores
from jaxops._core.primitive import Item, Items, call
from jaxops.deform.depthwise import PlannedOp
from jaxops.deform.shapes import Operands, Plan

_VECTOR_BYTES = 16
_MAX_CELLS = 2**27  # of an image with a border, and next its vectors: see variant.cuh
_MAX_VECTORS = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class _Fused(PlannedOp):
    target = "jaxops_deform_dense_fwd_v1"

    def results(self, *operands: Any) -> Items:
        x, _, _, kernel = operands
        return [Item((*self.plan.out_size, kernel.shape[0] * kernel.shape[1]), x.dtype)]


def fits(plan: Plan, precision: Any, operands: Operands) -> bool:
    _, height, width, channels = operands.x.shape
    vector = _VECTOR_BYTES // operands.x.dtype.itemsize
    run = math.gcd(channels // plan.feature_groups, channels // plan.offset_groups)
    cells = (height + 2) * (width + 2)
    return (
        operands.kernel_offsets is None
        and allows_tensor_cores(precision, operands.x.dtype)
        and run % vector == 0
        and operands.kernel.shape[-1] // plan.feature_groups % 2 == 0
        and cells <= _MAX_CELLS
        and max(cells, plan.pixels * plan.taps) * (channels // vector) <= _MAX_VECTORS
    )


def forward(plan: Plan, operands: Operands) -> jax.Array:
    """`operands.kernel` is `(1 or N, KH, KW, C // G, F)`."""
    kernels, _, _, channels, features = operands.kernel.shape
    groups = plan.feature_groups
    kernel = operands.kernel.reshape(kernels, plan.taps, channels, groups, features // groups)
    if kernel.dtype == jnp.float32:  # round to TF32, where tensor cores would truncate
        kernel = jax.lax.reduce_precision(kernel, exponent_bits=8, mantissa_bits=10)
    return call(_Fused(plan.op, plan), *operands[:3], kernel.transpose(0, 3, 4, 1, 2))[0]

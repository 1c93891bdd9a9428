"""The dense path as tensor-core kernels with no columns, for the calls on a GPU that suit it."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import machine
from jaxops._core.checks import allows_tensor_cores
from jaxops._core.primitive import Arrays, call
from jaxops.deform import calls
from jaxops.deform.shapes import Operands, Plan

_VECTOR_BYTES = 16
_MAX_CELLS = 2**27  # of an image with a border, and next its vectors: see variant.cuh
_MAX_VECTORS = 2**32 - 1


def fits(plan: Plan, precision: Any, operands: Operands) -> bool:
    """On Turing these kernels have only scalar arithmetic, which cuBLAS far outruns."""
    _, height, width, channels = operands.x.shape
    vector = _VECTOR_BYTES // operands.x.dtype.itemsize
    run = math.gcd(channels // plan.feature_groups, channels // plan.offset_groups)
    cells = (height + 2) * (width + 2)
    return (
        operands.kernel_offsets is None
        and allows_tensor_cores(precision, operands.x.dtype)
        and not machine.runs_turing_kernels()
        and run % vector == 0
        and cells <= _MAX_CELLS
        and max(cells, plan.pixels * plan.taps) * (channels // 4) <= _MAX_VECTORS
    )


def _by_group(plan: Plan, array: jax.Array) -> jax.Array:
    """`(..., F)` as `(..., G, F // G)`, with each group filled up to whole vectors."""
    groups, vector = plan.feature_groups, _VECTOR_BYTES // array.dtype.itemsize
    array = array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % vector)])


def _kernel(plan: Plan, kernel: jax.Array) -> jax.Array:
    """`(1 or N, KH, KW, C // G, F)` as `(1 or N, K, C // G, G, F // G)`."""
    if kernel.dtype == jnp.float32:  # round to TF32, where tensor cores would truncate
        kernel = jax.lax.reduce_precision(kernel, exponent_bits=8, mantissa_bits=10)
    return _by_group(plan, kernel.reshape(kernel.shape[0], plan.taps, *kernel.shape[3:]))


def forward(plan: Plan, operands: Operands) -> jax.Array:
    kernel, features = _kernel(plan, operands.kernel), operands.kernel.shape[-1]
    (y,) = call(calls.Dense(plan.op, plan), *operands[:3], kernel.transpose(0, 3, 4, 1, 2))
    y = y.reshape(*y.shape[:3], *kernel.shape[3:])[..., : features // plan.feature_groups]
    return y.reshape(*y.shape[:3], features)


def backward(
    plan: Plan, wanted: tuple[bool, ...], shared_kernel: bool, operands: Operands, dy: jax.Array
) -> Arrays:
    """The gradient of each operand, with its elements in order but in any shape."""
    kernel, width = _kernel(plan, operands.kernel), dy.shape[-1] // plan.feature_groups
    dy = _by_group(plan, dy).reshape(*dy.shape[:3], math.prod(kernel.shape[3:]))
    op = calls.DenseBackward(plan.op, plan, (*wanted[:3], wanted[4]), shared_kernel)
    *gradients, d_kernel = call(op, *operands[:3], kernel, dy)
    return [*gradients, None, None if d_kernel is None else d_kernel[..., :width]]

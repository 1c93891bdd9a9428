"""The deformable ops on volumes: 3x3x3, stride 1, SAME, as many features as channels."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.case import Case, JaxContender, Problem, Size

_TAPS = 27


class _Layer(NamedTuple):
    op: str
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]
    is_dense: bool = False
    offset_groups: int = 1

    def problem(self, dtype: str, size: Size) -> Problem:
        batch, depth, height, width, channels = self.small_shape if size.small else self.shape
        if size.unaligned:
            height, width, channels = height + 1, width - 3, channels * 3 // 4
        sides, taps = (depth * size.growth, height, width), self.offset_groups * _TAPS
        keys, voxels = jax.random.split(jax.random.key(0), 4), (batch, *sides)
        arrays = {
            "x": jax.random.normal(keys[0], (*voxels, channels)),
            "offsets": (1 + 2 * size.unaligned) * jax.random.normal(keys[1], (*voxels, 3 * taps)),
        }
        if not self.is_dense:
            arrays["mask"] = jax.random.uniform(keys[2], (*voxels, taps))
        options: dict[str, object] = {"offset_group_count": self.offset_groups}
        if self.op == "deform_conv3d":
            fan_in = channels if self.is_dense else 1
            kernel = jax.random.normal(keys[3], (3, 3, 3, fan_in, channels))
            arrays["kernel"] = kernel / math.sqrt(_TAPS * fan_in)
            options["feature_group_count"] = channels // fan_in
        else:
            options["kernel_size"] = (3, 3, 3)
        arrays = {name: jnp.asarray(array, dtype) for name, array in arrays.items()}
        ours, reference = (
            JaxContender.of(getattr(module, self.op), arrays, options)
            for module in (jaxops, jaxops.reference)
        )
        return Problem(arrays["x"].size, ours, reference, {})


_VIDEO = _Layer("deform_conv3d", (16, 7, 32, 32, 64), (1, 7, 16, 16, 64), is_dense=True)
_DEPTHWISE = _Layer("deform_conv3d", (2, 64, 64, 64, 32), (1, 16, 16, 16, 32))
_AGGREGATE = _Layer("deform_aggregate3d", (2, 48, 48, 48, 64), (1, 12, 12, 12, 64), offset_groups=4)
CASES = [
    Case("video", ("float32", "bfloat16"), _VIDEO.problem),
    Case("ct_dw", ("float32",), _DEPTHWISE.problem, can_grow=True),
    Case("ct_aggregate", ("float32",), _AGGREGATE.problem),
]

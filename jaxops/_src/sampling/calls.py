"""The native calls of the samplers. xla_ffi/sampling/grid_sample/params.h has their formulas."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxops._src.core import checks
from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.checks import accumulator
from jaxops._src.core.op import NativeOp, gradient_types, item_type, widened
from jaxops._src.core.primitive import call
from jaxops._src.core.reductions import Scatter, two_stage_sum_scratch
from jaxops._src.core.scratch import ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.sampling.arguments import MODES, PADDINGS, Sampler


def sample(
    op: str,
    sampler: Sampler,
    x: jax.Array,
    coordinates: jax.Array,
    camera: jax.Array | None = None,
    *,
    velocity: jax.Array | None = None,
) -> "SampleResults":
    """Samples `x` at a grid, or with a `camera` at the projection of a depth map.

    With a `velocity` for each point of the grid, it returns the samples' tangent instead.
    """
    if sampler.mode == "nearest":
        coordinates, camera = jax.lax.stop_gradient((coordinates, camera))
    pixels = x if x.dtype.kind in "iub" else checks.float64_beside(x, coordinates)
    operands = _Operands(_Inputs(pixels, coordinates, camera), velocity)
    y, valid = _differentiable_sample(_Sample(op, sampler), operands)
    return SampleResults(y.astype(x.dtype), valid)


class _Inputs(NamedTuple):
    x: jax.Array
    coordinates: jax.Array  # the grid, or with a camera the depth
    camera: jax.Array | None


class _Operands(NamedTuple):
    inputs: _Inputs
    velocity: jax.Array | None


class SampleResults(NamedTuple):
    y: jax.Array
    valid: jax.Array | None  # with a camera: whether each point was seen inside the image


@dataclasses.dataclass(frozen=True)
class _Sample(NativeOp[_Operands, SampleResults]):
    target = "jaxops_depth_sample_fwd_v2"
    sampler: Sampler

    def attributes(self) -> dict[str, int]:
        return {
            "mode": MODES.index(self.sampler.mode),
            "padding": PADDINGS.index(self.sampler.padding),
            "align_corners": self.sampler.align_corners,
            "normalized": self.sampler.normalized,
        }

    def result_types(self, operands: _Operands) -> SampleResults:
        x, coordinates, camera = operands.inputs
        points = coordinates.shape[:-1] if camera is None else coordinates.shape
        valid = None if camera is None else item_type(points, np.bool_)
        return SampleResults(item_type((*points, x.shape[-1]), x.dtype), valid)

    def scatter(self, image: Shape, result: Shape, dtype: np.dtype) -> Scatter:
        """The scatter-add that gives the gradient of `x`, from the shapes of one item."""
        taps = {"nearest": 1, "bilinear": 2, "bicubic": 4}[self.sampler.mode] ** (len(image) - 1)
        return Scatter(image, accumulator(dtype), math.prod(result[:-1]), taps)


class _BackwardOperands(NamedTuple):
    forward: _Inputs
    cotangent: jax.Array
    velocity: jax.Array | None


class _Gradients(NamedTuple):
    d_x: jax.Array | None
    d_coordinates: jax.Array | None
    d_camera: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _SampleBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_depth_sample_bwd_v2"
    forward: _Sample
    needs_grad: NeedsGrad
    resum: bool  # whether the contended pixels of d_x are summed again in float64

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes() | {"resum": self.resum}

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        x, coordinates, camera = operands.forward
        return _Gradients(
            **gradient_types(self.needs_grad, x=widened(x), coordinates=coordinates, camera=camera)
        )

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        x, coordinates, camera = operands.forward
        items, parts = math.prod(batch), ScratchParts()
        if self.resum:
            parts |= self.forward.scatter(x.shape, operands.cotangent.shape, x.dtype).resum_scratch(
                items
            )
        if camera is not None and "camera" in self.needs_grad:
            parts |= two_stage_sum_scratch(items, math.prod(coordinates.shape), camera)
        return parts


def _forward(op: _Sample, operands: _Operands) -> SampleResults:
    return call(op, operands)


def _backward(
    op: _Sample, needs_grad: NeedsGrad, cotangent: jax.Array, operands: _Operands
) -> Gradients:
    def pull_back(needs_grad: NeedsGrad, velocity: jax.Array | None) -> Gradients:
        x = operands.inputs.x
        resum = (
            "x" in needs_grad and op.scatter(x.shape[1:], cotangent.shape[1:], x.dtype).needs_resum
        )
        backward = _SampleBackward(op.name, op, needs_grad, resum)
        return gradients_of(call(backward, _BackwardOperands(operands.inputs, cotangent, velocity)))

    of_inputs = tuple(name for name in needs_grad if name != "velocity")
    gradients = dict(pull_back(of_inputs, operands.velocity)) if of_inputs else {}
    if "velocity" in needs_grad:
        # The tangent is J v, so the gradient of v is Jᵀ dy, which is that of a still grid.
        gradients["velocity"] = pull_back(("coordinates",), None)["coordinates"]
    return gradients


_differentiable_sample = differentiable(_forward, _backward)

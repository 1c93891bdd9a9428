"""grid_sample, and the native call that warp_by_depth shares with it."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type, widened
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.reductions import Scatter, two_stage_sum_scratch
from jaxops._src.core.scratch import ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.sampling import arguments, reference
from jaxops._src.sampling.arguments import MODES, PADDINGS, PaddingMode, SampleMode, Sampler


@with_any_batch_axes("x", "grid", item_axes=arguments.sampled_item_axes)
@with_all_derivatives(reference.grid_sample, linear_in=("x",))
@standard_promotion
def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: SampleMode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool = False,
    normalized: bool = True,
) -> jax.Array:
    """Reads an image or a volume at arbitrary points, with gradients for both arguments.

    The batch axis N may be absent, or be several axes.

    Args:
        x: `(N, H, W, C)` or `(N, D, H, W, C)`. With "nearest" it may be integer or bool.
        grid: `(N, ..., 2)` as (x, y), or `(N, ..., 3)` as (x, y, z), indexing W, H and D.
        mode: "bilinear", "nearest", or in 2-D "bicubic".
        padding_mode: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1, and the mirrors, are the centres of the outer pixels
            rather than their outer edges.
        normalized: If false, `grid` is in pixels, whose centres are whole numbers.

    Returns:
        `(N, ..., C)`, with the dtype of `x`. A NaN coordinate gives NaN, or 0 in an integer image.

    It repeats bit for bit, but for the gradient of `x` on a GPU.

    Examples:
        >>> x = jnp.array([2.0, 4]).reshape(1, 1, 2, 1)
        >>> jaxops.grid_sample(x, jnp.array([[[0.5, 0]]]), normalized=False).item()
        3.0
    """
    x, grid, sampler = arguments.check_grid_sample(
        x, grid, mode, padding_mode, align_corners=align_corners, normalized=normalized
    )
    return sample("grid_sample", sampler, x, grid.astype(checks.working_dtype(x, grid))).y


def sample(
    op: str, sampler: Sampler, x: jax.Array, coordinates: jax.Array, camera: jax.Array | None = None
) -> "SampleResults":
    """Samples `x` at a grid, or with a `camera` at the projection of a depth map."""
    if sampler.mode == "nearest":
        coordinates, camera = jax.lax.stop_gradient((coordinates, camera))
    pixels = x if x.dtype.kind in "iub" else checks.float64_beside(x, coordinates)
    y, valid = _differentiable_sample(_Sample(op, sampler), _Operands(pixels, coordinates, camera))
    return SampleResults(y.astype(x.dtype), valid)


class _Operands(NamedTuple):
    x: jax.Array
    coordinates: jax.Array  # the grid, or with a camera the depth
    camera: jax.Array | None


class SampleResults(NamedTuple):
    y: jax.Array
    valid: jax.Array | None  # with a camera: whether each point was seen inside the image


@dataclasses.dataclass(frozen=True)
class _Sample(NativeOp[_Operands, SampleResults]):
    target = "jaxops_depth_sample_fwd_v1"
    sampler: Sampler

    def attributes(self) -> dict[str, int]:
        return {
            "mode": MODES.index(self.sampler.mode),
            "padding": PADDINGS.index(self.sampler.padding),
            "align_corners": self.sampler.align_corners,
            "normalized": self.sampler.normalized,
        }

    def result_types(self, operands: _Operands) -> SampleResults:
        x, coordinates, camera = operands
        points = coordinates.shape[:-1] if camera is None else coordinates.shape
        valid = None if camera is None else item_type(points, np.bool_)
        return SampleResults(item_type((*points, x.shape[-1]), x.dtype), valid)

    def scatter(self, image: Shape, result: Shape, dtype: np.dtype) -> Scatter:
        """The scatter-add that gives the gradient of `x`, from the shapes of one item."""
        taps = {"nearest": 1, "bilinear": 2, "bicubic": 4}[self.sampler.mode] ** (len(image) - 1)
        return Scatter(image, accumulator(dtype), math.prod(result[:-1]), taps)


class _BackwardOperands(NamedTuple):
    forward: _Operands
    cotangent: jax.Array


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
    scatter = op.scatter(operands.x.shape[1:], cotangent.shape[1:], operands.x.dtype)
    backward = _SampleBackward(
        op.name, op, needs_grad, resum="x" in needs_grad and scatter.needs_resum
    )
    return gradients_of(call(backward, _BackwardOperands(operands, cotangent)))


_differentiable_sample = differentiable(_forward, _backward)

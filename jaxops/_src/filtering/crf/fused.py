"""The CRF of two classes, as one native call on the difference of their logits.

xla_ffi/filtering/crf/fused/params.h has the formulas.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import nans
from jaxops._src.core.autodiff import differentiable_with_residuals
from jaxops._src.core.invalid import mark_invalid
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.filtering.arguments import CheckedParams, Scene
from jaxops._src.filtering.permutohedral import memory
from jaxops._src.filtering.permutohedral.lattice import (
    LatticeArrays,
    arrays_of,
    invalid_points,
    origins_of,
)
from jaxops._src.filtering.permutohedral.tiling import Tiling
from jaxops._src.filtering.records import Lattices

_MAX_COLOURS = 3
_MAX_ITERATIONS = 16  # since the tables of all are kept

# The most partial sums of the parameters' gradients. Each is one block's, so this many fill a GPU.
_MAX_PARTS = 1024


class _Operands(NamedTuple):
    bilateral: LatticeArrays
    gaussian: LatticeArrays
    unary: jax.Array
    coefficients: jax.Array


class _ForwardOperands(NamedTuple):
    common: _Operands
    origins: jax.Array | None


class _Saved(NamedTuple):
    tables: jax.Array | None
    gaussian_tables: jax.Array | None
    logit_differences: jax.Array | None


class _Results(NamedTuple):
    result: jax.Array
    # These are saved for the backward pass. The last is absent if the tables are whole.
    tables: jax.Array | None = None
    gaussian_tables: jax.Array | None = None
    logit_differences: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class FusedCRF(NativeOp[_ForwardOperands, _Results]):
    target = "jaxops_lattice_binary_fwd_v2"
    bilateral: Tiling
    gaussian: Tiling
    iterations: int
    softmax: bool  # whether the result is the probabilities, or else the last two filters
    saved_rows: int | None  # of each saved table, or `None` if they are whole
    saves: bool = False

    @property
    def points(self) -> int:
        return math.prod(self.bilateral.layout.shape)

    def attributes(self) -> dict[str, int]:
        return self.bilateral.attributes() | {
            "gaussian_capacity": self.gaussian.layout.capacity,
            "iterations": self.iterations,
            "softmax": self.softmax,
        }

    def result_types(self, operands: _ForwardOperands) -> _Results:
        result = item_type((self.points, 2), np.float32)
        if not self.saves:
            return _Results(result)

        def tables(tiling: Tiling) -> jax.Array:
            rows = min(tiling.layout.capacity, self.saved_rows or tiling.layout.capacity)
            return item_type((self.iterations + 1, rows, 4), np.uint8)

        differences = (
            item_type((self.iterations - 1, self.points), np.float32) if self.saved_rows else None
        )
        return _Results(result, tables(self.bilateral), tables(self.gaussian), differences)

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _ForwardOperands
    ) -> ScratchParts:
        parts = self.common_scratch(platform, batch)
        if not self.saves or self.saved_rows is not None:  # or it works in the saved tables
            parts["tables"] = self.vertex_fields(batch, 2)
        if not self.saves:
            parts["logit_differences"] = Part(math.prod(batch), 4 * self.points)
        return parts

    def vertex_fields(self, batch: Shape, fields: int) -> Part:
        """So many floats for each vertex of both lattices."""
        vertices = self.bilateral.layout.capacity + self.gaussian.layout.capacity
        return Part(math.prod(batch), 4 * fields * vertices, pieces=2)

    def common_scratch(self, platform: Platform, batch: Shape) -> ScratchParts:
        parts = {"spare_tables": self.vertex_fields(batch, 2)}
        if platform == "cpu":
            entries = self.bilateral.tiles * (
                self.bilateral.tile_entries + self.gaussian.tile_entries
            )
            parts["segment_sums"] = Part(math.prod(batch), 8 * entries, pieces=2)
        return parts


class _BackwardOperands(NamedTuple):
    common: _Operands
    tables: jax.Array | None
    gaussian_tables: jax.Array | None
    cotangent: jax.Array
    logit_differences: jax.Array | None
    origins: jax.Array | None


class _BackwardResults(NamedTuple):
    d_unary: jax.Array
    sums: jax.Array  # in parts: the gradients of the coefficients, and of each lattice's scales
    d_colours: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _FusedCRFBackward(NativeOp[_BackwardOperands, _BackwardResults]):
    target = "jaxops_lattice_binary_bwd_v2"
    forward: FusedCRF
    needs_grad: NeedsGrad

    def attributes(self) -> dict[str, int]:
        with_features = "colours" in self.needs_grad or "scales" in self.needs_grad
        return self.forward.attributes() | {"with_features": with_features}

    def result_types(self, operands: _BackwardOperands) -> _BackwardResults:
        bilateral, gaussian = self.forward.bilateral, self.forward.gaussian
        sums = (min(bilateral.tiles, _MAX_PARTS), 3 + bilateral.layout.dims + gaussian.layout.dims)
        d_colours = operands.common.bilateral.colours if "colours" in self.needs_grad else None
        return _BackwardResults(operands.common.unary, item_type(sums, np.float32), d_colours)

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        op = self.forward
        return op.common_scratch(platform, batch) | {
            "tables": op.vertex_fields(batch, 2 if op.saved_rows is None else 3),
            "d_masses": Part(math.prod(batch), 4 * 2 * op.points),
        }


def _forward(op: FusedCRF, operands: _ForwardOperands) -> jax.Array:
    return call(op, operands).result


def _forward_with_residuals(op: FusedCRF, operands: _ForwardOperands) -> tuple[jax.Array, _Saved]:
    result, tables, gaussian_tables, differences = call(
        dataclasses.replace(op, saves=True), operands
    )
    return result, _Saved(tables, gaussian_tables, differences)


def _backward(
    op: FusedCRF,
    needs_grad: NeedsGrad,
    cotangent: jax.Array,
    operands: _ForwardOperands,
    saved: _Saved,
) -> Gradients:
    given = _BackwardOperands(
        operands.common, cotangent=cotangent, origins=operands.origins, **saved._asdict()
    )
    d_unary, sums, d_colours = call(_FusedCRFBackward(op.name, op, needs_grad), given)
    ends = [3, 3 + op.bilateral.layout.dims]
    d_coefficients, d_scales, d_gaussian_scales = jnp.split(sums.sum(1), ends, 1)
    return {
        "bilateral.colours": d_colours,
        "bilateral.scales": d_scales,
        "gaussian.scales": d_gaussian_scales,
        "unary": d_unary,
        "coefficients": d_coefficients,
    }


_differentiable_crf = differentiable_with_residuals(_forward, _forward_with_residuals, _backward)


def plan(
    name: str, logits: jax.Array, scene: Scene, iterations: int, *, softmax: bool
) -> FusedCRF | None:
    """The native op, if there is one for this call."""
    _, *shape, colours = scene.image.shape
    if (
        (logits.shape[-1], scene.image.dtype) != (2, np.dtype(np.float32))
        or not (len(shape) > 1 and all(shape) and 1 <= colours <= _MAX_COLOURS)
        or not 1 <= iterations <= _MAX_ITERATIONS
    ):
        return None
    bilateral, gaussian = (x._replace(is_sorted=False) for x in (scene.bilateral, scene.gaussian))
    saved_rows = memory.saved_rows((bilateral, gaussian), iterations)
    op = FusedCRF(
        name,
        Tiling.of(name, bilateral, np.float32),
        Tiling.of(name, gaussian, np.float32),
        iterations,
        softmax=softmax,
        saved_rows=saved_rows,
    )
    return op if op.bilateral.sides_log2 == op.gaussian.sides_log2 else None


def _messages(params: CheckedParams) -> jax.Array:
    """`(3, 2)`: what is added to the logits, as a constant and for each filter of class 1."""
    matrix = jnp.eye(2, dtype=np.float32) if params.compatibility is None else params.compatibility
    by_class = jnp.stack(params[:2])[:, :, None] * matrix[None]
    return jnp.concatenate([by_class[:, 0].sum(0)[None], by_class[:, 1] - by_class[:, 0]])


def _logit_difference(op: str, logits: jax.Array) -> jax.Array:
    """NaN wherever a softmax would be."""
    first, second = jnp.unstack(logits, axis=-1)
    is_invalid = (first == np.inf) | (second == np.inf)
    return second - first + nans.where(op, is_invalid, jnp.zeros_like(first))


def infer(op: FusedCRF, logits: jax.Array, scene: Scene, lattices: Lattices) -> jax.Array:
    given = jax.lax.collapse(logits.astype(np.float32), 1, -1)
    mask = None if scene.mask is None else jax.lax.collapse(scene.mask, 1)[..., None]
    # A masked NaN must not reach the parameters' gradients.
    unary = given if mask is None else jnp.where(mask, given, 0)
    messages = _messages(scene.params)
    coefficients = messages[:, 1] - messages[:, 0]
    bilateral_arrays, gaussian_arrays = map(arrays_of, lattices)
    operands = _Operands(
        bilateral_arrays, gaussian_arrays, _logit_difference(op.name, unary), coefficients[None]
    )
    result = _differentiable_crf(op, _ForwardOperands(operands, origins_of(lattices[0])))

    if not op.softmax:
        bilateral, gaussian = jnp.split(result, 2, -1)
        constant, by_bilateral, by_gaussian = messages[:, None, None]
        result = unary + (constant + bilateral * by_bilateral + gaussian * by_gaussian)
    if mask is not None:
        result = jnp.where(mask, result, jax.nn.softmax(given) if op.softmax else given)
    if mask is not None or not op.softmax:  # or the kernel has done so
        result = mark_invalid(op.name, result, invalid_points(*lattices).swapaxes(1, 2))
    return result.reshape(logits.shape).astype(logits.dtype)

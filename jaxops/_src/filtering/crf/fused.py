"""The fused CRF, which runs all its iterations in one native call.

xla_ffi/filtering/crf/fused/params.h has the formulas.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.autodiff import differentiable_with_residuals
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import Part, ScratchParts, round_up
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.filtering.arguments import Scene
from jaxops._src.filtering.permutohedral import memory
from jaxops._src.filtering.permutohedral.lattice import LatticeArrays
from jaxops._src.filtering.permutohedral.tiling import Tiling

_MAX_COLOURS = 3
_MAX_ITERATIONS = 16  # since the tables of all are kept
_PACK_CLASSES, _MAX_CLASSES = 4, 128  # as in params.h

# The most partial sums of the parameters' gradients, for two classes. Each is one block's, so this
# many fill a GPU.
_MAX_PARTS = 1024


class CommonOperands(NamedTuple):
    bilateral: LatticeArrays
    gaussian: LatticeArrays
    unary: jax.Array
    coefficients: jax.Array


class ForwardOperands(NamedTuple):
    common: CommonOperands
    origins: jax.Array | None
    compatibility: jax.Array | None


class _Saved(NamedTuple):
    tables: jax.Array | None
    gaussian_tables: jax.Array | None
    states: jax.Array | None


class _Results(NamedTuple):
    result: jax.Array
    # These are saved for the backward pass. Two classes need no states if the tables are whole.
    tables: jax.Array | None = None
    gaussian_tables: jax.Array | None = None
    states: jax.Array | None = None


def _row_width(classes: int) -> int:
    return 1 if classes == 2 else round_up(classes, _PACK_CLASSES)


@dataclasses.dataclass(frozen=True)
class FusedCRF(NativeOp[ForwardOperands, _Results]):
    target = "jaxops_lattice_crf_fwd_v2"
    bilateral: Tiling
    gaussian: Tiling
    classes: int
    iterations: int
    softmax: bool  # whether the result is probabilities, or else logits or two classes' filters
    saved_rows: int | None  # of each saved table, or `None` if they are whole
    saves: bool = False

    @property
    def points(self) -> int:
        return math.prod(self.bilateral.layout.shape)

    @property
    def is_binary(self) -> bool:
        return self.classes == 2

    @property
    def width(self) -> int:
        """The floats in a row of a table, and in a voxel's state."""
        return _row_width(self.classes)

    @property
    def fields(self) -> int:
        """Those of a table: the values, and for two classes the masses."""
        return 2 if self.is_binary else 1

    @property
    def state_shape(self) -> Shape:
        """Logit differences are stored by voxel, and probabilities in whole tiles."""
        if self.is_binary:
            return (self.points,)
        return self.bilateral.tiles << sum(self.bilateral.sides_log2), self.width

    def attributes(self) -> dict[str, int]:
        return self.bilateral.attributes() | {
            "gaussian_capacity": self.gaussian.layout.capacity,
            "iterations": self.iterations,
            "softmax": self.softmax,
        }

    def result_types(self, operands: ForwardOperands) -> _Results:
        result = item_type((self.points, self.classes), np.float32)
        if not self.saves:
            return _Results(result)

        def tables(tiling: Tiling) -> jax.Array:
            rows = min(tiling.layout.capacity, self.saved_rows or tiling.layout.capacity)
            return item_type((self.iterations + self.fields - 1, rows, 4 * self.width), np.uint8)

        steps = self.iterations - 1 if self.is_binary else self.iterations + 1
        needs_states = self.saved_rows is not None or not self.is_binary
        states = item_type((steps, *self.state_shape), np.float32) if needs_states else None
        return _Results(result, tables(self.bilateral), tables(self.gaussian), states)

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: ForwardOperands
    ) -> ScratchParts:
        parts = self.common_scratch(platform, batch)
        if not self.saves or self.saved_rows is not None:  # or it works in the saved tables
            parts["tables"] = self.vertex_fields(batch, self.fields)
        if not self.saves:
            parts["states"] = Part(math.prod(batch), 4 * math.prod(self.state_shape))
        return parts

    def vertex_fields(self, batch: Shape, fields: int) -> Part:
        """So many rows for each vertex of both lattices."""
        vertices = self.bilateral.layout.capacity + self.gaussian.layout.capacity
        return Part(math.prod(batch), 4 * self.width * fields * vertices, pieces=2)

    def common_scratch(self, platform: Platform, batch: Shape) -> ScratchParts:
        parts = {"spare_tables": self.vertex_fields(batch, 2)}
        if platform == "cpu" and self.is_binary:
            entries = self.bilateral.tiles * (
                self.bilateral.tile_entries + self.gaussian.tile_entries
            )
            parts["segment_sums"] = Part(math.prod(batch), 8 * entries, pieces=2)
        return parts


def plan(
    name: str, logits: jax.Array, scene: Scene, iterations: int, *, softmax: bool
) -> FusedCRF | None:
    """The native op, if there is one for this call."""
    _, *shape, colours = scene.image.shape
    classes = logits.shape[-1]
    if (
        scene.image.dtype != np.float32
        or classes > _MAX_CLASSES
        or not (len(shape) > 1 and all(shape) and 1 <= colours <= _MAX_COLOURS)
        or not 1 <= iterations <= _MAX_ITERATIONS
    ):
        return None
    layouts = [x._replace(is_sorted=classes > 2) for x in (scene.bilateral, scene.gaussian)]
    bilateral, gaussian = (Tiling.of(name, layout, np.float32) for layout in layouts)
    row_bytes = 4 * _row_width(classes)
    saved_rows = memory.saved_rows(layouts, iterations, row_bytes)
    op = FusedCRF(name, bilateral, gaussian, classes, iterations, softmax, saved_rows)
    fits = op.is_binary or memory.holds_all_classes(layouts, op.state_shape[0], row_bytes)
    return op if fits and bilateral.sides_log2 == gaussian.sides_log2 else None


class _BackwardOperands(NamedTuple):
    common: CommonOperands
    tables: jax.Array | None
    gaussian_tables: jax.Array | None
    cotangent: jax.Array
    states: jax.Array | None
    origins: jax.Array | None
    compatibility: jax.Array | None  # transposed


class _BackwardResults(NamedTuple):
    d_unary: jax.Array
    sums: jax.Array  # in parts: the gradients of the coefficients, and of each lattice's scales
    d_colours: jax.Array | None
    # The gradient of the compatibility is the sum of these two's outer products.
    messages: jax.Array | None
    d_logits: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _FusedCRFBackward(NativeOp[_BackwardOperands, _BackwardResults]):
    target = "jaxops_lattice_crf_bwd_v2"
    forward: FusedCRF
    needs_grad: NeedsGrad

    def attributes(self) -> dict[str, int]:
        with_features = "colours" in self.needs_grad or "scales" in self.needs_grad
        return self.forward.attributes() | {"with_features": with_features}

    def result_types(self, operands: _BackwardOperands) -> _BackwardResults:
        op, common = self.forward, operands.common
        parts = min(op.bilateral.tiles, _MAX_PARTS) if op.is_binary else op.bilateral.tiles
        scales = op.bilateral.layout.dims + op.gaussian.layout.dims
        terms = math.prod(common.coefficients.shape) + scales
        d_colours = common.bilateral.colours if "colours" in self.needs_grad else None
        factor = item_type((op.iterations, *op.state_shape), np.float32)
        factors = [factor if "compatibility" in self.needs_grad else None] * 2
        return _BackwardResults(
            common.unary, item_type((parts, terms), np.float32), d_colours, *factors
        )

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        op = self.forward
        return op.common_scratch(platform, batch) | {
            "tables": op.vertex_fields(batch, op.fields + (op.saved_rows is not None)),
            "carried": Part(math.prod(batch), 4 * 2 * math.prod(op.state_shape)),
        }


def _forward(op: FusedCRF, operands: ForwardOperands) -> jax.Array:
    return call(op, operands).result


def _forward_with_residuals(op: FusedCRF, operands: ForwardOperands) -> tuple[jax.Array, _Saved]:
    result, tables, gaussian_tables, states = call(dataclasses.replace(op, saves=True), operands)
    return result, _Saved(tables, gaussian_tables, states)


def _sum_of_outer_products(op: FusedCRF, messages: jax.Array, d_logits: jax.Array) -> jax.Array:
    """One small product for each tile fills a GPU, where a single long one would not."""
    by_tile = (op.iterations * op.bilateral.tiles, 2 ** sum(op.bilateral.sides_log2), op.width)
    factors = (factor.reshape(factor.shape[0], *by_tile) for factor in (messages, d_logits))
    return jnp.einsum("ntpa,ntpb->ntab", *factors, precision=jax.lax.Precision.HIGHEST).sum(1)


def _backward(
    op: FusedCRF,
    needs_grad: NeedsGrad,
    cotangent: jax.Array,
    operands: ForwardOperands,
    saved: _Saved,
) -> Gradients:
    common, origins, matrix = operands
    given = _BackwardOperands(
        common,
        cotangent=cotangent,
        origins=origins,
        compatibility=None if matrix is None else matrix.mT,
        **saved._asdict(),
    )
    d_unary, sums, d_colours, messages, d_logits = call(
        _FusedCRFBackward(op.name, op, needs_grad), given
    )
    coefficient_shape = common.coefficients.shape[1:]
    count = math.prod(coefficient_shape)
    d_coefficients, d_scales, d_gaussian_scales = jnp.split(
        sums.sum(1), [count, count + op.bilateral.layout.dims], 1
    )
    d_matrix = None
    if messages is not None and d_logits is not None:
        d_matrix = _sum_of_outer_products(op, messages, d_logits)
    return {
        "bilateral.colours": d_colours,
        "bilateral.scales": d_scales,
        "gaussian.scales": d_gaussian_scales,
        "unary": d_unary,
        "coefficients": d_coefficients.reshape(sums.shape[0], *coefficient_shape),
        "compatibility": d_matrix,
    }


apply_fused = differentiable_with_residuals(_forward, _forward_with_residuals, _backward)

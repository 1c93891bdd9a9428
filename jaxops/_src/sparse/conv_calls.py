"""The convolution over a neighbour map, and its gradients.

xla_ffi/sparse/conv/params.h has the formulas.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.core.autodiff import differentiable, named_for_checkpoints
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.precision import allows_tensor_cores, resolved_precision
from jaxops._src.core.scratch import Part, ScratchParts, ceil_div, round_up
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, PrecisionLike, Shape
from jaxops._src.sparse import arguments, map_builder, maps
from jaxops._src.sparse.norm import Normalise, NormOperands
from jaxops._src.sparse.records import (
    Geometry,
    KernelMap,
    RowOrders,
    Rulebook,
    SparseTensor,
    live_mask,
)
from jaxops._src.sparse.unbatched import call_unbatched

_LEAST_GROUP_WIDTH = 8  # for the tensor cores, which would multiply mostly padding

# Sorting the rows for one layer pays when a tap's weights have this many bytes, and the rows times
# those bytes are this many.
_LEAST_SORTED_BYTES, _LEAST_SORTED_WORK = 2**13, 2**27


# The partial sums of the kernel's gradient get this many floats, or a quarter as many as there are
# features if that is more, and at most this many splits beyond one for each tap.
_PARTIAL_FLOATS, _MAX_SPARE_SPLITS = 5 * 2**20, 2**13
_MIN_PAIRS_PER_SPLIT = 128  # as in handler.cc there


class Options(NamedTuple):
    op: str
    geometry: Geometry
    upwards: bool
    in_capacity: int
    out_capacity: int
    groups: int
    tensor_cores: bool


class ConvArguments(NamedTuple):
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    table: jax.Array
    in_count: jax.Array
    out_count: jax.Array
    orders: RowOrders | None
    rulebook: Rulebook | None


def prepare(
    op: str, x: SparseTensor, weights: arguments.Weights, kmap: KernelMap, precision: PrecisionLike
) -> tuple[Options, ConvArguments]:
    kernel, bias, _, groups = weights
    is_wide = groups == 1 or min(kernel.shape[1], kernel.shape[2] // groups) >= _LEAST_GROUP_WIDTH
    is_allowed = allows_tensor_cores(resolved_precision(op, precision), kernel.dtype)
    source, output = kmap._input, kmap._output
    options = Options(
        op,
        kmap._geometry,
        kmap._upwards,
        source.capacity,
        output.capacity,
        groups,
        tensor_cores=is_wide and is_allowed,
    )
    return options, ConvArguments(
        x.features,
        kernel,
        bias,
        kmap._table,
        source.count,
        output.count,
        kmap._orders,
        kmap._rulebook,
    )


def convolve(
    op: str, x: SparseTensor, weights: arguments.Weights, kmap: KernelMap, precision: PrecisionLike
) -> SparseTensor:
    y = differentiable_conv(*prepare(op, x, weights, kmap, precision))
    return map_builder.output(x, kmap, named_for_checkpoints(op, y))


def forward(
    options: Options, given: ConvArguments, epilogue: tuple[Normalise, NormOperands] | None = None
) -> jax.Array:
    """The convolution, perhaps with a batch norm in its epilogue."""
    norm, norm_operands = epilogue or (None, None)
    operands = _Operands(
        given.x, given.kernel, given.bias, given.table, given.out_count, None, norm_operands
    )
    return _gather_gemm(options, operands, given.orders, norm, transposed=False)


def backward(
    options: Options, needs_grad: NeedsGrad, cotangent: jax.Array, given: ConvArguments
) -> Gradients:
    gradients = {}
    if "x" in needs_grad:
        operands = _Operands(cotangent, given.kernel, None, given.table, given.in_count, None, None)
        gradients["x"] = _gather_gemm(options, operands, given.orders, None, transposed=True)
    if "kernel" in needs_grad:
        op = _KernelGradient(options.op, options, given.kernel.shape)
        rulebook = given.rulebook or maps.rulebook(options.op, given.table, options.geometry)
        gradients["kernel"] = call_unbatched(
            op, _GradientOperands(given.x, cotangent, rulebook)
        ).d_kernel
    if "bias" in needs_grad:
        live = live_mask(cotangent.shape[0], given.out_count)[:, None]
        gradients["bias"] = jnp.where(live, cotangent, 0).sum(0, accumulator(cotangent.dtype))
    return gradients


def _without_bias(options: Options, given: ConvArguments) -> jax.Array:
    return differentiable_conv(options, given._replace(bias=None))


def _bias_alone(options: Options, given: ConvArguments) -> jax.Array:
    assert given.bias is not None
    return jnp.where(live_mask(options.out_capacity, given.out_count)[:, None], given.bias, 0)


differentiable_conv = with_all_derivatives(
    _bias_alone, linear_in=("x", "kernel"), linear_part=_without_bias
)(differentiable(forward, backward))


class _Operands(NamedTuple):
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    table: jax.Array
    count: jax.Array  # type: ignore[assignment]  # of the result's live rows
    order: jax.Array | None
    norm: NormOperands | None


def _gather_gemm(
    options: Options,
    operands: _Operands,
    orders: RowOrders | None,
    norm: Normalise | None,
    *,
    transposed: bool,
) -> jax.Array:
    """The convolution, or if `transposed`, the gradient of its input."""
    geometry, kernel = options.geometry, operands.kernel
    rows = options.in_capacity if transposed else options.out_capacity

    # A map's table has a row for each coarse site. A symmetric one is its own reverse, flipped.
    to_fine_sites = options.upwards != transposed
    reverses = to_fine_sites and not geometry.is_symmetric
    if reverses:
        operands = operands._replace(table=maps.reverse(options.op, operands.table, rows))

    # Under `jit`, an order that no layer uses is never made. Several layers share a submanifold
    # map, so even narrow ones can afford its order.
    tap_bytes = kernel.shape[1] * kernel.shape[2] // options.groups * kernel.dtype.itemsize
    has_few_rows = isinstance(rows, int) and rows * tap_bytes < _LEAST_SORTED_WORK
    is_large = tap_bytes >= _LEAST_SORTED_BYTES and not has_few_rows
    is_shared = orders is not None and geometry.sites == "submanifold"
    if options.tensor_cores and geometry.has_row_orders and (is_large or is_shared):
        if orders is None:
            order: jax.Array | None = maps.schedule(options.op, operands.table, geometry.size)
        else:
            order = orders.of_reversed if reverses else orders.of_table
        operands = operands._replace(order=order)

    flipped = to_fine_sites and geometry.is_symmetric
    op = _Convolve(options.op, options, flipped=flipped, transposed=transposed, norm=norm)
    return call_unbatched(op, operands).y


def _copy_bytes(options: Options, platform: Platform, array: jax.Array, multiple: int) -> int:
    """The CPU widens 16-bit rows, and a GPU pads each group to a multiple of channels."""
    (rows, channels), itemsize = array.shape, array.dtype.itemsize
    if platform == "cpu":
        return rows * channels * 4 if itemsize == 2 else 0
    width = channels // options.groups
    if not options.tensor_cores or width % multiple == 0:
        return 0
    return rows * options.groups * round_up(width, multiple) * itemsize


class _Results(NamedTuple):
    y: jax.Array


@dataclasses.dataclass(frozen=True)
class _Convolve(NativeOp[_Operands, _Results]):
    target = "jaxops_sparse_conv_v1"
    options: Options
    flipped: bool
    transposed: bool
    norm: Normalise | None

    def attributes(self) -> dict[str, int]:
        return (self.norm.attributes() if self.norm else {}) | {
            "groups": self.options.groups,
            "tensor_cores": self.options.tensor_cores,
            "flipped": self.flipped,
            "transposed": self.transposed,
        }

    def result_types(self, operands: _Operands) -> _Results:
        _, ins, outs = operands.kernel.shape
        channels = ins * self.options.groups if self.transposed else outs
        return _Results(item_type((operands.table.shape[0], channels), operands.x.dtype))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        x, groups, items = operands.x, self.options.groups, math.prod(batch)
        taps, ins, outs = operands.kernel.shape
        ins, outs = (outs // groups, ins) if self.transposed else (ins, outs // groups)
        vector = 16 // x.dtype.itemsize
        # The kernel is rearranged: in panels of 16 columns, or in the tensor cores' tiles.
        weights = taps * ins * groups * round_up(outs, 16) * accumulator(x.dtype).itemsize
        parts = {"operand_copies": Part(items, _copy_bytes(self.options, platform, x, vector))}
        if platform == "cuda" and self.options.tensor_cores:
            vectors = round_up(taps * ceil_div(ins, vector), 8)
            weights = jax.core.max_dim(weights, 16 * vectors * groups * round_up(outs, 128))
            parts["tile_counters"] = Part(items, 4)
        return parts | {"weights": Part(items, weights)}


class _GradientOperands(NamedTuple):
    x: jax.Array
    cotangent: jax.Array
    rulebook: Rulebook


class _GradientResults(NamedTuple):
    d_kernel: jax.Array


@dataclasses.dataclass(frozen=True)
class _KernelGradient(NativeOp[_GradientOperands, _GradientResults]):
    target = "jaxops_sparse_conv_kernel_gradient_v2"
    options: Options
    kernel_shape: Shape

    @property
    def split_floats(self) -> int:
        """The size of one split's partial sum, with the padding that the tensor cores need."""
        (_, ins, outs), groups = self.kernel_shape, self.options.groups
        multiple = 8 if self.options.tensor_cores else 1
        return round_up(ins, multiple) * groups * round_up(outs // groups, multiple)

    @property
    def spare_splits(self) -> int:
        features = self.options.out_capacity * self.kernel_shape[2]
        floats = max(_PARTIAL_FLOATS, features // 4 if isinstance(features, int) else 0)
        return min(floats // max(self.split_floats, 1), _MAX_SPARE_SPLITS)

    def attributes(self) -> dict[str, int]:
        return {
            "groups": self.options.groups,
            "tensor_cores": self.options.tensor_cores,
            "reversed": self.options.upwards,
            "symmetric": self.options.geometry.is_symmetric,
            "spare_slots": self.spare_splits,
        }

    def result_types(self, operands: _GradientOperands) -> _GradientResults:
        return _GradientResults(item_type(self.kernel_shape, operands.x.dtype))

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _GradientOperands
    ) -> ScratchParts:
        x, cotangent, rulebook = operands
        items, taps = math.prod(batch), self.kernel_shape[0]
        most_pairs = rulebook.pairs.shape[0] * (2 if self.options.geometry.is_symmetric else 1)
        spare = jax.core.min_dim(self.spare_splits, items * (most_pairs // _MIN_PAIRS_PER_SPLIT))
        copies = sum(_copy_bytes(self.options, platform, array, 8) for array in (x, cotangent))
        return {
            "partial_sums": Part(
                items * taps + spare, self.split_floats * accumulator(x.dtype).itemsize
            ),
            "operand_copies": Part(items, copies, pieces=2),
        }

"""Native maps, and the convolution over one with its gradients.

Whatever can be derived from a map's table is derived where it is used: the reversed table, the
order of the rows and the list of pairs. XLA merges the equal calls, and drops the unused ones.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.autodiff import differentiable
from jaxops._core.primitive import Arrays
from jaxops.sparse import calls, maps, shapes
from jaxops.sparse.geometry import MAX_SIDE, Plan
from jaxops.sparse.records import Geometry, KernelMap, SparseTensor

_MAX_SEARCHED_CELLS = 64  # of a stride: beyond this, sorting is less work than a search for each
_LEAST_GROUP_WIDTH = 8  # for the tensor cores, which would multiply mostly padding
# Sorting the rows pays when a tap's weights have this many bytes, and there are this many rows.
_LEAST_SORTED_BYTES, _LEAST_SORTED_ROWS = 2**13, 2**14


def _sites(plan: Plan, x: SparseTensor) -> Any:
    g = plan.geometry
    if g.sites == "floor":  # the window of a kernel that just covers a stride
        cells = math.prod(g.strides)
        is_huge = isinstance(x.capacity, int) and x.capacity * cells > shapes.MAX_ENTRIES
        if cells > _MAX_SEARCHED_CELLS or is_huge or max(g.strides) > MAX_SIDE:
            coords = jnp.where(x.mask[:, None], x.coords // jnp.int32([1, *g.strides]), -1)
            coords, count, required, *_ = calls.call(calls.Merge(plan.op, plan.capacity), coords)
            return coords, count, required, required > count
        g = Geometry(g.strides, g.strides, ((0, 0),) * 3, (1, 1, 1), "window")
    op = calls.Sites(plan.op, g, plan.upwards, plan.shape, plan.capacity)
    return calls.call(op, x.coords, x.count)


def _table(op: str, g: Geometry, fine: SparseTensor, coarse: SparseTensor) -> Any:
    return calls.call(calls.Table(op, g), fine.coords, fine.count, coarse.coords, coarse.count)


builder = maps.Builder(_sites, _table)


def table_of(op: str, kmap: KernelMap) -> jax.Array:
    """`kmap.neighbors`, but for the order of the taps."""
    if not kmap._upwards or kmap._geometry.is_symmetric:
        return kmap._table
    return calls.call(calls.Reverse(op, kmap._fine.capacity), kmap._table)[0]


class Options(NamedTuple):
    op: str
    geometry: Geometry
    upwards: bool
    capacities: tuple[Any, Any]  # of the input and the output
    groups: int
    tensor_cores: bool


def _multiply(
    o: Options, backwards: bool, *operands: Any, norm: calls.Normalise | None = None
) -> jax.Array:
    """The convolution, or with `backwards` the gradient of its input."""
    x, kernel, bias, table, count, *of_norm = operands
    g, rows, upwards = o.geometry, o.capacities[not backwards], o.upwards != backwards
    if upwards and not g.is_symmetric:
        (table,) = calls.call(calls.Reverse(o.op, rows), table)
    tap_bytes = kernel.shape[1] * kernel.shape[2] // o.groups * kernel.dtype.itemsize
    is_large = tap_bytes >= _LEAST_SORTED_BYTES and not (
        isinstance(rows, int) and rows < _LEAST_SORTED_ROWS
    )
    order = None
    if o.tensor_cores and is_large and 1 < g.taps <= calls.Schedule.max_taps:
        (order,) = calls.call(calls.Schedule(o.op, g.size), table)
    op = calls.Convolve(o.op, o.groups, o.tensor_cores, upwards and g.is_symmetric, backwards, norm)
    return calls.call(op, x, kernel, bias, table, count, order, *of_norm)[0]


def forward(o: Options, *operands: Any, norm: calls.Normalise | None = None) -> jax.Array:
    x, kernel, bias, table, _, out_count, *of_norm = operands
    return _multiply(o, False, x, kernel, bias, table, out_count, *of_norm, norm=norm)


def backward(o: Options, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    x, kernel, _, table, in_count, out_count = operands
    d_x = d_kernel = d_bias = None
    if wanted[0]:
        d_x = _multiply(o, True, dy, kernel, None, table, in_count)
    if wanted[1]:
        op = calls.KernelGradient(o.op, o.groups, o.tensor_cores, o.upwards, kernel.shape)
        (d_kernel,) = calls.call(op, x, dy, *calls.call(calls.Pairs(o.op), table))
    if wanted[2]:
        is_live = jnp.arange(dy.shape[0], dtype=jnp.int32)[:, None] < out_count
        d_bias = jnp.where(is_live, dy, 0).sum(0, checks.accumulator(dy.dtype))
    return d_x, d_kernel, d_bias, None, None, None


_convolve = differentiable(forward, backward)


def arguments(
    op: str, x: SparseTensor, weights: shapes.Weights, kmap: KernelMap, precision: Any
) -> tuple[Any, ...]:
    """Those of `forward`."""
    kernel, bias, _, groups = weights
    is_wide = groups == 1 or min(kernel.shape[1], kernel.shape[2] // groups) >= _LEAST_GROUP_WIDTH
    allowed = checks.allows_tensor_cores(checks.resolved_precision(op, precision), kernel.dtype)
    source, output = kmap._input, kmap._output
    capacities = (source.capacity, output.capacity)
    options = Options(op, kmap._geometry, kmap._upwards, capacities, groups, is_wide and allowed)
    return options, x.features, kernel, bias, kmap._table, source.count, output.count


def convolve(
    op: str, x: SparseTensor, weights: shapes.Weights, kmap: KernelMap, precision: Any
) -> SparseTensor:
    return maps.output(x, kmap, _convolve(*arguments(op, x, weights, kmap, precision)))

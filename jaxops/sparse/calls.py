"""The sparse FFI targets, for one tensor at a time: `vmap` alone gives them a batch.

A *table* is int32 `(rows, taps)`: for each output row and tap, the row of the source or -1.
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import numpy as np

from jaxops._core import primitive
from jaxops._core.checks import accumulator
from jaxops._core.primitive import SCRATCH_ALIGNMENT, Item, Items, NativeOp, Shape, Size
from jaxops.sparse.records import Geometry

REDUCERS = ("sum", "mean", "max", "first")

_SLACK = 8 * SCRATCH_ALIGNMENT  # no handler takes more parts
_CUB_BYTES = 2**16  # beyond what grows with the input; CUB cannot be asked without a GPU
_SCALAR, _FLAG = Item((), np.int32), Item((), np.bool_)


def call(op: NativeOp, *operands: jax.Array | None) -> list[Any]:
    results = primitive.call(op, *(None if array is None else array[None] for array in operands))
    return [None if array is None else array[0] for array in results]


def _ints(*shape: Size) -> Item:
    return Item(shape, np.int32)


def _window(g: Geometry) -> dict[str, int]:
    return primitive.by_axis(
        "xyz", taps=g.size, stride=g.strides, dilation=g.dilation, padding=g.lows
    )


def _ranked_bits_bytes(batch: Shape, lines: int, length: Size) -> Size:
    """Two words for each 32 places, and the memory of a scan."""
    return math.prod(batch) * (9 * lines * (length // 32 + 1) + 4) + _CUB_BYTES + _SLACK


def _round_up(size: Size, multiple: int) -> Size:
    return (size + multiple - 1) // multiple * multiple


@dataclasses.dataclass(frozen=True)
class Cells(NativeOp):
    """points -> int32 floor((points - origin) / size), with each step correctly rounded."""

    target = "jaxops_sparse_cells_v1"
    origin: tuple[float, ...]
    size: tuple[float, ...]

    def attributes(self) -> dict[str, int]:
        origin, size = ([*map(primitive.real_attribute, v)] for v in (self.origin, self.size))
        return primitive.by_axis("xyz", origin=origin, size=size)

    def results(self, *operands: Any) -> Items:
        return [_ints(*operands[0].shape)]


@dataclasses.dataclass(frozen=True)
class Table(NativeOp):
    """(fine coords, count, coarse coords, count) -> (table, whether a tensor is not canonical)."""

    target = "jaxops_sparse_table_v1"
    geometry: Geometry
    target_is_tensor: bool = True  # or else the coarse rows are any cells, in any order

    def attributes(self) -> dict[str, int]:
        return _window(self.geometry) | {"target_is_tensor": self.target_is_tensor}

    def results(self, *operands: Any) -> Items:
        return [_ints(operands[2].shape[0], self.geometry.taps), _FLAG]


@dataclasses.dataclass(frozen=True)
class Sites(NativeOp):
    """(coords, count) -> (coords, count, required, overflow) of all sites that have a pair."""

    target = "jaxops_sparse_sites_v1"
    geometry: Geometry
    upwards: bool
    shape: Any
    capacity: Size

    def attributes(self) -> dict[str, int]:
        size = primitive.by_axis("xyz", size=self.shape or (-1, -1, -1))
        return _window(self.geometry) | size | {"upwards": self.upwards}

    def results(self, *operands: Any) -> Items:
        return [_ints(self.capacity, 4), _SCALAR, _SCALAR, _FLAG]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size:
        return _ranked_bits_bytes(batch, self.geometry.taps, operands[0].shape[0])


@dataclasses.dataclass(frozen=True)
class Merge(NativeOp):
    """Any coords -> (coords, count, required, index, rows, segments). It drops illegal rows.

    `index` has the output row of each input, `rows` the inputs in sorted order, and `segments` the
    output row of each of those, or the capacity.
    """

    target = "jaxops_sparse_merge_v1"
    capacity: Size

    def results(self, *operands: Any) -> Items:
        return [_ints(self.capacity, 4), _SCALAR, _SCALAR, *[_ints(operands[0].shape[0])] * 3]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size:
        points, record = operands[0].shape[0], 24
        sorting = math.prod(batch) * points * (2 * record + 1 if platform == "cuda" else record)
        return sorting + _CUB_BYTES + _ranked_bits_bytes(batch, 1, points)


@dataclasses.dataclass(frozen=True)
class Reverse(NativeOp):
    """A table -> the one with a row for each of its sources."""

    target = "jaxops_sparse_reverse_v1"
    sources: Size

    def results(self, *operands: Any) -> Items:
        return [_ints(self.sources, operands[0].shape[1])]


@dataclasses.dataclass(frozen=True)
class Pairs(NativeOp):
    """A table -> (its pairs (source, row) tap by tap, where each tap starts and the last ends).

    The list has room for a full table, and is not written past the last pair.
    """

    target = "jaxops_sparse_pairs_v1"

    def results(self, *operands: Any) -> Items:
        rows, taps = operands[0].shape
        return [_ints(rows * taps, 2), _ints(taps + 1)]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size:
        rows, taps = operands[0].shape
        return _ranked_bits_bytes(batch, taps, rows)


@dataclasses.dataclass(frozen=True)
class Schedule(NativeOp):
    """A table -> an order of its rows in which `Convolve` can skip many taps."""

    target = "jaxops_sparse_schedule_v1"
    max_taps: ClassVar[int] = 32
    size: tuple[int, ...]

    def attributes(self) -> dict[str, int]:
        return primitive.by_axis("xyz", taps=self.size)

    def results(self, *operands: Any) -> Items:
        return [_ints(operands[0].shape[0])]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        rows = math.prod(batch) * operands[0].shape[0]
        return 21 * rows + _CUB_BYTES + _SLACK if platform == "cuda" else None


@dataclasses.dataclass(frozen=True)
class Reduce(NativeOp):
    """(x, rows, segments, weights, chosen) -> (y, notes), as in xla_ffi/sparse/reduce.h."""

    target = "jaxops_sparse_reduce_v1"
    reducer: str
    outputs: Size

    def attributes(self) -> dict[str, int]:
        return {"reducer": REDUCERS.index(self.reducer)}

    def results(self, *operands: Any) -> Items:
        x = operands[0]
        notes = _ints(self.outputs, 1 if self.reducer == "mean" else x.shape[1])
        return [Item((self.outputs, x.shape[1]), x.dtype), None if self.reducer == "sum" else notes]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        x, _, segments = operands[:3]
        if segments is None:
            return None
        parts = segments.shape[0] // 128 * x.shape[1] * 2 * accumulator(x.dtype).itemsize
        return math.prod(batch) * (4 * (self.outputs + 1) + parts) + _SLACK


@dataclasses.dataclass(frozen=True)
class _Contraction(NativeOp):
    groups: int
    tensor_cores: bool

    def attributes(self) -> dict[str, int]:
        return {"groups": self.groups, "tensor_cores": self.tensor_cores}

    def _copy_bytes(self, platform: str, array: Item, multiple: int) -> Size:
        """The CPU widens 16-bit rows, and a GPU fills up groups to a multiple of channels."""
        (rows, channels), itemsize = array.shape, array.dtype.itemsize
        if platform == "cpu":
            return rows * channels * 4 if itemsize == 2 else 0
        width = channels // self.groups
        if not self.tensor_cores or width % multiple == 0:
            return 0
        return rows * self.groups * _round_up(width, multiple) * itemsize


@dataclasses.dataclass(frozen=True)
class Convolve(_Contraction):
    """(x, kernel, bias, table, count, order) -> y, as in xla_ffi/sparse/convolution.h.

    With a `norm`, that call's operands follow from its mean on, and y is its result.
    """

    target = "jaxops_sparse_conv_v1"
    flipped: bool
    transposed: bool
    norm: "Normalise | None" = None

    def attributes(self) -> dict[str, int]:
        own = {"flipped": self.flipped, "transposed": self.transposed}
        return super().attributes() | own | (self.norm.attributes() if self.norm else {})

    def results(self, *operands: Any) -> Items:
        x, kernel, _, table = operands[:4]
        channels = kernel.shape[1] * self.groups if self.transposed else kernel.shape[2]
        return [Item((table.shape[0], channels), x.dtype)]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size:
        x, kernel = operands[:2]
        taps, ins, outs = kernel.shape[0], kernel.shape[1], kernel.shape[2] // self.groups
        ins, outs = (outs, ins) if self.transposed else (ins, outs)
        real, vector = accumulator(x.dtype).itemsize, 16 // x.dtype.itemsize
        # The kernel is rearranged, as panels or as tiles.
        weights = taps * ins * self.groups * _round_up(outs, 16) * real
        if platform == "cuda" and self.tensor_cores:
            vectors = taps * _round_up(ins, vector) // vector + 8
            tiles = 16 * vectors * self.groups * _round_up(outs, 128)
            weights = jax.core.max_dim(weights, tiles + 4)  # and a counter
        return math.prod(batch) * (weights + self._copy_bytes(platform, x, vector)) + _SLACK


@dataclasses.dataclass(frozen=True)
class KernelGradient(_Contraction):
    """(x, dy, pairs, starts) -> d_kernel, as in xla_ffi/sparse/convolution.h."""

    target = "jaxops_sparse_conv_kernel_gradient_v1"
    reversed: bool
    shape: tuple[int, ...]  # of the kernel

    def _slot_size(self) -> int:
        _, ins, outs = self.shape
        multiple = 8 if self.tensor_cores else 1
        return _round_up(ins, multiple) * self.groups * _round_up(outs // self.groups, multiple)

    def _spare_slots(self) -> int:
        """Slots beyond one for each tap: enough partial sums to fill a GPU."""
        return min(5 * 2**20 // max(self._slot_size(), 1), 2**13)

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {
            "reversed": self.reversed,
            "spare_slots": self._spare_slots(),
        }

    def results(self, *operands: Any) -> Items:
        return [Item(self.shape, operands[0].dtype)]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size:
        x, dy, pairs, _ = operands
        items = math.prod(batch)
        spare = jax.core.min_dim(self._spare_slots(), items * (pairs.shape[0] // 128))
        sums = (items * self.shape[0] + spare) * self._slot_size() * accumulator(x.dtype).itemsize
        return sums + items * sum(self._copy_bytes(platform, a, 8) for a in (x, dy)) + _SLACK


def _columns_bytes(batch: Shape, x: Item) -> Size:
    """For a reduction of xla_ffi/sparse/columns.h, with up to three numbers in a part."""
    parts = jax.core.min_dim(x.shape[0] // 8 + 1, 256)
    return math.prod(batch) * parts * x.shape[1] * 3 * accumulator(x.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Moments(NativeOp):
    """(x, count) -> the mean and the biased variance of the live rows."""

    target = "jaxops_sparse_moments_v1"

    def results(self, *operands: Any) -> Items:
        return [Item(operands[0].shape[1:], operands[0].dtype).widened()] * 2

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size:
        return _columns_bytes(batch, operands[0])


@dataclasses.dataclass(frozen=True)
class Normalise(NativeOp):
    """(x, count, mean, var, scale, bias, residual) -> y, as in xla_ffi/sparse/norm.h."""

    target = "jaxops_sparse_norm_fwd_v1"
    epsilon: float
    relu: bool
    has_own_moments: bool

    def attributes(self) -> dict[str, int]:
        return {"epsilon": primitive.real_attribute(self.epsilon), "relu": self.relu}

    def results(self, *operands: Any) -> Items:
        return operands[:1]


@dataclasses.dataclass(frozen=True)
class NormaliseBackward(Normalise):
    """The same and dy -> the gradients of all but count. Those of the moments are always there."""

    target = "jaxops_sparse_norm_bwd_v1"
    wanted: tuple[bool, ...]

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"has_own_moments": self.has_own_moments}

    def results(self, *operands: Any) -> Items:
        x, _, _, _, *rest = primitive.if_wanted(operands[:-1], self.wanted)
        return [x, *operands[2:4], *rest]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size:
        return _columns_bytes(batch, operands[0])

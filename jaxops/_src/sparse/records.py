"""The pytrees that the sparse ops take and return."""

import dataclasses
import json
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import per_axis
from jaxops._src.core.buffers import unshared
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import Shape

Triple = tuple[int, int, int]
Stride: TypeAlias = tuple[int | Fraction, ...]  # a fraction after up-sampling beyond the input
StrideLike: TypeAlias = int | Fraction | Sequence[int | Fraction]
Lengths: TypeAlias = float | Sequence[float] | np.ndarray  # one for all axes, or three

# A map keeps its two sets of sites as tensors without features.
NO_FEATURES = cast(jax.Array, None)

_LEAVES = ("features", "coords", "count", "overflow", "required")
_leaves_of = operator.attrgetter(*_LEAVES)  # every call of a jitted function pays for this


def _three(value: object) -> tuple[Any, ...]:
    return per_axis.spread(np.asarray(value) if hasattr(value, "tolist") else value, 3)


def live_mask(capacity: int, count: jax.Array) -> jax.Array:
    """bool `(..., capacity)`: which rows of a tensor are not padding."""
    return jnp.arange(capacity, dtype=jnp.int32) < jnp.asarray(count)[..., None]


def whole_if_possible(value: int | Fraction) -> int | Fraction:
    return int(value) if isinstance(value, Fraction) and value.denominator == 1 else value


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class SparseTensor:
    """Features on some cells of a batch of 3-D grids. Make one with `voxelize` or `sparse_tensor`.

    Every op returns the canonical form: the first `count` rows are live, distinct and ascending,
    and the others have coords -1 and features 0. The constructor checks nothing.

    Attributes:
        features: `(N, C)`, where N is the capacity.
        coords: int32 `(N, 4)`, as (batch, x, y, z), in cells of this tensor's own grid.
        count: An int32 scalar.
        overflow: A bool scalar: something was lost, in this op or in one before it.
        stride: Static: the original voxels that a cell spans on each axis, as ints or Fractions.
        spatial_shape: Static: the sides of the grid, or `None` if it is unbounded.
        required: An int32 scalar: how many sites arose in the op that made these, before any cut.
    """

    features: jax.Array
    coords: jax.Array
    count: jax.Array
    overflow: jax.Array
    stride: Stride = (1, 1, 1)
    spatial_shape: Shape | None = None
    required: jax.Array = None  # type: ignore[assignment]  # which becomes `count`

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", tuple(map(whole_if_possible, _three(self.stride))))
        if self.spatial_shape is not None:
            object.__setattr__(self, "spatial_shape", _three(self.spatial_shape))
        if self.required is None:
            is_buffer = isinstance(self.count, jax.Array)
            object.__setattr__(self, "required", unshared(self.count) if is_buffer else self.count)

    @property
    def capacity(self) -> int:
        return self.coords.shape[-2]

    @property
    @standard_promotion
    def mask(self) -> jax.Array:
        """bool `(..., N)`: the live rows."""
        return live_mask(self.capacity, self.count)

    def replace(self, **fields: object) -> "SparseTensor":
        return dataclasses.replace(self, **cast(dict[str, Any], fields))

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return _leaves_of(self), (self.stride, self.spatial_shape)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        leaves, grid = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, _LEAVES), leaves, strict=True)), grid

    @classmethod
    def tree_unflatten(cls, grid: tuple[Any, ...], leaves: Sequence[jax.Array]) -> "SparseTensor":
        tensor = object.__new__(cls)  # JAX may put None in any leaf, and expects it back
        vars(tensor).update(
            zip(_LEAVES, leaves, strict=True), stride=grid[0], spatial_shape=grid[1]
        )
        return tensor


class Geometry(NamedTuple):
    """Fine sites p and coarse sites q meet in tap k where p = strides * q + dilation * k - lo."""

    size: Triple
    strides: Triple
    padding: tuple[tuple[int, int], ...]  # (lo, hi) for each axis
    dilation: Triple
    sites: str  # "submanifold", "floor", "window", "generative" or "target"

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1] * self.size[2]

    @property
    def lows(self) -> tuple[int, ...]:
        return tuple(lo for lo, _ in self.padding)

    @property
    def has_row_orders(self) -> bool:
        """Whether rows can be sorted by their taps, which must fit a word."""
        return 1 < self.taps <= 32

    @property
    def is_symmetric(self) -> bool:
        """Whether reversing the pairs only reverses the taps."""
        axes = zip(self.size, self.dilation, self.lows, strict=True)
        return self.sites == "submanifold" and all(d * (k - 1) == 2 * lo for k, d, lo in axes)

    @property
    def listed_taps(self) -> int:
        """The taps in a rulebook. Those past a symmetric map's centre mirror the others."""
        return (self.taps + 1) // 2 if self.is_symmetric else self.taps


class RowOrders(NamedTuple):
    """The orders in which a GPU takes a map's rows, to skip absent taps. Any order is right."""

    of_table: jax.Array
    of_reversed: jax.Array | None  # absent for a symmetric map, which is its own reverse


class Rulebook(NamedTuple):
    """A map's pairs (source, row), tap by tap, from which the kernel's gradient is summed."""

    # There is room for every row in each listed tap. What follows the last pair is -1 for a
    # symmetric map, and is otherwise not written.
    pairs: jax.Array
    starts: jax.Array  # where each listed tap's pairs start, and where the last one's end


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class KernelMap:
    """The pairs of rows that a convolution joins. `sparse_kernel_map` builds one.

    Attributes:
        overflow: A bool scalar: sites were lost, here or before, or an input was not canonical.
    """

    overflow: jax.Array
    # The table has a row for each coarse site, whichever way the map goes. The two tensors have no
    # features.
    _table: jax.Array = dataclasses.field(repr=False)
    _fine: SparseTensor = dataclasses.field(repr=False)
    _coarse: SparseTensor = dataclasses.field(repr=False)
    _geometry: Geometry = dataclasses.field(repr=False)
    _upwards: bool = dataclasses.field(repr=False)
    _orders: RowOrders | None = dataclasses.field(default=None, repr=False)
    _rulebook: Rulebook | None = dataclasses.field(default=None, repr=False)  # only beside orders

    @property
    def kernel_size(self) -> Triple:
        return self._geometry.size

    @property
    def required(self) -> jax.Array:
        """How many output sites arose, before any cut."""
        return self._output.required

    @property
    def neighbors(self) -> jax.Array:
        """int32 `(M, K)`: for each output row and tap, the input row or -1."""
        if not self._upwards:
            return self._table
        if self._geometry.is_symmetric:
            return self._table[..., ::-1]
        return jnp.vectorize(self._reversed, signature="(m,k)->(n,k)")(self._table)

    @property
    def T(self) -> "KernelMap":
        """The same pairs reversed, onto the sites of this map's input."""
        return dataclasses.replace(self, _upwards=not self._upwards)

    def compact(self) -> "KernelMap":
        """The same map without its row order and pair lists, which convolutions then make again.

        This is the pytree that jaxops 0.1.0 stored in checkpoints and exported programs.
        """
        return dataclasses.replace(self, _orders=None, _rulebook=None)

    @property
    def _input(self) -> SparseTensor:
        return self._coarse if self._upwards else self._fine

    @property
    def _output(self) -> SparseTensor:
        return self._fine if self._upwards else self._coarse

    def _reversed(self, table: jax.Array) -> jax.Array:
        rows, taps = jnp.indices(table.shape, jnp.int32)
        empty = jnp.full((self._fine.capacity, table.shape[1]), -1, jnp.int32)
        return empty.at[table, taps].set(rows, mode="drop", wrap_negative_indices=False)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Geometry, bool]]:
        # A submanifold map has one set of sites, and stores it once.
        coarse = None if self._geometry.sites == "submanifold" else self._coarse
        prepared = *(self._orders or ()), *(self._rulebook or ())
        children = (self.overflow, self._table, self._fine, coarse, *prepared)
        return children, (self._geometry, self._upwards)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[Geometry, bool], children: tuple[Any, ...]
    ) -> "KernelMap":
        overflow, table, fine, coarse, *prepared = children
        coarse = fine if static[0].sites == "submanifold" else coarse
        orders = RowOrders(*prepared[:2]) if prepared else None
        rulebook = Rulebook(*prepared[2:]) if prepared[2:] else None
        return cls(overflow, table, fine, coarse, *static, orders, rulebook)


class Voxels(NamedTuple):
    """The result of `hard_voxelize`, for B clouds of up to V voxels of up to T points.

    Voxel v of cloud b is row `b * V + v`.

    Attributes:
        features: `(B * V, T, C)`: those of the points that were kept, and 0 in unused slots.
        coords: int32 `(B * V, 4)`, as (batch, x, y, z), and -1 in unused rows.
        counts: int32 `(B * V,)`: the slots that are taken.
        index: int32 `(P,)`: the row of each point's voxel, even a full one, or -1 if it has none.
        required: int32 `(B,)`: each cloud's occupied cells, before the cut at V.
        overflow: A bool scalar: a cloud has over V cells, or a point was not finite, lay over 2³⁰
            cells away, or had a batch index of B or more.
    """

    features: jax.Array
    coords: jax.Array
    counts: jax.Array
    index: jax.Array  # type: ignore[assignment]
    required: jax.Array
    overflow: jax.Array


def _tuples(value: object) -> Any:  # noqa: ANN401 (it returns decoded JSON)
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _read_grid(data: bytes) -> tuple[Any, ...]:
    stride, shape = _tuples(json.loads(data))
    return tuple(whole_if_possible(Fraction(side)) for side in stride), shape


def _read_geometry(data: bytes) -> tuple[Geometry, bool]:
    geometry, upwards = _tuples(json.loads(data))
    return Geometry(*geometry), upwards


jax.export.register_namedtuple_serialization(Voxels, serialized_name="jaxops.Voxels")
jax.export.register_pytree_node_serialization(
    SparseTensor,
    serialized_name="jaxops.SparseTensor",
    serialize_auxdata=lambda grid: json.dumps(grid, default=str).encode(),
    deserialize_auxdata=_read_grid,
)
jax.export.register_pytree_node_serialization(
    KernelMap,
    serialized_name="jaxops.KernelMap",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=_read_geometry,
)

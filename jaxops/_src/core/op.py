"""How an op describes itself to the primitive.

An op is a frozen dataclass whose fields are its static options. Its operands and its results are
each a *record*: a NamedTuple of arrays, with `None` for one that is absent. The order of a record's
fields is part of the FFI target, so a released one never changes.

While shapes are worked out, the same records hold an `ItemType` in place of each array.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops._src.core.checks import accumulator
from jaxops._src.core.scratch import ScratchParts
from jaxops._src.core.types import NeedsGrad, Platform, Shape

Record: TypeAlias = tuple[object, ...]
Operands = TypeVar("Operands", bound=Record)
Results = TypeVar("Results", bound=Record)


class HasShape(Protocol):
    """An array, or its abstract value."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class ItemType:
    """The shape and dtype of one batch item of an operand or a result."""

    shape: Shape
    dtype: np.dtype
    summed: bool  # whether the op sums this result over its own batch axis


def item_type(shape: Shape, dtype: DTypeLike, *, summed: bool = False) -> jax.Array:
    """An `ItemType`, annotated as the array that it stands for in a record."""
    return cast(jax.Array, ItemType(shape, np.dtype(dtype), summed))


def widened(item: jax.Array, *, summed: bool = False) -> jax.Array:
    """The type of a gradient that is added up in place, and so has the accumulator's dtype."""
    return item_type(item.shape, accumulator(item.dtype), summed=summed)


def gradient_types(needs_grad: NeedsGrad, **types: jax.Array | None) -> dict[str, jax.Array | None]:
    """The fields `d_NAME` of a backward op's results. Those that are not needed are absent."""
    return {f"d_{name}": item if name in needs_grad else None for name, item in types.items()}


def named_fields(record: Record) -> list[tuple[str, object]]:
    """A record's fields in order, with those of nested records in their place."""
    fields, _ = jax.tree.flatten_with_path(record, is_leaf=lambda field: field is None)
    return [(path[-1].name, field) for path, field in fields]


def present_names(record: Record) -> list[str]:
    return [name for name, field in named_fields(record) if field is not None]


@dataclasses.dataclass(frozen=True)
class Op(Generic[Operands, Results]):
    """A computation over a batch of items."""

    name: str  # of the public function, for messages

    # For each operand whose memory is reused, the result that reuses it.
    in_place: ClassVar[dict[str, str]] = {}

    def result_types(self, operands: Operands) -> Results:
        """The type of one item of each result, given that of each operand."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class NativeOp(Op[Operands, Results]):
    """An op that is one call of an FFI target."""

    target: ClassVar[str]

    def attributes(self) -> dict[str, int]:
        """The static options, as the handler reads them."""
        return {}

    def scratch_parts(self, platform: Platform, batch: Shape, operands: Operands) -> ScratchParts:
        """The handler's scratch memory, for a batch of this shape and items of these types."""
        return {}


@dataclasses.dataclass(frozen=True)
class CompositeOp(Op[Operands, Results]):
    """An op that lowers to JAX code around native ops, which it can choose by the platform."""

    def expand(self, platform: Platform, items: int, operands: Operands) -> Results:
        """Computes the results for operands with one leading axis.

        `items` is how many items a device holds at once. It counts those under `vmap`, and counts
        a symbolic size as 1.
        """
        raise NotImplementedError


AnyOp: TypeAlias = Op[Any, Any]


def by_axis(axes: str, **values: Sequence[int]) -> dict[str, int]:
    """Attributes such as `stride_x`, from a value for each of the axes' letters."""
    return {
        f"{name}_{axis}": side
        for name, sides in values.items()
        for axis, side in zip(axes, sides, strict=True)
    }


def real_attribute(value: float) -> int:
    """A number as an attribute: the bits of a float64."""
    return int(np.float64(value).view(np.int64))

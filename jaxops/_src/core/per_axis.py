"""Parses options that have a value for each spatial axis, such as strides and padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxops._src.core import checks
from jaxops._src.core.types import Shape

# An int for all axes, or one for each.
Ints: TypeAlias = int | Sequence[int] | np.ndarray

# "SAME" or "VALID"; an int for all sides; or for each axis an int or a pair (low, high).
PaddingLike: TypeAlias = str | int | Sequence[int | Sequence[int]] | np.ndarray
Pads: TypeAlias = tuple[tuple[int, int], ...]

_COUNTS = {2: "a pair", 3: "three"}


def spread(value: object, axes: int) -> tuple[Any, ...]:
    """The elements of a sequence or a NumPy array, or else `value` for each axis."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, tuple | list) else (value,) * axes


def values(
    op: str, name: str, value: object, *, axes: int, expected: str, accepts: Callable[[Any], bool]
) -> tuple[Any, ...]:
    """Returns a static value for each axis, given one for all or one for each."""
    each = spread(value, axes)
    if len(each) != axes or not all(map(accepts, each)):
        raise ValueError(
            f"{op}: {name} must be {expected}, or {_COUNTS[axes]} of them, all static; "
            f"got {value!r}."
        )
    return each


def ints(
    op: str, name: str, value: object, *, axes: int, low: int, high: float = math.inf
) -> Shape:
    def accepts(side: object) -> bool:
        return checks.is_int(side) and low <= side <= high

    expected = f"an int {_within(low, high)}"
    return tuple(map(int, values(op, name, value, axes=axes, expected=expected, accepts=accepts)))


def padding(op: str, value: object, *, axes: int, high: float = math.inf) -> Literal["SAME"] | Pads:
    """Returns "SAME", or the padding `(low, high)` of each axis."""
    if isinstance(value, str) and value.upper() in ("SAME", "VALID"):
        return "SAME" if value.upper() == "SAME" else ((0, 0),) * axes
    pairs = [spread(axis, 2) for axis in spread(value, axes)]
    if len(pairs) != axes or not all(
        len(pair) == 2 and all(checks.is_int(side) and 0 <= side <= high for side in pair)
        for pair in pairs
    ):
        raise ValueError(
            f'{op}: padding must be "SAME", "VALID", an int, or for each of the {axes} axes an int '
            f"or (low, high), all static and {_within(0, high)}; got {value!r}."
        )
    return tuple((int(before), int(after)) for before, after in pairs)


def _within(low: int, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"in [{low}, {high}]"

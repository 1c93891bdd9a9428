"""Scratch memory, as a table of named parts.

A handler may not allocate device memory, so its scratch memory is an extra result of the call, and
is sized while tracing. The handler takes the same parts by name, with `Call::scratch`.
tests/core/test_handler_contract.py holds the two sides against each other.

Sizes may be symbolic, so their formulas may use only `+`, `*`, `//`, `jax.core.min_dim` and
`jax.core.max_dim`.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

# Each piece that a handler takes starts on a row. Scratch is allocated as `(rows, ROW_BYTES)`,
# because symbolic sizes are int32, and a flat size would wrap round at 2 GiB.
ROW_BYTES = 256

# CUB cannot be asked for its scratch memory without a GPU. This bounds what it needs beyond the
# part that grows with its input.
CUB_FIXED_BYTES = 2**16


class Part(NamedTuple):
    """One named part of a call's scratch memory: `elements` times `size` bytes."""

    elements: int  # usually the number of batch items
    size: int
    pieces: int = 1  # how many times the handler takes memory under this name

    def rows(self) -> int:
        if isinstance(self.elements, int):
            rows = ceil_div(self.elements * self.size, ROW_BYTES)
        else:  # rounding first keeps the product within an int32
            rows = self.elements * ceil_div(self.size, ROW_BYTES)
        return rows + self.pieces - 1


ScratchParts: TypeAlias = dict[str, Part]


def joined(tables: Sequence[ScratchParts]) -> ScratchParts:
    """For a handler that takes the same parts several times, each time for as many elements."""
    return {
        name: Part(
            first.elements,
            sum(table[name].size for table in tables),
            sum(table[name].pieces for table in tables),
        )
        for name, first in (tables[0] if tables else {}).items()
    }


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple

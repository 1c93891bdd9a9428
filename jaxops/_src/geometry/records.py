"""The pytrees that the geometry ops return."""

from typing import NamedTuple

import jax


class NMSResult(NamedTuple):
    """What survives non-maximum suppression.

    Attributes:
        indices: int32 `(..., K)`: those kept, by falling score, then -1. Gather with `take_rows`.
        count: int32 `(...)`: how many are not -1.
        overflow: bool `(...)`: whether more than K survived.
    """

    indices: jax.Array
    count: jax.Array  # type: ignore[assignment]
    overflow: jax.Array


class Assignment(NamedTuple):
    """The pairs that `linear_sum_assignment` found.

    Attributes:
        row_to_column: int32 `(..., N)`: each row's column, or -1. Gather with `take_rows`.
        column_to_row: int32 `(..., M)`: the same pairs, seen from the columns.
        valid: bool `(...)`. It is false, and all indices are -1, if a real cost is NaN or -inf, or
            if too many pairs are forbidden.
    """

    row_to_column: jax.Array
    column_to_row: jax.Array
    valid: jax.Array


jax.export.register_namedtuple_serialization(Assignment, serialized_name="jaxops.Assignment")
jax.export.register_namedtuple_serialization(NMSResult, serialized_name="jaxops.NMSResult")

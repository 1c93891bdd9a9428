"""The Hungarian matching, on the device. xla_ffi/geometry/assignment/math.h has the algorithm."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.batch_axes import with_rank
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Platform, Shape
from jaxops._src.geometry import arguments
from jaxops._src.geometry.records import Assignment


@standard_promotion
def linear_sum_assignment(
    cost: ArrayLike, row_mask: ArrayLike | None = None, column_mask: ArrayLike | None = None
) -> Assignment:
    """Matches rows to columns at the least total cost, using none of them twice.

    With n real rows and m real columns it finds min(n, m) pairs. It never waits on the host.

    Args:
        cost: Floats, `(..., N, M)`. A cost of +inf forbids its pair. Negate them to maximise.
        row_mask: bool, true for real rows; it broadcasts to `(..., N)`.
        column_mask: The same for the columns. Masked costs may hold anything.

    Sums are float64 for every dtype. Among ties, every run and back end gives the same answer. It
    has no gradient, but may be called under `jax.grad`.

    Examples:
        >>> cost = jnp.array([[4.0, 1], [2, 0], [3, 2]])
        >>> match = jaxops.linear_sum_assignment(cost)
        >>> match.row_to_column.tolist(), match.column_to_row.tolist()
        ([1, 0, -1], [1, 0])
    """
    cost, row_mask, column_mask = arguments.check_assignment(cost, row_mask, column_mask)
    rank = max(cost.ndim - 2, 1)

    def batched(mask: jax.Array | None, size: int) -> jax.Array | None:
        if mask is None:
            return None
        mask = with_rank(mask, rank + 1)
        return jnp.broadcast_to(mask, (*mask.shape[:-1], size))

    operands = _Operands(
        with_rank(jax.lax.stop_gradient(cost), rank + 2),
        batched(row_mask, cost.shape[-2]),
        batched(column_mask, cost.shape[-1]),
    )
    results = call(_Assign("linear_sum_assignment"), operands, rank=rank)
    return results if cost.ndim > 2 else Assignment._make(result[0] for result in results)


class _Operands(NamedTuple):
    cost: jax.Array
    row_mask: jax.Array | None
    column_mask: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Assign(NativeOp[_Operands, Assignment]):
    target = "jaxops_assignment_v1"

    def result_types(self, operands: _Operands) -> Assignment:
        rows, columns = (item_type((size,), np.int32) for size in operands.cost.shape)
        return Assignment(rows, columns, item_type((), np.bool_))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        return {"workspace": Part(math.prod(batch), 40 * jax.core.max_dim(*operands.cost.shape))}

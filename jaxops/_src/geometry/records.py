"""The pytree that the convex ops return."""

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


jax.export.register_namedtuple_serialization(NMSResult, serialized_name="jaxops.NMSResult")

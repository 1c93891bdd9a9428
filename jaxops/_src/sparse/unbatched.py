"""Calls the sparse targets for one tensor at a time. Only `vmap` gives them a batch."""

from typing import cast

import jax
import numpy as np

from jaxops._src.core.op import Op, Operands, Results, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import CUB_FIXED_BYTES, Part, ScratchParts
from jaxops._src.core.types import Platform


def call_unbatched(op: Op[Operands, Results], operands: Operands) -> Results:
    results = call(op, jax.tree.map(lambda array: array[None], operands))
    return cast(Results, jax.tree.map(lambda array: array[0], results))


def int32(*shape: int) -> jax.Array:
    return item_type(shape, np.int32)


def ranked_bits_scratch(platform: Platform, items: int, lines: int, length: int) -> ScratchParts:
    """For a `RankedBits` of xla_ffi/sparse/ranked_bits.h, with one spare word, and its scan."""
    words = lines * (length // 32 + 1)
    parts = {"bits": Part(items, 4 * (words + 1)), "bit_counts": Part(items, 4 * words)}
    return parts | ({"cub": Part(1, items * words + CUB_FIXED_BYTES)} if platform == "cuda" else {})

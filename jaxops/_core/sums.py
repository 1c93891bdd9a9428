"""The scratch memory of `Sums`, in xla_ffi/common/sums.h."""

import math

import jax
import numpy as np

from jaxops._core.primitive import Item, Size

_MAX_PARTS, _LEAST_PER_PART = 2048, 8


def sums_bytes(items: Size, elements: Size, totals: Item) -> Size:
    """For `items` totals of this type, each over `elements` elements."""
    parts = jax.core.min_dim(elements // _LEAST_PER_PART, _MAX_PARTS)
    return items * parts * (math.prod(totals.shape) * np.dtype(totals.dtype).itemsize)

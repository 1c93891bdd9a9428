"""The scratch memory of `Sums` and `LongSums`, in xla_ffi/common/sums.h and long_sums.h."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxops._core.primitive import Item, Shape, Size, items_bytes

_MAX_PARTS, _LEAST_PER_PART = 2048, 8
_SAMPLED, _HOT_COUNT = 128, 32


def sums_bytes(items: Size, elements: Size, totals: Item) -> Size:
    """For `items` totals of this type, each over `elements` elements."""
    parts = jax.core.min_dim(elements // _LEAST_PER_PART, _MAX_PARTS)
    return items * parts * (math.prod(totals.shape) * np.dtype(totals.dtype).itemsize)


class Scatter(NamedTuple):
    """One item of a call that adds up to `pixels_per_point` terms a point to `image`."""

    image: Item  # (*sides, channels)
    points: Size
    pixels_per_point: int

    @property
    def has_long_sums(self) -> bool:
        """Whether one pixel can get so many terms that a float32 sum would drift."""
        is_short = isinstance(self.points, int) and self.points <= _SAMPLED * _HOT_COUNT
        return self.image.dtype == np.float32 and not is_short

    def scratch_bytes(self, batch: Shape) -> Size:
        pixels, channels = math.prod(self.image.shape[:-1]), self.image.shape[-1]
        samples = (self.points + _SAMPLED - 1) // _SAMPLED
        rows = jax.core.min_dim(samples * self.pixels_per_point // _HOT_COUNT + 1, pixels)
        # Each pixel has a count and a row number, and each item a count of its hot pixels. Each hot
        # pixel has a row, with its index and a float64 sum for each channel.
        return items_bytes(batch, 8 * pixels + 4 + 8 * rows * (channels + 1), parts=5)

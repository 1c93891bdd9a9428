"""The scratch memory of the reductions in xla_ffi/core/parallel."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxops._src.core.scratch import Part, ScratchParts, ceil_div
from jaxops._src.core.types import Shape

# As in two_stage_sum.h.
_MAX_PARTS, _MIN_ELEMENTS_PER_PART = 2048, 8

# As in float64_resum.h.
_SAMPLE_STRIDE, _CONTENDED_COUNT = 128, 32


def two_stage_sum_scratch(items: int, elements: int, totals: jax.Array) -> ScratchParts:
    """For `items` results of the type `totals`, each summed over `elements` elements."""
    parts = jax.core.min_dim(elements // _MIN_ELEMENTS_PER_PART, _MAX_PARTS)
    return {"partial_sums": Part(items, parts * math.prod(totals.shape) * totals.dtype.itemsize)}


class Scatter(NamedTuple):
    """One item of a scatter-add, in which each point adds to at most `pixels_per_point` pixels."""

    shape: Shape  # of the image that is added to: (*sides, channels)
    dtype: np.dtype
    points: int
    pixels_per_point: int

    @property
    def needs_resum(self) -> bool:
        """Whether one pixel can get so many terms that a float32 sum would drift."""
        is_short = isinstance(self.points, int) and self.points <= _SAMPLE_STRIDE * _CONTENDED_COUNT
        return self.dtype == np.float32 and not is_short

    def resum_scratch(self, items: int) -> ScratchParts:
        pixels, channels = math.prod(self.shape[:-1]), self.shape[-1]
        sampled_terms = ceil_div(self.points, _SAMPLE_STRIDE) * self.pixels_per_point
        contended = jax.core.min_dim(sampled_terms // _CONTENDED_COUNT + 1, pixels)
        return {
            "term_counts": Part(items, 4 * (pixels + 1)),
            "row_of_pixel": Part(items, 4 * pixels),
            "pixel_of_row": Part(items, 8 * contended),
            "float64_sums": Part(items, 8 * contended * channels),
        }

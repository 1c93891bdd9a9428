"""Finds the 3-D box that holds each point of a cloud."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.checks import accumulator
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Platform, Shape
from jaxops._src.geometry import arguments
from jaxops._src.geometry.arguments import Pair
from jaxops._src.geometry.kinds import BOXES_3D
from jaxops._src.geometry.operands import batched_pair


@standard_promotion
def points_in_boxes3d(
    points: ArrayLike, boxes: ArrayLike, mask: ArrayLike | None = None
) -> jax.Array:
    """For each point, the lowest index of a box that holds it, or -1. The faces are inside.

    Args:
        points: `(..., N, 3)`.
        boxes: `(..., M, 7)`, as for `box3d_iou`. Leading axes broadcast.
        mask: bool, true for real boxes; it broadcasts to `(..., M)`.

    Returns:
        int32 `(..., N)`. A non-finite point is in no box, and a non-finite box holds no point.

    It has no gradient, and repeats bit for bit.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 0, 4, 2, 2, 0], [9, 0, 0, 4, 2, 2, 0]])
        >>> jaxops.points_in_boxes3d(jnp.array([[8.0, 0, 1], [5, 0, 0]]), boxes).tolist()
        [1, -1]
    """
    pair, leading = arguments.check_box_containment(points, boxes, mask)
    pair = batched_pair(jax.lax.stop_gradient(pair), leading, BOXES_3D, aligned=False)
    indices = call(_FindBoxes("points_in_boxes3d"), pair, rank=pair.first.ndim - 2).indices
    return indices if leading else indices[0]


class _Results(NamedTuple):
    indices: jax.Array


@dataclasses.dataclass(frozen=True)
class _FindBoxes(NativeOp[Pair, _Results]):
    target = "jaxops_points_in_boxes3d_v1"

    def result_types(self, operands: Pair) -> _Results:
        return _Results(item_type(operands.first.shape[:1], np.int32))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: Pair) -> ScratchParts:
        items, boxes = math.prod(batch), operands.second
        reals = boxes.shape[0] * accumulator(boxes.dtype).itemsize
        return {"squares": Part(items, 4 * reals), "frames": Part(items, 6 * reals)}

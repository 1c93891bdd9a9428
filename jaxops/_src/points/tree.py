"""Builds a cloud's tree of bounding boxes. xla_ffi/points/tree/tree.h describes it.

It is a call of its own, so that a cloud which a batch of queries shares is sorted only once.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Platform, Shape
from jaxops._src.points.arguments import Cloud

MAX_DIMS = 3  # beyond which a search measures every pair
FAN_OUT = 32  # the points of a leaf, and the children of a node: one for each lane of a warp
_MAX_LEVELS = 6  # of nodes above the leaves, which is enough for 2**31 points


class Tree(NamedTuple):
    leaf_points: jax.Array
    leaf_indices: jax.Array
    boxes: jax.Array
    box_indices: jax.Array


@dataclasses.dataclass(frozen=True)
class _Build(NativeOp[Cloud, Tree]):
    target = "jaxops_point_tree_v1"

    def result_types(self, operands: Cloud) -> Tree:
        leaves, dtype = operands.points.shape[0] // FAN_OUT + 1, operands.points.dtype
        nodes = leaves // (FAN_OUT - 1) + _MAX_LEVELS
        return Tree(
            item_type((leaves, MAX_DIMS, FAN_OUT), dtype),
            item_type((leaves, FAN_OUT), np.int32),
            item_type((nodes, 2 * MAX_DIMS, FAN_OUT), dtype),
            item_type((nodes, FAN_OUT), np.int32),
        )

    def scratch_parts(self, platform: Platform, batch: Shape, operands: Cloud) -> ScratchParts:
        return sort_scratch(platform, math.prod(batch), operands.points)


def sort_scratch(platform: Platform, items: int, points: jax.Array) -> ScratchParts:
    """For the `SortedPoints` of xla_ffi/points/tree/morton.h."""
    count, record_bytes = points.shape[0], 4 * points.dtype.itemsize
    parts = {"records": Part(items, count * record_bytes)}
    if platform == "cuda":  # the merge sort needs a second copy of the records
        parts["spare_records"] = parts["records"]
    return parts


def build_tree(op: str, cloud: Cloud) -> Tree:
    """For a cloud of up to `MAX_DIMS` dimensions, which must not be under differentiation."""
    return call(_Build(op), cloud, rank=cloud.points.ndim - 2)

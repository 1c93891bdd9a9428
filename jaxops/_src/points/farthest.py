"""Farthest point sampling. xla_ffi/points/farthest/params.h has the algorithm."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Platform, Shape
from jaxops._src.points import arguments
from jaxops._src.points.pipeline import without_added_axis
from jaxops._src.points.tree import MAX_DIMS, Tree, build_tree

# Up to four points for each thread of a block, a step is too short for a tree to shorten it.
_MOST_POINTS_WITHOUT_TREE = 4096


@standard_promotion
def farthest_point_sample(
    points: ArrayLike,
    mask: ArrayLike | None = None,
    start: ArrayLike | None = None,
    *,
    num_samples: int,
) -> jax.Array:
    """Picks points one by one, each as far as can be from those picked before.

    Ties go to the lowest index, and no index repeats, so a shorter sample is a prefix of a longer
    one. Points that are masked or not finite are never picked.

    Args:
        points: `(..., N, D)`, of any floating dtype.
        mask: bool `(..., N)`, true for real points.
        start: Integers that broadcast to the leading axes: the first pick. If it is absent, or is
            no point that can be picked, the first such point is taken.
        num_samples: How many to pick.

    Returns:
        int32 `(..., num_samples)`, with -1 once the points run out. Gather with `take_rows`.

    It has no gradient, but may be called under `jax.grad`. It repeats bit for bit.

    Examples:
        >>> points = jnp.array([[0.0], [1], [10], [4]])
        >>> jaxops.farthest_point_sample(points, num_samples=5).tolist()
        [0, 2, 3, 1, -1]
    """
    op = "farthest_point_sample"
    cloud, start, samples, leading = arguments.check_sampling(points, mask, start, num_samples)
    cloud, (count, dims) = jax.lax.stop_gradient(cloud), cloud.points.shape[-2:]
    is_small = isinstance(count, int) and count <= _MOST_POINTS_WITHOUT_TREE
    tree = None if is_small or dims > MAX_DIMS else build_tree(op, cloud)
    results = call(_Sample(op, samples), _Operands(*cloud, start, tree), rank=cloud.points.ndim - 2)
    return without_added_axis(results.picks, leading)


class _Operands(NamedTuple):
    points: jax.Array
    mask: jax.Array | None
    start: jax.Array | None
    tree: Tree | None


class _Results(NamedTuple):
    picks: jax.Array


@dataclasses.dataclass(frozen=True)
class _Sample(NativeOp[_Operands, _Results]):
    target = "jaxops_farthest_points_v1"
    samples: int

    def result_types(self, operands: _Operands) -> _Results:
        return _Results(item_type((self.samples,), np.int32))

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        points, tree = operands.points, operands.tree
        slots = points.shape[0] if tree is None else math.prod(tree.leaf_indices.shape)
        return {"nearest": Part(math.prod(batch), slots * points.dtype.itemsize)}

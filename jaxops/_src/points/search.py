"""The native search for neighbours. xla_ffi/points/neighbors/params.h has its mathematics.

The choice of neighbours is a constant. Derivatives belong to a second step, which returns the
distances that the search found, as a function of the two clouds. So at no order do they repeat the
search, or measure any pair that it did not choose.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import nans
from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type, real_attribute
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import Part, ScratchParts
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.points import pipeline
from jaxops._src.points.arguments import Cloud, Search
from jaxops._src.points.pipeline import Found
from jaxops._src.points.tree import MAX_DIMS, Tree, build_tree, sort_scratch


def find_neighbors(search: Search, queries: Cloud, points: Cloud) -> Found:
    found = _search(search, *jax.lax.stop_gradient((queries, points)))
    chosen = _Chosen(queries.points, points.points, found.indices, found.squared_distances)
    return found._replace(squared_distances=_distances(search.op, chosen))


class _Operands(NamedTuple):
    queries: jax.Array
    query_mask: jax.Array | None
    points: jax.Array | None = None  # for a search by brute force
    point_mask: jax.Array | None = None
    tree: Tree | None = None  # or else this


@dataclasses.dataclass(frozen=True)
class _Search(NativeOp[_Operands, Found]):
    target = "jaxops_neighbors_v1"
    search: Search

    def attributes(self) -> dict[str, int]:
        return {
            "exclude_self": self.search.exclude_self,
            "by_index": self.search.by_index,
            "radius": real_attribute(self.search.radius or 0),
        }

    def result_types(self, operands: _Operands) -> Found:
        slots = (operands.queries.shape[0], self.search.k)
        overflow = None if self.search.radius is None else item_type(slots[:1], np.bool_)
        return Found(item_type(slots, np.int32), item_type(slots, operands.queries.dtype), overflow)

    def scratch_parts(self, platform: Platform, batch: Shape, operands: _Operands) -> ScratchParts:
        if operands.tree is None:
            return {}
        if platform == "cpu":  # it takes the queries in Z-order
            return sort_scratch(platform, math.prod(batch), operands.queries)
        return {"homes": Part(math.prod(batch), 4 * operands.queries.shape[0])}


def _search(search: Search, queries: Cloud, points: Cloud) -> Found:
    if points.points.shape[-1] <= MAX_DIMS:
        operands = _Operands(*queries, tree=build_tree(search.op, points))
    else:
        operands = _Operands(*queries, *points)
    found = call(_Search(search.op, search), operands, rank=queries.points.ndim - 2)
    is_invalid = pipeline.invalid_queries(queries, points)[..., None]
    return found._replace(
        squared_distances=nans.where(search.op, is_invalid, found.squared_distances)
    )


class _Chosen(NamedTuple):
    queries: jax.Array
    points: jax.Array
    indices: jax.Array
    squared_distances: jax.Array


class _BackwardOperands(NamedTuple):
    chosen: _Chosen
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_queries: jax.Array | None
    d_points: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Backward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_neighbors_bwd_v1"
    needs_grad: NeedsGrad
    shared_points: bool  # along the last leading axis

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        queries, points, *_ = operands.chosen
        d_points = item_type(points.shape, points.dtype, summed=self.shared_points)
        return _Gradients(**gradient_types(self.needs_grad, queries=queries, points=d_points))

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        if "points" not in self.needs_grad:
            return {}
        sums = math.prod(batch[:-1] if self.shared_points else batch)
        return {"point_sums": Part(sums, 8 * math.prod(operands.chosen.points.shape))}


def _backward(op: str, needs_grad: NeedsGrad, cotangent: jax.Array, chosen: _Chosen) -> Gradients:
    backward = _Backward(op, needs_grad, shared_points=chosen.points.shape[-3] == 1)
    return gradients_of(
        call(backward, _BackwardOperands(chosen, cotangent), rank=cotangent.ndim - 2)
    )


def _measured_again(_: str, chosen: _Chosen) -> jax.Array:
    """For the higher derivatives. Where a distance is not finite, they are 0."""
    indices = jnp.where(jnp.isfinite(chosen.squared_distances), chosen.indices, -1)
    return pipeline.distances_to(chosen.queries, chosen.points, indices)


_distances = with_all_derivatives(_measured_again)(
    differentiable(lambda _, chosen: chosen.squared_distances, _backward)
)

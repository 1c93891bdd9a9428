"""The pytrees that the lattice ops take and return."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
from jax.typing import ArrayLike

# A number, or one for each axis, class or channel.
Floats: TypeAlias = ArrayLike | Sequence[float]

Normalization: TypeAlias = Literal["row", "symmetric", "none"]


class CRFParams(NamedTuple):
    """The parameters of `dense_crf`. All may be traced, and all have gradients.

    Attributes:
        bilateral_weight: A scalar or `(K,)`: of neighbours that are near and look alike.
        gaussian_weight: The same, of neighbours that are near.
        bilateral_spatial_sigma: A scalar, or one for each spatial axis.
        bilateral_color_sigma: A scalar, or one for each channel of the image.
        gaussian_spatial_sigma: A scalar, or one for each spatial axis.
        compatibility: `(K, K)`: how much class a nearby favours class b. `None` is the identity.
    """

    bilateral_weight: Floats = 3.0
    gaussian_weight: Floats = 3.0
    bilateral_spatial_sigma: Floats = 5.0
    bilateral_color_sigma: Floats = 0.5
    gaussian_spatial_sigma: Floats = 5.0
    compatibility: ArrayLike | None = None


class Layout(NamedTuple):
    """The static side of a lattice. Its features are `axes` indices and some colours, scaled."""

    shape: tuple[int, ...]  # of the point axes
    dims: int
    capacity: int
    axes: int = 0
    colour_first: bool = False
    is_sorted: bool = True  # as filters need it; see lattice.h
    has_half_lists: bool = False  # of neighbours: see memory.py


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class PermutohedralLattice:
    """What `permutohedral_lattice` builds. Gradients flow through it to its features.

    Attributes:
        num_vertices: int32 `(B,)`; after an overflow, one more than the capacity.
        overflow: bool `(B,)`.
        num_out_of_range: int32 `(B,)`: the unmasked points left out, for a feature beyond ±2²⁰ or
            one that is not finite.
        capacity: The static limit on each item's vertices.
    """

    num_vertices: jax.Array
    overflow: jax.Array
    num_out_of_range: jax.Array
    _arrays: dict[str, Any] = dataclasses.field(repr=False)
    _layout: Layout = dataclasses.field(repr=False)

    @property
    def capacity(self) -> int:
        return self._layout.capacity

    def tree_flatten(self) -> tuple["_Children", Layout]:
        return (self.num_vertices, self.overflow, self.num_out_of_range, self._arrays), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: "_Children") -> "PermutohedralLattice":
        num_vertices, overflow, num_out_of_range, arrays = children
        return cls(num_vertices, overflow, num_out_of_range, arrays, layout)


_Children: TypeAlias = tuple[jax.Array, jax.Array, jax.Array, dict[str, Any]]
Lattices = tuple[PermutohedralLattice, PermutohedralLattice]  # of a CRF: bilateral, Gaussian


def _read_layout(data: bytes) -> Layout:
    shape, *rest = json.loads(data)
    return Layout(tuple(shape), *rest)


jax.export.register_namedtuple_serialization(CRFParams, serialized_name="jaxops.CRFParams")
jax.export.register_pytree_node_serialization(
    PermutohedralLattice,
    serialized_name="jaxops.PermutohedralLattice",
    serialize_auxdata=lambda layout: json.dumps(layout).encode(),
    deserialize_auxdata=_read_layout,
)

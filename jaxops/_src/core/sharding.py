"""Helpers for `shard_map`, and for meshes with Explicit axes."""

from collections.abc import Callable, Hashable

import jax
from jax.sharding import PartitionSpec

from jaxops._src.core.types import Tree


def vary_alike(tree: Tree) -> Tree:
    """Under `shard_map`, casts a tree's arrays to vary over the union of their manual axes."""

    def varying(array: jax.Array) -> frozenset[Hashable]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    def cast_array(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(union - varying(array), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    union = frozenset[Hashable]().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(cast_array, tree)


def batchwise(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls plain JAX code that knows nothing of Explicit meshes.

    The compiler shards its inside, and the result's batch axis is sharded like that of `arrays[0]`.
    """
    shardings = [jax.typeof(array).sharding for array in arrays]
    explicit = next((sharding for sharding in shardings if sharding.mesh.explicit_axes), None)
    if explicit is None:
        return function(*arrays)
    out_sharding = explicit.update(spec=PartitionSpec(shardings[0].spec[0]))
    axes = explicit.mesh.explicit_axes
    with jax.sharding.use_abstract_mesh(explicit.mesh):
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=out_sharding)(*arrays)


def whole_items(array: jax.Array, batch_axes: int = 1) -> jax.Array:
    """Gathers all axes but the batch on an Explicit mesh, which refuses to reshape or cut them."""
    spec = tuple((sharding := jax.typeof(array).sharding).spec)
    if not any(spec[batch_axes:]):
        return array
    return jax.reshard(array, sharding.update(spec=PartitionSpec(*spec[:batch_axes])))

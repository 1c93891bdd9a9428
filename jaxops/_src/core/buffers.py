"""Keeps records from sharing buffers, since a buffer can be donated only once."""

import jax
import jax.numpy as jnp

from jaxops._src.core.types import Tree


def unshared(tree: Tree) -> Tree:
    """A copy of each array. Under `jit` there is no need: its results never share a buffer."""
    # Under `jit`, even an operation without operands gives a tracer.
    is_staged = isinstance(jax.lax.iota(jnp.int32, 0), jax.core.Tracer)
    return tree if is_staged else jax.tree.map(jnp.copy, tree)

"""Gives arrays buffers of JAX's own, where donation or a custom rule needs that."""

import jax
import jax.numpy as jnp

from jaxops._src.core.types import Tree


def unshared(tree: Tree) -> Tree:
    """A copy of each array, since a buffer can be donated only once.

    Under `jit` there is no need: its results never share a buffer.
    """
    # Under `jit`, even an operation without operands gives a tracer.
    is_staged = isinstance(jax.lax.iota(jnp.int32, 0), jax.core.Tracer)
    return tree if is_staged else jax.tree.map(jnp.copy, tree)


def as_jax_arrays(tree: Tree) -> Tree:
    """For the arguments of a `custom_jvp`, which fails on a NumPy array that `vmap` has wrapped."""
    return _identity(tree)


_identity = jax.jit(lambda tree: tree, inline=True)

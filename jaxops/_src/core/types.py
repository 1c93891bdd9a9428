"""Type aliases that all families share."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, TypeVar

import jax

# Under `jax.export` a size may be a symbolic dimension, which JAX annotates as `int` too.
Shape: TypeAlias = tuple[int, ...]

# What `jax.lax.dot_general` takes for its `precision`.
PrecisionLike: TypeAlias = (
    str
    | jax.lax.Precision
    | tuple[str, str]
    | tuple[jax.lax.Precision, jax.lax.Precision]
    | jax.lax.DotAlgorithm
    | jax.lax.DotAlgorithmPreset
    | None
)

Platform: TypeAlias = Literal["cpu", "cuda"]

# The names of the operands whose gradients a backward pass must compute.
NeedsGrad: TypeAlias = tuple[str, ...]

# Gradients by the name of their operand. One that is not needed is `None`, or is left out.
Gradients: TypeAlias = Mapping[str, jax.Array | None]

Tree = TypeVar("Tree")

"""Builds a layer in either framework, loads it, and calls it."""

import functools

import numpy as np
import pytest
from flax import nnx

import jaxops

both_frameworks = pytest.mark.parametrize("framework", ["linen", "nnx"])


def normal(**shapes):
    """A state dict. In the names, `__` stands for a dot."""
    rng = np.random.default_rng(0)
    return {
        name.replace("__", "."): 0.3 * rng.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def build(framework, name, in_features, *arguments, **options):
    """`in_features` is `None` for a layer that takes none."""
    if framework == "linen":
        return getattr(jaxops.linen, name)(*arguments, **options)
    arguments = arguments if in_features is None else (in_features, *arguments)
    return getattr(jaxops.nnx, name)(*arguments, rngs=nnx.Rngs(0), **options)


def loaded(convert, layer, state, **options):
    """The layer as a function, with these weights."""
    variables = convert(layer, state, **options)
    return layer if isinstance(layer, nnx.Module) else functools.partial(layer.apply, variables)

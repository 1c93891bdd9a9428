"""Builds a layer in either framework, loads it, and calls it."""

import functools

import numpy as np
import pytest
from flax import nnx

both_frameworks = pytest.mark.parametrize("framework", ["linen", "nnx"])


def normal(**shapes):
    """A state dict. In the names, `__` stands for a dot."""
    rng = np.random.default_rng(0)
    return {
        name.replace("__", "."): 0.3 * rng.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def loaded(convert, layer, state, **options):
    """The layer as a function, with these weights."""
    variables = convert(layer, state, **options)
    return layer if isinstance(layer, nnx.Module) else functools.partial(layer.apply, variables)

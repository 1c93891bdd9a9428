"""One small call of every op, for the tests that all of them share."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.convex.cases import calls as convex_calls
from tests.deform.cases import on_path
from tests.depth.cases import calls as depth_calls
from tests.helpers import vjp
from tests.lattice.cases import calls as lattice_calls
from tests.sparse.cases import calls as sparse_calls

BATCH = 8
CASES = (
    {
        path: on_path(path, shape=(BATCH, 4, 5, 8))
        for path in (
            "aggregate",
            "conv_depthwise",
            "conv_dense",
            "kernel_depthwise_both",
            "kernel_dense",
            "kernel_global_depthwise",
            "kernel_global_dense",
        )
    }
    | convex_calls(BATCH)
    | depth_calls(BATCH)
    | lattice_calls(BATCH)
    | sparse_calls(BATCH)
)


def with_gradients(function):
    """`arrays -> (value, gradients)`, with a cotangent that differs from place to place."""

    def both(arrays):
        y, pull_back, flags = vjp(function, arrays)
        gradients = pull_back(jnp.cos(y))[0] if y.dtype.kind == "f" else {}
        return (y, flags), jax.tree.map(jnp.zeros_like, arrays) | gradients

    return both


def plain(case, arrays=None):
    return jax.jit(with_gradients(case.function()))(arrays or case.arrays)


def varied(array, step):
    return array * (1 + step / 8) if array.dtype.kind == "f" else np.roll(array, step, 0)

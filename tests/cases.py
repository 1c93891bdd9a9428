"""One small call of every op, for the tests that all of them share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.deform.attention.cases import attention
from tests.deform.cases import on_path
from tests.filtering.cases import calls as filtering_calls
from tests.geometry.cases import calls as geometry_calls
from tests.helpers import vjp
from tests.losses.cases import calls as loss_calls
from tests.points.cases import calls as point_calls
from tests.sampling.cases import calls as sampling_calls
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
    | {"deform_attention2d": attention(BATCH, masked=True)}
    | {
        f"{path}_3d": on_path(path, shape=(BATCH, 2, 3, 4, 4), window=(2, 1, 2))
        for path in ("aggregate", "conv_dense")
    }
    | point_calls(BATCH)
    | geometry_calls(BATCH)
    | sampling_calls(BATCH)
    | loss_calls(BATCH)
    | filtering_calls(BATCH)
    | sparse_calls(BATCH)
)


def with_gradients(function):
    """`arrays -> (value, gradients)`, with a cotangent that differs from place to place."""

    def both(arrays):
        y, pull_back, flags = vjp(function, arrays)
        gradients = pull_back(jnp.cos(y))[0] if jnp.issubdtype(y.dtype, jnp.floating) else {}
        return (y, flags), jax.tree.map(jnp.zeros_like, arrays) | gradients

    return both


# For what the shared primitive does alike for all ops: a native and a composite op with a shared
# weight, an op with summed results, one with scratch memory, and two with structures.
REPRESENTATIVES = (
    "conv_depthwise",
    "conv_dense",
    "cross_entropy",
    "convex_iou",
    "dense_crf_binary",
    "sparse_conv3d",
)
_NAMES = {id(case): name for name, case in CASES.items()}


@functools.cache
def jitted(name):
    """The value and gradients of a case. Each is traced and compiled once."""
    return jax.jit(with_gradients(CASES[name].function()))


def plain(case, arrays=None):
    """With no transformation but `jit`."""
    name = _NAMES.get(id(case))
    function = jitted(name) if name else jax.jit(with_gradients(case.function()))
    return function(arrays or case.arrays)


def varied(array, step):
    return array * (1 + step / 8) if array.dtype.kind == "f" else np.roll(array, step, 0)


def stacked(case, names, size):
    """Arrays with a new leading axis on `names`, and the axes for vmap."""
    arrays = {
        name: np.stack([varied(array, i) for i in range(size)]) if name in names else array
        for name, array in case.arrays.items()
    }
    return arrays, {name: 0 if name in names else None for name in arrays}

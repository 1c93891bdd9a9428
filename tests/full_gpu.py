"""Calls ops for the first time while something else holds all of the GPU's memory.

It must run in a fresh process, since the driver loads each kernel only once.
"""

import contextlib
import ctypes
import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # so that only the driver runs short
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.025"
os.environ["XLA_FLAGS"] = "--xla_gpu_enable_command_buffer="  # a graph would load both branches

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import settings
from tests.cases import CASES, plain, with_gradients
from tests.geometry.cases import sets
from tests.helpers import Case, assert_close


@contextlib.contextmanager
def full_gpu():
    driver, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    blocks = []
    for mib in (8192, 512, 32, 2):
        while driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mib << 20)) == 0:
            blocks.append(ctypes.c_uint64(block.value))
    yield
    assert not any(map(driver.cuMemFree_v2, blocks))


def started_but_not_reached(case):
    """A call whose program has run once, without taking the branch that holds the op."""
    function, arrays = with_gradients(case.function()), jax.device_put(case.arrays)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, arrays))
    guarded = jax.jit(
        lambda wanted, arrays: jax.lax.cond(wanted, function, lambda _: zeros, arrays)
    )
    wanted, unwanted = jax.device_put((True, False))
    jax.device_get(guarded(unwanted, arrays))
    return lambda: jax.device_get(guarded(wanted, arrays))


def check_that_a_started_program_needs_no_more_memory():
    rng = np.random.default_rng(0)
    deep_stack = Case("convex_iou", {"points1": sets(rng, 5, 30), "points2": sets(rng, 7, 30)})
    # The dense paths are left out, because cuBLAS loads its own kernels late.
    cases = [deep_stack, *(case for name, case in CASES.items() if not name.endswith("_dense"))]
    calls = list(map(started_but_not_reached, cases))
    with full_gpu():
        results = [call() for call in calls]
    for case, result in zip(cases, results, strict=True):
        assert_close(result, plain(case))


def check_that_a_program_with_no_room_to_start_works_later():
    points = jax.device_put(sets(np.random.default_rng(0), 9, 4).astype(np.float16))
    program = jax.jit(jaxops.min_area_polygons).lower(points).compile()
    with (
        full_gpu(),
        pytest.raises(
            jax.errors.JaxRuntimeError, match=r"MiB of GPU memory is free|RESOURCE_EXHAUSTED"
        ),
    ):
        jax.block_until_ready(program(points))
    assert np.isfinite(program(points)).all()


if __name__ == "__main__":
    settings.apply()
    check_that_a_started_program_needs_no_more_memory()
    check_that_a_program_with_no_room_to_start_works_later()

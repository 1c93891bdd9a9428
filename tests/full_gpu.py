"""Calls ops for the first time while something else holds all of the GPU's memory.

It must run in a fresh process, since the driver loads each kernel only once.
"""

import ctypes
import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # so that only the driver runs short
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.025"
os.environ["XLA_FLAGS"] = "--xla_gpu_enable_command_buffer="  # a graph holds both branches

import jax
import jax.numpy as jnp
import pytest

from tests import settings
from tests.cases import CASES, with_gradients
from tests.helpers import assert_close


def fill_gpu():
    driver, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    for mib in (8192, 512, 32, 2):
        while driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mib << 20)) == 0:
            pass


def prepared(case):
    """A call whose XLA kernels are loaded, since they would otherwise fail before ours."""
    function, arrays = with_gradients(case.function()), jax.device_put(case.arrays)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, arrays))
    guarded = jax.jit(
        lambda wanted, arrays: jax.lax.cond(wanted, function, lambda _: zeros, arrays)
    )
    wanted, unwanted = jax.device_put((True, False))
    jax.device_get(guarded(unwanted, arrays))
    return lambda: jax.device_get(guarded(wanted, arrays))


def main():
    settings.apply()
    used, *unused = map(prepared, CASES.values())
    before = used()
    fill_gpu()
    cause = r"jaxops_\w+: CUDA error: .*, with \d MiB of GPU memory free to load kernels"
    with pytest.raises(jax.errors.JaxRuntimeError, match=cause):
        for call in unused:  # the driver has room for the first few
            call()
    assert_close(used(), before)


if __name__ == "__main__":
    main()

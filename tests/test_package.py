"""Importing, loading and the thread pool."""

import os
import re

import jax
import pytest

import jaxops
from jaxops._src import machine
from jaxops._src.core import native
from tests import program_cache
from tests.deform.cases import make
from tests.helpers import run_python


def test_import_starts_no_back_end_and_loads_flax_on_first_use():
    script = """
import sys, jax, jaxops
assert "flax" not in sys.modules and "jaxops.reference" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
assert jaxops.nnx.DeformConv and jaxops.linen.DeformConv and jaxops.reference.deform_conv2d
assert len(jax.devices("cpu")) == 3
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


def test_unknown_attributes_raise():
    with pytest.raises(AttributeError, match="deform_conv4d"):
        _ = jaxops.deform_conv4d


def test_a_jaxlib_older_than_the_headers_is_refused():
    native.check_jaxlib("0.10.0", "0.10.0.dev20260101")
    native.check_jaxlib("0.9.2", "0.10.0")
    with pytest.raises(ImportError, match=r"Upgrade jaxlib to 0\.11\.2"):
        native.check_jaxlib("0.11.2", "0.10.2")


def test_a_cpu_only_build_says_so_on_a_gpu(monkeypatch):
    monkeypatch.setattr(native, "backends", lambda: ("cpu",))
    case = make("conv", (1, 3, 3, 5))
    with pytest.raises(NotImplementedError, match="no CUDA kernels"):
        jax.jit(case.function()).trace(case.arrays).lower(lowering_platforms=("cuda",))


def test_handlers_that_fill_the_thread_pool_do_not_deadlock():
    """XLA runs independent calls on the very pool that each of them wants help from."""
    script = """
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
from concurrent.futures import ThreadPoolExecutor
from tests.deform.cases import make

case = make("conv", (2, 32, 32, 16))
def loss(arrays):
    return sum((case.function()({**arrays, "x": arrays["x"] + i}) ** 2).sum() for i in range(16))
step = jax.jit(jax.grad(loss))
def work(thread):
    arrays = jax.device_put(case.arrays, jax.devices()[thread % 4])
    return [step(arrays)["kernel"].tobytes() for _ in range(10)]
with ThreadPoolExecutor(8) as pool:
    results = {result for results in pool.map(work, range(8)) for result in results}
assert len(results) == 1
"""
    done = run_python("-c", script, timeout=300)
    assert done.returncode == 0, done.stderr


def test_turing_takes_the_dense_deformable_convolution_to_cublas(monkeypatch):
    def targets(capability):
        monkeypatch.setattr(machine, "_capabilities", lambda: (capability,))
        case = make("conv", (1, 5, 5, 8), groups=1)
        case.options["precision"] = "default"
        export = jax.export.export(
            jax.jit(case.function()), platforms=["cuda"], disabled_checks=jaxops.EXPORT_CHECKS
        )
        return re.findall(r"@jaxops_deform_(\w+)_v", export(case.arrays).mlir_module())

    monkeypatch.setattr(native, "MODULES", {})
    assert targets(80) == ["dense_fwd"]
    assert targets(75) == ["columns_fwd"]


def test_the_program_cache_drops_what_was_used_longest_ago(tmp_path):
    for name, used in (("a", 3), ("b", 1), ("c", 2)):
        (file := tmp_path / f"{name}-cache").write_bytes(bytes(10))
        os.utime(file, (used, 0))
    program_cache.trim(tmp_path, 25)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a-cache", "c-cache"]

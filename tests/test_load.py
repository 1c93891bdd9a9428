"""Every op under load: from many threads, many times over, and after running out of memory."""

import functools
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.cases import CASES, varied, with_gradients
from tests.deform.cases import on_path
from tests.filtering.cases import bilateral, crf, filtering
from tests.geometry.cases import boxes, sets
from tests.helpers import Case, assert_close, run_python
from tests.losses.cases import entropy, photometric, smoothness
from tests.sampling.cases import sampling, warp
from tests.sparse.cases import convolution, on_tensor, random_sites


def resident_bytes():
    gc.collect()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def device_bytes():
    return (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def test_eight_threads_call_each_op_at_once_on_their_own_data():
    start = threading.Barrier(8, timeout=60)

    def repeat(function, arrays):
        start.wait()
        return jax.device_get([function(arrays) for _ in range(5)])

    with ThreadPoolExecutor(8) as pool:
        for case in CASES.values():
            function = jax.jit(with_gradients(case.function())).lower(case.arrays).compile()
            own = [{k: varied(a, step) for k, a in case.arrays.items()} for step in range(8)]
            got = list(pool.map(functools.partial(repeat, function), own))
            assert_close(got, [[function(arrays)] * 5 for arrays in own])


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's /proc")
def test_ten_thousand_steps_leave_memory_flat(request):
    """A step calls an op of each family. A leak of 400 bytes a step would fail this."""
    gc.freeze()  # so that the collections do not walk what earlier tests left
    request.addfinalizer(gc.unfreeze)
    names = "conv_depthwise", "convex_iou", "warp_by_depth", "sparse_conv3d"
    cases = [*map(CASES.get, names), crf((1, 4, 3, 3), capacity=99)]
    arrays = jax.device_put(
        [{k: a if k in case.shared else a[:1] for k, a in case.arrays.items()} for case in cases]
    )

    @jax.jit
    def step(arrays):
        return [with_gradients(c.function())(a) for c, a in zip(cases, arrays, strict=True)]

    def used_after(steps):
        for _ in range(steps):
            jax.block_until_ready(step(arrays))
        return resident_bytes(), device_bytes()

    first = jax.device_get(step(arrays))
    used = np.array([used_after(2000) for _ in range(6)])
    host, device = np.median(np.diff(used, axis=0), axis=0)  # an allocator may grow once or twice
    assert host < 400 * 2000 and device <= 0
    assert_close(step(arrays), first)


def _repeatable():
    """Calls of many blocks, and the gradients that a GPU sums with atomics. None is all."""
    rng, image = np.random.default_rng(0), (2, 70, 90, 3)
    sites = random_sites(20_000, (40, 40, 20))
    overlap = {"points1": sets(rng, 500, 9), "points2": sets(rng, 70, 4)}
    detections = {"boxes": boxes(rng, 3000, spread=20), "scores": rng.random(3000, np.float32)}
    clouds = {f"points{n}": rng.random((3000, 3), np.float32) for n in (1, 2)}
    nms = {"iou_threshold": 0.3, "max_output_size": 999}
    return {
        **{
            path: (on_path(path, shape=(2, 40, 50, 32)), ("x", "kernel"))
            for path in ("aggregate", "conv_dense", "kernel_depthwise_both")
        },
        "volume": (
            on_path("conv_depthwise", shape=(1, 9, 9, 9, 8), window=(3,) * 3),
            ("x", "kernel"),
        ),
        "chamfer_distance": (Case("chamfer_distance", clouds), tuple(clouds)),
        "convex_iou": (Case("convex_iou", overlap), ()),
        "rotated_box_nms": (Case("rotated_box_nms", detections, nms), ()),
        "cross_entropy": (entropy((2, 70, 90, 20), reduction="mean"), ()),
        "grid_sample": (sampling(image, (80, 80)), ("x",)),
        "warp_by_depth": (warp(image), ("source",)),
        "photometric_loss": (photometric(image), ()),
        "smoothness_loss": (smoothness(image), ()),
        "bilateral_filter": (bilateral(image), ()),
        "permutohedral_filter": (filtering(image, 4), None),
        "dense_crf": (crf((1, 70, 90, 2)), None),
        "sparse_conv3d": (convolution(sites, 3, 32, 32), ()),
        "sparse_pool3d": (on_tensor("sparse_pool3d", sites, 8, window_shape=3, reduce="sum"), ()),
        "sparse_batch_norm": (on_tensor("sparse_batch_norm", sites, 8), ()),
    }


REPEATABLE = _repeatable()


@pytest.mark.parametrize("name", REPEATABLE)
def test_twenty_runs_agree_bit_for_bit(name):
    case, atomic = REPEATABLE[name]
    atomic = atomic if jax.default_backend() == "gpu" else ()
    function = jax.jit(with_gradients(case.function()))
    with jax.default_matmul_precision("default"):  # which the tensor cores need
        first, *others = jax.device_get([function(case.arrays) for _ in range(20)])

    def exact(results):
        values, gradients = results
        gradients = {name: array for name, array in gradients.items() if name not in atomic}
        return [array.tobytes() for array in jax.tree.leaves((values, gradients))]

    assert atomic is None or all(exact(other) == exact(first) for other in others)
    assert_close(others[-1], first, 1e-4)


@pytest.mark.large
def test_too_little_memory_is_an_ordinary_error():
    script = """
import os
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.025"
import jax, jaxops, pytest
from tests.filtering.cases import scan
with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
    jax.block_until_ready(jax.jit(jaxops.dense_crf)(*scan((512, 512, 96))))
assert abs(jax.jit(jaxops.dense_crf)(*scan((32, 32, 32))).mean() - 0.5) < 1e-5
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.large
def test_kernels_load_before_their_program_starts():
    done = run_python("-m", "tests.full_gpu")
    assert done.returncode == 0, done.stderr

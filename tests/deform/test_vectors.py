"""Against results recorded from torchvision, Deformable Kernels, DCNv4 and tvdcn."""

import json

import jax
import numpy as np
import pytest
from flax import traverse_util

import jaxops
from tests.helpers import DTYPES, TOLERANCE, Case, assert_close

ARGUMENTS = ("x", "offsets", "mask", "kernel_offsets", "kernel")
# With the least number of recorded cases.
OPS = {
    "deform_conv2d": 3,
    "deform_kernel2d": 3,
    "deform_aggregate2d": 3,
    "deform_conv3d": 3,
    "deform_aggregate3d": 2,
}


def _tuples(value):
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@pytest.fixture(scope="module")
def vectors(shared):
    planar, volumes = (_read(shared / "vectors" / f"{n}.npz") for n in ("deform", "deform3d"))
    return planar | {f"3d {name}": case for name, case in volumes.items()}


def _read(file):
    stored = np.load(file)
    cases = json.loads(str(stored["cases"]))
    for name, case in cases.items():
        case["options"] = {key: _tuples(value) for key, value in case["options"].items()}
        files = [file for file in stored.files if file.startswith(f"{name}/")]
        case["arrays"] = {file.removeprefix(f"{name}/"): stored[file] for file in files}
    return cases


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("module", "dtype"), [*(("native", dtype) for dtype in DTYPES), ("reference", "float64")]
)
def test_functions(vectors, op, module, dtype, subtests):
    chosen = {name: case for name, case in vectors.items() if case.get("fn") == op}
    assert len(chosen) >= OPS[op]
    for name, stored in chosen.items():
        arrays = stored["arrays"]
        case = Case(op, {key: arrays[key] for key in ARGUMENTS if key in arrays}, stored["options"])
        case = case.astype(dtype, None if dtype == "float64" else ("x", "kernel", "mask"))
        expected = {"y": arrays["y"], **{key: arrays[f"d_{key}"] for key in case.arrays}}
        with subtests.test(name), jax.enable_x64(dtype == "float64"):
            dy = arrays["dy"].astype(dtype)
            got = case.run(dy, jaxops if module == "native" else jaxops.reference)
            assert_close(got, expected, TOLERANCE[dtype])


def test_layers(vectors):
    chosen = [case for case in vectors.values() if "layer" in case]
    assert len(chosen) == 3
    for case in chosen:
        arrays = case["arrays"]
        variables = {key: value for key, value in arrays.items() if key.startswith("params/")}
        layer = getattr(jaxops.linen, case["layer"])(**case["options"])
        y = jax.jit(layer.apply)(traverse_util.unflatten_dict(variables, sep="/"), arrays["x"])
        assert_close(y, arrays["y"], 1e-4)

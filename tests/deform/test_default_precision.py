"""The dense path where it may use tensor cores: on a GPU it then writes no columns."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops._src import machine
from tests.deform.cases import make
from tests.helpers import TENSOR_CORE_TOLERANCE, assert_close

LAYOUTS = {
    "narrow": {"shape": (3, 9, 21, 8), "features": 6},
    "ragged": {"shape": (2, 7, 35, 88), "features": 70},
    "128_features": {"shape": (5, 48, 40, 16), "features": 128},
    "256_features": {"shape": (5, 48, 40, 16), "features": 300},
    "groups": {"shape": (2, 6, 7, 96), "groups": 2, "offset_groups": 3, "features": 20},
    "odd_features": {"shape": (2, 6, 7, 16), "groups": 2, "features": 10},
    "many_chunks": {"shape": (1, 19, 17, 328), "features": 136},
    "one_tap": {"window": (1, 1)},
    "three_taps": {
        "window": (1, 3),
        "offsets": False,
        "op": "kernel",
        "local": False,
        "mask": False,
    },
    "large_window": {"window": (5, 4), "strides": (2, 1), "padding": 3},
    "kernel_for_each_image": {"op": "kernel", "local": False, "offsets": False, "mask": False},
}


@pytest.fixture(autouse=True)
def fused_on_turing_too(monkeypatch):
    """There, these kernels serve the programs that other machines have exported."""
    monkeypatch.setattr(machine, "runs_turing_kernels", lambda: False)


def dense_case(layout, dtype):
    case = make(**{"op": "conv", "groups": 1, **LAYOUTS[layout]}).astype(dtype)
    case.options["precision"] = "default"
    return case


def exported_for_cuda(case):
    return jax.export.export(
        jax.jit(case.function()), platforms=["cuda"], disabled_checks=jaxops.EXPORT_CHECKS
    )(case.arrays)


def is_fused(case):
    exported = exported_for_cuda(case)
    both = exported.mlir_module() + exported.vjp().mlir_module()
    return (
        "deform_dense_fwd" in both and "deform_dense_bwd" in both and "deform_columns" not in both
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_values(layout, dtype):
    case = dense_case(layout, dtype)
    assert is_fused(case)
    assert_close(case.run(), case.expected(), TENSOR_CORE_TOLERANCE[dtype])


VOLUMES = {
    "ragged": {"shape": (2, 3, 5, 19, 88), "features": 70, "window": (3, 3, 3)},
    "128_features": {"shape": (3, 9, 20, 20, 8), "features": 100, "window": (2, 1, 2)},
    "groups": {
        "shape": (1, 5, 4, 6, 96),
        "window": (3, 2, 2),
        "groups": 2,
        "offset_groups": 3,
        "features": 20,
        "strides": (2, 1, 1),
    },
}


@pytest.mark.parametrize("layout", VOLUMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_volume_s_forward_pass_writes_no_columns_either(layout, dtype):
    case = make(**{"op": "conv", "groups": 1, **VOLUMES[layout]})
    case.arrays["offsets"][0, 1, 2, 3, :9] = [np.inf, 0, 0, 0, -(2.0**31), 1e32, 1e32, 0, np.nan]
    case.arrays["x"][0, 0, -1, -1, 5] = np.nan
    case = case.astype(dtype)
    case.options["precision"] = "default"
    forward = exported_for_cuda(case).mlir_module()
    assert "deform3d_dense_fwd" in forward and "deform3d_columns" not in forward
    exact = case.astype("float32")
    exact.options = exact.options | {"precision": "highest"}
    assert_close(case.value(), exact.value(), TENSOR_CORE_TOLERANCE[dtype])


@pytest.mark.parametrize("precision", ["highest", ("default", "highest"), "F32_F32_F32"])
def test_a_higher_precision_rules_out_tf32(precision):
    case = dense_case("narrow", "float32")
    case.options["precision"] = precision
    assert not is_fused(case)
    assert_close(case.run(), case.expected())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hostile_values_stay_where_they_belong(dtype):
    case = dense_case("groups", "float32")
    case.arrays["offsets"][0, 1, 2, :6] = [np.inf, 0, 1e32, -(2.0**31), 0, np.nan]
    case.arrays["mask"][1, 3, 3, -1] = case.arrays["x"][1, 0, 0, 5] = np.nan
    case = case.astype(dtype)
    assert_close(case.value(), case.expected()["y"], TENSOR_CORE_TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cotangent", [0, 1])
def test_bad_taps_have_the_gradients_that_they_have_at_full_precision(dtype, cotangent):
    case = dense_case("groups", "float32")
    case.arrays["offsets"][0, 1, 2, :6] = [np.inf, 0, 1e32, -(2.0**31), 0, np.nan]
    case.arrays["mask"][1, 3, 3, -1] = np.nan
    dy = np.ones((2, 6, 7, 20), np.float32)
    dy[0, 1, 2] = cotangent
    got = case.astype(dtype).run(dy.astype(dtype))
    exact = case.astype(dtype).astype("float32")
    exact.options["precision"] = "highest"
    assert np.isnan(np.float32(got["offsets"][0])).any() == cotangent
    assert_close(got, exact.run(dy), TENSOR_CORE_TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["x", "offsets", "mask", "kernel"])
def test_each_gradient_alone(name):
    case = dense_case("ragged", "float32")
    y, pull_back = jax.vjp(lambda a: case.function()({**case.arrays, name: a}), case.arrays[name])
    assert_close(pull_back(y)[0], case.expected(y)[name], TENSOR_CORE_TOLERANCE["float32"])


@pytest.mark.parametrize("mapped", ["x", "kernel"])
def test_vmap(mapped):
    case = dense_case("narrow", "float32")
    stack = np.stack([case.arrays[mapped], -2 * case.arrays[mapped]])

    def with_gradients(array):
        y, pull_back = jax.vjp(case.function(), {**case.arrays, mapped: array})
        return y, pull_back(y)

    singly = jax.tree.map(lambda *parts: np.stack(parts), *map(with_gradients, stack))
    assert_close(jax.vmap(with_gradients)(stack), singly)

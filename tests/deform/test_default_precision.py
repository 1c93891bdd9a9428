"""The dense path where it may use tensor cores: on a GPU its forward pass is then one kernel."""

import jax
import numpy as np
import pytest

import jaxops
from tests.deform.cases import make
from tests.helpers import TOLERANCE, assert_close

# TF32 has the ten bits of float16.
TENSOR_CORE_TOLERANCE = {**TOLERANCE, "float32": TOLERANCE["float16"]}
LAYOUTS = {
    "narrow": {"shape": (3, 9, 21, 8), "features": 6},
    "ragged": {"shape": (2, 7, 35, 88), "features": 70},
    "128_features": {"shape": (5, 48, 40, 16), "features": 128},
    "256_features": {"shape": (5, 48, 40, 16), "features": 300},
    "groups": {"shape": (2, 6, 7, 96), "groups": 2, "offset_groups": 3, "features": 20},
    "large_window": {"window": (5, 4), "strides": (2, 1), "padding": 3},
    "kernel_for_each_image": {"op": "kernel", "local": False, "offsets": False, "mask": False},
}


def dense_case(layout, dtype):
    case = make(**{"op": "conv", "groups": 1, **LAYOUTS[layout]}).astype(dtype)
    case.options["precision"] = "default"
    return case


def is_fused(case):
    exported = jax.export.export(
        jax.jit(case.function()), platforms=["cuda"], disabled_checks=jaxops.EXPORT_CHECKS
    )
    return "jaxops_deform_dense_fwd" in exported(case.arrays).mlir_module()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_values(layout, dtype):
    case = dense_case(layout, dtype)
    assert is_fused(case)
    assert_close(case.run(), case.expected(), TENSOR_CORE_TOLERANCE[dtype])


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


@pytest.mark.parametrize("mapped", ["x", "kernel"])
def test_vmap(mapped):
    case = dense_case("narrow", "float32")
    stack = np.stack([case.arrays[mapped], -2 * case.arrays[mapped]])
    got = jax.vmap(lambda array: case.function()({**case.arrays, mapped: array}))(stack)
    y = case.value()
    assert_close(got, np.stack([y, -2 * y]))

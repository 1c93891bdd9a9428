"""The FFI targets check their calls again, since an exported program can hold anything."""

import jax
import numpy as np
import pytest

from tests.deform.cases import make
from tests.helpers import assert_close, call_target, damaged, damaged_calls

pytestmark = pytest.mark.hostile

GEOMETRY = {"taps": 3, "stride": 1, "dilation": 1, "low": 1, "high": 1}
ATTRIBUTES = {
    "offset_groups": 1,
    "scope_groups": 1,
    **{f"{name}_{axis}": value for name, value in GEOMETRY.items() for axis in "yx"},
}
CASE = make("conv", (2, 4, 5, 8), mask=False)
X, OFFSETS = CASE.arrays["x"], CASE.arrays["offsets"]
KERNEL = CASE.arrays["kernel"].reshape(1, 3, 3, 8)
COLUMNS = np.ones((2, 6, 1, 9, 8), np.float32)
START = np.int32([0])
SCRATCH = np.zeros((64 * KERNEL.size * 8 // 256, 256), np.uint8)


def call(target, inputs, outputs, **attributes):
    return call_target(
        f"jaxops_deform_{target}_v1", inputs, outputs, **{**ATTRIBUTES, **attributes}
    )


GOOD = {
    "depthwise_fwd": ({0: X, 1: OFFSETS, 4: KERNEL}, {0: X}),
    "depthwise_bwd": ({0: X, 1: OFFSETS, 4: KERNEL, 5: X}, {0: X, 4: KERNEL, "scratch": SCRATCH}),
    "columns_fwd": ({0: X, 1: OFFSETS, 3: START}, {0: COLUMNS}),
    "columns_bwd": ({0: X, 1: OFFSETS, 3: START, 4: COLUMNS, 5: X}, {0: X, 3: COLUMNS}),
}


def test_the_calls_that_the_other_tests_damage_are_good():
    expected = CASE.expected(X)
    assert_close(call("depthwise_fwd", *GOOD["depthwise_fwd"])[0], expected["y"])
    d_x, d_kernel, _ = call("depthwise_bwd", *GOOD["depthwise_bwd"])
    assert_close((d_x, d_kernel.reshape(3, 3, 1, 8)), (expected["x"], expected["kernel"]))
    (columns,) = call("columns_fwd", *GOOD["columns_fwd"])
    y = (columns[:, :, 0] * KERNEL.reshape(9, 8)).sum(2)
    assert_close(y, expected["y"].reshape(2, 20, 8)[:, :6])
    assert_close(call("columns_bwd", *GOOD["columns_bwd"])[1], columns)


@pytest.mark.parametrize("target", GOOD)
def test_any_damaged_buffer_is_refused(target):
    for buffers in damaged_calls(*GOOD[target]):
        with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{target}"):
            call(target, *buffers)


@pytest.mark.parametrize("target", GOOD)
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"stride_y": 0}, "stride_y must lie in"),
        ({"low_x": 2**40}, "low_x must lie in"),
        ({"taps_x": None}, "attribute taps_x is missing"),
        ({"high_y": 2}, "must end in"),
        ({"offset_groups": 3}, "offset_groups must divide"),
        ({"batch_rank": 9}, "fewer than the 9"),
        ({"operands": 1}, "expected 1 operands"),
        ({"results": 255}, "expected 8 results"),
    ],
)
def test_damaged_attributes_are_refused(target, attributes, message):
    with pytest.raises(Exception, match=message):
        call(target, *GOOD[target], **attributes)


@pytest.mark.parametrize(
    ("target", "order"), [("dense_fwd", (0, 3, 4, 1, 2)), ("dense_bwd", range(5))]
)
def test_the_fused_dense_targets_check_their_calls(target, order):
    def run(kernel, y):
        if target == "dense_fwd":
            return call(target, {0: X, 1: OFFSETS, 3: kernel}, {0: y})
        return call(target, {0: X, 1: OFFSETS, 3: kernel, 4: y}, {0: X})

    kernel = np.ones((1, 9, 8, 1, 8), np.float32)
    for array in damaged(kernel.transpose(order)):
        with pytest.raises(
            Exception, match=r"INVALID_ARGUMENT.*(kernel|batch axis|y must|cotangent must)"
        ):
            run(array, X)
    with pytest.raises(Exception, match=r"vectors of channels and of features|CUDA only"):
        run(kernel[..., :7].transpose(order), X[..., :7])


def test_a_result_may_not_share_the_batch():
    with pytest.raises(Exception, match=r"y must start with \(2\)"):
        call("depthwise_fwd", GOOD["depthwise_fwd"][0], {0: X[:1]})


def test_a_gradient_needs_its_operand():
    with pytest.raises(Exception, match="d_mask is asked for, but its operand is absent"):
        call("depthwise_bwd", GOOD["depthwise_bwd"][0], {2: OFFSETS[..., :9]})


def test_too_little_scratch_is_refused():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="scratch has"):
        call("depthwise_bwd", GOOD["depthwise_bwd"][0], {4: KERNEL, "scratch": SCRATCH[:1]})


@pytest.mark.parametrize(("start", "nearest"), [(-(2**31), 0), (2**31 - 1, 14)])
def test_a_wild_start_stays_in_the_image(start, nearest):
    inputs, outputs = GOOD["columns_fwd"]
    got, expected = (
        call("columns_fwd", {**inputs, 3: START + s}, outputs) for s in (start, nearest)
    )
    np.testing.assert_array_equal(got, expected)

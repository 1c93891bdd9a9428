"""A wrong call fails while tracing, and the message names the argument and the remedy."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxops
from tests.deform.cases import make
from tests.helpers import abstract

# x is (2, 6, 7, 8), with a 3x3 window and one feature group.
COMMON = [
    ({"x": abstract(7, 8)}, ValueError, r"x must have shape \(\.\.\., H, W, C\)"),
    ({"x": abstract(2, 0, 7, 8)}, ValueError, "x must have H, W and C of at least 1"),
    ({"x": abstract(2, 6, 7, 0)}, ValueError, "x must have H, W and C of at least 1"),
    ({"x": abstract(2, 6, 7, 8, dtype=np.int32)}, TypeError, r"x must be float32.*int32.*astype"),
    ({"x": None}, TypeError, "x must be an array, got NoneType"),
    ({"offsets": abstract(2, 6, 7, 18, dtype=np.int8)}, TypeError, "offsets must be float32"),
    ({"offsets": abstract(2, 6, 7, 16)}, ValueError, r"offsets .*\(2, 6, 7, 18\).*needs 18 values"),
    ({"offsets": abstract(2, 6, 7, 36)}, ValueError, "offsets .*pass offset_group_count=2"),
    ({"offsets": abstract(2, 18, 6, 7)}, ValueError, r"channels-first.*offsets\.transpose"),
    ({"offsets": abstract(1, 6, 7, 18)}, ValueError, "offsets .*nothing is broadcast"),
    ({"offsets": abstract(2, 1, 1, 18)}, ValueError, "offsets .*the output's size"),
    ({"offsets": abstract(2, 6, 7, 9, 2)}, ValueError, "offsets .*Reshape it"),
    ({"mask": abstract(2, 6, 7, 18)}, ValueError, r"mask .*\(2, 6, 7, 9\)"),
    ({"mask": abstract(2, 6, 7, 9, dtype=bool)}, TypeError, "mask must be float32"),
    ({"offset_group_count": 3}, ValueError, "offset_group_count=3 does not divide the 8"),
    ({"offset_group_count": 0}, ValueError, "offset_group_count must be a positive"),
    ({"offset_group_count": True}, ValueError, "offset_group_count must be a positive"),
    ({"strides": 0}, ValueError, "strides must be an int of at least 1"),
    ({"strides": (1, 1, 1)}, ValueError, "strides must be .* a pair"),
    ({"strides": 2**30}, ValueError, r"strides must be under 2\*\*30"),
    ({"kernel_dilation": 1.0}, ValueError, "kernel_dilation must be an int of at least 1"),
    ({"padding": "CIRCULAR"}, ValueError, 'padding must be "SAME", "VALID"'),
    ({"padding": ((1, -1), 1)}, ValueError, "padding .*of at least 0"),
    ({"padding": (1, 1, 1, 1)}, ValueError, "padding must be"),
    ({"padding": 2**29}, ValueError, r"with its padding, must be under 2\*\*30"),
]
WITH_KERNEL = [
    ({"kernel": abstract(3, 3, 8, 8, dtype=np.float16)}, TypeError, r"kernel\.astype\(x\.dtype\)"),
    ({"kernel": abstract(3, 3, 8)}, ValueError, "kernel must have shape"),
    ({"kernel": abstract(0, 3, 8, 8)}, ValueError, "kernel .*each at least 1"),
    ({"kernel": abstract(3, 3, 8, 0)}, ValueError, "kernel .*each at least 1"),
    ({"kernel": abstract(3, 3, 1, 8)}, ValueError, "pass feature_group_count=8"),
    ({"kernel": abstract(4, 8, 3, 3)}, ValueError, r"PyTorch.*kernel\.transpose\(2, 3, 1, 0\)"),
    ({"x": abstract(2, 8, 6, 7)}, ValueError, r"channels-first.*x\.transpose\(0, 2, 3, 1\)"),
    ({"kernel": abstract(3, 3, 4, 5), "feature_group_count": 2}, ValueError, "the 5 features"),
    ({"feature_group_count": -1}, ValueError, "feature_group_count must be a positive"),
    ({"precision": "utmost"}, ValueError, "precision must be"),
]
WITH_SIZE = [
    ({"kernel_size": 3}, ValueError, "kernel_size must be a pair"),
    ({"kernel_size": (3, 0)}, ValueError, "kernel_size must be an int of at least 1"),
]
SCOPED = [
    (
        {"kernel_offsets": abstract(2, 6, 1, 18)},
        ValueError,
        "kernel_offsets .*1 for both OH and OW",
    ),
    ({"kernel_offsets": abstract(2, 1, 1, 36)}, ValueError, "pass kernel_offset_group_count=2"),
    ({"kernel_offsets": None}, TypeError, "kernel_offsets must be an array"),
    ({"kernel_offset_group_count": 5}, ValueError, "kernel_offset_group_count=5 does not divide"),
]
NO_OFFSETS = [({"offsets": None}, TypeError, "offsets must be an array")]
CHANNELS_FIRST = [
    (
        {"x": abstract(2, 8, 6, 7), "offsets": abstract(2, 18, 6, 7)},
        ValueError,
        "both x and offsets",
    )
]
WRONG_CALLS = {
    "conv": COMMON + WITH_KERNEL + NO_OFFSETS,
    "kernel": COMMON + WITH_KERNEL + WITH_SIZE + SCOPED,
    "aggregate": COMMON + WITH_SIZE + NO_OFFSETS + CHANNELS_FIRST,
}


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [(op, *wrong) for op, wrongs in WRONG_CALLS.items() for wrong in wrongs],
)
def test_wrong_calls(op, change, error, message):
    case = make(op, groups=1)
    case = dataclasses.replace(
        case.replace(**{key: value for key, value in change.items() if key in case.arrays}),
        options={**case.options, **{k: v for k, v in change.items() if k not in case.arrays}},
    )
    for module in (jaxops, jaxops.reference):
        if module is jaxops or "precision" not in change:
            with pytest.raises(error, match=f"^{case.op}: .*{message}"):
                jax.eval_shape(case.function(module), case.arrays)


def test_too_many_pixels_for_the_dense_path():
    shapes = abstract(1, 2**16, 2**15, 1), abstract(1, 2**16, 2**15, 2), abstract(1, 1, 1, 2)
    with pytest.raises(ValueError, match=r"under 2\*\*31 pixels"):
        jax.eval_shape(jaxops.deform_conv2d, *shapes)

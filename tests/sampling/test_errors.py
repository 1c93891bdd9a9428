"""Wrong calls fail while tracing, and damaged ones in the handlers."""

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import abstract as f
from tests.helpers import abstract_ints as i
from tests.helpers import assert_refused_while_tracing, call_target, damaged_calls
from tests.helpers import zeros as z
from tests.sampling import cases

GOOD = {op: case.arrays for op, case in cases.calls(2).items()} | {
    "pose_matrix": {"axis_angle": f(2, 3), "translation": f(2, 3)},
}
FIRST = "channels-first"
WRONG = [
    ("grid_sample", {"grid": f(2, 2, 4, 5)}, ValueError, FIRST),
    ("grid_sample", {"x": f(2, 3, 6, 7), "grid": f(2, 6, 7, 2)}, ValueError, FIRST),
    ("grid_sample", {"grid": f(1, 6, 2)}, ValueError, r"grid must be \(2, \.\.\., 2\)"),
    ("grid_sample", {"x": f(5, 3)}, ValueError, "x must be"),
    ("grid_sample", {"x": f(2, 0, 5, 3)}, ValueError, "every axis of x"),
    ("grid_sample", {"x": f(2, 2**30, 1, 1)}, ValueError, "every axis of x"),
    ("grid_sample", {"grid": f(2, 2**16, 2**15, 2)}, ValueError, "at most"),
    ("grid_sample", {"x": i(2, 4, 5, 3)}, TypeError, 'only mode="nearest"'),
    ("grid_sample", {"grid": i(2, 6, 2)}, TypeError, "grid must be float32"),
    ("grid_sample", {"padding_mode": "reflect"}, ValueError, "padding_mode"),
    ("grid_sample", {"align_corners": None}, ValueError, "align_corners"),
    ("warp_by_depth", {"source": f(2, 3, 4, 5)}, ValueError, FIRST),
    ("warp_by_depth", {"depth": f(2, 1, 4, 5)}, ValueError, FIRST),
    ("warp_by_depth", {"depth": f(2, 4, 0)}, ValueError, "every axis of depth"),
    ("warp_by_depth", {"pose": f(4, 4)}, ValueError, "pose must be"),
    ("warp_by_depth", {"intrinsics": f(2, 4, 4)}, ValueError, r"intrinsics\[:, :3, :3\]"),
    ("warp_by_depth", {"source_intrinsics": f(1, 3, 3)}, ValueError, "source_intrinsics"),
    ("pose_matrix", {"translation": f(3)}, ValueError, "one shape"),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), WRONG)
def test_a_wrong_call_is_refused_while_tracing(op, changes, error, message):
    modules = [module for module in (jaxops, jaxops.reference) if hasattr(module, op)]
    assert_refused_while_tracing(op, GOOD[op] | changes, error, message, modules)


IMAGE, PLANE, CAMERA, SCRATCH = z(2, 4, 5, 3), z(2, 4, 5), z(2, 3, 4), z(4, 256, dtype=np.uint8)
SAMPLER = {"mode": 0, "padding": 0, "align_corners": 0, "normalized": 0}
TARGETS = {
    "sample_fwd": ({0: IMAGE, 1: z(2, 6, 2)}, {0: z(2, 6, 3)}, SAMPLER),
    "sample_bwd": (
        {0: IMAGE, 1: PLANE, 2: CAMERA, 3: IMAGE},
        {0: IMAGE, 1: PLANE, 2: CAMERA, "scratch": SCRATCH},
        SAMPLER,
    ),
}


@pytest.mark.hostile
@pytest.mark.parametrize("name", TARGETS)
def test_handlers_refuse_damaged_calls(name):
    target, (inputs, outputs, attributes) = f"jaxops_depth_{name}_v1", TARGETS[name]
    call_target(target, inputs, outputs, **attributes)
    calls = [(*sides, attributes) for sides in damaged_calls(inputs, outputs)]
    calls += [(inputs, outputs, attributes | {key: -1}) for key in attributes]
    for wrong_inputs, wrong_outputs, wrong_attributes in calls:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=target):
            call_target(target, wrong_inputs, wrong_outputs, **wrong_attributes)

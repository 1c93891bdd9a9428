"""Wrong calls fail while tracing, and damaged ones in the handlers."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops._src.core.op import real_attribute
from tests.helpers import abstract as f
from tests.helpers import abstract_ints as i
from tests.helpers import assert_refused_while_tracing, call_target, damaged_calls
from tests.helpers import zeros as z
from tests.losses import cases

GOOD = {op: case.arrays for op, case in cases.calls(2).items()} | {
    "count_invalid_labels": {"labels": i(3), "num_classes": 2},
    "min_reprojection": {"errors": f(2, 3)},
    "moving_object_mask": {
        "labels": i(2, 3, 4),
        "warped_labels": i(1, 2, 3, 4),
        "iou_threshold": 0.5,
        "moving_classes": (1,),
    },
    "scale_gradient": {"x": f(2), "scale": 0.5},
}
FIRST = "channels-first"
WRONG = [
    ("cross_entropy", {"logits": f(2, 20, 6, 7), "labels": i(2, 6, 7)}, ValueError, FIRST),
    ("cross_entropy", {"labels": i(2, 4, 1)}, ValueError, "class axis"),
    ("cross_entropy", {"labels": i(1, 4)}, ValueError, r"got \(2, 4, 5\) and \(1, 4\)"),
    ("cross_entropy", {"labels": f(2, 4)}, TypeError, "labels must be integers"),
    ("cross_entropy", {"logits": i(2, 4, 5)}, TypeError, "logits must be float32"),
    ("cross_entropy", {"logits": f(2, 4, 0)}, ValueError, "class axis of logits"),
    ("cross_entropy", {"class_weights": f(4)}, ValueError, "one for each class"),
    ("cross_entropy", {"ignore_index": 1.0}, ValueError, "ignore_index"),
    ("cross_entropy", {"label_smoothing": np.nan}, ValueError, "label_smoothing"),
    ("cross_entropy", {"reduction": "avg"}, ValueError, "reduction"),
    ("cross_entropy", {"invalid_labels": "clip"}, ValueError, "invalid_labels"),
    ("cross_entropy", {"axis_name": "a", "reduction": "none"}, ValueError, "axis_name"),
    ("photometric_loss", {"y": f(2, 3, 4, 5)}, ValueError, FIRST),
    ("photometric_loss", {"x": f(2, 1, 4, 5), "y": f(2, 1, 4, 5)}, ValueError, FIRST),
    ("photometric_loss", {"y": f(1, 4, 5, 3)}, ValueError, "must both be"),
    ("photometric_loss", {"ssim_weight": 1.5}, ValueError, "ssim_weight"),
    ("photometric_loss", {"data_range": 0}, ValueError, "data_range"),
    ("smoothness_loss", {"image": f(2, 3, 4, 5)}, ValueError, FIRST),
    ("smoothness_loss", {"disparity": f(2, 4, 5, 1)}, ValueError, r"disparity\[\.\.\., 0\]"),
    ("smoothness_loss", {"image": f(2, 4, 6, 3)}, ValueError, "like disparity"),
    ("count_invalid_labels", {"num_classes": 0}, ValueError, "num_classes"),
    ("min_reprojection", {"errors": f(0, 3)}, ValueError, "at least one source"),
    ("min_reprojection", {"identity_errors": f(2, 1)}, ValueError, "same other axes"),
    ("moving_object_mask", {"warped_labels": i(2, 3, 4)}, ValueError, r"\(S, N, H, W\)"),
    ("moving_object_mask", {"moving_classes": 3}, ValueError, "tuple of ints"),
    ("scale_gradient", {"scale": f(2)}, ValueError, "scalar"),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), WRONG)
def test_a_wrong_call_is_refused_while_tracing(op, changes, error, message):
    modules = [module for module in (jaxops, jaxops.reference) if hasattr(module, op)]
    assert_refused_while_tracing(op, GOOD[op] | changes, error, message, modules)


IMAGE, PLANE, SCRATCH = z(2, 4, 5, 3), z(2, 4, 5), z(4, 256, dtype=np.uint8)
ROWS = {0: IMAGE, 1: z(2, 4, 5, dtype=np.int32), 2: z(1, 3)}
ENTROPY = {"reduced": 1, "has_ignored": 0, "ignored": 0, "invalid_is_nan": 1, "smoothing": 0}
SSIM = {"ssim_weight": 0, "data_range": real_attribute(1)}
TARGETS = {
    "cross_entropy_fwd": (ROWS, {0: z(1, 3), "scratch": SCRATCH}, ENTROPY),
    "cross_entropy_bwd": (ROWS | {3: PLANE}, {0: IMAGE}, ENTROPY | {"reduced": 0}),
    "photometric_fwd": ({0: IMAGE, 1: IMAGE}, {0: PLANE}, SSIM),
    "photometric_bwd": ({0: IMAGE, 1: IMAGE, 2: PLANE}, {0: IMAGE, 1: IMAGE}, SSIM),
    "smoothness_fwd": ({0: PLANE, 1: IMAGE}, {0: z(2, 2), "scratch": SCRATCH}, {}),
    "smoothness_bwd": ({0: PLANE, 1: IMAGE, 2: z(2, 2)}, {0: PLANE, 1: IMAGE}, {}),
}


@pytest.mark.hostile
@pytest.mark.parametrize("name", TARGETS)
def test_handlers_refuse_damaged_calls(name):
    target, (inputs, outputs, attributes) = f"jaxops_depth_{name}_v1", TARGETS[name]
    call_target(target, inputs, outputs, **attributes)
    calls = [(*sides, attributes) for sides in damaged_calls(inputs, outputs)]
    calls += [(inputs, outputs, attributes | {key: -1}) for key in attributes.keys() - {"ignored"}]
    for wrong_inputs, wrong_outputs, wrong_attributes in calls:
        if "entropy" in name and wrong_inputs[1].dtype == np.int8:
            continue  # as good as any other labels
        if name == "smoothness_fwd" and wrong_inputs[1].shape == (2, 4, 5, 2):
            continue  # as good as any other image
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=target):
            call_target(target, wrong_inputs, wrong_outputs, **wrong_attributes)

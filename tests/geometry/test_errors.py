"""Wrong calls fail while tracing, and damaged native calls return an error."""

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import call_target, damaged_calls


def f(*shape):
    return np.zeros(shape, np.float32)


SETS, NMS = f(3, 4, 2), {"iou_threshold": 0.5, "max_output_size": 2}


@pytest.mark.parametrize("module", [jaxops, jaxops.reference])
@pytest.mark.parametrize(
    ("op", "arguments", "options", "error", "message"),
    [
        ("convex_iou", (f(7, 18), SETS), {}, ValueError, r"points1\.reshape\(7, 9, 2\)"),
        ("convex_giou", (SETS, f(3, 8)), {}, ValueError, r"points2\.reshape\(3, 4, 2\)"),
        ("min_area_polygons", (f(7, 18),), {}, ValueError, r"points\.reshape\(7, 9, 2\)"),
        ("convex_hull", (f(33, 2),), {}, ValueError, "from 1 to 32 points"),
        ("convex_hull", (f(0, 2),), {}, ValueError, "from 1 to 32 points"),
        ("convex_hull", (np.zeros((4, 2), int),), {}, TypeError, "points must be float32"),
        ("convex_iou", (f(4, 2), SETS), {}, ValueError, r"points1\[None\]"),
        ("convex_giou", (f(5, 4, 2), SETS), {}, ValueError, "do not broadcast.*aligned=False"),
        ("convex_iou", (SETS, SETS, f(3)), {}, TypeError, "mask1 must be bool"),
        (
            "convex_iou",
            (SETS, SETS, None, f(2, 3) > 0),
            {},
            ValueError,
            r"mask2 must broadcast to \(3,\)",
        ),
        ("convex_iou", (SETS, SETS), {"mode": "giou"}, ValueError, "mode must be one of"),
        ("convex_iou", (SETS, SETS), {"aligned": "yes"}, ValueError, "aligned must be one of"),
        ("convex_iou", (SETS, SETS), {"masked_value": None}, TypeError, "masked_value must be"),
        ("convex_giou_loss", (SETS, SETS, f(4) > 0), {}, ValueError, "mask must broadcast"),
        ("polygons_to_rotated_boxes", (SETS,), {"angle_range": "r360"}, ValueError, "angle_range"),
        ("rotated_boxes_to_polygons", (f(3, 6),), {}, ValueError, r"boxes\[\.\.\., :5\]"),
        (
            "rotated_box_iou",
            (f(3, 5), f(3, 4)),
            {},
            ValueError,
            r"boxes2 must have shape \(\.\.\., N, 5\)",
        ),
        (
            "points_in_polygons",
            (f(3, 3), SETS),
            {},
            ValueError,
            r"points must have shape \(\.\.\., N, 2\)",
        ),
        ("rotated_box_iou", (f(3, 4), f(3, 4)), {}, ValueError, r"use jaxops\.box_iou"),
        ("rotated_box_nms", (f(3, 4), f(3)), NMS, ValueError, "or box_nms"),
        ("polygon_nms", (f(3, 4), f(3)), NMS, ValueError, "or box_nms"),
        ("polygon_nms", (f(3, 2, 2), f(3)), NMS, ValueError, "three corners.*or box_nms"),
        ("convex_iou", (f(3, 4), f(3, 4)), {}, ValueError, r"use jaxops\.box_iou"),
        ("box_nms", (f(3, 5), f(3)), NMS, ValueError, r"boxes\[\.\.\., :4\].*rotated_box ops"),
        ("box3d_iou", (f(3, 7), f(3, 5)), {}, ValueError, r"boxes2 .* \(\.\.\., N, 7\)"),
        ("rotated_box_giou", (f(3, 7), f(3, 7)), {}, ValueError, "use the box3d ops"),
        ("points_in_boxes3d", (f(9, 4), f(3, 7)), {}, ValueError, r"points\[\.\.\., :3\]"),
        ("linear_sum_assignment", (f(3),), {}, ValueError, r"cost must be \(\.\.\., N, M\)"),
        ("linear_sum_assignment", (np.eye(2, dtype=int),), {}, TypeError, "cost must be float32"),
        ("linear_sum_assignment", (f(3, 2), f(2) > 0), {}, ValueError, "row_mask must broadcast"),
        ("polygon_nms", (SETS, f(4)), NMS, ValueError, r"scores must have shape \(\.\.\., 3\)"),
        ("polygon_nms", (SETS, f(3), f(3)), NMS, TypeError, "labels must be integers"),
        ("polygon_nms", (SETS, f(3), np.arange(2)), NMS, ValueError, "labels must broadcast"),
        (
            "rotated_box_nms",
            (f(3, 5), f(3)),
            {**NMS, "iou_threshold": 1.5},
            ValueError,
            r"\[0, 1\]",
        ),
        (
            "rotated_box_nms",
            (f(3, 5), f(3)),
            {**NMS, "max_output_size": -1},
            ValueError,
            "max_output_size",
        ),
        (
            "rotated_box_nms",
            (f(3, 5), f(3)),
            {**NMS, "score_threshold": np.nan},
            ValueError,
            "not be NaN",
        ),
    ],
)
def test_wrong_calls(module, op, arguments, options, error, message):
    with pytest.raises(error, match=f"^{op}: .*{message}"):
        jax.eval_shape(lambda *arrays: getattr(module, op)(*arrays, **options), *arguments)


def i(*shape):
    return np.zeros(shape, np.int32)


ONE, MANY, SCRATCH = f(2, 4, 2), f(2, 3, 4, 2), np.zeros((64, 256), np.uint8)
TARGETS = {
    "hull": ({0: ONE}, {0: i(2, 4), 1: i(2)}),
    "rectangle_fwd": ({0: ONE}, {0: f(2, 5)}),
    "rectangle_bwd": ({0: ONE, 1: f(2, 5)}, {0: ONE}),
    "corners_fwd": ({0: f(2, 5)}, {0: ONE}),
    "corners_bwd": ({0: f(2, 5), 1: ONE}, {0: f(2, 5)}),
    "contains": ({0: f(2, 3, 1, 2), 1: MANY, 2: f(2, 3) > 0}, {0: f(2, 3, 3) > 0}),
    "overlap_fwd": ({0: MANY, 1: MANY, 3: f(2, 3) > 0}, {0: f(2, 3, 3), "scratch": SCRATCH}),
    "overlap_bwd": (
        {0: MANY, 1: MANY, 4: f(2, 3, 3), 5: f(2, 3, 3)},
        {1: MANY, "scratch": SCRATCH},
    ),
    "nms": ({0: MANY, 1: i(2, 3)}, {0: i(2, 4), 1: i(2), 2: f(2) > 0, "scratch": SCRATCH}),
}
ATTRIBUTES = {"form": 0, "boxes": 0, "pairwise": 1, "measure": 0, "masked_value": 0, "threshold": 0}


def call(target, inputs, outputs, **attributes):
    return call_target(
        f"jaxops_convex_{target}_v1", inputs, outputs, **{**ATTRIBUTES, **attributes}
    )


@pytest.mark.hostile
@pytest.mark.parametrize("target", TARGETS)
def test_damaged_buffers_are_refused(target):
    inputs, outputs = TARGETS[target]
    assert len(call(target, inputs, outputs)) == len(outputs)
    for buffers in damaged_calls(inputs, outputs):
        if target != "nms" or buffers[1][0].shape != (2, 3):  # that merely asks for fewer
            with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{target}"):
                call(target, *buffers)
    if "scratch" in outputs:
        with pytest.raises(Exception, match="scratch has"):
            call(target, inputs, {**outputs, "scratch": SCRATCH[:2]})


@pytest.mark.hostile
def test_a_wild_order_names_no_candidates():
    inputs, outputs = TARGETS["nms"]
    order = np.int32([[2**31 - 1, 1, -(2**31)], [3, 2, 2]])
    indices, count, *_ = call("nms", {**inputs, 1: order}, outputs)
    assert (indices.tolist(), count.tolist()) == ([[1, -1, -1, -1], [2, 2, -1, -1]], [1, 2])

"""NumPy float64 shapes far from 0, which JAX would round to float32."""

import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close

PLACE = np.array([701362.0, 4485513.0])
BOXES = np.array([[0, 0, 0.8, 0.6, 0], [0.3, 0, 0.8, 0.6, 0], [0.1, 0.9, 0.8, 0.6, 0.3]])
CORNERS = BOXES[:, None, :2] + BOXES[:, None, 2:4] * [[-1, -1], [1, -1], [1, 1], [-1, 1]] / 2
NMS = {"scores": np.float32([3, 2, 1]), "iou_threshold": 0.4, "max_output_size": 3}
CALLS = {
    "rotated_box_iou": lambda boxes, corners: jaxops.rotated_box_iou(boxes, boxes),
    "rotated_box_nms": lambda boxes, corners: jaxops.rotated_box_nms(boxes, **NMS),
    "polygon_nms": lambda boxes, corners: jaxops.polygon_nms(corners, **NMS),
    "convex_iou": lambda boxes, corners: jaxops.convex_iou(corners, corners),
    "convex_giou": lambda boxes, corners: jaxops.convex_giou(corners, corners[::-1]),
    "convex_giou_loss": lambda boxes, corners: jaxops.convex_giou_loss(corners, corners[::-1]),
    "convex_hull": lambda boxes, corners: jaxops.convex_hull(corners.reshape(-1, 2)),
    "points_in_polygons": lambda boxes, corners: jaxops.points_in_polygons(boxes[:, :2], corners),
}


@pytest.mark.parametrize("op", CALLS)
def test_results_do_not_depend_on_the_place(op):
    got = CALLS[op](BOXES + np.pad(PLACE, (0, 3)), CORNERS + PLACE)
    assert_close(got, CALLS[op](np.float32(BOXES), np.float32(CORNERS)))


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("min_area_polygons", CORNERS + PLACE),
        ("polygons_to_rotated_boxes", CORNERS + PLACE),
        ("rotated_boxes_to_polygons", BOXES + np.pad(PLACE, (0, 3))),
    ],
)
def test_a_result_that_float32_could_not_hold_is_refused(op, shapes):
    with pytest.raises(ValueError, match=f"{op}: .*Subtract a point near them"):
        getattr(jaxops, op)(shapes)


def test_a_scene_too_wide_for_any_origin_is_refused():
    corners = np.concatenate([CORNERS + PLACE, CORNERS - PLACE])
    with pytest.raises(ValueError, match=r"convex_iou: .*jax_enable_x64"):
        jaxops.convex_iou(corners, corners)

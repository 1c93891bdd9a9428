"""NMS of large scenes, where the kept shapes are found through a grid."""

import functools

import jax
import numpy as np
import pytest
import scipy.spatial

import jaxops

COUNT = 20_000  # over two strips of a GPU


def scene(rng):
    """Upright boxes with whole corners and sides from 2 to 128, so that every IoU is exact."""
    sides = 2 * np.ceil(np.exp2(rng.uniform(-0.5, 6, (COUNT, 1))) * rng.uniform(0.5, 1, (COUNT, 2)))
    return rng.integers(-1500, 1500, (COUNT, 2)).astype(np.float64), sides


def greedy(centres, sides, scores, labels, threshold):
    low, high, areas = centres - sides / 2, centres + sides / 2, sides.prod(1)
    near = scipy.spatial.KDTree(centres).query_ball_point(centres, sides.max(), p=np.inf)
    is_alive, kept = np.ones(COUNT, bool), []
    for i in np.argsort(-scores, kind="stable"):
        if is_alive[i]:
            kept.append(i)
            j = np.array(near[i])
            shared = (np.minimum(high[i], high[j]) - np.maximum(low[i], low[j])).clip(0).prod(1)
            iou = shared / (areas[i] + areas[j] - shared)
            is_alive[j[(iou > threshold) & (labels[j] == labels[i])]] = False
    return kept


@functools.cache
def problem():
    rng = np.random.default_rng(0)
    centres, sides = scene(rng)
    scores, labels = rng.random(COUNT, np.float32), rng.integers(2, size=COUNT, dtype=np.int32)
    return centres, sides, scores, labels, greedy(centres, sides, scores, labels, 0.0123457)


@pytest.mark.parametrize("op", ["box_nms", "rotated_box_nms", "polygon_nms", "box3d_nms"])
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1), ("float32", 2.0**-90), ("float64", 2.0**122)]
)
def test_scattered_boxes_of_many_sizes(op, dtype, scale):
    centres, sides, scores, labels, expected = problem()
    centres, sides, zero = centres * scale, sides * scale, np.zeros((COUNT, 1))
    signs = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    shapes = {
        "box_nms": np.hstack([centres - sides / 2, centres + sides / 2]),
        "rotated_box_nms": np.hstack([centres, sides, zero]),
        "polygon_nms": centres[:, None] + sides[:, None] * signs / 2,
        "box3d_nms": np.hstack([centres, zero, sides, zero + scale, zero]),
    }[op].astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        kept = getattr(jaxops, op)(
            shapes, scores, labels, iou_threshold=0.0123457, max_output_size=COUNT
        )
    assert COUNT / 4 < len(expected) < COUNT * 0.9
    np.testing.assert_array_equal(np.asarray(kept.indices)[: int(kept.count)], expected)


@pytest.mark.hostile
def test_a_box_as_large_as_float32_among_tiny_ones():
    corners = np.stack(np.indices((100, 100), np.float32), -1).reshape(-1, 2) * 1e-3
    boxes = np.hstack([corners, corners + 5e-4])
    boxes[[0, 9000, 9001, 9002]] = [[-3e38, 1, 3e38, 3e38]] * 2 + [[-1, -1, 1, 1], [np.nan] * 4]
    scores = -np.arange(len(boxes), dtype=np.float32)
    kept = jaxops.box_nms(boxes, scores, iou_threshold=0, max_output_size=len(boxes))
    assert set(range(len(boxes))) - set(kept.indices.tolist()) == {9000, 9001}

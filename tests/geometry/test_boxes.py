"""The overlaps of axis-aligned, rotated and 3-D boxes, and containment in the last."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxops
from tests.geometry import cases
from tests.helpers import Case, assert_close

UPRIGHT = ["box_iou", "box_giou", "box_diou", "box_ciou"]
DRAWS = dict.fromkeys(UPRIGHT, cases.upright_boxes) | {
    "rotated_box_giou": cases.boxes,
    "box3d_iou": cases.boxes3d,
    "box3d_giou": cases.boxes3d,
}
every_overlap = pytest.mark.parametrize("op", DRAWS)


@functools.cache
def _both_passes(op):
    return Case(op, {}, {"aligned": False})._both_passes(jaxops)


def run(op, first, second, dy=None, **masks):
    """All pairs, with a cotangent of 1 unless one is given."""
    dy = np.ones((len(first), len(second)), first.dtype) if dy is None else dy
    return jax.device_get(_both_passes(op)({"boxes1": first, "boxes2": second, **masks}, dy))


def drawn(op):
    rng = np.random.default_rng(0)
    return DRAWS[op](rng, 4), DRAWS[op](rng, 4)


def lengths(op, scale):
    """The factor for each number of a box, when its lengths are scaled."""
    numbers = drawn(op)[0].shape[-1]
    return np.float32([scale] * (numbers - 1) + [scale if op in UPRIGHT else 1])


@every_overlap
@pytest.mark.parametrize("scale", [2.0**-70, 2.0**105])
def test_the_scale_does_not_matter(op, scale):
    factors = lengths(op, scale)
    got = run(op, *(boxes * factors for boxes in drawn(op)))
    got |= {name: got[name] * factors for name in ("boxes1", "boxes2")}
    assert_close(got, run(op, *drawn(op)))


@every_overlap
def test_the_largest_and_the_flattest_boxes_give_finite_results(op):
    first, second = drawn(op)
    first[0] = np.float32([-3e38, -3e38, *[3e38] * 5])[: first.shape[1]]
    first[1], first[2, 2:4], second[0], second[1] = 0, first[2, 0], 0, -first[0]
    got = run(op, first, second)
    assert all(np.isfinite(array).all() for array in got.values()) and np.abs(got["y"]).max() <= 1.5
    assert got["y"][1, 0] == (-1 if "giou" in op else 0)


@every_overlap
def test_equal_boxes_give_exactly_1_and_no_gradient(op):
    boxes, _ = drawn(op)
    got = run(op, boxes, boxes, np.eye(4, dtype=np.float32))
    assert (got["y"].diagonal() == 1).all() and not got["boxes1"].any() and not got["boxes2"].any()


@every_overlap
def test_corners_come_in_either_order_and_sizes_with_either_sign(op):
    first, second = drawn(op)
    signs = {5: [1, 1, -1, 1, 1], 7: [1, 1, 1, 1, -1, -1, 1]}

    def flipped(a):
        return a[:, [2, 1, 0, 3]] if op in UPRIGHT else a * np.float32(signs[a.shape[1]])

    got = run(op, flipped(first), second)
    assert_close(got | {"boxes1": flipped(got["boxes1"])}, run(op, first, second))


@pytest.mark.hostile
@every_overlap
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_box_spoils_its_own_pairs_unless_it_is_masked(op, bad):
    (first, second), dy = drawn(op), np.ones((4, 4), np.float32)
    dy[1] = 0
    expected = jax.tree.map(np.copy, run(op, first, second, dy))
    first[1, 2] = bad
    expected["y"][1] = 0 if op.endswith("_iou") else -1
    assert_close(run(op, first, second, mask1=np.arange(4) != 1), expected)
    expected["y"][1] = np.nan
    assert_close(run(op, first, second, dy), expected)
    dy[1, 3], expected["boxes1"][1], expected["boxes2"][3] = 1, np.nan, np.nan
    assert_close(run(op, first, second, dy), expected)


@every_overlap
def test_float64_boxes_in_map_coordinates(op):
    shift = np.zeros(drawn(op)[0].shape[1])
    shift[: 4 if op in UPRIGHT else 2] = [512_345, 4_485_513] * (2 if op in UPRIGHT else 1)
    got = getattr(jaxops, op)(*(boxes + shift for boxes in drawn(op)), aligned=False)
    assert_close(got, run(op, *drawn(op))["y"])


@pytest.mark.parametrize("op", UPRIGHT[:3])
def test_axis_aligned_second_derivatives_under_vmap(x64, op):
    first, second = (boxes.astype(np.float64) for boxes in drawn(op))
    gradient = jax.jit(jax.vmap(jax.grad(functools.partial(getattr(jaxops, op), aligned=True))))
    v = np.random.default_rng(1).normal(size=first.shape)
    ahead, behind = (gradient(first + h * v, second) for h in (1e-6, -1e-6))
    got = jax.jvp(lambda first: gradient(first, second), (first,), (v,))[1]
    assert_close(got, (ahead - behind) / 2e-6, 1e-6)


@hypothesis.given(st.lists(st.integers(-4, 4), min_size=8, max_size=8))
def test_whole_boxes_agree_across_the_kinds(numbers):
    upright = np.float32(numbers).reshape(2, 1, 4)
    centres, sides = (upright[..., :2] + upright[..., 2:]) / 2, upright[..., 2:] - upright[..., :2]
    zero = np.zeros((2, 1, 1), np.float32)
    solid = np.concatenate([centres, zero, sides, zero + 3, zero], -1)
    iou = run("box_iou", *upright)["y"]
    np.testing.assert_allclose(run("box3d_iou", *solid)["y"], iou, atol=1e-6)
    rotated = solid[..., [0, 1, 3, 4, 6]]
    of_corners = jaxops.convex_giou(*jaxops.rotated_boxes_to_polygons(rotated))
    for op, boxes in (("rotated_box_giou", rotated), ("box3d_giou", solid)):
        np.testing.assert_allclose(run(op, *boxes)["y"][0], of_corners, atol=1e-6)


def test_a_half_is_exact_and_is_not_above_a_threshold_of_a_half():
    sides = np.stack(np.indices((40, 40), np.float32), -1).reshape(-1, 2) + 1
    small, large = (np.pad(sides * np.float32([k, 1]), ((0, 0), (2, 0))) for k in (1, 2))
    assert (jaxops.box_iou(small, large, aligned=True) == 0.5).all()
    assert (jaxops.box_iou(small, large, aligned=True, mode="iof") == 1).all()
    pairs, scores = np.stack([small, large], 1), np.float32([2, 1])
    assert (jaxops.box_nms(pairs, scores, iou_threshold=0.5, max_output_size=2).count == 2).all()


def test_float16_areas_do_not_overflow():
    boxes, labels = np.float16([[0, 0, 600, 600], [8, 8, 608, 608]]), np.full(2, 2**30, np.int32)
    assert jaxops.box_iou(*boxes, aligned=True) == np.float16(592**2 / (2 * 600**2 - 592**2))
    for scores in (np.float16([0.9, 0.8]), np.float16([1, 1])):  # of equals, the first is kept
        kept = jaxops.box_nms(boxes, scores, labels, iou_threshold=0.5, max_output_size=2)
        assert kept.indices.tolist() == [0, -1]


def test_a_unit_cube_against_turned_copies():
    cubes = np.float32([[0, 0, 0, 1, 1, 1, yaw] for yaw in (0, np.pi, np.pi / 4)])
    got = jaxops.box3d_iou(cubes[:1], cubes)
    assert got.max() <= 1
    assert_close(got, np.float32([[1, 1, 0.7071068]]), 1e-6)


def test_equal_footprints_have_a_gradient_along_z():
    low, high = np.float32([[[0, 0, z, 4, 2, 2, 0.3]] for z in (0, 1)])
    got = run("box3d_iou", low, high)
    assert_close((got["y"][0, 0], got["boxes1"][0, 2]), (np.float32(1 / 3), np.float32(4 / 9)))


@pytest.mark.hostile
@pytest.mark.parametrize("module", [jaxops, jaxops.reference])
def test_points_in_boxes(module):
    box = [1e6, 0, 1, -4, 2, 2, 0]
    boxes = np.float32([[0, 0, 0, np.inf, 9, 9, 0], box, box, box, [0, 0, 0, 3e38, 3e38, 1, 0]])
    points = np.float32(
        [[1e6 + 2, 1, 2], [1e6, 1.001, 1], [1e6, 0, np.nan], [np.inf, 0, 0], [0] * 3]
    )
    found = jax.jit(module.points_in_boxes3d)
    assert found(points, boxes, np.arange(5) != 1).tolist() == [2, -1, -1, -1, 4]
    assert found(points[None], boxes[:0]).tolist() == [[-1] * 5]
    assert found(points[:0], boxes).shape == (0,)

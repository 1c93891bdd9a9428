"""The shared area where edges coincide or stand upright, and where shapes are thin or nested."""

import jax
import numpy as np
import pytest

import jaxops
from tests.geometry import cases, exact

EPS = np.finfo(np.float32).eps
BOTH_FORMS = pytest.mark.parametrize("aligned", [True, False])


def of_pairs(op, first, second, aligned, **options):
    """The overlap of each first shape with its second, from the aligned or the pairwise kernel."""
    values = np.asarray(op(first, second, aligned=aligned, **options))
    return values if aligned else np.diagonal(values)


def exact_ious(first, second):
    """The IoUs of pairs of point sets, and their condition numbers."""
    pairs = zip(map(exact.rational, first), map(exact.rational, second), strict=True)
    return np.transpose([exact.overlaps(a, b)["iou"] for a, b in pairs])


def corners(boxes):
    return np.asarray(jaxops.rotated_boxes_to_polygons(np.float32(boxes)))


@BOTH_FORMS
def test_a_shape_within_another_has_an_iof_of_exactly_one(aligned):
    rng = np.random.default_rng(0)
    outer = cases.boxes(rng, 200)
    inner = outer * np.float32([1, 1, 0.97, 0.97, 1])
    inner[100:, 3] /= 50
    np.testing.assert_array_equal(
        of_pairs(jaxops.rotated_box_iou, inner, outer, aligned, mode="iof"), 1
    )
    points = np.float32(rng.dirichlet(np.ones(4), (200, 9)) @ corners(outer))
    np.testing.assert_array_equal(
        of_pairs(jaxops.convex_iou, points, corners(outer), aligned, mode="iof"), 1
    )


def test_upright_boxes_on_a_grid_have_correctly_rounded_overlaps():
    """So that an IoU of one half is not above a threshold of one half."""
    rng = np.random.default_rng(0)
    low, sides = rng.integers(0, 8, (150, 2)), rng.integers(1, 8, (150, 2))
    high, area = low + sides, sides.prod(-1)
    shared = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low)).clip(0).prod(-1)
    expected = np.float32(shared) / np.float32(area[:, None] + area - shared)
    boxes = np.float32(np.concatenate([low + sides / 2, sides, np.zeros((150, 1))], -1))
    np.testing.assert_array_equal(jaxops.rotated_box_iou(boxes, boxes), expected)
    np.testing.assert_array_equal(jaxops.convex_iou(corners(boxes), corners(boxes)), expected)


def test_the_matrix_of_some_shapes_with_themselves_is_exactly_symmetric():
    """Clustering takes it for distances, and SciPy refuses those unless they are symmetric."""
    rng = np.random.default_rng(0)
    boxes, points = cases.boxes(rng, 200), cases.sets(rng, 200, 9)
    boxes[100:, 2:] = boxes[0, 2:]
    for matrix in (jaxops.rotated_box_iou(boxes, boxes), jaxops.convex_iou(points, points)):
        np.testing.assert_array_equal(matrix, matrix.T)


@BOTH_FORMS
@pytest.mark.parametrize("upright", [True, False])
def test_edges_that_coincide_within_rounding(upright, aligned):
    """The second box slides along the first, and may turn by a hair or by quarter turns."""
    rng = np.random.default_rng(0)
    first = np.float64(cases.boxes(rng, 200))
    if upright:
        first[:, 4] = rng.integers(-4, 5, 200) * np.pi / 2
    second, slide = first.copy(), rng.choice([0, 1e-6, 0.3, 1], 200) * first[:, 2]
    second[:, :2] += slide[:, None] * np.stack([np.cos(first[:, 4]), np.sin(first[:, 4])], -1)
    second[:, 4] += rng.choice([0, 1e-7, -1e-6, np.pi], 200)
    second[::3] = second[::3][:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, np.pi / 2]

    expected, condition = exact_ious(corners(first), corners(second))
    for got in (
        of_pairs(jaxops.convex_iou, corners(first), corners(second), aligned),
        of_pairs(jaxops.rotated_box_iou, np.float32(first), np.float32(second), aligned),
    ):
        np.testing.assert_array_less(abs(got - expected), 32 * EPS * np.maximum(condition, 1))


@BOTH_FORMS
def test_thin_shapes_that_cross_keep_the_digits_of_their_small_overlap(aligned):
    rng = np.random.default_rng(0)
    first, second = np.zeros((2, 100, 5))
    first[:, 2:4] = second[:, 2:4] = 1, 1e-3
    first[:, 4], second[:, :2] = rng.uniform(-7, 7, 100), rng.uniform(-0.1, 0.1, (100, 2))
    second[:, 4] = first[:, 4] + rng.uniform(1, 2, 100)
    expected, _ = exact_ious(corners(first), corners(second))
    got = of_pairs(jaxops.convex_iou, corners(first), corners(second), aligned)
    assert expected.min() > 0
    np.testing.assert_allclose(got, expected, rtol=1e-3)


@BOTH_FORMS
def test_outlines_with_the_most_corners(aligned):
    rng = np.random.default_rng(0)
    angles = 2 * np.pi * (np.arange(32) + rng.random((2, 20, 32))) / 32
    circles = np.stack([np.cos(angles), np.sin(angles)], -1)
    first, second = np.float32(circles + 0.01 * rng.normal(size=(2, 20, 1, 2)))
    got = of_pairs(jaxops.convex_iou, first, second, aligned)
    np.testing.assert_allclose(got, exact_ious(first, second)[0], rtol=0, atol=32 * EPS)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**126])
def test_float32_does_not_depend_on_scale(scale):
    first, second = np.float32(np.random.default_rng(0).uniform(-3.9, 3.9, (2, 40, 6, 2)))
    np.testing.assert_array_equal(
        jaxops.convex_iou(first * np.float32(scale), second * np.float32(scale)),
        jaxops.convex_iou(first, second),
    )


def test_the_pairwise_gradient_when_every_pair_overlaps():
    rng = np.random.default_rng(0)
    first, second = cases.boxes(rng, 700, spread=0.1), cases.boxes(rng, 600, spread=0.1)
    weights = rng.normal(size=(700, 600)).astype(np.float32)

    def gradients(a, b, aligned):
        def total(a, b):
            return (weights * jaxops.rotated_box_iou(a, b, aligned=aligned)).sum()

        return jax.grad(total, (0, 1))(a, b)

    expected = gradients(first[:, None], second[None], aligned=True)
    for got, other in zip(gradients(first, second, aligned=False), expected, strict=True):
        np.testing.assert_allclose(got, np.squeeze(other), rtol=0, atol=1e-4 * abs(other).max())

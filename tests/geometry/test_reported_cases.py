"""Inputs from public reports, on which the PyTorch extensions crash or are wrong."""

import jax
import numpy as np
import pytest

import jaxops
from tests.geometry.cases import degenerate


@pytest.mark.parametrize("scale", [1, 2.0**-60, 2.0**97])
def test_the_set_that_overran_the_hull_walk(scale):
    x = [67.189827, 80.672424, 154.913605, 94.742928, 116.207588, 99.939827, 14.59948, 35.282326]
    y = [445.142517, 726.558838, 711.699219, 574.717041, 755.282104, 489.668854, 462.490112]
    points = np.float32([[*x, 87.332382], [*y, 545.151672, 536.160767]]).T * np.float32(scale)
    indices, count = jaxops.convex_hull(points)
    assert (indices.tolist(), count) == ([6, 0, 5, 2, 4, 1, -1, -1, -1], 6)
    box = np.float64(jaxops.polygons_to_rotated_boxes(points)) / [*[scale] * 4, 1]
    np.testing.assert_allclose(box, (88.5276, 601.0058, 312.7626, 76.1911, 1.325619), atol=3e-4)


def test_crowded_borders_one_huge_coordinate_and_no_sets():
    rng = np.random.default_rng(0)
    points, targets = degenerate("border", rng, 500, 9), degenerate("border", rng, 500, 4)
    wild = points.copy()
    wild[7, 3, 0] = 1e32

    def results(points, targets):
        loss, pull_back = jax.vjp(jaxops.convex_giou_loss, points, targets)
        return loss, *pull_back(np.ones(loss.shape, np.float32)), jaxops.min_area_polygons(points)

    every = results(wild, targets), results(points, targets), results(points[:0], targets[:0])
    for got, calm, empty in zip(*every, strict=True):
        assert np.isfinite(got).all()
        np.testing.assert_array_equal(np.delete(got, 7, 0), np.delete(calm, 7, 0))
        assert empty.shape == got[:0].shape


LONG = (2563.74462890625, 1436.79016113, 2174.70336914, 214.09500122, np.radians(115.11834717))
ITS_TWIN = (2563.74462890625, 1436.79028320, 2174.70288086, 214.09495544, np.radians(115.11835480))
LARGE = (151.008, 436.2173, 302.0159, 313.7347, 3.1184)


@pytest.mark.parametrize(
    ("first", "second", "iou", "tolerance"),
    [
        (*[(0, 0, 180.6422271729, 136.3633728027, 0.9559648633)] * 2, 1, 0),
        ((0, 0, 2, 2, 0), (0, 2, 2, 2, 0), 0, 0),
        ((0, 0, 5, 10, np.pi / 6), (0, 0, 10, 5, np.pi / 3), 0.4058274, 1e-6),
        (LONG, ITS_TWIN, 0.9999985, 5e-6),
        ((135.07, 406.72, 7.9445e-7, 1971.1, 1.7708), LARGE, 0, 1e-6),
        ((135.07, 406.72, 7.9445e-7, 1.9711e10, 1.7708), LARGE, 0, 1e-6),
    ],
)
def test_boxes(first, second, iou, tolerance):
    both = np.float32([first, second])
    got = jaxops.rotated_box_iou(both, both)
    np.testing.assert_allclose([got[0, 1], got[1, 0]], iou, rtol=0, atol=tolerance)

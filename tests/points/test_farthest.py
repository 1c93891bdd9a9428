"""`farthest_point_sample` against a NumPy loop, bit for bit."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.points import cases
from tests.points.cases import HARD_CLOUDS, cloud, on_grid, some


@functools.cache
def _jitted(module, num_samples):
    return jax.jit(functools.partial(module.farthest_point_sample, num_samples=num_samples))


def assert_exact(*arrays, num_samples, module=jaxops):
    expected = cases.farthest(*arrays, num_samples=num_samples)
    np.testing.assert_array_equal(_jitted(module, num_samples)(*arrays), expected, strict=True)


@pytest.mark.parametrize("name", HARD_CLOUDS)
@pytest.mark.parametrize("count", [700, 40_000], ids=["all points", "buckets"])
def test_it_is_exact(name, count):
    assert_exact(HARD_CLOUDS[name](count), num_samples=40)


@pytest.mark.parametrize("count", [100_000, 200_000, 400_000])
def test_clouds_that_two_four_and_eight_blocks_share(count):
    assert_exact(on_grid(count, 3, side=40), some(count, share=0.9), num_samples=25)


@pytest.mark.hostile
@pytest.mark.parametrize("module", [jaxops, jaxops.reference], ids=["native", "reference"])
@pytest.mark.parametrize("shape", [(90, 1), (9000, 7), (5000, 2)], ids=str)
def test_masks_bad_points_and_starts(module, shape):
    points, mask = on_grid(*shape), some(shape[0], share=25 / shape[0])
    first, second, *_, last = np.flatnonzero(mask)
    points[first, 0], points[second, -1] = np.nan, np.inf
    for start in (last, first, np.flatnonzero(~mask)[3], -1, len(points), 2**31 - 1):
        assert_exact(points, mask, np.int32(start), num_samples=40, module=module)


@pytest.mark.parametrize("count", [100, 5000])
def test_float64(x64, count):
    points = 1 + 2.0**-40 * on_grid(count, 3, side=30).astype(np.float64)
    assert_exact(points, None, np.int64(2**32 + 5), num_samples=20)


def test_sampling_all_of_a_cloud_with_duplicates_gives_a_permutation():
    picks = jaxops.farthest_point_sample(on_grid(2048, 3, side=2), num_samples=2048)
    assert sorted(picks.tolist()) == list(range(2048))


def test_five_million_points():
    assert_exact(cloud(5_000_000, 2), num_samples=4)


def test_each_cloud_has_its_own_start():
    points = cloud(2, 3, 30, 3)
    picks = jaxops.farthest_point_sample(points, start=np.uint8([4, 5, 6]), num_samples=9)
    np.testing.assert_array_equal(picks[1, 2], cases.farthest(points[1, 2], None, 6, num_samples=9))


@pytest.mark.parametrize("module", [jaxops, jaxops.reference], ids=["native", "reference"])
@pytest.mark.parametrize(("batch", "count", "samples"), [(0, 4, 2), (2, 0, 2), (2, 4, 0)])
def test_empty_calls(module, batch, count, samples):
    picks = _jitted(module, samples)(cloud(batch, count, 3))
    np.testing.assert_array_equal(picks, np.full((batch, samples), -1, np.int32), strict=True)

"""`take_neighbors`, `chamfer_distance` and `knn_interpolate`, against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import DTYPES, Case, assert_close, assert_matches_reference
from tests.points import cases
from tests.points.cases import cloud, some


def all_pairs(queries, points, point_mask, squared):
    distances = np.square(queries[:, None].astype(np.float64) - points).sum(-1)
    return np.where(point_mask, distances if squared else np.sqrt(distances), np.inf)


def test_take_neighbors_fills_empty_slots_and_sends_them_no_gradient():
    x, indices = cloud(1, 4, 2, 3), np.int32([[[3, -1], [4, 3]], [[0, 1], [-9, 2]]])
    got, pull_back = jax.vjp(lambda x: jaxops.take_neighbors(x, indices, fill_value=7), x)
    is_real = ((indices >= 0) & (indices < 4))[..., None, None]
    assert_close(got, np.where(is_real, x[0, indices % 4], 7), 0)
    (d_x,) = pull_back(jnp.where(is_real, jnp.ones_like(got), np.nan))
    assert d_x[0, :, 0, 0].tolist() == [1, 1, 1, 2]


@pytest.mark.parametrize("squared", [True, False])
def test_chamfer_distance(squared):
    first, second, masks = cloud(30, 3), cloud(50, 3), (some(30), some(50))
    there = all_pairs(first, second, masks[1], squared).min(1)[masks[0]].mean()
    back = all_pairs(second, first, masks[0], squared).min(1)[masks[1]].mean()
    first[~masks[0]] = np.nan
    assert_close(jaxops.chamfer_distance(first, second, *masks, squared=squared), there + back)


@pytest.mark.parametrize("squared", [True, False])
def test_interpolation(squared):
    queries, points, features, mask = cloud(30, 3), cloud(50, 3), cloud(50, 4), some(50)
    lengths = all_pairs(queries, points, mask, squared)
    weights = (lengths <= np.sort(lengths)[:, 4:5]) / (lengths + 0.01)
    expected = weights @ features / weights.sum(1, keepdims=True)
    features[~mask] = np.nan
    options = {"k": 5, "squared": squared, "epsilon": 0.01}
    assert_close(jaxops.knn_interpolate(queries, points, features, None, mask, **options), expected)


@pytest.mark.parametrize("op", ["chamfer_distance", "knn_interpolate"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(op, dtype):
    assert_matches_reference(cases.calls(2)[op], dtype)


@pytest.mark.parametrize("squared", [True, False])
def test_an_empty_cloud_has_no_chamfer_distance_and_equal_clouds_a_zero_gradient(squared):
    first = cloud(4, 6, 3)
    second, mask1 = first.copy(), np.arange(4)[:, None].repeat(6, 1) > 1
    second[0, 2], first[3, 1] = np.nan, np.inf
    arrays = {"points1": first, "points2": second, "mask1": mask1}
    got = Case("chamfer_distance", arrays, {"squared": squared}).run()
    np.testing.assert_array_equal(got["y"], [0, 0, 0, np.nan])
    assert not got["points1"].any() and not got["points2"].any()
    assert jaxops.chamfer_distance(first[:, :0], second).tolist() == [0] * 4


@pytest.mark.parametrize("options", [{}, {"squared": False}, {"epsilon": 1e-60}], ids=str)
def test_a_query_on_a_point_takes_its_row_and_has_finite_gradients(options):
    points, features = cloud(9, 3), cloud(9, 2)
    arrays = {"queries": points, "points": points, "features": features}
    got = Case("knn_interpolate", arrays, options).run()
    assert_close(got["y"], features)
    assert all(np.isfinite(array).all() for array in got.values())


@pytest.mark.hostile
def test_queries_without_weights_interpolate_to_zero_and_bad_ones_to_nan():
    queries = np.float32([[0], [np.nan], [np.nan], [1e32]])
    arrays = {"queries": queries, "points": np.float32([[1], [-1e32]])}
    arrays |= {"features": np.float32([[5], [np.nan]]), "query_mask": np.arange(4) != 2}
    got = Case("knn_interpolate", arrays).run(np.ones((4, 1), np.float32))
    np.testing.assert_array_equal(got["y"].ravel(), [5, np.nan, 0, 0])
    assert got["features"].tolist() == [[1], [0]] and not got["queries"].any()


def test_more_samples_than_points_can_be_grouped_and_interpolated():
    points, features = cloud(2, 32, 3), cloud(2, 32, 5)

    @jax.jit
    def round_trip(features):
        picks = jaxops.farthest_point_sample(points, num_samples=512)
        centres, is_real = jaxops.take_rows(points, picks), picks >= 0
        ball = jaxops.ball_query(centres, points, is_real, radius=1e-3, k=4)
        pooled = jaxops.take_neighbors(features, ball.indices).sum(-2)
        return jaxops.knn_interpolate(points, centres, pooled, None, is_real)

    assert_close(round_trip(features), features)

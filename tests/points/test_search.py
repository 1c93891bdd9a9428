"""`knn` and `ball_query` against NumPy loops, bit for bit, and against SciPy."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.spatial import KDTree

import jaxops
from tests.helpers import DTYPES, abstract, assert_close, assert_matches_reference
from tests.points import cases
from tests.points.cases import HARD_CLOUDS, SearchCase, cloud, on_grid, some

SEARCHES = {
    "knn": {},
    "first": {"radius": 2.0},
    "nearest": {"radius": 2.0, "keep": "nearest"},
}


@functools.cache
def _jitted(module, **options):
    return jax.jit(
        functools.partial(module.ball_query if "radius" in options else module.knn, **options)
    )


def run(*arrays, module=jaxops, **options):
    return jax.device_get(_jitted(module, **options)(*arrays))


def assert_exact(*arrays, module=jaxops, **options):
    got, expected = run(*arrays, module=module, **options), cases.search(*arrays, **options)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("kind", SEARCHES)
@pytest.mark.parametrize("name", HARD_CLOUDS)
def test_a_tree_of_several_levels_is_exact(kind, name):
    points = HARD_CLOUDS[name](40_000)
    queries = np.concatenate([points[:100:4], cloud(5, 3), np.float32([[1e12, 0, 0]])])
    assert_exact(queries, points, k=9, **SEARCHES[kind])


@pytest.mark.parametrize("kind", SEARCHES)
@pytest.mark.parametrize(
    ("dims", "k"), [(1, 32), (2, 33), (3, 64), (2, 101), (4, 1), (70, 40), (5, 129)]
)
def test_any_dimension_and_k_with_masks(kind, dims, k):
    """On a grid every sum is exact, in any order."""
    points, options = on_grid(150, dims, side=2), SEARCHES[kind] | {"exclude_self": True}
    if "radius" in options:
        options["radius"] = 1.7 * dims**0.5
    assert_exact(points, points, some(150, share=0.3), some(150, share=0.95), k=k, **options)


@pytest.mark.parametrize("kind", SEARCHES)
def test_the_reference_agrees_with_the_loops(kind, monkeypatch):
    monkeypatch.setattr("jaxops._src.points.reference._PAIRS_AT_ONCE", 500)
    points, options = on_grid(50, 3, side=2), SEARCHES[kind] | {"module": jaxops.reference}
    assert_exact(points, points, some(50), some(50, share=0.6), k=40, exclude_self=True, **options)


@hypothesis.given(st.data())
def test_any_floats_in_a_small_cloud(data):
    tiny = 2.0**-30  # whose differences' squares are not subnormal
    number = st.floats(width=32, allow_nan=False, allow_infinity=False).map(
        lambda value: value * (abs(value) > tiny)
    )
    values = np.float32(data.draw(st.lists(number, min_size=1, max_size=12)))
    points = np.random.default_rng(data.draw(st.integers(0, 999))).choice(values, (70, 3))
    assert_exact(points, points, k=5, **SEARCHES[data.draw(st.sampled_from(list(SEARCHES)))])


@pytest.mark.parametrize("dims", [3, 6])
def test_float64_is_searched_in_float64(x64, dims):
    points = 1 + 2.0**-40 * on_grid(1100, dims, side=30).astype(np.float64)
    assert_exact(points[:20], points, k=35)


@pytest.mark.parametrize("kind", SEARCHES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("k", [1, 8, 17, 65])
def test_ties_go_to_the_lowest_index_in_full_and_partly_full_lists(x64, kind, dtype, k):
    """On the CPU these lists are a single slot, whole SIMD rows, a row more, and two passes."""
    points = on_grid(300, 3, side=3).astype(dtype)
    assert_exact(points[:30], points, k=k, **SEARCHES[kind])


def test_against_scipy():
    queries, points = cloud(300, 3), cloud(5000, 3)
    lengths, indices = KDTree(points).query(queries, 7, distance_upper_bound=0.2)
    got = run(queries, points, k=7, radius=0.2, keep="nearest")
    np.testing.assert_array_equal(got.indices, np.where(np.isinf(lengths), -1, indices))
    assert_close(got.squared_distances, lengths**2)


def test_four_thousand_neighbours():
    assert_exact(cloud(2, 3), cloud(4100, 3), k=4000)


@pytest.mark.parametrize("dims", [3, 64])
def test_far_from_zero_each_point_is_its_own_nearest(dims):
    points = 1000 + cloud(200, dims)
    got = run(points, points, k=1)
    assert got.indices[:, 0].tolist() == list(range(200)) and not got.squared_distances.any()


def test_map_coordinates_keep_their_digits():
    local = cloud(2, 300, 3).astype(np.float64)
    points = local + np.array([[[448_251, 4_485_513, 80]], [[-1e7, 0, 0]]])
    points[:, -9:], mask = 0, np.tile(np.arange(300) < 291, (2, 1))
    got, expected = (jaxops.knn(p, p, mask, mask, k=4) for p in (points, local))
    assert_close(got, expected)
    shifted = jnp.float32([[[448_251, 4_485_513, 80]], [[-1e7, 0, 0]]])
    got, expected = (
        jaxops.knn(shifted, points, None, mask, k=4),
        jaxops.knn(0 * shifted, local, None, mask, k=4),
    )
    assert_close(got, expected)


@pytest.mark.parametrize("shapes", [((3, 5), (9,)), ((5,), (2, 9)), ((2, 1, 5), (3, 9))], ids=str)
def test_leading_axes_broadcast_and_gradients_are_summed(shapes):
    queries, points = (cloud(*shape, 3) for shape in shapes)
    assert_matches_reference(SearchCase("knn", {"queries": queries, "points": points}, {"k": 3}))


def test_a_shared_cloud_is_sorted_once_and_no_pair_is_held():
    def loss(queries, points):
        return jaxops.knn(queries, points, k=16).squared_distances.sum()

    types = abstract(512, 100, 3), abstract(1_000_000, 3)
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*types).compile().memory_analysis()
    assert memory.temp_size_in_bytes < (64 << 20) + 4 * memory.argument_size_in_bytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(dtype):
    case = cases.calls(2)["knn"]
    assert_matches_reference(case, dtype)
    with jax.enable_x64():
        found = jax.eval_shape(case.function(), case.astype(dtype, ["points"]).arrays)[0]
    assert found.dtype == ("float64" if dtype == "float64" else "float32")


def gradients(queries, points, *masks, cotangent=1.0, k=2):
    def distances(queries, points):
        return jaxops.knn(queries, points, *masks, k=k).squared_distances

    y, pull_back = jax.vjp(distances, queries, points)
    return jax.device_get(pull_back(jnp.full_like(y, cotangent)))


@pytest.mark.hostile
@pytest.mark.parametrize("dims", [3, 4])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
class TestBadValues:
    def test_masked_ones_affect_nothing(self, dims, bad):
        queries, points, masks = cloud(5, dims), cloud(40, dims), (some(5, share=0.5), some(40))
        expected = run(queries, points, *masks, k=2), gradients(queries, points, *masks)
        queries[~masks[0]], points[~masks[1]] = bad, bad
        assert_close(
            (run(queries, points, *masks, k=2), gradients(queries, points, *masks)), expected, 0
        )
        assert not expected[1][0][~masks[0]].any() and not expected[1][1][~masks[1]].any()

    def test_a_query_gets_nan_distances(self, dims, bad):
        queries, points = cloud(5, dims), cloud(40, dims)
        expected = cases.search(queries, points, np.arange(5) != 1, k=2, radius=9)
        queries[1, -1], expected[1][1] = bad, np.nan
        assert_close(tuple(run(queries, points, k=2, radius=9)), expected)
        assert all(np.isfinite(gradient).all() for gradient in gradients(queries, points))

    def test_a_point_changes_no_other_index_but_shows_in_its_cloud(self, dims, bad):
        queries, points, asks = (
            cloud(2, 5, dims),
            cloud(2, 40, dims),
            np.tile(np.arange(5) > 0, (2, 1)),
        )
        points[0, 7, 1] = bad
        expected = run(queries, points, asks, np.isfinite(points).all(-1), k=2)
        spoilt = expected.squared_distances.copy()
        spoilt[0, 1:] = np.nan
        assert_close(
            run(queries, points, asks, k=2), expected._replace(squared_distances=spoilt), 0
        )
        assert not any(
            gradient[0].any() for gradient in gradients(queries, points, cotangent=np.nan)
        )


@pytest.mark.parametrize("dims", [1, 4])
def test_a_distance_that_overflows_is_a_neighbour_but_in_no_ball(dims):
    points = np.float32([[3e32], [1], [-1e32]]).repeat(dims, 1)
    assert run(0 * points[:1], points, k=3).indices.tolist() == [[1, 0, 2]]
    assert run(0 * points[:1], points, k=3, radius=1e300).indices.tolist() == [[1, -1, -1]]
    assert gradients(0 * points[:1], points, k=3)[1][:, 0].tolist() == [0, 2, 0]


@pytest.mark.parametrize("dims", [3, 4])
@pytest.mark.parametrize("sizes", [(0, 4, 5), (2, 0, 5), (2, 4, 0)], ids=str)
def test_empty_clouds(dims, sizes):
    batch, rows, count = sizes
    queries, points = cloud(batch, rows, dims), cloud(batch, count, dims)
    padding = (
        np.full((batch, rows, 2), -1),
        np.full((batch, rows, 2), np.inf),
        np.zeros((batch, rows)),
    )
    for module in (jaxops, jaxops.reference):
        assert_close(tuple(run(queries, points, module=module, k=2, radius=1)), padding)
    assert not any(gradient.any() for gradient in gradients(queries, points))


def test_a_point_that_is_every_query_s_nearest_gets_an_accurate_gradient():
    queries = np.full((300_000, 1), 0.1, np.float32)
    _, d_points = gradients(queries, np.zeros((1, 1), np.float32), k=1)
    np.testing.assert_allclose(d_points, -60_000, rtol=1e-6)


def test_the_number_of_points_may_be_symbolic():
    rows, count = jax.export.symbolic_shape("m, n")
    search = jax.jit(functools.partial(jaxops.knn, k=3))
    export = jax.export.export(search, disabled_checks=jaxops.EXPORT_CHECKS)
    program = export(abstract(rows, 3), abstract(count, 3))
    queries, points = cloud(4, 3), cloud(2000, 3)
    assert_close(tuple(program.call(queries, points)), cases.search(queries, points, k=3), 0)


@pytest.mark.large
def test_over_two_billion_slots():
    queries = jnp.zeros((2**25 + 1, 1)).at[-1].set(2)
    indices = jaxops.knn(queries, jnp.arange(3.0)[:, None], k=64).indices
    assert indices[np.array([0, -1]), :4].tolist() == [[0, 1, 2, -1], [2, 1, 0, -1]]

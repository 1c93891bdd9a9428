"""Merging, pooling, interpolation, pruning, sums and the dense conversions."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests.helpers import DTYPES, TOLERANCE, Case, assert_close
from tests.sparse.cases import assert_canonical, live, normal, on_tensor, random_sites, tensor

SHAPE = (5, 6, 7)
SITES = random_sites(150, SHAPE)
BOTH = pytest.mark.parametrize("module", [jaxops, jaxops.reference], ids=["native", "reference"])
POINTS = {
    "points": 8 * np.random.default_rng(0).random((300, 3), np.float32) - 1,
    "batch_index": np.arange(300, dtype=np.int32) % 4 - 1,
    "mask": np.arange(300) % 7 > 0,
}
# Some segments span several of the chunks that are reduced beforehand.
REPEATED_COORDS = np.int32(np.random.default_rng(1).geometric(0.85, (3000, 4)) - 1)
CASES = {
    **{
        f"merge_{how}": Case(
            "sparse_tensor",
            {"features": normal(3000, 19), "coords": REPEATED_COORDS},
            {"reduce": how, "capacity": 40},
        )
        for how in ("mean", "sum", "max", "first")
    },
    **{
        f"pool_{how}": on_tensor("sparse_pool3d", SITES, 19, window_shape=3, strides=2, reduce=how)
        for how in ("mean", "sum", "max")
    },
    **{
        f"global_{how}": on_tensor(
            "sparse_global_pool", random_sites(1500, (9, 9, 9), 3), 5, batch_size=size, reduce=how
        )
        for how, size in (("mean", 4), ("sum", 2), ("max", 3))
    },
    "voxelize": Case(
        "voxelize", {"features": normal(300, 3), **POINTS}, {"voxel_size": 2, "spatial_shape": 3}
    ),
    "devoxelize": on_tensor("devoxelize", SITES, 6, arrays=POINTS, voxel_size=1),
    "devoxelize_raw": on_tensor(
        "devoxelize", SITES, 6, stride=2, arrays=POINTS, voxel_size=0.5, normalize=False
    ),
    "nearest": on_tensor("devoxelize", SITES, 6, arrays=POINTS, voxel_size=1, method="nearest"),
    "prune": on_tensor(
        "sparse_prune", SITES, 3, arrays={"keep": np.arange(153) % 3 != 1}, capacity=90
    ),
    "to_dense": on_tensor(
        "sparse_to_dense", SITES - np.int32([0, 1, 0, 0]), 3, batch_size=1, spatial_shape=(4, 5, 8)
    ),
    "from_dense": Case(
        "sparse_from_dense", {"dense": np.maximum(normal(2, 3, 4, 5, 2), 0)}, {"capacity": 99}
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_equal_the_reference(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        case = CASES[name].astype(dtype)
        got, expected = case.run(), case.expected()
    assert got["y"].dtype == dtype
    assert_close(got, expected, TOLERANCE[dtype])
    for ours, theirs in zip(got.get("flags", []), expected.get("flags", []), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.hostile
@given(
    st.lists(
        st.tuples(*[st.sampled_from([-(2**31), -(2**30), -1, 0, 0, 1, 2**30 - 1, 2**30])] * 4),
        min_size=24,
        max_size=24,
    ),
    st.sampled_from([0, 3, 30]),
)
def test_merging_equals_a_dictionary(coords, capacity):
    wanted = [site for site in coords if site[0] >= 0]
    legal = [site for site in wanted if min(site) >= -(2**30) and max(site) < 2**30]
    kept = sorted(set(legal))[:capacity]
    x, index = jaxops.sparse_tensor(
        np.ones((24, 1), np.float32), np.int32(coords), capacity=capacity, reduce="sum"
    )
    assert list(map(tuple, live(x))) == kept and x.required == len(set(legal))
    assert x.overflow == (len(kept) < len(set(wanted)))
    assert index.tolist() == [kept.index(site) if site in kept else -1 for site in coords]
    assert x.features[: len(kept), 0].tolist() == [legal.count(site) for site in kept]
    assert_canonical(x)


def test_wide_integers_do_not_wrap(x64):
    x, index = jaxops.sparse_tensor(np.ones((2, 1)), np.int64([[0, 1, 2, 3], [0, 2**32 + 1, 2, 3]]))
    assert index.tolist() == [0, -1] and x.overflow and x.coords.dtype == np.int32
    batch = np.uint64([2**63, 1])
    x, index = jaxops.voxelize(np.zeros((2, 3)), np.ones((2, 1)), batch, voxel_size=1)
    assert index.tolist() == [-1, 0] and x.overflow


@pytest.mark.hostile
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e32])
@pytest.mark.parametrize("shape", [None, 4])
def test_a_bad_point_is_dropped_and_flagged_unless_it_is_masked(bad, shape):
    points = np.float32([[1, 1, 1], [1, bad, 1], [1, 1, 9]])
    for mask in ([True] * 3, [True, False, True]):
        x, index = jaxops.voxelize(
            points, points, None, np.array(mask), voxel_size=1, spatial_shape=shape
        )
        assert index.tolist() == [0, -1, -1 if shape else 1] and x.overflow == mask[1]


@BOTH
@pytest.mark.hostile
@pytest.mark.parametrize("method", ["linear", "nearest"])
def test_devoxelize_at_bad_far_and_masked_points(module, method):
    x = tensor([[0, 0, 0, 0]], jnp.float32([[3]]), 2, np.nan)
    points = np.float32(
        [[0.5, 0.5, 0.5], [np.nan, 0, 0], [np.inf, 0, 0], [3e38, 0, 0], [np.nan] * 3]
    )

    def read(features, points):
        options = {"voxel_size": (0.5, 1, 1), "origin": (0.25, 0, 0), "method": method}
        return module.devoxelize(
            x.replace(features=features), points, None, np.arange(5) < 4, **options
        )

    y, pull_back = jax.vjp(read, x.features, points)
    np.testing.assert_array_equal(y[:, 0], [3, np.nan, np.nan, 0, 0])
    d_features, d_points = pull_back(jnp.float32([[1], [np.nan], [1], [1], [np.nan]]))
    assert d_features.tolist() == [[1], [0]] and not d_points.any()


def test_a_tiny_total_weight_has_a_finite_gradient():
    x, point = tensor([[0, 1, 1, 1]], jnp.float32([[3]])), np.full((1, 3), 0.5 + 2**-24, np.float32)
    y, gradient = jax.value_and_grad(lambda p: jaxops.devoxelize(x, p, voxel_size=1).sum())(point)
    assert y == 3 and np.isfinite(gradient).all()


@BOTH
def test_a_maximum_passes_nan_on_and_sends_its_gradient_to_the_lowest_winner(module):
    features = jnp.float32([[1, 5, -np.inf], [7, np.nan, -np.inf], [7, np.nan, -np.inf]])
    x = tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]], features)
    pools = (
        lambda f: module.sparse_pool3d(x.replace(features=f), window_shape=2, strides=2).features[
            0
        ],
        lambda f: module.sparse_global_pool(x.replace(features=f), batch_size=1, reduce="max")[0],
        lambda f: module.sparse_tensor(f, x.coords // 2, reduce="max")[0].features[0],
    )
    for pool in pools:
        y, pull_back = jax.vjp(pool, features)
        np.testing.assert_array_equal(y, [7, np.nan, -np.inf])
        assert pull_back(jnp.ones(3))[0].tolist() == [[0, 0, 1], [1, 1, 0], [0, 0, 0]]


def test_a_reversed_map_unpools():
    x = tensor(SITES, normal(150, 2))
    kmap = jaxops.sparse_kernel_map(x, kernel_size=2, strides=2)
    coarse = jaxops.sparse_pool3d(x, kmap, reduce="mean")
    parents = [live(coarse).index(site) for site in (SITES // [1, 2, 2, 2]).tolist()]
    fine = jaxops.sparse_pool3d(coarse, kmap.T)
    np.testing.assert_array_equal(fine.features, np.asarray(coarse.features)[parents])
    assert live(fine) == live(x) and fine.stride == (1, 1, 1)


def test_add_and_the_dense_conversions_agree():
    a, b = (
        tensor(
            random_sites(90, SHAPE, seed=s), normal(90, 2, seed=s), 95, np.nan, spatial_shape=SHAPE
        )
        for s in (1, 2)
    )
    total = jaxops.sparse_add(a, b)
    dense = sum(jaxops.sparse_to_dense(x, batch_size=2) for x in (a, b))
    again = jaxops.sparse_from_dense(dense, capacity=190)
    assert_close(total, again, 0)
    assert_canonical(total)
    assert 90 < total.count < 180


def test_pytrees_survive_an_export():
    x = tensor(SITES, spatial_shape=SHAPE)

    def grow(x):
        kmap = jaxops.sparse_kernel_map(
            x, kernel_size=2, strides=(2, 1, 3), transpose=True, capacity=1200
        )
        return jaxops.sparse_pool3d(x, kmap), kmap

    exported = jax.export.export(jax.jit(grow), disabled_checks=jaxops.EXPORT_CHECKS)(x)
    y, kmap = jax.export.deserialize(exported.serialize()).call(x)
    assert y.stride == (Fraction(1, 2), 1, Fraction(1, 3)) and y.spatial_shape == (10, 6, 21)
    assert_close((y, kmap), grow(x), 0)

"""`hard_voxelize` against the loop that defines it."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops
from tests.helpers import abstract, abstract_ints, assert_refused_while_tracing
from tests.sparse.cases import live, normal

GRID = {"voxel_size": (0.5, 0.3, 1), "origin": (-1, -1.2, -2), "spatial_shape": (5, 7, 3)}
LIMITS = {"max_voxels": 20, "max_points": 3, "batch_size": 3}


def by_loop(points, features, batch_index, mask, *, batch_size, max_voxels, max_points, **grid):
    rows = batch_size * max_voxels
    kept = np.zeros((rows, max_points, features.shape[1]), features.dtype)
    coords, counts = np.full((rows, 4), -1, np.int32), np.zeros(rows, np.int32)
    index, voxels, is_lost = (
        np.full(len(points), -1, np.int32),
        [{} for _ in range(batch_size)],
        False,
    )
    with np.errstate(all="ignore"):
        cells = np.floor((points - np.float32(grid["origin"])) / np.float32(grid["voxel_size"]))
    for number in np.flatnonzero(mask & (batch_index >= 0)):
        cloud, cell = batch_index[number], cells[number]
        if cloud >= batch_size or not ((cell >= -(2**30)) & (cell < 2**30)).all():
            is_lost = True
        elif ((cell >= 0) & (cell < grid["spatial_shape"])).all():
            voxel = voxels[cloud].setdefault(tuple(cell), len(voxels[cloud]))
            if voxel < max_voxels:
                row = index[number] = cloud * max_voxels + voxel
                coords[row] = cloud, *cell
                if counts[row] < max_points:
                    kept[row, counts[row]] = features[number]
                    counts[row] += 1
    required = np.int32([len(own) for own in voxels])
    return kept, coords, counts, index, required, np.bool_(is_lost or max(required) > max_voxels)


@functools.cache
def _jitted(module, **options):
    return jax.jit(functools.partial(module.hard_voxelize, **options))


def assert_exact(*arrays, module=jaxops, **options):
    got = _jitted(module, **options)(*arrays)
    for ours, theirs in zip(got, by_loop(*arrays, **options), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.asarray(ours).tobytes() == theirs.tobytes()
    return got


@pytest.mark.hostile
@pytest.mark.parametrize("module", [jaxops, jaxops.reference], ids=["native", "reference"])
@hypothesis.given(
    st.integers(0, 999),
    st.sampled_from([0.02, 0.3, 2]),
    st.sampled_from([0, np.nan, np.inf, 1e32, -1e6]),
    st.sampled_from([-5, 0, 3, 2**31 - 1]),
)
def test_interleaved_clouds_with_one_odd_point(module, seed, spread, odd_value, odd_cloud):
    rng = np.random.default_rng(seed)
    points, clouds = (
        np.float32(spread) * normal(400, 3, seed=seed),
        rng.integers(3, size=400, dtype=np.int32),
    )
    points[rng.integers(400), 1], clouds[rng.integers(400)] = odd_value, odd_cloud
    assert_exact(
        points, normal(400, 2), clouds, rng.random(400) < 0.7, module=module, **GRID, **LIMITS
    )


def one_cloud(points, features=None):
    count = len(points)
    features = normal(count, 2) if features is None else features
    return np.float32(points), features, np.zeros(count, np.int32), np.ones(count, bool)


def test_a_point_on_a_face_is_divided_and_not_multiplied():
    grid = {"voxel_size": 0.05, "origin": -40, "spatial_shape": (1600,) * 3}
    assert assert_exact(*one_cloud([[-0.4] * 3]), **grid, **LIMITS).coords[0, 1] == 791


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_features_are_copied_with_all_their_bits(dtype):
    features = np.array([[-0.0, np.nan], [np.inf, 3]], dtype)
    assert_exact(*one_cloud(np.zeros((2, 3)), features), **GRID, **LIMITS)


@pytest.mark.parametrize(
    "points", [np.zeros((0, 3)), np.zeros((70_000, 3)), normal(300, 3), normal(70_001, 3)], ids=len
)
def test_no_points_one_cell_and_a_vast_grid(points):
    assert_exact(
        *one_cloud(points), voxel_size=1e-4, origin=-5, spatial_shape=(10**5,) * 3, **LIMITS
    )


def test_only_kept_points_get_a_gradient():
    points = np.float32([[0, 0, 0], [99, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]])
    voxelize = functools.partial(jaxops.hard_voxelize, **GRID, max_voxels=2, max_points=3)
    _, pull_back = jax.vjp(lambda p, f: voxelize(p, f).features, points, np.ones((5, 1), "f"))
    d_points, d_features = pull_back(jnp.float32([[1, 2, 3], [np.nan] * 3])[..., None])
    assert d_features.ravel().tolist() == [1, 0, 2, 3, 0] and not d_points.any()


def test_the_rows_go_straight_into_a_sparse_tensor():
    points, shape = normal(50, 3), GRID["spatial_shape"]
    voxels = jaxops.hard_voxelize(points, points, max_voxels=60, max_points=50, **GRID)
    means = voxels.features.sum(1) / jnp.maximum(voxels.counts, 1)[:, None].astype(np.float32)
    x, _ = jaxops.sparse_tensor(means, voxels.coords, spatial_shape=shape)
    expected, _ = jaxops.voxelize(points, points, capacity=60, **GRID)
    assert live(x) == live(expected)
    np.testing.assert_allclose(x.features, expected.features, rtol=1e-6)


REFUSED = {
    "pass the number of clouds": {"batch_index": abstract_ints(9), "batch_size": None},
    "spatial_shape must be": {"spatial_shape": None},
    "max_points must be a positive": {"max_points": 0},
    r"max_voxels \* max_points must be at most": {"max_voxels": 2**28},
    "the cells of all the grids": {"spatial_shape": (2**21,) * 3},
    r"features must be \(9, C\)": {"features": abstract(8, 2)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_call_is_refused(message):
    arguments = {"points": abstract(9, 3), "features": abstract(9, 2), **GRID, **LIMITS}
    arguments, modules = arguments | REFUSED[message], (jaxops, jaxops.reference)
    assert_refused_while_tracing("hard_voxelize", arguments, ValueError, message, modules)

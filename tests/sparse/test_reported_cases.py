"""One test for each way in which TorchSparse fails, and the two real scans."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from benchmarks import scenes
from tests.helpers import Case, assert_close
from tests.sparse.cases import convolution, live, normal, pairs, random_sites, tensor


@pytest.fixture(scope="module")
def scans(shared):
    return shared / "data" / "sparse_scans.npz"


@pytest.mark.parametrize(
    ("scan", "millimetres", "options", "rows", "count"),
    [
        ("lidar", 50, {"kernel_size": 2, "strides": 2}, None, 184_728),
        ("lidar", 100, {"kernel_size": 2, "strides": 2}, 100_746, 142_844),
        ("lidar", 10, {"kernel_size": 2, "strides": 2}, 221_796, 233_080),
        ("lidar", 100, {"kernel_size": 3}, 142_844, 403_364),
        ("room", 20, {"kernel_size": 3}, 236_660, 2_021_524),
        (
            "lidar",
            100,
            {"kernel_size": 3, "strides": 2, "padding": 1, "sites": "window", "capacity": 262_144},
            257_842,
            473_590,
        ),
    ],
)
def test_every_pair_of_a_real_scan_survives(scans, scan, millimetres, options, rows, count):
    coords, shape = scenes.mirrored(scenes.scan(scan, scans), millimetres)
    kmap = jaxops.sparse_kernel_map(tensor(coords, spatial_shape=shape), **options)
    assert pairs(kmap) == count and not kmap.overflow
    assert kmap.required == (rows or len(np.unique(coords // [1, 2, 2, 2], axis=0)))


@pytest.mark.parametrize(("scan", "millimetres"), [("lidar", 100), ("room", 20)])
def test_a_convolution_of_a_real_scan(scans, scan, millimetres):
    coords, _ = scenes.mirrored(scenes.scan(scan, scans), millimetres, copies=2)
    case = convolution(coords, 3, 8, 16).astype("float16")
    with jax.default_matmul_precision("default"):
        assert_close(case.run(), case.expected(), 4e-3)


@pytest.mark.parametrize("name", ["SparseResNet21D", "MinkUNet"])
def test_scattered_points_pass_through_a_backbone_and_small_capacities_only_set_the_flag(name):
    points = 200 * np.random.default_rng(0).random((1000, 3), np.float32)
    x, _ = jaxops.voxelize(points, normal(1000, 4), voxel_size=0.2)
    model = getattr(jaxops.nnx, name)(width_multiplier=1 / 16, rngs=nnx.Rngs(0))
    required = model.required_capacities(x)
    run = nnx.jit(lambda model, x, sizes: model(x, capacities=sizes), static_argnums=2)
    outputs = run(model, x, required)
    assert tuple(y.count for y in outputs[1:5]) == required and not outputs[-1].overflow
    assert np.isfinite(outputs[-1].features).all() and outputs[-1].features.any()
    outputs = run(model, x, (required[0], 10, *required[2:]))
    assert [bool(y.overflow) for y in outputs] == [False] * 2 + [True] * (len(outputs) - 2)
    assert outputs[2].required == required[1]


def test_a_transposed_convolution_needs_no_down_sampling_before_it():
    x, kernel = tensor(random_sites(20, (4, 4, 4)), normal(20, 2)), normal(2, 2, 2, 2, 3)
    grown = jaxops.sparse_conv3d_transpose(x, kernel, strides=2, capacity=160)
    assert grown.count == 160 and grown.stride == (0.5,) * 3 and not grown.overflow
    target = jaxops.sparse_prune(grown, np.arange(160) % 3 == 0)
    assert_close(jaxops.sparse_conv3d_transpose(x, kernel, target=target, strides=2), target)


@pytest.mark.parametrize(("sites", "rows"), [("window", 25), ("floor", 8)])
def test_a_flat_unbounded_input_and_its_negative_shift(sites, rows):
    line, shift = np.arange(16)[:, None] * [0, 1, 1, 0], np.array([0, -1000, -6, -2])
    y, moved = (
        convolution(c, 3, 2, 2, strides=2, sites=sites, capacity=30).value()
        for c in (line, line + shift)
    )
    assert y.count == rows and live(moved) == (live(y) + shift // 2).tolist()
    np.testing.assert_array_equal(moved.features, y.features)


def test_dilation_pairs_sites_two_apart_and_not_adjacent_ones():
    x = tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 2]])
    kmap = jaxops.sparse_kernel_map(x, kernel_size=(1, 1, 3), kernel_dilation=2)
    assert kmap.neighbors.tolist() == [[-1, 0, 2], [-1, 1, -1], [0, 2, -1]]


def cloud_through_everything(module, arrays, shape=None):
    points, kernel = arrays["points"], arrays["kernel"]
    x, _ = module.voxelize(points, arrays["features"], voxel_size=1, spatial_shape=shape)
    x = jaxops.sparse_batch_norm(module.sparse_conv3d(x, kernel, precision="default"))[0]
    x = module.sparse_pool3d(x, window_shape=3, strides=2, reduce="mean")
    y = module.devoxelize(x, points, voxel_size=1) + module.sparse_global_pool(x, batch_size=1)
    return y, x.count


class Pipeline(Case):
    def function(self, module=jaxops):
        return lambda arrays: cloud_through_everything(module, arrays, **self.options)


def cloud(points):
    return {
        "points": points,
        "features": normal(len(points), 32),
        "kernel": normal(3, 3, 3, 32, 32),
    }


def test_all_points_cropped():
    results = Pipeline("", cloud(normal(50, 3) - 9), {"shape": 8}).run()
    assert not any(np.any(array) for array in jax.tree.leaves(results))


def test_two_runs_agree_bit_for_bit_on_repeated_coordinates():
    case = Pipeline("", cloud(6 * normal(20_000, 3)))
    first, second = case.run(), case.run()
    assert 1000 < first["flags"][0] < 10_000 and first["kernel"].any()
    assert_close(first, second, 0)


@pytest.mark.large
def test_features_past_2_to_the_31_bytes():
    """Rows lie in lines along z, so the answer is a sum of shifted rows."""
    rows, channels, length, end = 7_300_000, 192, 100, 1000
    index = jnp.arange(rows)
    coords = jnp.stack([0 * index, index // 10**5, index // length % 1000, index % length], 1)
    features = jax.random.normal(jax.random.key(0), (rows, channels), jnp.float16)
    kernel = jnp.float16(normal(1, 1, 3, channels, channels) / 24)

    def both(features, coords, kernel, module):
        x = jaxops.SparseTensor(features, coords, len(coords), False)
        y, pull_back = jax.vjp(
            lambda f, k: (
                module.sparse_conv3d(x.replace(features=f), k, precision="default").features
            ),
            features,
            kernel,
        )
        at_end = jnp.arange(len(coords))[:, None] >= len(coords) - end
        d_x, d_kernel = pull_back(jnp.where(at_end, features, 0))
        return y[-end:], d_x[-end:], d_kernel

    run = jax.jit(both, static_argnums=3)
    expected = run(features[-end:], coords[-end:], kernel, jaxops.reference)
    assert_close(run(features, coords, kernel, jaxops), expected, 4e-3)

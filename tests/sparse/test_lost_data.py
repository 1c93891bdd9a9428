"""No point or site is lost without a sign."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.helpers import assert_close
from tests.sparse.cases import live, normal, random_sites, tensor

both_modules = pytest.mark.parametrize(
    "module", [jaxops, jaxops.reference], ids=["ours", "reference"]
)
POINTS = 4 * np.random.default_rng(0).random((40, 3), np.float32)
READERS = {
    "linear": lambda m, x: m.devoxelize(x, POINTS, voxel_size=1),
    "nearest": lambda m, x: m.devoxelize(x, POINTS, voxel_size=1, method="nearest"),
    "dense": lambda m, x: m.sparse_to_dense(x, batch_size=1, spatial_shape=4),
    **{
        reduce: lambda m, x, reduce=reduce: m.sparse_global_pool(x, batch_size=1, reduce=reduce)
        for reduce in ("max", "mean", "sum")
    },
}


@both_modules
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("fault", ["capacity", "point"])
def test_an_optimizer_sees_lost_points(module, reader, fault):
    points, capacity = POINTS.copy(), 5 if fault == "capacity" else None
    points[7, 1] = np.nan if fault == "point" else 0

    def loss(kernel):
        x, _ = module.voxelize(points, normal(40, 2), voxel_size=1, capacity=capacity)
        return READERS[reader](module, module.sparse_conv3d(x, kernel)).mean()

    kernel, optimizer = normal(3, 3, 3, 2, 2), optax.apply_if_finite(optax.sgd(1), 9)
    value, gradient = jax.jit(jax.value_and_grad(loss))(kernel)
    assert np.isnan(value) and np.isnan(gradient).any()
    assert optimizer.update(gradient, optimizer.init(kernel))[1].notfinite_count == 1


@pytest.mark.parametrize("reader", READERS)
def test_an_overflow_that_is_masked_sends_nothing_back(reader):
    def loss(features):
        y = READERS[reader](jaxops, jaxops.voxelize(POINTS, features, voxel_size=1, capacity=5)[0])
        return jnp.where(jnp.isnan(y), 0, y).sum()

    assert not jax.jit(jax.grad(loss))(normal(40, 2)).any()


@both_modules
@pytest.mark.parametrize("site", [(0, -1, 0, 0), (0, 0, 4, 0), (2, 0, 0, 0)])
def test_a_site_outside_the_dense_array_is_an_overflow(module, site):
    x, options = tensor(sorted([(0, 1, 1, 1), site])), {"batch_size": 2, "spatial_shape": 4}
    assert np.isnan(module.sparse_to_dense(x, **options)).all()
    assert module.sparse_to_dense(x, **options, allow_overflow=True).sum() == 1


@both_modules
def test_a_sample_beyond_the_batch_is_an_overflow(module):
    x = tensor([(0, 1, 1, 1), (2, -9, 0, 0)], capacity=5)
    assert np.isnan(module.sparse_global_pool(x, batch_size=2)).all()
    assert module.sparse_global_pool(x, batch_size=2, allow_overflow=True).tolist() == [[1], [0]]
    assert module.sparse_global_pool(x, batch_size=3).tolist() == [[1], [0], [1]]


@pytest.mark.parametrize(
    ("size", "stride"), [(2, 2), (3, 2), (3, 3), (4, 3), (4, 4), (5, 4), (5, 5)]
)
def test_every_site_reaches_its_own_coarse_cell(size, stride):
    """Each site has a sample to itself, at each place within a stride."""
    places = itertools.product(range(-stride, stride), (stride - 1,), (0,))
    x = tensor([(sample, *place) for sample, place in enumerate(places)])
    kernel = np.ones((size, size, size, 1, 1), np.float32)
    y = jaxops.sparse_conv3d(x, kernel, strides=stride)
    assert y.count == x.count and (y.features == 1).all()
    assert (jaxops.sparse_pool3d(x, window_shape=size, strides=stride).features == 1).all()
    assert (jaxops.sparse_conv3d_transpose(y, kernel, target=x, strides=stride).features == 1).all()


@pytest.mark.parametrize(("size", "origin"), [(0.05, -40), (0.1, -3), (0.075, -54), (0.16, -39.68)])
def test_cells_are_those_of_numpy_and_spconv(size, origin):
    points = np.zeros((8000, 3), np.float32)
    points[:, 1] = np.arange(-4000, 4000) / 100
    expected = np.floor((points - np.float32(origin)) / np.float32(size))
    grid = {"voxel_size": size, "origin": origin}
    x, index = jax.jit(lambda p: jaxops.voxelize(p, p, **grid))(points)
    np.testing.assert_array_equal(np.asarray(x.coords)[index, 1:], expected)
    cells = x.replace(features=x.coords[:, 1:].astype(np.float32))
    np.testing.assert_array_equal(
        jaxops.devoxelize(cells, points, method="nearest", **grid), expected
    )


ORIGIN = (701362, 4485513, 0)
SURVEY = np.add(ORIGIN, 0.05 * (np.indices((20, 20, 1)).reshape(3, -1).T + 0.5))


@both_modules
def test_float64_map_coordinates_keep_their_cells(module):
    features, grid = normal(400, 2), {"voxel_size": 0.05, "origin": ORIGIN}
    x, _ = module.voxelize(SURVEY, features, **grid)
    assert x.count == 400
    assert_close(module.devoxelize(x, SURVEY, **grid), features, 1e-4)


@pytest.mark.parametrize(
    ("points", "origin", "message"),
    [(SURVEY, 0, "Pass an origin near them"), (np.float32(SURVEY), ORIGIN, "Subtract the origin")],
)
def test_points_that_float32_would_merge_are_refused(points, origin, message):
    with pytest.raises(ValueError, match=f"voxelize: .*{message}"):
        jaxops.voxelize(points, normal(400, 2), voxel_size=0.05, origin=origin)


@pytest.mark.parametrize("options", [{}, {"strides": 2}, {"transpose": True, "capacity": 999}])
def test_tensors_and_their_eager_map_can_be_donated_together(options):
    x = tensor(random_sites(20, (4, 4, 4)), normal(20, 2))
    kmap, sites = jaxops.sparse_kernel_map(x, kernel_size=3, **options), live(x)
    op = jaxops.sparse_conv3d_transpose if "transpose" in options else jaxops.sparse_conv3d
    records = x, kmap, op(x, normal(3, 3, 3, 2, 2), kmap=kmap) if options else None
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(records)]
    assert len(set(buffers)) == len(buffers)
    assert live(jax.jit(lambda *records: records, donate_argnums=(0, 1, 2))(*records)[0]) == sites

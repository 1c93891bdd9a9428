"""Overflow, stale and altered maps, hand-made tensors, empty arrays, NaN and infinity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close, call_target, damaged_calls
from tests.sparse.cases import assert_canonical, convolution, live, normal, random_sites, tensor

pytestmark = pytest.mark.hostile

SHAPE = (6, 6, 6)
SITES = random_sites(120, SHAPE)
BARE = {
    "devoxelize": lambda x, **o: jaxops.devoxelize(
        x, np.ones((2, 3), np.float32), voxel_size=1, **o
    ),
    "global_pool": lambda x, **o: jaxops.sparse_global_pool(x, batch_size=2, **o),
    "to_dense": lambda x, **o: jaxops.sparse_to_dense(x, batch_size=2, spatial_shape=SHAPE, **o),
}


def ones(x, size):
    return jnp.ones((size, size, size, x.features.shape[1], 8), x.features.dtype)


MAPPING = {
    "submanifold": lambda x: jaxops.sparse_conv3d(x, ones(x, 3)),
    "floor": lambda x: jaxops.sparse_conv3d(x, ones(x, 2), strides=2),
    "wide_floor": lambda x: jaxops.sparse_conv3d(x, ones(x, 2), strides=5),
    "window": lambda x: jaxops.sparse_conv3d(
        x, ones(x, 3), strides=2, sites="window", capacity=999
    ),
    "generative": lambda x: jaxops.sparse_conv3d_transpose(x, ones(x, 2), strides=2, capacity=999),
    "inverse": lambda x: jaxops.sparse_conv3d_transpose(
        tensor(SITES), ones(tensor(SITES), 2), target=x
    ),
    "pool": lambda x: jaxops.sparse_pool3d(x, window_shape=2),
}
ALL = MAPPING | {
    "prune": lambda x: jaxops.sparse_prune(x, jnp.ones(x.capacity, bool)),
    "add": lambda x: jaxops.sparse_add(x, x),
    "norm": lambda x: jaxops.sparse_batch_norm(x)[0],
}


def with_gradient(op, x):
    def values(features):
        y = op(x.replace(features=features))
        return getattr(y, "features", y).sum(dtype=np.float32), y

    gradient, y = jax.grad(values, has_aux=True)(x.features)
    return y, gradient


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2},
        {"strides": (5, 5, 3)},
        {"sites": "window"},
        {"op": "sparse_conv3d_transpose"},
    ],
    ids=str,
)
def test_a_small_capacity_keeps_the_first_sites_exactly(options):
    whole, cut = (
        convolution(SITES, 3, 2, 3, capacity=size, **options).value() for size in (999, 7)
    )
    assert not whole.overflow and cut.overflow and cut.required == whole.count > cut.count == 7
    assert live(cut) == live(whole)[:7]
    assert_close(cut.features, whole.features[:7])


def test_the_other_ops_that_cut_set_the_flag():
    x = tensor(SITES, spatial_shape=SHAPE)
    for y in (
        jaxops.sparse_tensor(x.features, x.coords, capacity=119)[0],
        jaxops.sparse_prune(x, x.mask, capacity=119),
        jaxops.sparse_add(x, x, capacity=119),
        jaxops.sparse_from_dense(jaxops.sparse_to_dense(x, batch_size=2), capacity=119),
    ):
        assert y.overflow and y.required == 120 and live(y) == SITES[:119].tolist()


@pytest.mark.parametrize("name", ALL)
def test_the_flag_is_passed_on(name):
    x = tensor(SITES)
    assert not ALL[name](x).overflow and ALL[name](x.replace(overflow=True)).overflow


@pytest.mark.parametrize("name", BARE)
def test_a_bare_array_shows_the_flag_as_nan(name):
    x = tensor(SITES).replace(overflow=True)
    y, gradient = with_gradient(BARE[name], x)
    assert np.isnan(y).all() and np.isnan(gradient).any()
    assert_close(BARE[name](x, allow_overflow=True), BARE[name](tensor(SITES)), 0)


@pytest.mark.parametrize("strides", [1, 2])
def test_a_stale_map_sets_the_flag(strides):
    x = tensor(SITES, capacity=125)
    kmap = jaxops.sparse_kernel_map(x, kernel_size=3, strides=strides)
    shifted = x.replace(coords=x.coords.at[119, 3].add(1))
    for use in (
        jaxops.sparse_pool3d,
        lambda x, kmap: jaxops.sparse_conv3d(x, ones(x, 3), kmap=kmap),
    ):
        assert not jax.jit(use)(x.replace(coords=x.coords.at[120:].set(5)), kmap).overflow
        for other in (shifted, x.replace(count=119), jaxops.sparse_prune(x, x.coords[:, 1] > 0)):
            assert use(other, kmap).overflow and jax.jit(use)(other, kmap).overflow


def random_bits(shape, seed=0):
    """Raw 32-bit patterns, mixed with small numbers that can pass for rows."""
    rng = np.random.default_rng(seed)
    raw = rng.integers(-(2**31), 2**31, shape, np.int32)
    return np.where(rng.random(shape) < 0.3, raw, raw % 140 - 5).astype(np.int32)


@pytest.mark.parametrize("name", ALL | BARE)
def test_hand_made_tensors_end_in_bounds(name):
    x = tensor(SITES, normal(120, 8).astype(np.float16))
    run = jax.jit(lambda x: with_gradient((ALL | BARE)[name], x))
    for fields in (
        {"coords": SITES[::-1]},
        {"coords": SITES[np.arange(120) // 2]},
        {"coords": SITES + np.int32([0, 2**31 - 7, 0, 0])},
        {"coords": random_bits((120, 4))},
        *({"count": np.int32(count)} for count in (-1, 121, 2**31 - 1, -(2**31))),
    ):
        y, gradient = run(x.replace(**fields))
        assert gradient.shape == x.features.shape
        assert name not in MAPPING or y.overflow
        assert name != "devoxelize" or np.isnan(y).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("upwards", [False, True])
def test_altered_maps_end_in_bounds(dtype, upwards):
    x = tensor(SITES, normal(120, 16).astype(dtype))
    kmap = jaxops.sparse_kernel_map(x, kernel_size=3, strides=2, transpose=upwards, capacity=130)

    @jax.jit
    def gradients(features, kernel, kmap):
        def total(features, kernel):
            y = x.replace(features=features)
            both = jaxops.sparse_conv3d(y, kernel, kmap=kmap), jaxops.sparse_pool3d(y, kmap)
            return sum(y.features.sum(dtype=np.float32) for y in both)

        return jax.value_and_grad(total, (0, 1))(features, kernel)

    leaves, tree = jax.tree.flatten(kmap)
    for seed in range(4):
        altered = [
            a if a.dtype == bool else random_bits(a.shape, seed + i) for i, a in enumerate(leaves)
        ]
        results = gradients(x.features, ones(x, 3), jax.tree.unflatten(tree, altered))
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(results))


@pytest.mark.parametrize("name", ALL | BARE)
@pytest.mark.parametrize(("capacity", "channels"), [(0, 8), (9, 8), (9, 0)])
def test_empty_tensors(name, capacity, channels):
    x = tensor([], np.ones((0, channels), np.float16), capacity, np.nan)
    y, gradient = jax.jit(lambda x: with_gradient((ALL | BARE)[name], x))(x)
    assert not gradient.any() and not getattr(y, "features", y).any()
    assert name in BARE or (y.count == y.required == 0 and not y.overflow)


@pytest.mark.parametrize(("ins", "outs"), [(0, 3), (3, 0)])
def test_no_channels(ins, outs):
    case = convolution(SITES, 3, ins, outs)
    assert_close(case.run(), case.expected())


@pytest.mark.parametrize("capacity", [0, 4])
def test_no_points(capacity):
    points = np.zeros((0, 3), np.float32)
    x, index = jaxops.voxelize(points, points, voxel_size=1, capacity=capacity)
    assert index.shape == (0,) and x.capacity == capacity and x.count == 0 and not x.overflow
    assert_canonical(x)
    y, gradient = with_gradient(lambda x: jaxops.devoxelize(x, points, voxel_size=1), tensor(SITES))
    assert y.shape == (0, 1) and not gradient.any()
    dense = jaxops.sparse_from_dense(np.ones((2, 0, 3, 3, 1), np.float32), capacity=capacity)
    assert dense.count == 0
    assert_canonical(dense)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("channels", [3, 16, 64])
def test_a_feature_that_is_not_finite_reaches_only_its_pairs(dtype, channels):
    x = tensor(SITES, normal(120, channels).astype(dtype))
    x = x.replace(features=x.features.at[50, 1].set(np.inf).at[0, 0].set(np.nan))
    kmap = jaxops.sparse_kernel_map(x, kernel_size=3)
    y = jaxops.sparse_conv3d(x, ones(x, 3), kmap=kmap, precision="default")
    paired = np.isin(kmap.neighbors, [0, 50]).any(1)
    assert np.isfinite(y.features[~paired]).all() and not np.isfinite(y.features[paired]).any()


def test_a_weight_that_is_not_finite_leaves_the_padding_zero():
    x = tensor(SITES, normal(120, 16).astype(np.float16), 130)
    assert_canonical(jaxops.sparse_conv3d(x, ones(x, 3) * np.nan, jnp.full(8, np.nan, np.float16)))


def test_the_largest_kernel():
    x = tensor([[0, 0, 0, 0], [0, 16, -15, 16]], jnp.float32([[1], [2]]))
    kernel = jnp.arange(32.0**3).reshape(32, 32, 32, 1, 1)
    y = jaxops.sparse_conv3d(x, kernel).features[:, 0]
    centre, corner = kernel[15, 15, 15, 0, 0], kernel[31, 0, 31, 0, 0]
    assert y.tolist() == [centre + 2 * corner, 2 * centre]


def ints(*shape):
    return random_bits((1, *shape), len(shape))


def reals(*shape):
    return np.ones((1, *shape), np.float16)


WINDOW = {
    f"{name}_{axis}": 2
    for name in ("taps", "stride", "dilation", "padding", "size")
    for axis in "xyz"
}
FLAG, PRODUCT = np.zeros(1, bool), {"groups": 1, "tensor_cores": 1}
MOMENT = np.ones((1, 8), np.float32)
NORM = [reals(90, 8), ints(), MOMENT, MOMENT, reals(8), reals(8), reals(90, 8)]
NEW_SITES = [ints(20, 4), ints(), ints()]
# Operands, results and attributes. All integers are random.
TARGETS = {
    "table": (
        [ints(9, 4), ints(), ints(7, 4), ints()],
        [ints(7, 8), FLAG],
        WINDOW | {"target_is_tensor": 0},
    ),
    "sites": ([ints(9, 4), ints()], [*NEW_SITES, FLAG], WINDOW | {"upwards": 1}),
    "merge": ([ints(9, 4)], [*NEW_SITES, *[ints(9)] * 3], {}),
    "reverse": ([ints(90, 8)], [ints(70, 8)], {}),
    "pairs": ([ints(90, 8)], [ints(720, 2), ints(9)], {}),
    "schedule": ([ints(90, 8)], [ints(90)], WINDOW),
    "reduce": ([reals(90, 5), ints(700), ints(700)], [reals(60, 5), ints(60, 5)], {"reducer": 2}),
    "moments": (NORM[:2], [MOMENT] * 2, {}),
    "norm_fwd": (NORM, NORM[:1], {"relu": 1, "epsilon": 0}),
    "norm_bwd": (
        [*NORM, reals(90, 8)],
        [NORM[0], *NORM[2:]],
        {"has_own_moments": 1, "relu": 1, "epsilon": 0},
    ),
    "conv": (
        [reals(90, 8), reals(8, 8, 16), reals(16), ints(70, 8), ints(), ints(70)],
        [reals(70, 16)],
        PRODUCT | {"flipped": 0, "transposed": 0},
    ),
    "conv_kernel_gradient": (
        [reals(90, 8), reals(70, 16), ints(560, 2), ints(9)],
        [reals(8, 8, 16)],
        PRODUCT | {"reversed": 0, "spare_slots": 9},
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_handlers_take_any_integers_and_refuse_damaged_calls(name):
    operands, results, attributes = TARGETS[name]
    inputs, outputs = dict(enumerate(operands)), dict(enumerate(results))
    scratch = {"scratch": np.zeros((1024, 256), np.uint8)}

    def call(inputs, outputs, **changes):
        return call_target(f"jaxops_sparse_{name}_v1", inputs, outputs, **attributes | changes)

    assert call(inputs, outputs | scratch)[0].shape == results[0].shape
    refused = 0
    for damage in damaged_calls(inputs, outputs | scratch):
        try:
            call(*damage)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert f"jaxops_sparse_{name}_v1" in str(error)
            refused += 1
    assert refused >= 3 * (len(inputs) + len(outputs)) - 1
    for attribute in list(attributes)[:1]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="must lie in"):
            call(inputs, outputs | scratch, **{attribute: -2})

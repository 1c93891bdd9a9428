"""Convolutions against dense convolution and the reference, on every kernel that is dispatched."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests.helpers import DTYPES, TENSOR_CORE_TOLERANCE, assert_close
from tests.sparse.cases import assert_canonical, convolution, live, normal, random_sites, tensor

SHAPE = (7, 6, 8)
SITES = random_sites(300, SHAPE)


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def densely(x, kernel, **options):
    numbers = ("NXYZC", "XYZIO", "NXYZC")
    dense = np.zeros((2, *x.spatial_shape, x.features.shape[1]), np.float32)
    dense[tuple(np.transpose(live(x)))] = np.asarray(x.features)[: int(x.count)]
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(
            jax.lax.conv_general_dilated(dense, kernel, dimension_numbers=numbers, **options)
        )


def assert_equals_dense(y, dense):
    """`y` has all the cells where `dense` is not 0, and no other."""
    assert y.spatial_shape == dense.shape[1:4] and not y.overflow
    assert live(y) == np.argwhere(dense.any(-1)).tolist()
    assert_close(y.features[: int(y.count)], dense[dense.any(-1)])
    assert_canonical(y)


@given(triples(1, 3), triples(1, 4), triples(1, 2), triples(0, 3), triples(0, 3), st.integers(1, 2))
def test_a_window_equals_dense_convolution(size, strides, dilation, lows, highs, groups):
    x = tensor(SITES[::9], normal(34, 4), 40, np.nan, spatial_shape=SHAPE)
    kernel, padding = normal(*size, 4 // groups, 6), tuple(zip(lows, highs, strict=True))
    options = {"padding": padding, "feature_group_count": groups}
    y = jaxops.sparse_conv3d(
        x,
        kernel,
        strides=strides,
        kernel_dilation=dilation,
        sites="window",
        capacity=1000,
        **options,
    )
    assert_equals_dense(
        y, densely(x, kernel, window_strides=strides, rhs_dilation=dilation, **options)
    )


@given(triples(1, 3), triples(1, 3), triples(1, 2), triples(0, 1))
def test_a_generative_convolution_equals_the_dense_transpose(size, strides, dilation, lows):
    x = tensor(SITES[::9], normal(34, 2), 40, np.nan, spatial_shape=SHAPE)
    kernel = normal(*size, 2, 3)
    y = jaxops.sparse_conv3d_transpose(
        x, kernel, strides=strides, padding=lows, kernel_dilation=dilation, capacity=1000
    )
    axes = zip(size, strides, dilation, lows, strict=True)
    padding = [(d * (k - 1) - lo, s - 1 + lo) for k, s, d, lo in axes]
    options = {"lhs_dilation": strides, "rhs_dilation": dilation, "window_strides": (1, 1, 1)}
    assert_equals_dense(y, densely(x, kernel[::-1, ::-1, ::-1], padding=padding, **options))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_named_paddings_are_those_of_lax(padding):
    x, kernel = tensor(SITES, normal(300, 2), spatial_shape=SHAPE), normal(4, 3, 2, 2, 3)
    y = jaxops.sparse_conv3d(
        x, kernel, strides=(2, 3, 1), padding=padding, sites="window", capacity=200
    )
    assert_equals_dense(y, densely(x, kernel, window_strides=(2, 3, 1), padding=padding))


@given(
    st.lists(st.tuples(st.integers(0, 1), *[st.integers(-6, 6)] * 3), max_size=24, unique=True),
    st.tuples(st.sampled_from([0, 2**30 - 2]), *[st.sampled_from([0, 7 - 2**30, 2**30 - 7])] * 3),
    triples(1, 3),
    st.tuples(*[st.sampled_from([1, 2, 3, 7, 1024])] * 3),
    st.tuples(*[st.sampled_from([1, 2, 6, 1024])] * 3),
    st.sampled_from(["floor", "window", "generative"]),
    st.sampled_from([0, 5, 700]),
)
def test_maps_equal_exact_enumeration(sites, corner, size, strides, dilation, kind, capacity):
    """Python's integers are the oracle, out to the ends of the legal range."""
    sites = sorted(map(tuple, (np.array(sites, np.int64).reshape(-1, 4) + corner).tolist()))
    steps, spans = np.array([1, *strides]), np.multiply(dilation, np.subtract(size, 1))
    lows = np.clip(spans + 1 - strides, 0, spans // 2)
    taps = [(0, *(np.multiply(k, dilation) - lows)) for k in itertools.product(*map(range, size))]
    if kind == "generative":
        made = {tuple(site * steps + tap) for site in sites for tap in taps}
    elif kind == "window":
        near = [np.subtract(site, tap) for site in sites for tap in taps]
        made = {tuple(site // steps) for site in near if not (site % steps).any()}
    else:
        made = {tuple(site // steps) for site in sites}
    legal = sorted(site for site in made if min(site) >= -(2**30) and max(site) < 2**30)

    keeps_sites = kind == "floor" and strides == (1, 1, 1)
    x = tensor(sites, capacity=26)
    kmap = jaxops.sparse_kernel_map(
        x,
        kernel_size=size,
        strides=strides,
        kernel_dilation=dilation,
        sites="floor" if kind == "floor" else "window",
        transpose=kind == "generative",
        capacity=None if keeps_sites else capacity,
    )
    kept = legal if keeps_sites else legal[:capacity]
    assert list(map(tuple, live(jaxops.sparse_pool3d(x, kmap)))) == kept
    assert kmap.required == len(legal) and kmap.overflow == (len(kept) < len(made))
    fine, coarse, down = (kept, sites, kmap.T) if kind == "generative" else (sites, kept, kmap)
    rows = {site: row for row, site in enumerate(fine)}
    expected = [[rows.get(tuple(site * steps + tap), -1) for tap in taps] for site in coarse]
    table = np.asarray(down.neighbors)
    assert table[: len(coarse)].tolist() == expected and (table[len(coarse) :] == -1).all()
    reverse = np.asarray(down.T.neighbors)
    assert {(reverse[p, k], k, p) for p, k in np.argwhere(reverse >= 0)} == {
        (q, k, table[q, k]) for q, k in np.argwhere(table >= 0)
    }


def check_at_default_precision(case, dtype):
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("default"):
        case = case.astype(dtype)
        assert_close(case.run(), case.expected(), TENSOR_CORE_TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("ins", "outs"),
    [
        (1, 1),
        (4, 16),
        (16, 16),
        (13, 35),
        (32, 32),
        (40, 12),
        (32, 96),
        (64, 64),
        (56, 136),
        (72, 24),
        (136, 200),
    ],
)
def test_widths(ins, outs, dtype):
    check_at_default_precision(convolution(SITES, 3, ins, outs), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("ins", "outs", "groups"), [(6, 6, 6), (20, 40, 20), (6, 15, 3), (32, 48, 2), (27, 33, 3)]
)
def test_groups(ins, outs, groups, dtype):
    case = convolution(SITES, 3, ins, outs, strides=2, feature_group_count=groups)
    check_at_default_precision(case, dtype)


@pytest.mark.parametrize("size", [1, 2, (31, 1, 1), (1, 1, 32), (2, 31, 1), 5, (1, 6, 7)], ids=str)
@pytest.mark.parametrize("ins", [8, 72])
def test_kernel_sizes(size, ins):
    check_at_default_precision(convolution(SITES, size, ins, 40), "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {}),
        (2, {"strides": 2}),
        (2, {"strides": 2, "op": "sparse_conv3d_transpose", "capacity": 150_000}),
    ],
    ids=["submanifold", "down", "generative"],
)
def test_enough_rows_to_be_sorted_and_to_fill_every_multiprocessor(size, options, dtype):
    sites = random_sites(36_000, (60, 60, 60))[:: 2 if "op" in options else 1]
    check_at_default_precision(convolution(sites, size, 64, 104, spare=700, **options), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "size", "ins", "outs", "options", "dtype"),
    [
        (300, 3, 512, 512, {}, "float16"),
        (300, (3, 3, 1), 1024, 1024, {"feature_group_count": 2}, "bfloat16"),
        (300, 2, 1024, 1024, {"strides": 2}, "float16"),
        (300, (2, 17, 1), 512, 512, {}, "float16"),
        (12_000, (1, 1, 3), 256, 1024, {}, "bfloat16"),
        (300, 3, 64, 256, {}, "float16"),
    ],
    ids=["split", "groups", "strided", "two rounds", "several waves", "a step for each tap"],
)
def test_wide_layers_that_read_their_weights_in_place(rows, size, ins, outs, options, dtype):
    sites = random_sites(rows, (7, 20, rows // 60))
    check_at_default_precision(convolution(sites, size, ins, outs, spare=70, **options), dtype)


@pytest.mark.parametrize("strides", [1, 2])
def test_a_map_keeps_its_row_order_and_a_compact_one_gives_the_same_bits(strides):
    x = tensor(random_sites(9000, (30, 30, 30)), normal(9000, 64))
    kmap = jaxops.sparse_kernel_map(x, kernel_size=(3, 1, 2), strides=strides)

    @jax.jit
    def both_passes(features, kernel, kmap):
        def convolve(features):
            y = x.replace(features=features)
            return jaxops.sparse_conv3d(y, kernel, kmap=kmap, precision="default").features

        y, pull_back = jax.vjp(convolve, features)
        return y, pull_back(y)

    arrays = x.features, normal(3, 1, 2, 64, 64)
    for own, sorts in ((kmap, False), (kmap.compact(), True)):
        assert ("jaxops_sparse_schedule" in both_passes.lower(*arrays, own).as_text()) == sorts
    assert_close(both_passes(*arrays, kmap), both_passes(*arrays, kmap.compact()), 0)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((3, 3, 3), {}),
        ((1, 5, 3), {"kernel_dilation": (1, 1, 2)}),
        ((2, 1, 3), {"kernel_dilation": (2, 1, 1), "padding": ((1, 1), (0, 0), (1, 1))}),
    ],
    ids=["cube", "dilated", "no central tap"],
)
def test_a_symmetric_map_keeps_half_of_its_pairs(size, options, transpose):
    x = tensor(SITES, normal(len(SITES), 8), capacity=len(SITES) + 50)
    ours, reference = (
        ops.sparse_kernel_map(x, kernel_size=size, **options) for ops in (jaxops, jaxops.reference)
    )
    assert len(ours._rulebook.pairs) == x.capacity * ((np.prod(size) + 1) // 2)
    jax.tree.map(np.testing.assert_array_equal, ours._rulebook, reference._rulebook)

    def loss(ops, kernel, kmap):
        y = ops.sparse_conv3d(x, kernel, kmap=kmap.T if transpose else kmap)
        return jnp.sin(y.features).sum()

    gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
    kernel = normal(*size, 8, 5) / 8
    expected = gradient(jaxops.reference, kernel, reference)
    for kmap, lists in ((ours, False), (ours.compact(), True)):
        assert ("jaxops_sparse_pairs" in gradient.lower(jaxops, kernel, kmap).as_text()) == lists
        assert_close(gradient(jaxops, kernel, kmap), expected, 1e-5)


def test_highest_precision_is_true_float32():
    case = convolution(SITES, 3, 64, 64, precision="highest")
    with jax.default_matmul_precision("default"):
        assert_close(case.run(), case.expected(), 2e-6)


@pytest.mark.parametrize("mapped", [("features",), ("kernel",), ("features", "kernel", "bias")])
def test_vmap_on_the_tensor_cores(mapped):
    sites = random_sites(17_000, (40, 40, 40))
    case = convolution(sites, (3, 1, 2), 68, 100).astype("float16")
    items = [
        case.replace(**{n: case.arrays[n] * np.float16(s) for n in mapped}) for s in (1, -0.5, 2)
    ]
    arrays = case.arrays | {
        name: np.stack([item.arrays[name] for item in items]) for name in mapped
    }
    dy = case.cotangent()

    def both(arrays):
        y, pull_back = jax.vjp(lambda arrays: case.function()(arrays).features, arrays)
        return {"y": y, **pull_back(dy)[0]}

    with jax.default_matmul_precision("default"):
        got = jax.jit(jax.vmap(both, ({n: 0 if n in mapped else None for n in arrays},)))(arrays)
    for i, item in enumerate(items):
        expected = item.expected(dy)
        assert_close({n: a[i] for n, a in got.items()}, {n: expected[n] for n in got}, 4e-3)


def test_a_target_in_either_direction_and_a_site_with_no_pair():
    fine = tensor([[0, 0, 0, 0], [0, 1, 0, 1], [0, 8, 8, 8]], jnp.float32([[1], [10], [100]]), 4)
    coarse = tensor([[0, 0, 0, 0], [1, 0, 0, 0]], jnp.float32([[2], [3]]), stride=2)
    kernel, bias = jnp.arange(1.0, 9).reshape(2, 2, 2, 1, 1), jnp.float32([0.5])
    kmap = jaxops.sparse_kernel_map(fine, coarse, kernel_size=2, strides=2)
    down = jaxops.sparse_conv3d(fine, kernel, bias, kmap)
    assert down.features.ravel().tolist() == [61.5, 0.5] and live(down) == live(coarse)
    for options in ({"kmap": kmap.T}, {"target": fine, "strides": 2}):
        up = jaxops.sparse_conv3d_transpose(coarse, kernel, bias, **options)
        assert up.features.ravel().tolist() == [2.5, 12.5, 0.5, 0] and up.stride == (1, 1, 1)
        assert live(up) == live(fine) and not up.overflow


@pytest.mark.parametrize("size", [2, 3])
def test_the_reverse_of_a_submanifold_map_is_the_gradient(size):
    x, kernel = tensor(SITES, normal(300, 8)), normal(size, size, size, 8, 8)
    kmap = jaxops.sparse_kernel_map(x, kernel_size=size)

    def convolve(features, kernel, kmap):
        return jaxops.sparse_conv3d(x.replace(features=features), kernel, kmap=kmap).features

    dy = normal(300, 8, seed=1)
    d_x, d_kernel = jax.vjp(lambda *a: convolve(*a, kmap), x.features, kernel)[1](dy)
    y, pull_back = jax.vjp(lambda *a: convolve(*a, kmap.T), dy, kernel.swapaxes(3, 4))
    assert_close((y, pull_back(x.features)[1].swapaxes(3, 4)), (d_x, d_kernel))


def test_a_submanifold_convolution_hands_back_the_same_arrays():
    x, kernel = tensor(SITES), normal(3, 3, 3, 1, 1)
    for kmap in (None, jax.jit(lambda x: jaxops.sparse_kernel_map(x, kernel_size=3))(x)):
        y = jaxops.sparse_conv3d(x, kernel, kmap=kmap)
        assert y.coords is x.coords and y.count is x.count and not y.overflow


def test_layers_that_pass_no_map_build_each_once():
    def network(x, kernel, small):
        for _ in range(9):
            x = jaxops.sparse_conv3d(x, kernel)
        coarse = jaxops.sparse_conv3d(x, small, strides=2)
        for _ in range(9):
            coarse = jaxops.sparse_conv3d(coarse, kernel)
        return jaxops.sparse_conv3d_transpose(coarse, small, target=x, strides=2).features.sum()

    arguments = (tensor(SITES), normal(3, 3, 3, 1, 1), normal(2, 2, 2, 1, 1))
    text = jax.jit(jax.grad(network, (1, 2))).lower(*arguments).compile().as_text()
    targets = ("table", "sites", "pairs", "reverse", "conv_kernel_gradient")
    counts = [text.count(f'custom_call_target="jaxops_sparse_{name}_v') for name in targets]
    assert counts == [3, 1, 3, 1, 20]

"""Every variant of every kernel, against the reference in float64 and other oracles."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import ndimage
from scipy.spatial.distance import cdist

import jaxops
from jaxops._src.filtering.crf import mean_field
from tests.filtering import cases
from tests.helpers import DTYPES, TOLERANCE, assert_close, floats

# In float32, the family's own: features are resolved to 1e-7 of their size, and slopes are steep.
FORWARD, BACKWARD = 1e-4, 2e-3


def check(case, dtype="float32", rounded=None):
    with jax.enable_x64(dtype == "float64"):
        case = case.astype(dtype, None if dtype == "float64" else rounded)
        got, expected = case.run(), case.expected()
    assert all(got[name].dtype == array.dtype for name, array in floats(case.arrays).items())
    single = dtype == "float32"
    assert_close(got.pop("y"), expected.pop("y"), FORWARD if single else TOLERANCE[dtype])
    assert_close(got, expected, BACKWARD if single else TOLERANCE[dtype])


@pytest.mark.parametrize(("dims", "channels"), [(d, c) for d in range(1, 8) for c in (1, 6)])
def test_each_number_of_features(dims, channels):
    check(cases.filtering((2, 9, 70, channels), dims, spread=6 / dims))


@pytest.mark.parametrize("dims", [3, 7])
def test_a_tile_with_more_vertices_than_its_own_table_holds(dims):
    check(cases.filtering((1, 700, 2), dims, spread=60 / dims))


def test_keys_that_pack_to_the_same_bits_stay_apart():
    """A tile packs three numbers into 16 bits each, so (2^16, -1, 0) would pass for 0."""
    u = np.array([0.3, 0.1, -0.1, -0.3]) + np.array([[0, 0, 0, 0], [2**16, -1, 0, 0]])
    basis = np.triu(np.ones((4, 3))) - np.diag([1, 2, 3, 0], -1)[:4, :3]
    basis *= np.sqrt(2 / (3 * np.arange(1, 4) * np.arange(2, 5)))
    features = np.float32(np.linalg.lstsq(basis, u.T)[0].T)[None]
    assert jaxops.permutohedral_lattice(features).num_vertices == 8


def test_thirty_two_features():
    """The added features are 0, so this is near the filter on the first two."""
    case = cases.filtering((1, 200, 1), 32)
    case.arrays["features"][..., 2:] = 0
    case.arrays["values"] = np.sin(case.arrays["features"][..., :1])
    kernel = np.exp(-cdist(*[case.arrays["features"][0]] * 2, "sqeuclidean") / 2)
    got = case.run()
    assert (
        np.corrcoef(got["y"].ravel(), kernel @ case.arrays["values"].ravel() / kernel.sum(1))[0, 1]
        > 0.9
    )
    with jax.enable_x64():
        assert_close(
            got["values"],
            case.astype("float64").run(case.cotangent().astype(float))["values"],
            FORWARD,
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("case", "rounded"),
    [
        (cases.filtering((2, 3, 2, 4, 5, 3), 2), "values"),
        (cases.crf((2, 5, 6, 3)), "logits"),
        (cases.bilateral((2, 5, 6, 2), 2), "x"),
    ],
    ids=["filter", "crf", "bilateral"],
)
def test_each_dtype(case, rounded, dtype):
    check(case, dtype, [rounded])


@pytest.mark.parametrize(
    ("classes", "normalization", "return_logits"),
    [(2, "none", False), (5, "symmetric", True), (21, "row", False)],
)
def test_crf_options(classes, normalization, return_logits):
    case = cases.crf(
        (2, 5, 9, 13, classes), 2, normalization=normalization, return_logits=return_logits
    )
    rng = np.random.default_rng(0)
    weights = (
        {name: case.arrays[name] / 20 for name in cases.PARAMS[:2]}
        if normalization == "none"
        else {}
    )
    check(
        case.replace(
            mask=rng.random((2, 5, 9, 13)) < 0.8,
            spacing=0.7 + rng.random((2, 3), np.float32),
            **weights,
        )
    )


@pytest.mark.parametrize("shape", [(2, 143, 2), (2, 11, 13, 7), (2, 11, 13, 26)])
def test_a_crf_that_runs_its_filters_again_for_the_gradient(monkeypatch, shape):
    monkeypatch.setattr(mean_field, "_MOST_SAVED_BYTES", 0)
    case = cases.crf(shape)
    del case.arrays["compatibility"]
    check(case)


@pytest.mark.parametrize("return_logits", [False, True])
def test_no_iterations(return_logits):
    case = cases.crf((1, 5, 3), num_iterations=0, return_logits=return_logits)
    logits = case.arrays["logits"]
    assert_close(case.value(), logits if return_logits else jax.nn.softmax(logits))


@pytest.mark.parametrize(
    ("shape", "colours", "window", "padding"),
    [
        ((2, 7, 141, 1), None, (5, 3), "SAME"),
        ((1, 5, 4, 6, 1), 1, (3, 5, 3), "EDGE"),
        ((1, 9, 8, 3), None, 5, "REFLECT"),
        ((1, 9, 8, 3), 3, 3, "SAME"),
        ((2, 4, 5, 6), None, 3, "EDGE"),
        ((1, 5, 3, 2), 9, (3, 1), "SAME"),
        ((1, 3, 2, 5), 1, (11, 7), "REFLECT"),
        ((1, 3, 2), 0, 9, "SAME"),
        ((1, 47, 49, 1), None, 3, "SAME"),
    ],
)
def test_exact_windows(shape, colours, window, padding):
    case = cases.bilateral(shape, colours, kernel_size=window, padding=padding)
    got = case.run()
    assert_close(got, case.expected())
    assert_close(case.run(), got, 0)


def test_the_cpu_repeats_bit_for_bit_however_its_threads_number_the_vertices():
    case = cases.crf((1, 90, 95, 2))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(case.run(), case.run(), 0)


def test_an_infinite_colour_sigma_gives_a_gaussian_blur():
    x = np.random.default_rng(0).random((1, 12, 13, 1), np.float32)
    y, pull_back = jax.vjp(
        lambda sigma: jaxops.bilateral_filter(x, (1.1, 2), sigma, padding="EDGE"), np.inf
    )
    assert_close(
        y, ndimage.gaussian_filter(x, (1.1, 2), mode="nearest", radius=(3, 5), axes=(1, 2))
    )
    assert pull_back(y) == (0,)


@pytest.mark.parametrize("dims", [1, 2, 3, 4, 5])
def test_the_filter_is_near_a_true_gaussian(dims):
    case = cases.filtering((1, 2000, 1), dims, spread=4)
    features = case.arrays["features"]
    values = np.sin(features.sum(-1, keepdims=True) / dims**0.5) + 0.3 * case.arrays["values"]
    kernel = np.exp(-cdist(features[0], features[0], "sqeuclidean") / 2)
    lattice, ones = jaxops.permutohedral_lattice(features), np.ones_like(values)
    error = (
        jaxops.permutohedral_filter(values, lattice)[0]
        - kernel @ values[0] / kernel.sum(1)[:, None]
    )
    assert np.sqrt(np.mean(error**2)) < 0.03
    mass = jaxops.permutohedral_filter(ones, lattice, normalization="none").ravel()
    assert 0.9 < np.mean(mass / kernel.sum(1)) < 1
    assert_close(jaxops.permutohedral_filter(3 * ones, lattice), 3 * ones)


@pytest.mark.parametrize("method", ["exact", "lattice"])
def test_finite_differences(x64, method):
    x = np.random.default_rng(0).normal(size=(2, 10, 10, 10, 1))
    options = {"kernel_size": 7} if method == "exact" else {"method": method}
    function = jax.jit(lambda *arrays: jaxops.bilateral_filter(*arrays, **options))
    check_grads(function, (x, np.full(3, 1.1), np.array(0.5)), 1, ["rev"], 1e-5, 1e-5, 1e-8)


@pytest.mark.hostile
@hypothesis.settings(max_examples=12)
@hypothesis.given(st.data())
def test_any_shape_agrees_with_the_reference(data):
    sides = data.draw(st.lists(st.integers(1, 14), min_size=1, max_size=3))
    case = cases.filtering(
        (data.draw(st.integers(1, 2)), *sides, data.draw(st.integers(1, 5))),
        data.draw(st.integers(1, 4)),
        spread=data.draw(st.sampled_from([0, 1, 8])),
        normalization=data.draw(st.sampled_from(["row", "symmetric", "none"])),
    )
    rng, features = np.random.default_rng(data.draw(st.integers(0, 99))), case.arrays["features"]
    wild = rng.choice(np.float32([np.nan, np.inf, 1e32, -(2.0**21), 2.0**31]), features.shape)
    case = case.replace(
        features=np.where(rng.random(features.shape) < 0.05, wild, features),
        mask=rng.random(features.shape[:-1]) < 0.8,
    )
    dy = np.where(np.isnan(case.value()), 0, case.cotangent())
    got, expected = case.run(dy), case.expected(dy)
    # Where a point is alone, its feature gradient is 0 only within rounding.
    np.testing.assert_allclose(
        got.pop("features"),
        expected["features"],
        atol=BACKWARD * max(1, np.abs(expected.pop("features")).max()),
    )
    assert_close(got, expected, FORWARD)

"""Batch norm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import DTYPES, TOLERANCE, assert_close
from tests.sparse.cases import SparseCase, assert_canonical, normal, on_tensor, random_sites, tensor

SITES = random_sites(150, (6, 7, 8))


def norm(rows, channels, *names, **options):
    """Its padding holds NaN, in the residual too."""
    arrays = {name: 1 + normal(channels, seed=len(name)) ** 2 for name in names}
    if "bias" in names:
        arrays["bias"] -= 2
    if "residual" in names:
        spare = np.full((3, channels), np.nan, np.float32)
        arrays["residual"] = np.concatenate([normal(rows, channels, seed=1), spare])
    sites = np.int32(np.arange(rows)[:, None] * [0, 0, 0, 1])
    return on_tensor("sparse_batch_norm", sites, channels, arrays=arrays, **options)


CASES = {
    "plain": norm(150, 5),
    "block": norm(150, 24, "scale", "bias", "residual", relu=True),
    "frozen": norm(150, 8, "scale", "bias", "mean", "var", "residual", relu=True),
    "sum": norm(150, 7, "bias", "residual"),
    "tall": norm(9000, 3, "scale", relu=True),
    "wide": norm(21, 1048, "scale", "bias"),
    "wide and odd": norm(4200, 259, "scale"),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_equal_the_reference(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        case = CASES[name].astype(dtype)
        got = case.run()
        assert got["y"].dtype == dtype
        assert_close(got, case.expected(), TOLERANCE[dtype])


@pytest.mark.parametrize(("features", "others"), [("float16", "float32"), ("float32", "float64")])
def test_parameters_keep_their_own_dtype(features, others, x64):
    case = norm(150, 8, "scale", "bias").astype(others).astype(features, ["features"])
    got = case.run()
    assert (got["y"].dtype, got["scale"].dtype) == (features, others)
    assert_close(got, case.expected(), TOLERANCE[features])


@pytest.mark.parametrize("axis_name", [None, "i"])
def test_gradients_through_the_returned_moments(axis_name):
    def item(module, features, count, scale):
        x = tensor(SITES, features).replace(count=count)
        y, mean, var = module.sparse_batch_norm(x, scale, axis_name=axis_name, relu=True)
        return y.features + (mean * jnp.sin(var))[None]

    def body(module, a):
        over_items = jax.vmap(lambda f, n: item(module, f, n, a["scale"]), axis_name="i")
        return over_items(a["features"], a["count"])

    arrays = {"features": normal(3, 150, 4) + 3, "count": np.int32([150, 7, 0]), "scale": normal(4)}
    case = SparseCase("sparse_batch_norm", arrays, body=body)
    assert_close(case.run(), case.expected())


def test_an_outlier_in_any_row_costs_no_precision():
    for row in (0, -1):
        values = normal(20_000, 8)
        values[row] = 100
        x = jaxops.SparseTensor(values, np.zeros((20_000, 4), np.int32), 20_000, False)
        assert_close(jaxops.sparse_batch_norm(x)[2], values.var(0, np.float64))


def test_the_relu_passes_nan_on():
    values = normal(150, 8)
    values[70, 1] = np.nan
    y = jaxops.sparse_batch_norm(tensor(SITES, values), relu=True)[0].features
    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(8) == 1, y.shape))


def test_it_does_not_cancel_and_ignores_the_padding():
    values = 1e4 + normal(150, 3) / 16
    y, mean, var = jaxops.sparse_batch_norm(tensor(SITES, values, 200, np.nan), epsilon=0)
    np.testing.assert_allclose(mean, values.mean(0, np.float64), rtol=1e-6)
    np.testing.assert_allclose(var, values.var(0, np.float64), rtol=2e-2)
    assert_canonical(y)


def test_a_named_axis_weights_by_count():
    values, counts = normal(3, 150, 2) + 3, np.int32([150, 7, 0])
    stack = jax.vmap(lambda f, n: tensor(SITES, f).replace(count=n))(values, counts)
    y, mean, var = jax.vmap(lambda x: jaxops.sparse_batch_norm(x, axis_name="i"), axis_name="i")(
        stack
    )
    rows = values[np.asarray(stack.mask)]
    assert_close((mean[2], var[2]), (rows.mean(0), rows.var(0)))
    assert_close(y.features[1, :7], (values[1, :7] - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5))


def test_given_statistics():
    x = tensor(SITES, normal(150, 2), 160, np.nan)
    given = (jnp.float32([1, 2]), jnp.float32([4, 9]))

    def total(mean, var):
        return jaxops.sparse_batch_norm(x, None, None, mean, var, epsilon=0)[0].features.sum()

    def plainly(mean, var):
        return ((x.features[:150] - mean[None]) / jnp.sqrt(var)[None]).sum()

    assert_close(*(jax.value_and_grad(f, (0, 1))(*given) for f in (total, plainly)))


def test_the_reference_has_second_derivatives():
    def variance(features):
        return jaxops.reference.sparse_batch_norm(tensor(SITES[:4], features))[2].sum()

    assert_close(jax.hessian(variance)(normal(4, 1)), jax.hessian(jnp.var)(normal(4, 1)))

"""A convolution and a norm in one call give the bits of the two calls."""

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import DTYPES, TOLERANCE, assert_close
from tests.sparse.cases import SparseCase, normal, random_sites, tensor

NORM = ("scale", "bias", "mean", "var")


def in_two_calls(module, x, kernel, kmap, *norm, feature_group_count, precision, **after):
    options = {"feature_group_count": feature_group_count, "precision": precision}
    y = module.sparse_conv3d(x, kernel, kmap=kmap, **options)
    return module.sparse_batch_norm(y, *norm, **after)[0]


def in_one_call(module, *arguments, **options):
    return module.sparse_conv3d_norm(*arguments, **options)


def unit(ins, outs, rows=300, without=(), groups=1, relu=True, **geometry):
    """Its padding holds NaN, in the residual too."""
    sites, geometry = random_sites(rows, (7, 6, rows // 30)), {"kernel_size": 3} | geometry
    size, out_rows = (geometry["kernel_size"],) * 3, geometry.get("capacity", rows + 3)
    arrays = {
        "features": np.pad(normal(rows, ins), ((0, 3), (0, 0)), constant_values=np.nan),
        "kernel": normal(*size, ins // groups, outs) / np.float32(np.sqrt(ins)),
        "residual": np.pad(normal(out_rows - 3, outs), ((0, 3), (0, 0)), constant_values=np.nan),
        **{name: normal(outs, seed=seed) for seed, name in enumerate(NORM)},
    }
    arrays["var"] = 0.5 + arrays["var"] ** 2

    def body(module, a, call=in_one_call, precision="default"):
        x = tensor(sites, None, rows + 3).replace(features=a["features"])
        kmap = module.sparse_kernel_map(x, **geometry)
        options = {"feature_group_count": groups, "precision": precision, "relu": relu}
        return call(
            module, x, a["kernel"], kmap, *map(a.get, NORM), residual=a.get("residual"), **options
        )

    arrays = {name: array for name, array in arrays.items() if name not in without}
    return SparseCase("sparse_conv3d_norm", arrays, body=body)


CASES = {
    "one tile": unit(8, 24),
    "bare": unit(16, 64, without=("scale", "bias", "residual"), relu=False),
    "two tiles, upwards": unit(8, 184, kernel_size=2, strides=2, transpose=True, capacity=2500),
    "groups": unit(32, 256, groups=2, kernel_size=2, strides=2),
    "the widest in one pass": unit(8, 1024, kernel_size=1),
    "wider": unit(8, 1032, kernel_size=1),
    "weights in place": unit(256, 1024, kernel_size=1),
    "no whole vectors": unit(5, 7),
    "sorted rows": unit(64, 64, rows=40_000, kernel_size=2),
}


def as_bits(tree):
    return [(np.asarray(leaf) + 0).tobytes() for leaf in jax.tree.leaves(tree)]  # without -0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_the_result_has_the_bits_of_the_two_calls(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        case = CASES[name].astype(dtype)
        both = jax.jit(lambda a: [case.body(jaxops, a, f) for f in (in_one_call, in_two_calls)])
        got, expected = jax.device_get(both(case.arrays))
    assert 0 < got.features.astype(np.float32).std() < np.inf
    assert as_bits(got) == as_bits(expected)


def test_each_item_has_its_own_float32_statistics_beside_a_shared_kernel():
    case = CASES["one tile"].astype("bfloat16", ["features", "kernel", "residual"])
    own = {name: np.stack([case.arrays[name] * k for k in (1, 2, 3)]) for name in NORM}
    got, expected = (
        jax.jit(jax.vmap(lambda own, f=f: case.body(jaxops, case.arrays | own, f)))(own)
        for f in (in_one_call, in_two_calls)
    )
    assert as_bits(got) == as_bits(expected)


@pytest.mark.parametrize("name", ["one tile", "bare", "two tiles, upwards", "groups"])
def test_gradients_equal_the_reference(name):
    case = CASES[name].replace()
    case.options = {"precision": "highest"}
    assert_close(case.run(), case.expected(), TOLERANCE["float32"])


@pytest.mark.parametrize("name", ["features", "kernel", "var", "residual"])
def test_one_gradient_alone(name):
    case = CASES["one tile"]

    def gradient(call):
        def total(array):
            return case.body(jaxops, case.arrays | {name: array}, call).features.sum()

        return jax.jit(jax.grad(total))(case.arrays[name])

    assert as_bits(gradient(in_one_call)) == as_bits(gradient(in_two_calls))


def test_the_relu_passes_nan_on():
    case = CASES["one tile"]
    y = case.replace(mean=np.where(np.arange(24) == 9, np.nan, case.arrays["mean"])).value()
    np.testing.assert_array_equal(np.isnan(y.features), np.outer(y.mask, np.arange(24) == 9))


def test_other_platforms_are_sent_to_its_twin():
    x, one = tensor(random_sites(9, (4, 4, 4))), np.ones(1, np.float32)
    kmap = jaxops.sparse_kernel_map(x, kernel_size=1)
    arguments = x, one.reshape((1,) * 5), kmap, one, one, one, one
    with pytest.raises(NotImplementedError, match=r"jaxops\.reference\.sparse_conv3d_norm"):
        jax.jit(jaxops.sparse_conv3d_norm).trace(*arguments).lower(lowering_platforms=("tpu",))

"""The golden vectors, from dense float64 operators and from TorchSparse's networks."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests.helpers import DTYPES, TENSOR_CORE_TOLERANCE, assert_close
from tests.sparse.cases import assert_canonical, live, tensor

CONVOLUTIONS = (
    *("subm3", "subm_odd_channels", "subm_dilated", "subm_even", "subm5", "depthwise"),
    *("down2", "down3_window", "down3_floor", "down_aniso", "grow"),
    *("inverse2", "inverse3", "generative2", "generative3"),
)
OTHERS = (
    *("max_pool", "mean_pool", "voxelize_mean", "voxelize_first", "voxelize_max"),
    *("devoxelize_linear", "devoxelize_raw", "devoxelize_nearest", "batch_norm"),
)
BACKBONES = ("SparseResNet21D", "MinkUNet")
SPARE = 5


@pytest.fixture(scope="module")
def vectors(shared):
    with np.load(shared / "vectors" / "sparse.npz") as file:
        cases = json.loads(str(file["cases"]))
        for name, case in cases.items():
            case |= {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}
    return cases


def call(case, module, arrays, **more):
    op, options = case["op"], case["options"] | more
    if op == "voxelize":
        return module.voxelize(case["points"], arrays["features"], case["batch_index"], **options)
    coords, shape = case["coords"], case["spatial_shape"]
    stride = 2 if op == "inverse" else 1
    x = tensor(
        coords, arrays["features"], len(coords) + SPARE, np.nan, spatial_shape=shape, stride=stride
    )
    weights = {name: array for name, array in arrays.items() if name != "features"}
    if op == "generative" or options.get("sites") == "window":
        options["capacity"] = len(case["out"]) + SPARE
    if op == "inverse":
        options["target"] = tensor(case["target"], capacity=len(case["target"]) + SPARE)
    if op == "devoxelize":
        options["batch_index"] = case["batch_index"]
    if op == "batch_norm":
        return jaxops.sparse_batch_norm(x, **weights)[:1]
    name = {"conv": "sparse_conv3d", "pool": "sparse_pool3d", "devoxelize": "devoxelize"}
    return (getattr(module, name.get(op, "sparse_conv3d_transpose"))(x, **weights, **options),)


def check(case, function, dtype, tolerance):
    """`function` maps the inputs that have gradients to the result and any index."""
    names = [key[2:] for key in case if key.startswith("d_")]
    arrays = {n: case[n] if n == "points" else case[n].astype(dtype) for n in names}
    rows = len(case["out"])

    def values(arrays):
        y, *index = function(arrays)
        return getattr(y, "features", y), (y, index)

    @jax.jit
    def both(arrays):
        out, pull_back, rest = jax.vjp(values, arrays, has_aux=True)
        padding = ((0, len(out) - rows), (0, 0))
        cotangent = jnp.pad(case["cot"].astype(dtype), padding, constant_values=np.nan)
        return out, pull_back(cotangent)[0], *rest

    out, gradients, y, index = both(arrays)
    assert out.dtype == dtype
    assert_close(out[:rows], case["out"], tolerance)
    for name, gradient in gradients.items():
        assert_close(gradient, case[f"d_{name}"], max(tolerance, 2e-4 * (name == "points")))
    if "out_coords" in case:
        assert live(y) == case["out_coords"].tolist()
        assert not y.overflow and y.required == rows
        assert_canonical(y)
    if "index" in case:
        np.testing.assert_array_equal(index[0], case["index"])


def test_every_vector_is_used(vectors):
    assert set(vectors) == {*CONVOLUTIONS, *OTHERS, *BACKBONES}


@pytest.mark.parametrize("name", CONVOLUTIONS + OTHERS)
@pytest.mark.parametrize("module", [jaxops, jaxops.reference], ids=["native", "reference"])
def test_float32(vectors, name, module):
    check(vectors[name], lambda a: call(vectors[name], module, a), "float32", 2e-5)


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_convolutions_at_default_precision(vectors, name, dtype):
    tolerance = (TENSOR_CORE_TOLERANCE | {"float64": 1e-12})[dtype]
    with jax.enable_x64(dtype == "float64"):
        case = vectors[name]
        check(case, lambda a: call(case, jaxops, a, precision="default"), dtype, tolerance)


def off_the_kink(features):
    """One of MinkUNet's ReLUs gets 1e-6, whose sign float32 cannot tell, and which is worth 4% of
    the gradient. After this nudge each gets at least 1.8e-5, with the sign it has in float64."""
    features = features.copy()
    features[259, 2] += 5e-4
    return features


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in BACKBONES), ("MinkUNet", "float64")]
)
def test_backbones(vectors, name, dtype, request):
    case = vectors[name]
    if dtype == "float64":
        request.getfixturevalue("x64")
    elif name == "MinkUNet":
        case = case | {"features": off_the_kink(case["features"])}
    x = tensor(case["coords"], case["features"], spatial_shape=case["spatial_shape"])
    model = getattr(jaxops.nnx, name)(**case["options"], rngs=nnx.Rngs(0))
    for seed, conv in enumerate(model.convs):
        shape = conv.kernel.shape
        kernel = np.random.RandomState(seed).standard_normal(shape) / np.sqrt(np.prod(shape[:4]))
        conv.kernel[...] = kernel.astype(np.float32)
    required = model.required_capacities(x)
    assert required == tuple(case["counts"][1:5])

    def outputs(features):
        capacities = [size + SPARE for size in required]
        return nnx.clone(model)(x.replace(features=features), capacities=capacities)

    counts = jax.jit(lambda features: [y.count for y in outputs(features)])(x.features)
    assert counts == list(case["counts"])
    check(
        case,
        lambda arrays: outputs(arrays["features"])[-1:],
        dtype,
        1e-3 if dtype == "float32" else 1e-5,
    )

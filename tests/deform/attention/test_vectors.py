"""Against results recorded from Deformable DETR, mmcv and transformers."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests.convert.helpers import both_frameworks, loaded
from tests.helpers import DTYPES, TOLERANCE, Case, assert_close, build_layer, recorded_under


@pytest.fixture(scope="module")
def stored(shared):
    return dict(np.load(shared / "vectors" / "attention.npz"))


def cases(stored, *, of_layers):
    found = json.loads(str(stored["cases"])).items()
    return {name: case for name, case in found if ("source" in case) == of_layers}


@pytest.mark.parametrize(
    ("module", "dtype"), [*(("native", dtype) for dtype in DTYPES), ("reference", "float64")]
)
def test_the_function(stored, module, dtype, subtests):
    chosen = cases(stored, of_layers=False)
    assert len(chosen) == 4
    for name, recorded in chosen.items():
        arrays, floats = recorded_under(stored, name), ("value", "locations", "weights")
        given = {key: arrays[key] for key in (*floats, "mask") if key in arrays}
        case = Case("deform_attention2d", given, recorded["options"])
        case = case.astype(dtype, None if dtype == "float64" else ("value", "weights"))
        with subtests.test(name), jax.enable_x64(dtype == "float64"):
            got = case.run(
                arrays["dy"].astype(dtype), jaxops if module == "native" else jaxops.reference
            )
            expected = {"y": arrays["y"], **{key: arrays[f"d_{key}"] for key in floats}}
            assert_close(got, expected, TOLERANCE[dtype])


@both_frameworks
def test_the_layers(stored, framework, subtests):
    """Linen runs in float32, and NNX in float64."""
    chosen, dtype = cases(stored, of_layers=True), "float32" if framework == "linen" else "float64"
    assert len(chosen) == 8
    names = ("query", "reference_points", "value")

    def check(recorded, arrays):
        options = recorded["options"] | {"param_dtype": dtype}
        layer = build_layer(framework, "DeformAttention", None, **options)
        convert = getattr(jaxops.convert, f"from_{recorded['source']}")
        layer = loaded(convert, layer, recorded_under(arrays, "state"))
        fixed = {"mask": arrays.get("mask"), "spatial_shapes": recorded["spatial_shapes"]}

        @jax.jit
        def both(dy, *inputs):
            y, pull_back = jax.vjp(lambda *inputs: layer(*inputs, **fixed), *inputs)
            return y, *pull_back(dy)

        got = both(*(arrays[key].astype(dtype) for key in ("dy", *names)))
        expected = arrays["y"], *(arrays[f"d_{key}"] for key in names)
        assert_close(got, expected, 1e-6 if dtype == "float64" else TOLERANCE[dtype])

    for name, recorded in chosen.items():
        with subtests.test(name), jax.enable_x64(dtype == "float64"):
            check(recorded, recorded_under(stored, name))


def test_the_initial_offsets(stored):
    layer = jaxops.nnx.DeformAttention(8, rngs=nnx.Rngs(0))
    assert_close(layer.sampling_offsets.bias[...], stored["fresh_bias"], 1e-5)

"""The golden vectors, recorded from MONAI and pydensecrf, with gradients by central differences."""

import json

import jax
import numpy as np
import pytest

import jaxops
from tests.filtering.cases import CrfCase
from tests.helpers import Case

NAMES = [
    *(
        f"filter_{name}"
        for name in ("d1", "d2", "d4", "d5_sparse", "d16", "sym", "none", "mask", "many")
    ),
    *(f"crf_{name}" for name in ("1d", "2d", "3d", "full", "symmetric")),
    *(f"bilateral_{kind}_{axes}d" for kind in ("edge", "lattice") for axes in (1, 2, 3)),
    *("bilateral_joint", "bilateral_reflect"),
]


@pytest.fixture(scope="module")
def vectors(shared):
    return np.load(shared / "vectors" / "lattice.npz")


def test_every_vector_is_used(vectors):
    assert sorted(json.loads(str(vectors["cases"]))) == sorted(NAMES)


@pytest.mark.parametrize("module", [jaxops, jaxops.reference], ids=["native", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_vector(vectors, name, module):
    entry = json.loads(str(vectors["cases"]))[name]
    kind = CrfCase if entry["function"] == "dense_crf" else Case
    case = kind(
        entry["function"],
        {key: vectors[f"{name}/{key}"] for key in entry["inputs"]},
        entry["options"],
    )
    if entry["grads"]:
        got = case.run(vectors[f"{name}/cot"].astype(np.float32), module)
    else:
        got = {"y": jax.jit(case.function(module))(case.arrays)}
    for key in ("y", *entry["grads"]):
        expected = vectors[f"{name}/out" if key == "y" else f"{name}/grad_{key}"]
        tolerance = (1e-4 if key == "y" else 2e-3) * max(1, np.abs(expected).max())
        np.testing.assert_allclose(got[key], expected, rtol=0, atol=tolerance, err_msg=key)
